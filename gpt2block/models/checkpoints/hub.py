"""Gets a model's files from Hugging Face's cache, or else from the hub."""

import logging
import threading
from pathlib import Path

import huggingface_hub as hub

from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints.config import LENIENT, family_in, read_config
from gpt2block.models.checkpoints.files import BPE_FILES, CONFIG, STANDARD, TOKENIZER, shards, standard_file
from gpt2block.models.checkpoints.tensors import needed_for

log = logging.getLogger(__name__)

PRETRAINED = "openai-community/gpt2"
PATIENCE = 3.0  # seconds to wait for the hub's first answer


class Unavailable(UsageError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"model={name} is not a folder, is not cached and cannot be downloaded ({cause}). "
            "Check the name, or give a folder, or model=random."
        )
        self.cause = cause


def fetch(name: str, layer: int | None = None) -> Path:
    """The model's folder in Hugging Face's cache, with all its shards or those that one `layer` needs.

    A model that is already there costs no network call.
    """
    folder = None
    try:
        folder = cached_weights(name, layer)
        # The cache also remembers a file that the hub does not have.
        if folder and hub.try_to_load_from_cache(name, TOKENIZER) is not None:
            return folder
        if (problem := unreachable(name)) is None:
            return download(name, layer)
    except UsageError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors, which differ by version
        problem = cause_of(error)
    if folder:
        return folder
    raise Unavailable(name, problem)


def pretrained_tokenizer() -> Path | None:
    """GPT-2's own, if it is cached or can be downloaded."""
    if isinstance(cached := hub.try_to_load_from_cache(PRETRAINED, TOKENIZER), str):
        return Path(cached)
    try:
        if (problem := unreachable(PRETRAINED)) is None:
            return download_if_there(PRETRAINED, TOKENIZER)
    except Exception as error:  # as in fetch
        problem = cause_of(error)
    log.warning("GPT-2's tokenizer cannot be downloaded (%s).", problem)
    return None


def needed_shards(name: str, weights: Path, layer: int | None) -> list[Path]:
    if layer is None or (config := read_config(name, weights.parent)).get("model_type", LENIENT) == LENIENT:
        return shards(weights)
    return shards(weights, needed_for(layer, family_in(config).layout))


def cached_weights(name: str, layer: int | None = None) -> Path | None:
    if not isinstance(config := hub.try_to_load_from_cache(name, CONFIG), str):
        return None
    weights = standard_file(Path(config).parent)
    return weights.parent if weights and all(file.is_file() for file in needed_shards(name, weights, layer)) else None


def download(name: str, layer: int | None) -> Path:
    log.info("Downloading %s", name)
    folder = Path(hub.hf_hub_download(name, CONFIG)).parent
    read_config(name, folder)  # before gigabytes of some other kind of model
    weights = standard_file(folder) or next(filter(None, (download_if_there(name, file) for file in STANDARD)), None)
    if weights is None:
        raise UsageError(
            f"model={name} has none of {', '.join(STANDARD)} on the hub. Download its weights, and give that file."
        )
    for shard in needed_shards(name, weights, layer):
        if not shard.is_file():
            hub.hf_hub_download(name, shard.name)
    if not download_if_there(name, TOKENIZER):
        for file in BPE_FILES:
            download_if_there(name, file)
    return folder


def download_if_there(name: str, file: str) -> Path | None:
    from huggingface_hub.errors import RemoteEntryNotFoundError  # imports the HTTP library, which is slow

    try:
        return Path(hub.hf_hub_download(name, file))
    except RemoteEntryNotFoundError:
        return None


def unreachable(name: str) -> str | None:
    """Why the hub does not offer `name`, if it does not. A busy hub counts as there: the download retries by itself.

    Asks from a thread, since a name look-up has no timeout.
    """
    answers: list[str | None] = []

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG), timeout=PATIENCE)
            answers.append(None)
        except Exception as error:
            answers.append(None if is_busy(error) else cause_of(error))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return answers[0] if answers else f"no answer in {PATIENCE:g} s"


def is_busy(error: BaseException | None) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == 429 or status >= 500


def cause_of(error: BaseException) -> str:
    """After its retries, the client speaks of the connection, and keeps the hub's answer as the cause."""
    telling = error.__cause__ if is_busy(error.__cause__) else error
    return str(telling).strip().partition("\n")[0].rstrip(".") or type(telling).__name__
