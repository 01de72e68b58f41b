"""Contenders one above the other on one time axis, each a lane of bars coloured by stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from gpt2block.contract import STAGES
from gpt2block.report import words
from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import INK, MARGIN, MUTED, NORMAL, SMALL, STAGE_COLOURS, UNSTAGED, WIDTH

# Inches. The vertical axis counts them downwards.
LABELS, BAR, BELOW, TRACK = 0.36, 0.40, 0.18, 0.065
FOOTER, TOTALS, CLEARANCE = 1.05, 0.95, 0.06
THINNEST = 0.04  # a narrower bar gets no outline, which would hide it
NORM_BAND = 0.3  # of the height of another stage's band
NAME_COLUMNS, NAME_LINES, BOLD = 22, 3, 1.15
SHORT = {"layernorm": "ln", "attention": "attn"}
EARLY = "launched early: waits for, or overlaps, the kernel ahead"


@dataclass(frozen=True)
class Bar:
    stages: tuple[str, ...]
    start: float
    end: float
    launched: float | None = None  # if that was before `start`


@dataclass(frozen=True)
class Lane:
    name: str
    note: str
    bars: tuple[Bar, ...]
    total: float  # written at the lane's end
    captions: tuple[tuple[Bar, float], ...]  # a stretch of the lane, and the time to write above it
    mark: float | None = None


def draw(title: str, subtitle: str, axis: str, lanes: Sequence[Lane], key: Mapping[str, Artist]) -> Figure:
    """`key` adds to the legend."""
    names = [canvas.wrapped(lane.name, NAME_COLUMNS, NAME_LINES) for lane in lanes]
    widths = [BOLD * canvas.inches(name, NORMAL) for name in names] + [canvas.inches(x.note, SMALL) for x in lanes]
    left = MARGIN + max(widths) + 0.2
    waits = [tracks(lane.bars) for lane in lanes]
    heights = [LABELS + BAR + TRACK * len(rows) + BELOW for rows in waits]
    longest = max(max(lane.mark or 0, *(bar.end for bar in lane.bars)) for lane in lanes) or 1
    scale = (WIDTH - left - MARGIN - TOTALS) / longest  # inches per microsecond

    figure = canvas.titled(title, subtitle, canvas.HEADER + sum(heights) + FOOTER)
    axes = canvas.plot_area(figure, left, MARGIN, FOOTER)
    axes.set(xlim=(0, longest + TOTALS / scale), ylim=(sum(heights), 0), yticks=[], xlabel=axis)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    for index, (lane, name, rows) in enumerate(zip(lanes, names, waits, strict=True)):
        top = sum(heights[:index]) + LABELS
        middle, edge = top + BAR / 2, (MARGIN - left) / scale
        axes.text(edge, middle + 0.02, name, weight="bold", va="bottom")
        axes.text(edge, middle + 0.06, lane.note, size=SMALL, color=MUTED, va="top")
        end = max(lane.mark or 0, *(bar.end for bar in lane.bars))
        axes.text(end + 0.1 / scale, middle, f"{words.figure(lane.total)} µs", weight="bold", va="center_baseline")
        if lane.mark:
            axes.plot([lane.mark] * 2, [top - 0.03, top + BAR + 0.06], color=INK, linewidth=2, zorder=3)
        draw_bars(axes, lane.bars, top, scale)
        draw_waits(axes, rows, top + BAR)
        draw_captions(axes, lane.captions, top, scale)

    entries: dict[str, Artist] = {stage: Patch(color=colour) for stage, colour in STAGE_COLOURS.items()}
    if any(not bands(bar.stages).keys() & set(STAGES) for lane in lanes for bar in lane.bars):
        entries[words.stage_name(())] = Patch(color=UNSTAGED)
    if any(waits):
        entries[EARLY] = Line2D([0, 1], [0, 0], color=MUTED, linewidth=1, linestyle=(0, (2, 1)))
    entries |= key
    canvas.legend(figure, entries, MARGIN, 0.36, len(entries))
    return figure


def bands(stages: Sequence[str]) -> dict[str, float]:
    """A bar that covers several stages is striped along its length, since nothing says when each one runs."""
    weights = {stage: NORM_BAND if stage == "layernorm" else 1.0 for stage in STAGES if stage in stages} or {"": 1.0}
    return {stage: weight / sum(weights.values()) for stage, weight in weights.items()}


def draw_bars(axes: Axes, bars: Sequence[Bar], top: float, scale: float) -> None:
    for bar in bars:
        extent, level = [(bar.start, bar.end - bar.start)], top
        for stage, share in bands(bar.stages).items():
            axes.broken_barh(extent, (level, share * BAR), facecolor=STAGE_COLOURS.get(stage, UNSTAGED), linewidth=0)
            level += share * BAR
    seams = [bar.start for bar in bars[1:] if (bar.end - bar.start) * scale > THINNEST]
    axes.vlines(seams, top, top + BAR, color="white", linewidth=0.9)


def tracks(bars: Sequence[Bar]) -> list[list[Bar]]:
    """Deals the bars that were launched early into rows in which their waits do not overlap."""
    rows: list[list[Bar]] = []
    for bar in bars:
        if bar.launched is not None:
            if free := next((row for row in rows if row[-1].start <= bar.launched), None):
                free.append(bar)
            else:
                rows.append([bar])
    return rows


def draw_waits(axes: Axes, rows: Sequence[Sequence[Bar]], bottom: float) -> None:
    """A thin line under the lane, from the launch to the bar that it turns into. It has no area, as it is no work."""
    for depth, row in enumerate(rows, 1):
        level = bottom + depth * TRACK
        for bar in row:
            path = [bar.launched or 0, bar.start, bar.start], [level, level, bottom]
            axes.plot(*path, color=MUTED, linewidth=0.8, linestyle=(0, (2, 1)), marker="o", markersize=2, markevery=[0])


def draw_captions(axes: Axes, captions: Sequence[tuple[Bar, float]], top: float, scale: float) -> None:
    """The longest stretches choose first. A caption may overhang its stretch, but never another caption."""
    taken: list[tuple[float, float]] = []
    for stretch, time in sorted(captions, key=lambda caption: caption[0].start - caption[0].end):
        centre, room = (stretch.start + stretch.end) / 2 * scale, (stretch.end - stretch.start) * scale
        full, number = words.stage_name(stretch.stages), words.figure(time)
        name = canvas.printable(full)
        if canvas.inches(name, SMALL) + CLEARANCE > room:
            name = "+".join(SHORT.get(stage, stage) for stage in name.split("+"))
        half = (canvas.inches(f"{name}\n{number}", SMALL) + CLEARANCE) / 2
        if all(centre + half <= start or end <= centre - half for start, end in taken):
            taken.append((centre - half, centre + half))
            axes.text(centre / scale, top - 0.2, name, size=SMALL, color=MUTED, ha="center")
            axes.text(centre / scale, top - 0.055, number, size=SMALL, ha="center")
