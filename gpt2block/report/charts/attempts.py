"""Time against attempt, with the baselines that were timed beside each."""

import itertools
import math

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import INK, LINE_COLOURS, MARGIN, WIDTH
from gpt2block.report.format import figure as rounded
from gpt2block.report.series import Series

PLOT, AXIS, LEFT, KEY_ROW = 3.0, 0.65, 1.0, 0.22  # inches
COLUMNS = 4
WIDE = 8  # times that span this ratio get a logarithmic axis
OURS, UNTIMED, *THEIRS = LINE_COLOURS[:-1]


def draw(series: Series) -> Figure | None:
    if not (best := series.best):
        return None
    times, numbers = series.times, list(series.attempts)
    baselines: dict[str, dict[int, float]] = {}
    for number, result in series.attempts.items():
        for run in result.runs[1:]:
            if run.median_us:
                baselines.setdefault(run.name, {})[number] = run.median_us
    baselines = dict(itertools.islice(baselines.items(), len(THEIRS)))
    untimed = [number for number in numbers if number not in times]
    key = KEY_ROW * math.ceil((2 + len(baselines) + bool(untimed)) / COLUMNS) + 0.1
    figure = canvas.titled("The block over its attempts", series.conditions, canvas.HEADER + PLOT + AXIS + key)
    axes = canvas.plot_area(figure, LEFT, MARGIN, AXIS + key)

    entries: dict[str, Artist] = {}
    (entries["each attempt"],) = axes.plot(list(times), list(times.values()), color=OURS, marker="o", ms=4, zorder=3)
    for number in times:
        if time := series.attempts[number].candidate.time:
            axes.plot([number, number], time.interval_us, color=OURS, linewidth=1)
    fastest = f"best: {best}, {rounded(times[best])} µs"
    (entries[fastest],) = axes.plot(best, times[best], "o", color=INK, ms=11, markerfacecolor="none")
    if untimed:
        along_the_axis = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        (entries["no time"],) = axes.plot(untimed, [0.03] * len(untimed), "x", color=UNTIMED, **along_the_axis)  # type: ignore[arg-type]
    for colour, (name, curve) in zip(THEIRS, baselines.items(), strict=False):
        label = canvas.fitted(name, (WIDTH - 2 * MARGIN) / COLUMNS - 0.6, 9)
        (entries[label],) = axes.plot(list(curve), list(curve.values()), ".--", color=colour, linewidth=1)

    found = [*times.values(), *(time for curve in baselines.values() for time in curve.values())]
    if max(found) >= WIDE * min(found):
        axes.set_yscale("log")
        axes.set_ylim(bottom=min(found) / 1.5)
        canvas.log_ticks(axes.yaxis, max(found) / min(found))
    else:
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.set_xlim(numbers[0] - 0.5, numbers[-1] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(canvas.TICK)
    axes.set_xlabel("attempt")
    axes.set_ylabel("µs per block, with its 95% interval")
    axes.grid()
    canvas.legend(figure, entries, MARGIN, key, COLUMNS)
    return figure
