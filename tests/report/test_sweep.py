from gpt2block.report.charts.scaling import draw
from gpt2block.report.compare import scalings
from gpt2block.report.load import load


def curves(scaling):
    return {name: {at: run.time.median_us for at, run in curve.items()} for name, curve in scaling.curves.items()}


def test_a_curve_for_each_variant_without_its_wrong_runs(save, synthetic):
    runs = [
        save(str(seq), synthetic.run("a", seq, verdict=verdict), synthetic.run("b", 2 * seq), case={"seq": seq})
        for seq, verdict in ((128, "pass"), (32, "pass"), (64, "fail"))
    ]
    (scaling,) = scalings(load(runs))
    assert (scaling.key, scaling.values) == ("seq", (32, 64, 128))
    assert curves(scaling) == {"a": {"32": 32, "128": 128}, "b": {"32": 64, "64": 128, "128": 256}}


def test_a_second_key_or_card_gives_a_chart_for_each_value(save, synthetic):
    runs = [
        save(f"{card}{batch}-{seq}", synthetic.run("a", 10), case={"batch": batch, "seq": seq}, card=card)
        for card, batch in (("One", 1), ("One", 8), ("Two", 8))
        for seq in (32, 64, 128)
    ]
    found = [(one.key, one.conditions.split()[0], one.conditions.split()[-1]) for one in scalings(load(runs))]
    assert found == [("seq", "batch=1", "One"), ("seq", "batch=8", "One"), ("seq", "batch=8", "Two")]


def test_keys_that_follow_the_swept_one_do_not_split_the_curve(save, synthetic):
    widths = [save(str(width), synthetic.run("a", 10), width=width) for width in (128, 256)]
    types = [save(dtype, synthetic.run("a", 10), case={"dtype": dtype, "matmul": dtype}) for dtype in ("bf16", "fp16")]
    assert [one.key for runs in (widths, types) for one in scalings(load(runs))] == ["width", "dtype"]


def test_a_swept_tunable_is_one_curve_though_it_renames_the_candidate(save, synthetic):
    runs = [
        save(str(tile), synthetic.run(f"a mlp.tile={tile}", tile, params={"mlp": {"tile": tile}})) for tile in (64, 128)
    ]
    (scaling,) = scalings(load(runs))
    assert curves(scaling) == {"a params.mlp.tile=…": {"64": 64, "128": 128}}


def test_a_stage_that_is_not_swapped_takes_the_value_of_impl(save, synthetic):
    runs = [save("0", synthetic.run("a", 10)), save("1", synthetic.run("a mlp=b", 20, swaps={"mlp": "b"}))]
    assert [curves(one) for one in scalings(load(runs))] == [{"a mlp=…": {"a": 10, "b": 20}}]


def test_repeats_of_one_run_are_no_sweep(save, synthetic):
    assert scalings(load([save(name, synthetic.run("a", 10)) for name in "ab"])) == []


def test_one_token_a_row_is_drawn_against_the_bandwidth_and_a_dense_cache_is_page_size_0(save, synthetic):
    def case(size, seq):
        return {"seq": seq, "context": 99, **({"cache": "paged", "page_size": size} if size else {})}

    for seq, label, heights in ((1, "% of the peak bandwidth", [5, 5, 5]), (2, "TFLOP/s", [100, 100, 100])):
        runs = [save(f"{seq}-{size}", synthetic.run("a", 10), case=case(size, seq)) for size in (16, 0, 1)]
        (scaling,) = scalings(load(runs))
        rates = draw(scaling).axes[1]
        assert (scaling.values, rates.get_ylabel(), list(rates.lines[0].get_ydata())) == ((0, 1, 16), label, heights)
