"""Each variant's spans, timed alone and laid end to end, beside the time of its whole block."""

from matplotlib.figure import Figure

from gpt2block.core.family import STAGES, stages_of
from gpt2block.report.charts import lanes
from gpt2block.report.charts.lanes import Bar, Lane
from gpt2block.report.format import figure
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Run, Time


def draw(result: LabelledResult) -> Figure | None:
    drawn = [lane(run, run.time) for run in result.main_runs if run.time]
    if not drawn:
        return None
    axis = "µs. The stages need not add up to the block"
    return lanes.draw("Each stage, timed alone", result, axis, drawn)


def lane(run: Run, block: Time) -> Lane:
    parts = [(stages_of(span.steps), span.time.median_us) for span in run.spans if span.time]
    bars, end = [], 0.0
    for stages, time in parts or [(STAGES, block.median_us)]:
        bars.append(Bar(stages, end, end + time))
        end += time
    notes = [f"sum {figure(end)} µs"] * (len(bars) > 1) + ["no graph"] * (run.timing == "stream")
    captions = tuple((bar, bar.end - bar.start) for bar in bars)
    return Lane(run.name, ", ".join(notes), tuple(bars), block.median_us, captions, mark=block.median_us)
