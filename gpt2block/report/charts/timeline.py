"""Where a block's time goes, as a lane of bars for each variant: its kernels as traced, or its spans timed alone."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Polygon

from gpt2block.core.family import STAGES, stages_of
from gpt2block.report import format
from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import INK, MARGIN, MUTED, NORMAL, SMALL, STAGE_COLOURS, TINY, UNSTAGED, WIDTH
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Run, Time, Timeline

# Inches. The vertical axis counts them downwards.
LABELS, BAR, BELOW, TRACK = 0.36, 0.40, 0.18, 0.065
AXIS, KEY, TOTALS, CLEARANCE = 0.65, 0.4, 0.95, 0.06
THINNEST = 0.04  # a narrower bar gets no seam, which would hide it
NAMED = 0.7  # a bar this wide shows the start of a name that does not fit
SHORT_LANE = 0.5  # of the longest
NORM_BAND = 0.3  # of the height of another stage's band
NAME_COLUMNS, NAME_LINES, BOLD = 22, 3, 1.15
SHORT = {"layernorm": "ln", "attention": "attn"}
DASHES = (0, (2, 1))
DARK = ("attention", "mlp")  # white text reads better on these
EARLY = "launched early: waits for, or overlaps, the kernel ahead"
SOURCES = {"nsys": "Nsight Systems", "torch": "PyTorch's profiler"}
EARLY_US = 0.05  # a shorter overlap is the timer's rounding


@dataclass(frozen=True)
class Bar:
    stages: tuple[str, ...]
    start: float
    end: float
    launched: float | None = None  # if that was before `start`
    name: str = ""


@dataclass(frozen=True)
class Lane:
    name: str
    note: str
    bars: Sequence[Bar]
    total: float  # written at the lane's end
    captions: Sequence[tuple[Bar, float]]  # a stretch of the lane, and the time to write above it
    mark: float | None = None

    @property
    def end(self) -> float:
        return max(self.mark or 0, *(bar.end for bar in self.bars))

    @property
    def height(self) -> float:
        return LABELS + BAR + TRACK * len(tracks(self.bars)) + BELOW

    @property
    def label(self) -> str:
        return canvas.wrapped(self.name, NAME_COLUMNS, NAME_LINES)


def draw_lanes(title: str, result: LabelledResult, axis: str, lanes: Sequence[Lane]) -> Figure:
    """The candidate comes last. If its lane is short, its detail moves to a magnified copy on an axis of its own."""
    lanes = sorted(lanes, key=lambda lane: (lane.name == result.candidate.name, -lane.total))
    last = lanes[-1]
    magnified = None
    if last.end < SHORT_LANE * lanes[0].end and len(last.bars) > 1:
        magnified = replace(last, note="magnified")
        lanes[-1] = replace(last, captions=(), bars=[Bar(bar.stages, bar.start, bar.end) for bar in last.bars])
    everyone = [*lanes, magnified] if magnified else lanes
    widest = max(max(BOLD * canvas.inches(lane.label, NORMAL), canvas.inches(lane.note, SMALL)) for lane in everyone)
    left = MARGIN + widest + 0.2
    bottom = KEY + AXIS + (magnified.height + AXIS if magnified else 0)
    figure = canvas.titled(title, result.conditions, canvas.HEADER + sum(lane.height for lane in lanes) + bottom)
    scale = draw_panel(figure, lanes, left, bottom, axis)
    if magnified:
        zoom = draw_panel(figure, [magnified], left, KEY + AXIS, "µs, on a larger scale")
        near, far = left + scale * magnified.end, left + zoom * magnified.end
        top, foot = bottom + BELOW, KEY + AXIS
        corners = [(left, top), (near, top), (near, bottom), (far, bottom - AXIS), (far, foot), (left, foot)]
        figure.add_artist(Polygon(corners, color=canvas.TINT, zorder=-1, transform=figure.dpi_scale_trans))
    entries = key(everyone)
    canvas.legend(figure, entries, MARGIN, KEY - 0.04, len(entries))
    return figure


def key(lanes: Sequence[Lane]) -> dict[str, Artist]:
    entries: dict[str, Artist] = {stage: Patch(color=colour) for stage, colour in STAGE_COLOURS.items()}
    if any("" in bands(bar.stages) for lane in lanes for bar in lane.bars):
        entries[format.stage_name(())] = Patch(color=UNSTAGED)
    if any(tracks(lane.bars) for lane in lanes):
        entries[EARLY] = Line2D([], [], color=MUTED, linewidth=1, linestyle=DASHES)
    if any(lane.mark for lane in lanes):
        entries["the whole block"] = Line2D([], [], color=INK, marker="|", markersize=11, mew=2, linestyle="")
    return entries


def draw_panel(figure: Figure, lanes: Sequence[Lane], left: float, bottom: float, axis: str) -> float:
    """Gives its scale, in inches per microsecond."""
    longest, height = max(lane.end for lane in lanes) or 1, sum(lane.height for lane in lanes)
    scale = (WIDTH - left - MARGIN - TOTALS) / longest
    axes = canvas.plot_area(figure, left, MARGIN, bottom, figure.get_figheight() - bottom - height)
    axes.set(xlim=(0, longest + TOTALS / scale), ylim=(height, 0), yticks=[], facecolor="none")
    axes.set_xlabel(axis, loc="right", size=9)
    axes.xaxis.set_major_formatter(canvas.TICK)
    axes.spines["left"].set_visible(False)
    edge = (MARGIN - left) / scale
    top = LABELS
    for lane in lanes:
        middle = top + BAR / 2
        axes.text(edge, middle + 0.02, lane.label, weight="bold", va="bottom")
        axes.text(edge, middle + 0.06, lane.note, size=SMALL, color=MUTED, va="top")
        total = f"{format.figure(lane.total)} µs"
        axes.text(lane.end + 0.1 / scale, middle, total, weight="bold", va="center_baseline")
        if lane.mark:
            axes.plot([lane.mark] * 2, [top - 0.01, top + BAR + 0.05], color=INK, linewidth=2, zorder=3)
        draw_bars(axes, lane.bars, top, scale)
        draw_waits(axes, tracks(lane.bars), top + BAR)
        draw_captions(axes, lane.captions, top, scale)
        top += lane.height
    return scale


def bands(stages: Sequence[str]) -> dict[str, float]:
    """A bar that covers several stages is striped along its length, since nothing says when each one runs."""
    weights = {stage: NORM_BAND if stage == "layernorm" else 1.0 for stage in STAGES if stage in stages} or {"": 1.0}
    return {stage: weight / sum(weights.values()) for stage, weight in weights.items()}


def draw_bars(axes: Axes, bars: Sequence[Bar], top: float, scale: float) -> None:
    for bar in bars:
        extent = [(bar.start, bar.end - bar.start)]
        level = top
        for stage, share in bands(bar.stages).items():
            axes.broken_barh(extent, (level, share * BAR), facecolor=STAGE_COLOURS.get(stage, UNSTAGED), linewidth=0)
            level += share * BAR
        draw_name(axes, bar, top, scale)
    seams = [bar.start for bar in bars[1:] if (bar.end - bar.start) * scale > THINNEST]
    axes.vlines(seams, top, top + BAR, color="white", linewidth=0.9)


def draw_name(axes: Axes, bar: Bar, top: float, scale: float) -> None:
    """In the bar's lowest band, if that is high enough."""
    stage, share = list(bands(bar.stages).items())[-1]
    room = (bar.end - bar.start) * scale - CLEARANCE
    name = canvas.printable(bar.name)
    if name and share > 1 / 3 and (room > NAMED or canvas.inches(name, TINY) < room):
        x, y = (bar.start + bar.end) / 2, top + BAR * (1 - share / 2)
        colour = "white" if stage in DARK else INK
        axes.text(x, y, canvas.fitted(name, room, TINY), size=TINY, color=colour, ha="center", va="center_baseline")


