"""The time that each swap saves the whole block: alone on the left, and on top of the earlier ones on the right."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpt2block.report import format
from gpt2block.report.charts import canvas
from gpt2block.report.charts.canvas import INK, MARGIN, MUTED, SMALL, STAGE_COLOURS, UNSTAGED, WIDTH
from gpt2block.report.compare import Swap, swaps_of
from gpt2block.report.load import LabelledResult

ROW, NAMES, HEADING, FOOTER = 0.45, 0.95, 0.3, 0.65  # inches
CAPTION_ROOM = 0.55  # of the bars' range


def draw(result: LabelledResult) -> Figure | None:
    swaps = swaps_of(result)
    ends = [end for swap in swaps if swap.gain for end in swap.gain.saved_interval_us]
    if result.ablation is None or not ends:
        return None
    base = canvas.fitted(result.ablation.base, 2, canvas.NORMAL)
    headings = {"alone": f"Swapped alone into {base}", "cumulative": "On top of the swaps above"}
    panels = {heading: [swap for swap in swaps if swap.series == series] for series, heading in headings.items()}
    rows = max(map(len, panels.values()))
    height = canvas.HEADER + HEADING + rows * ROW + FOOTER
    figure = canvas.titled("What each swap buys the block", result.conditions, height)
    low, high = min(0, *ends), max(0, *ends)
    reach = (high - low) or 1
    for index, (heading, own) in enumerate(panels.items()):
        if own:
            left, right = MARGIN + NAMES + index * WIDTH / 2, MARGIN + (1 - index) * WIDTH / 2
            axes = canvas.plot_area(figure, left, right, FOOTER, canvas.HEADER + HEADING)
            axes.set(xlim=(low - 0.02 * reach, high + CAPTION_ROOM * reach), ylim=(rows - 0.5, -0.5))
            axes.set_title(heading, loc="left", size=canvas.NORMAL)
            draw_panel(axes, own)
    return figure


def draw_panel(axes: Axes, swaps: Sequence[Swap]) -> None:
    axes.set_yticks(range(len(swaps)), [canvas.fitted(swap.stage, NAMES, 9) for swap in swaps], color=INK)
    axes.set_xlabel("µs saved per block, with its interval")
    axes.xaxis.set_major_formatter(canvas.TICK)
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    for row, swap in enumerate(swaps):
        if gain := swap.gain:
            axes.barh(row, gain.saved_us, 0.6, color=STAGE_COLOURS.get(swap.stage, UNSTAGED))
            axes.plot(gain.saved_interval_us, [row, row], color=INK, linewidth=1, marker="|", markersize=7)
        caption = f"{format.figure(gain.saved_us)} µs\n{swap.outcome}" if gain else swap.outcome
        end = max(0, gain.saved_interval_us[1]) if gain else 0
        axes.annotate(caption, (end, row), (6, 0), textcoords="offset points", va="center", size=SMALL)
