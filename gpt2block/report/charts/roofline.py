"""Every variant's block and the candidate's spans, under the card's two ceilings."""

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from gpt2block.core.family import stages_of
from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import INK, MARKERS, MUTED, SMALL, STAGE_COLOURS
from gpt2block.report.format import stage_name
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Rates

HEIGHT, KEY = 4.6, 3.0  # inches
GIGA_PER_TERA = 1000
MOST_BLOCKS = 8


def draw(result: LabelledResult) -> Figure | None:
    peak, candidate = result.device.peak, result.candidate
    # A LayerNorm has no GEMM, and so no place on a logarithmic axis.
    blocks = [
        (f"{run.name}: block", run.rates, "white") for run in result.main_runs if run.rates and plottable(run.rates)
    ]
    spans = [
        (f"{candidate.name}: {stage_name(stages)}", span.rates, STAGE_COLOURS[main_stage(stages)])
        for span in candidate.spans
        if span.rates and plottable(span.rates) and len(candidate.spans) > 1 and (stages := stages_of(span.steps))
    ]
    points = spans + blocks[:MOST_BLOCKS]
    if peak is None or not points:
        return None

    figure = canvas.titled("How close each part comes to the roofline", result.conditions, HEIGHT)
    axes = canvas.plot_area(figure, 0.9, KEY + 0.2, 0.65)
    intensities = [GIGA_PER_TERA * rates.tflops / rates.gb_per_s for _, rates, _ in points]
    speeds = [rates.tflops for _, rates, _ in points]
    ridge = GIGA_PER_TERA * peak.tflops / peak.gb_per_s
    low, high = min(*intensities, ridge) / 3, max(*intensities, ridge) * 2.5
    roof = [low, ridge, high], [peak.tflops * low / ridge, peak.tflops, peak.tflops]
    floor = min(*speeds, roof[1][0]) / 1.6
    axes.set(xscale="log", yscale="log", xlim=(low, high), ylim=(floor, max(*speeds, peak.tflops) * 1.5))
    axes.set(xlabel="FLOPs per byte", ylabel="TFLOP/s")
    axes.fill_between(*roof, floor, color=canvas.TINT, linewidth=0)
    axes.plot(*roof, color=INK, linewidth=1.5)
    ceilings = f"{peak.gb_per_s:,g} GB/s, {peak.tflops:,g} TFLOP/s"
    axes.annotate(ceilings, (high, peak.tflops), (-4, 5), textcoords="offset points", ha="right", size=SMALL, c=MUTED)
    for axis in (axes.xaxis, axes.yaxis):
        start, end = axis.get_view_interval()
        canvas.log_ticks(axis, end / start)
    axes.grid()

    entries: dict[str, Artist] = {}
    for index, ((name, rates, colour), intensity) in enumerate(zip(points, intensities, strict=True)):
        marker = MARKERS[index % len(MARKERS)]
        (dot,) = axes.plot(intensity, rates.tflops, marker, markersize=8, color=colour, markeredgecolor=INK, mew=0.9)
        share = f", {rates.roofline_share:.0%}" if rates.roofline_share else ""
        entries[canvas.wrapped(name, 30, 2) + share] = dot
    left, top = canvas.WIDTH - KEY, HEIGHT - canvas.HEADER
    figure.text(left, top, "Share of the roof above it", size=9, c=MUTED, va="top", transform=figure.dpi_scale_trans)
    canvas.legend(figure, entries, left, top - 0.25, 1)
    return figure


def plottable(rates: Rates) -> bool:
    return rates.tflops > 0 and rates.gb_per_s > 0


def main_stage(stages: tuple[str, ...]) -> str:
    return next((stage for stage in stages if stage != "layernorm"), "layernorm")
