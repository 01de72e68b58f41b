import itertools

from gpt2block.report.charts import canvas, timeline
from gpt2block.report.load import load


def result_of(save, synthetic, *kernels):
    (result,) = load([save("run", synthetic.run("a", 10, timeline=synthetic.timeline(*kernels)))])
    return result


def test_waiting_is_not_drawn_or_counted_as_work(save, synthetic):
    kernels = [("a", "qkv", 0, 10), ("b", "attention", 2, 20), ("c", "mlp", 4, 30), ("d", "mlp", 35, 40)]
    lane = timeline.lane_of_kernels("a", result_of(save, synthetic, *kernels).timelines["a"])
    drawn = [(bar.launched, bar.start, bar.end) for bar in lane.bars]
    assert drawn == [(None, 0, 10), (2, 10, 20), (4, 20, 30), (None, 35, 40)]
    assert [(stretch.stages, us) for stretch, us in lane.captions] == [
        (("qkv",), 10),
        (("attention",), 10),
        (("mlp",), 15),
    ]
    assert lane.total == 40
    assert [[bar.launched for bar in row] for row in timeline.tracks(lane.bars)] == [[2], [4]]


def test_waiting_for_the_previous_block_is_not_part_of_this_one(save, synthetic):
    traced = synthetic.timeline(("a", "qkv", 0, 10), ("b", "mlp", 10, 30))
    traced["kernels"][0]["own_us"] = 4
    (result,) = load([save("run", synthetic.run("a", 10, timeline=traced))])
    lane = timeline.lane_of_kernels("a", result.timelines["a"])
    assert ([(bar.start, bar.end) for bar in lane.bars], lane.total) == ([(0, 4), (4, 24)], 24)


def test_a_kernel_hidden_by_an_earlier_one_gets_no_caption(save, synthetic):
    lane = timeline.lane_of_kernels(
        "a", result_of(save, synthetic, ("a", "qkv", 0, 10), ("b", "mlp", 2, 8)).timelines["a"]
    )
    assert ([(stretch.stages, us) for stretch, us in lane.captions], lane.total) == ([(("qkv",), 10)], 10)


def test_a_short_candidate_comes_last_and_is_magnified(save, synthetic):
    def lanes_for(*times):
        traces = [synthetic.timeline(("a", "qkv", 0, 5), ("b", "mlp", 5, us)) for us in times]
        runs = [synthetic.run(f"run{us}", us, timeline=trace) for us, trace in zip(times, traces, strict=True)]
        with canvas.style():
            panels = timeline.draw_timeline(load([save(str(times), *runs)])[0]).axes
        return [[text.get_text() for text in axes.texts if "run" in text.get_text()] for axes in panels]

    assert lanes_for(10, 20, 100) == [["run100", "run20", "run10"], ["run10"]]
    assert lanes_for(100, 20) == [["run20", "run100"]]


def test_no_text_collides_when_stages_are_slivers(save, synthetic):
    slivers = [(stage, stage, start, start + 1) for start, stage in enumerate(["layernorm", "qkv", "attention", ""])]
    with canvas.style():
        figure = timeline.draw_timeline(result_of(save, synthetic, *slivers, ("last", "mlp", 4, 200)))
        boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert "196.0" in [text.get_text() for text in figure.axes[0].texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
