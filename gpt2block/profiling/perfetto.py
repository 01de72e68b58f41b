"""Reads the trace that PyTorch's profiler writes for Perfetto."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpt2block.native.tools import ToolError
from gpt2block.profiling.capture import Activity, Trace

Event = Mapping[str, Any]

REPORT = "trace.json"
ON_DEVICE = ("kernel", "gpu_memset", "gpu_memcpy")
VIEWS = {  # operators that touch no data
    f"aten::{name}"
    for name in (
        *("view", "_unsafe_view", "reshape", "_reshape_alias", "flatten", "unflatten", "alias", "detach", "to"),
        *("as_strided", "transpose", "t", "permute", "expand", "select", "slice", "narrow", "split", "unbind"),
        *("empty", "empty_like", "empty_strided", "new_empty"),
    )
}


def read(file: Path) -> Trace:
    try:
        events = [event for event in json.loads(file.read_bytes())["traceEvents"] if event.get("ph") == "X"]
    except (OSError, ValueError, KeyError) as error:
        raise ToolError(f"{file.name} cannot be read ({error}). Run again, or use profile=nsys.") from error

    def of(*categories: str) -> list[Event]:
        return [event for event in events if event.get("cat") in categories]

    launches = {event["args"].get("correlation"): activity(event).start for event in of("cuda_runtime", "cuda_driver")}
    on_device = [activity(event, launches.get(event["args"].get("correlation"))) for event in of(*ON_DEVICE)]
    ranges = [activity(event) for event in of("user_annotation")]
    return Trace("torch", ranges, on_device if on_device or launches else operators(of("cpu_op")))


def operators(events: Iterable[Event]) -> list[Activity]:
    """The outermost ones that do some work."""
    outermost: list[Activity] = []
    working: dict[Activity, None] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        operator = activity(event)
        if not outermost or operator.start >= outermost[-1].end:
            outermost.append(operator)
        if event["name"] not in VIEWS:
            working[outermost[-1]] = None
    return list(working)


def activity(event: Event, launched: int | None = None) -> Activity:
    """What runs on the host is launched when it starts."""
    start = round(event["ts"] * 1e3)
    return Activity(event["name"], start, start + round(event["dur"] * 1e3), start if launched is None else launched)
