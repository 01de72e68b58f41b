"""Time and throughput over the key that a sweep varies, one curve per variant."""

import math

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import LINE_COLOURS, MARGIN, MARKERS, WIDTH
from gpt2block.report.compare import Scaling, numeric
from gpt2block.report.format import spelled
from gpt2block.results.run import Rates

PLOT, AXIS, LEFT, KEY_ROW = 3.0, 0.75, 1.0, 0.22  # inches
WIDE = 8  # values that span this ratio get a logarithmic axis
MOST_TICKS = 8


def draw(scaling: Scaling) -> Figure:
    names = [canvas.fitted(name, WIDTH - 4 * MARGIN, 9) for name in scaling.curves]
    columns = max(1, int((WIDTH - 2 * MARGIN) / (max(canvas.inches(name, 9) for name in names) + 0.5)))
    key = KEY_ROW * math.ceil(len(names) / columns) + 0.1
    figure = canvas.titled(f"The block over {scaling.key}", scaling.conditions, canvas.HEADER + PLOT + AXIS + key)
    times = canvas.plot_area(figure, LEFT, WIDTH / 2 + MARGIN / 2, AXIS + key)
    rates = canvas.plot_area(figure, WIDTH / 2 + LEFT - MARGIN / 2, MARGIN, AXIS + key)

    ordered = numeric(scaling.values)
    places = {spelled(value): value if ordered else index for index, value in enumerate(scaling.values)}
    entries: dict[str, Artist] = {}
    for index, (name, curve) in enumerate(zip(names, scaling.curves.values(), strict=True)):
        colour, marker = LINE_COLOURS[index % len(LINE_COLOURS)], MARKERS[index % len(MARKERS)]
        line = "-" if ordered else ""  # nothing lies between two names
        runs = [(place, curve.get(value)) for value, place in places.items()]
        medians = [run.time.median_us if run and run.time else math.nan for _, run in runs]  # NaN breaks the line
        speeds = [throughput(run.rates, scaling) if run and run.rates else math.nan for _, run in runs]
        for axes, values in ((times, medians), (rates, speeds)):
            (entries[name],) = axes.plot(list(places.values()), values, color=colour, marker=marker, ms=5, ls=line)
        for place, run in runs:
            if run and run.time:
                times.plot([place, place], run.time.interval_us, color=colour, linewidth=1)

    times.set_ylabel("µs per block, with its 95% interval")
    rates.set_ylabel("% of the peak bandwidth" if scaling.gb_per_s else "TFLOP/s")
    found = [run.time.median_us for curve in scaling.curves.values() for run in curve.values() if run.time]
    if max(found) >= WIDE * min(found):
        times.set_yscale("log")
        canvas.log_ticks(times.yaxis, max(found) / min(found))
    else:
        times.set_ylim(0, 1.05 * times.get_ylim()[1])
    rates.set_ylim(0, 1.05 * rates.get_ylim()[1])
    for axes in (times, rates):
        finish(axes, scaling, places)
    canvas.legend(figure, entries, MARGIN, key, columns)
    return figure


def throughput(rates: Rates, scaling: Scaling) -> float:
    return 100 * rates.gb_per_s / scaling.gb_per_s if scaling.gb_per_s else rates.tflops


def finish(axes: Axes, scaling: Scaling, places: dict[str, float]) -> None:
    values = scaling.values
    if not numeric(values):
        axes.set_xlim(-0.5, len(values) - 0.5)
    elif 0 < WIDE * values[0] <= values[-1]:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
    ticks = list(places)[:: math.ceil(len(places) / MOST_TICKS) if numeric(values) else 1]
    room = (WIDTH / 2 - LEFT) / len(ticks)
    axes.set_xticks([places[tick] for tick in ticks], [canvas.fitted(tick, room, 9) for tick in ticks])
    axes.set_xlabel(canvas.printable(scaling.key))
    axes.yaxis.set_major_formatter(canvas.TICK)
    axes.grid()
