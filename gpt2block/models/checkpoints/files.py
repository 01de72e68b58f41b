"""Which files of a folder hold a checkpoint's weights, going by their names."""

import json
import re
from pathlib import Path

from gpt2block.core.errors import UsageError

CONFIG, TOKENIZER, BPE_FILES = "config.json", "tokenizer.json", ("vocab.json", "merges.txt")
INDEX = ".index.json"
STANDARD = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
TRAINING_STATE = ("optimizer", "rng_state", "scaler", "scheduler", "training_args")  # what Trainer adds to a folder
SHARD = r"(.+)-(\d{1,5})-of-(\d{1,5})(\.\w+)"


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def standard_file(folder: Path) -> Path | None:
    """The weights or the index that `from_pretrained` would choose."""
    return next((folder / file for file in STANDARD if (folder / file).is_file()), None)


def chosen_file(name: str, path: Path) -> Path:
    """The file that `model=` means: a weights file, an index or a shard."""
    if not path.is_dir():
        return path
    if standard := standard_file(path):
        return standard
    found = [
        file
        for file in sorted(path.iterdir())
        if file.suffix in SUFFIXES and file.is_file() and not file.name.startswith((".", *TRAINING_STATE))
    ]
    firsts = sorted({shards(file)[0].name for file in found})
    if not firsts:
        raise UsageError(
            f"model={name} holds no weights file ({', '.join(SUFFIXES)}). "
            "Give a folder written by save_pretrained, or the file itself."
        )
    if len(firsts) > 1:
        raise UsageError(
            f"model={name} holds several checkpoints: {', '.join(firsts)}. Give one, as in model={path / firsts[0]}."
        )
    return path / firsts[0]


def shards(file: Path) -> list[Path]:
    """All the files of the checkpoint that `file` is, lists or belongs to, whether they exist or not."""
    if file.name.endswith(INDEX):
        try:
            listed = {file.with_name(shard) for shard in json.loads(file.read_bytes())["weight_map"].values()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{file.name} has no readable weight_map ({error}). Download or save it again.") from error
        return sorted(listed)
    if match := re.fullmatch(SHARD, file.name):
        stem, number, count, suffix = match.groups()
        names = [f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in range(1, int(count) + 1)]
        if file.name in names:
            return [file.with_name(shard) for shard in names]
    return [file]


def weight_files(name: str, path: Path) -> list[Path]:
    files = shards(chosen_file(name, path))
    if missing := [file.name for file in files if not file.is_file()]:
        raise UsageError(f"model={name} lacks {', '.join(missing)}. Put all {len(files)} shards in one folder.")
    return files
