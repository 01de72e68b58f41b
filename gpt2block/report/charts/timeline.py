"""Where a block's time goes: its kernels as a profiler saw them, or its spans timed alone and laid end to end."""

import itertools

from matplotlib.figure import Figure

from gpt2block.core.family import STAGES, stages_of
from gpt2block.report.charts import lanes
from gpt2block.report.charts.lanes import Bar, Lane
from gpt2block.report.format import figure
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Run, Time, Timeline

SOURCES = {"nsys": "Nsight Systems", "torch": "PyTorch's profiler"}
EARLY_US = 0.05  # a shorter overlap is the timer's rounding


def draw_timeline(result: LabelledResult) -> Figure | None:
    if not result.timelines:
        return None
    drawn = [lane_of_kernels(name, timeline) for name, timeline in result.timelines.items()]
    sources = " and ".join(dict.fromkeys(SOURCES[timeline.source] for timeline in result.timelines.values()))
    axis = f"µs into the block, traced by {sources}"
    return lanes.draw("Where one GPT-2 block spends its time", result, axis, drawn)


def lane_of_kernels(name: str, timeline: Timeline) -> Lane:
    """A kernel's bar is the part of it that no earlier kernel overlaps, so no time is drawn twice."""
    total = sum(kernel.gap_us + kernel.own_us for kernel in timeline.kernels)
    origin = max(kernel.start_us + kernel.duration_us for kernel in timeline.kernels) - total  # the block before ends
    bars = []
    for kernel in timeline.kernels:
        launched, end = (max(time - origin, 0) for time in (kernel.start_us, kernel.start_us + kernel.duration_us))
        start = end - kernel.own_us
        bars.append(Bar(kernel.stages, start, end, launched if start - launched > EARLY_US else None, kernel.name))
    captions = []
    for stages, group in itertools.groupby((bar for bar in bars if bar.end > bar.start), key=lambda bar: bar.stages):
        own = list(group)
        stretch = Bar(stages, own[0].start, max(bar.end for bar in own))
        captions.append((stretch, sum(bar.end - bar.start for bar in own)))
    noun = "operator" if timeline.mode == "cpu" else "kernel"
    count = f"{len(bars)} {noun}s" if len(bars) > 1 else f"1 {noun}"
    note = f"{count}, no graph" if timeline.mode == "stream" else count
    return Lane(name, note, bars, total=total, captions=captions)


def draw_stages(result: LabelledResult) -> Figure | None:
    drawn = [lane_of_spans(run, run.time) for run in result.main_runs if run.time]
    if not drawn:
        return None
    axis = "µs. The stages need not add up to the block"
    return lanes.draw("Each stage, timed alone", result, axis, drawn)


def lane_of_spans(run: Run, block: Time) -> Lane:
    parts = [(stages_of(span.steps), span.time.median_us) for span in run.spans if span.time]
    bars = []
    end = 0.0
    for stages, time in parts or [(STAGES, block.median_us)]:
        bars.append(Bar(stages, end, end + time))
        end += time
    notes = [f"sum {figure(end)} µs"] if len(bars) > 1 else []
    if run.timing == "stream":
        notes.append("no graph")
    captions = [(bar, bar.end - bar.start) for bar in bars]
    return Lane(run.name, ", ".join(notes), bars, total=block.median_us, captions=captions, mark=block.median_us)