def tracks(bars: Sequence[Bar]) -> list[list[Bar]]:
    """Puts the bars that were launched early into rows in which their waits do not overlap."""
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
            axes.plot(*path, color=MUTED, linewidth=0.8, linestyle=DASHES, marker="o", markersize=2, markevery=[0])


def draw_captions(axes: Axes, captions: Sequence[tuple[Bar, float]], top: float, scale: float) -> None:
    """The longest stretches choose first. A caption may overhang its stretch, but never another caption."""
    taken: list[tuple[float, float]] = []
    for stretch, time in sorted(captions, key=lambda caption: caption[0].start - caption[0].end):
        centre, room = (stretch.start + stretch.end) / 2 * scale, (stretch.end - stretch.start) * scale
        name = canvas.printable(format.stage_name(stretch.stages))
        number = format.figure(time)
        if canvas.inches(name, SMALL) + CLEARANCE > room:
            name = "+".join(SHORT.get(stage, stage) for stage in name.split("+"))
        half = (canvas.inches(f"{name}\n{number}", SMALL) + CLEARANCE) / 2
        if all(centre + half <= start or end <= centre - half for start, end in taken):
            taken.append((centre - half, centre + half))
            axes.text(centre / scale, top - 0.2, name, size=SMALL, color=MUTED, ha="center")
            axes.text(centre / scale, top - 0.055, number, size=SMALL, ha="center")


def draw_timeline(result: LabelledResult) -> Figure | None:
    if not result.timelines:
        return None
    drawn = [lane_of_kernels(name, timeline) for name, timeline in result.timelines.items()]
    sources = " and ".join(dict.fromkeys(SOURCES[timeline.source] for timeline in result.timelines.values()))
    axis = f"µs into the block, traced by {sources}"
    return draw_lanes("Where one GPT-2 block spends its time", result, axis, drawn)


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
    return draw_lanes("Each stage, timed alone", result, axis, drawn)


def lane_of_spans(run: Run, block: Time) -> Lane:
    parts = [(stages_of(span.steps), span.time.median_us) for span in run.spans if span.time]
    bars = []
    end = 0.0
    for stages, time in parts or [(STAGES, block.median_us)]:
        bars.append(Bar(stages, end, end + time))
        end += time
    notes = [f"sum {format.figure(end)} µs"] if len(bars) > 1 else []
    if run.timing == "stream":
        notes.append("no graph")
    captions = [(bar, bar.end - bar.start) for bar in bars]
    return Lane(run.name, ", ".join(notes), bars, total=block.median_us, captions=captions, mark=block.median_us)
