"""The lines of --help, made from the keys and the tasks."""

from collections.abc import Iterator

from gpt2block.cli.schema import options
from gpt2block.results.job import Case
from gpt2block.tasks import TASKS
from gpt2block.tasks.common.config import Config, Workload, keys_of


def usage(program: str) -> Iterator[str]:
    yield "Verifies a GPT-2 block against Hugging Face, and times it.\n"
    yield f"Usage: {program} [-m] [key=value ...]\n"
    for task in TASKS.values():
        for arguments, effect in task.examples.items():
            yield f"  # {effect}\n  {program} {arguments}".rstrip()
    for name, key in keys_of(Config).items():
        if key.section:
            yield f"\n{key.section}"
        yield f"  {name:17}{key.help}"
        yield from choices(name)
    yield f"  {'hydra/launcher':17}with -m: submitit_local or submitit_slurm, set up by hydra.launcher.NAME"
    yield "\nExit status: 0 correct, 1 a wrong result, 2 could not run."


def choices(group: str) -> Iterator[str]:
    if group == "gpu":
        yield f"    {', '.join(options()[group])}"
        return
    for name, option in options().get(group, {}).items():
        yield f"    {name:15}{described(option) if isinstance(option, Workload) else option.summary}"
        if group == "task":
            yield from (f"      {own:13}{key.help}" for own, key in TASKS[name].own_keys.items())


def described(workload: Workload) -> str:
    settings = {name: getattr(workload, name) for name in ("batch", "seq", "causal", "dtype", "context", "repack")}
    return Case(**settings, matmul=workload.matmul or workload.dtype).title(workload.width)
