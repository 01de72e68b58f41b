"""The inside of a megakernel: a lane for each SM, and a bar for each tile."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gpt2block.report.charts import canvas
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Tile

HEIGHT, LEFT, BOTTOM = 8.0, 0.75, 0.95  # inches
LANE = 0.85  # of the distance between two
WAITING, FIRST_LAYER = "#DDE2E8", "#009E73"


def draw(result: LabelledResult) -> Figure | None:
    if not (run := next((run for run in result.runs if run.tiles), None)) or not run.tiles:
        return None
    figure = canvas.titled(f"The tiles of {run.name}, SM by SM", result.conditions, HEIGHT)
    axes = canvas.plot_area(figure, LEFT, canvas.MARGIN, BOTTOM)
    workers = max(tile.worker for tile in run.tiles) + 1

    def bar(tile: Tile, start: float, end: float) -> Sequence[tuple[float, float]]:
        top, bottom = (tile.sm + LANE * worker / workers for worker in (tile.worker, tile.worker + 1))
        return (start, top), (end, top), (end, bottom), (start, bottom)

    waits = [bar(tile, tile.asked_us, tile.started_us) for tile in run.tiles]
    works = [bar(tile, tile.started_us, tile.ended_us) for tile in run.tiles]
    axes.add_collection(PolyCollection(waits, facecolors=WAITING, linewidths=0))
    axes.add_collection(PolyCollection(works, facecolors=[colour(tile.stages) for tile in run.tiles], linewidths=0))
    axes.set(xlim=(0, max(tile.ended_us for tile in run.tiles)), ylim=(max(tile.sm for tile in run.tiles) + 1, 0))
    axes.set(xlabel="µs since the block before ended", ylabel="SM")
    entries: dict[str, Artist] = {"+".join(tile.stages): Patch(color=colour(tile.stages)) for tile in run.tiles}
    entries["waiting for operands"] = Patch(color=WAITING)
    canvas.legend(figure, entries, LEFT, 0.35, len(entries))
    return figure


def colour(stages: tuple[str, ...]) -> str:
    """The MLP's two layers are told apart."""
    return FIRST_LAYER if stages == ("layernorm", "mlp") else canvas.STAGE_COLOURS.get(stages[-1], canvas.UNSTAGED)
