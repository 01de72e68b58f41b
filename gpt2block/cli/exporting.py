"""task=export: from its keys to an exit status."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpt2block.cli import folders
from gpt2block.cli.schema import Config
from gpt2block.cli.unread import unread
from gpt2block.job import Refusal
from gpt2block.leetgpu import export

IMPLIED = ("impl=fused", "launch=chain")


def run(config: Config, program: str, out: Console, err: Console) -> int:
    if ignored := [typed for typed in unread(config, ("out",)) if typed not in IMPLIED]:
        raise Refusal(
            f"task=export writes fused's own kernels for the challenge's case, and cannot take {', '.join(ignored)}. "
            f"Type it as in {program} task=export out=DIR."
        )
    try:
        files = export.write(Path(config.out).expanduser() if config.out else folders.new_folder())
    except OSError as error:
        place = config.out or folders.RUNS
        raise Refusal(f"{place} cannot be written ({error.strerror}). Name another folder in out=.") from error
    for file in files:
        out.print(Text(f"Wrote {file}"), soft_wrap=True)
    return 0
