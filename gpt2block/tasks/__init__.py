"""The values of `task=`."""

from typing import Any

from gpt2block.tasks import bench, build, generate, ladder, new, report, tune
from gpt2block.tasks.common.task import Task
from gpt2block.tasks.leetgpu import export, judge

TASKS: dict[str, Task[Any, Any]] = {
    "bench": bench.BENCH,
    "verify": bench.VERIFY,
    "ablate": bench.ABLATE,
    "tune": tune.TASK,
    "new": new.TASK,
    "build": build.TASK,
    "report": report.TASK,
    "generate": generate.TASK,
    "judge": judge.TASK,
    "export": export.TASK,
    "ladder": ladder.TASK,
}
