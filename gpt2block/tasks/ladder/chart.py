"""A bar for each rung's speed, with lines for the library and the roofline, in a panel for each stage."""

from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpt2block.report import format
from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import HEADER, INK, LINE_COLOURS, MARGIN, MUTED, SMALL, STAGE_COLOURS, WIDTH
from gpt2block.report.page import saved
from gpt2block.report.terminal.table import heading
from gpt2block.tasks.ladder.table import LadderResult, Panel, percent

NAME = "ladder"
ROW, NAMES, GAP, HEADING, FOOTER = 0.5, 1.7, 0.3, 0.3, 0.95  # inches
CAPTION_ROOM = 0.75  # inches, right of the longest bar
BLOCK_COLOUR = LINE_COLOURS[2]


def write(measured: LadderResult, folder: Path) -> list[Path]:
    """As SVG and PNG, unless no rung has a time. Gives the SVG's path."""
    if not any(rung.time for panel in measured.panels for rung in panel.rungs):
        return []
    with canvas.style():
        saved(draw(measured), folder, NAME)
    return [folder / f"{NAME}.svg"]


def draw(measured: LadderResult) -> Figure:
    panels = measured.panels
    steps = measured.ladder.steps
    conditions = heading(measured.result).plain.replace("\n", ", ")
    height = HEADER + HEADING + len(steps) * ROW + FOOTER
    figure = canvas.titled(f"{measured.ladder.title}, rung by rung", conditions, height)
    width = (WIDTH - 2 * MARGIN - NAMES - (len(panels) - 1) * GAP) / len(panels)
    bars = [panel.rate(rung.time.median_us) for panel in panels for rung in panel.rungs if rung.time]
    lines = [panel.rate(us) for panel in panels for us in references(panel).values()]
    reach = max([max(bars) * width / (width - CAPTION_ROOM), *(1.03 * rate for rate in lines)])
    entries: dict[str, Artist] = {}
    for index, panel in enumerate(panels):
        left = MARGIN + NAMES + index * (width + GAP)
        axes = canvas.plot_area(figure, left, WIDTH - left - width, FOOTER, HEADER + HEADING)
        axes.set(xlim=(0, reach), ylim=(len(steps) - 0.5, -0.5), yticks=[])
        entries |= draw_panel(axes, panel)
    for row, step in enumerate(steps):
        middle = FOOTER + (len(steps) - row - 0.5) * ROW
        figure.text(MARGIN, middle + 0.02, step.name, transform=figure.dpi_scale_trans)
        figure.text(MARGIN, middle - 0.14, step.idea, size=SMALL, color=MUTED, transform=figure.dpi_scale_trans)
    if entries:
        canvas.legend(figure, entries, MARGIN + NAMES, 0.35, len(entries))
    return figure


def references(panel: Panel) -> dict[str, float]:
    """The times to compare with, by their entries in the legend."""
    library = panel.library.time and panel.library.time.median_us
    times = {f"{panel.library.name}, which is 100%": library, "roofline": panel.roofline_us}
    return {name: us for name, us in times.items() if us}


def draw_panel(axes: Axes, panel: Panel) -> dict[str, Artist]:
    axes.set_title(panel.title, loc="left", size=canvas.NORMAL)
    axes.set_xlabel(panel.unit)
    axes.xaxis.set_major_formatter(canvas.TICK)
    axes.locator_params(axis="x", nbins=5)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # a caption can lie across a line
    for row, rung in enumerate(panel.rungs):
        caption = "not timed" if rung.verdict == "pass" else str(rung.verdict)
        ends = [0.0]
        if time := rung.time:
            ends = [panel.rate(us) for us in time.interval_us]
            axes.barh(row, panel.rate(time.median_us), 0.6, color=STAGE_COLOURS.get(panel.title, BLOCK_COLOUR))
            axes.plot(ends, [row, row], color=INK, linewidth=1, marker="|", markersize=7)
            caption = f"{format.figure(time.median_us)} µs\n{percent(panel.of_library(time))}".strip()
        tip = max(ends), row
        axes.annotate(caption, tip, (6, 0), textcoords="offset points", va="center", size=SMALL, bbox=backing)
    return {
        name: axes.axvline(panel.rate(us), color=INK, linewidth=1, linestyle=":" if name == "roofline" else "--")
        for name, us in references(panel).items()
    }
