"""Positions, masks and caches get grids that hold for inputs unlike the samples."""

import numpy as np
import pytest
from attention import ANGLES, MASKS, attention, shapes_of, step
from graphs import finding_codes, graph, grid, largest_error, ops, optimized, rewrites, run

import requant

litert = pytest.importorskip("ai_edge_litert.interpreter")


def converted(model, feed, samples=None, **options):
    result = requant.optimize(model, format="tflite", samples=samples, input_shapes=shapes_of(feed), **options)
    assert result.report.verification.passed and not result.report.verification.losses
    return litert.Interpreter(model_content=result.model).get_signature_runner(), result.report


def errors(model, runner, feed):
    got, (weights, present) = runner(**feed), run(model, [feed])[0]
    return np.abs(got["weights"] - weights).max(), np.abs(got["present_key"] - present).max()


@pytest.mark.parametrize("angles", ANGLES)
def test_a_position_far_past_the_samples_turns_by_the_right_angle(angles):
    model = attention(angles)
    runner, report = converted(model, step(11), [step(11, seed=seed) for seed in range(4)])
    assert "position-limit" not in finding_codes(report)
    assert ("float-angles" in finding_codes(report)) == (angles != "counted")
    for start in (0, 300, 4095, 100000, -7):
        assert max(errors(model, runner, step(11, start=start, seed=9))) < 2e-3


def test_angles_that_fixed_sizes_decide_are_computed_ahead_with_no_limit():
    model, feed = attention("counted"), step(5, 3)
    result, report = optimized(model, target="generic", input_shapes=shapes_of(feed), max_positions=8)
    assert not {"Sin", "Cos", "Range"} & set(ops(result)) and "position-limit" not in finding_codes(report)
    assert largest_error(model, result, [feed]) < 1e-4


def test_a_target_without_floats_asks_for_the_limit():
    with pytest.raises(requant.RequantError, match="it would run in float") as raised:
        requant.optimize(attention(), format="tflite", target="tflite-micro", input_shapes=shapes_of(step(3)))
    assert "--max-positions" in raised.value.remedy


def test_tables_reach_as_far_as_is_asked():
    model, samples = attention(), [step(3, start=3000)]
    _, report = converted(model, step(3), samples, max_positions=3001)
    assert {each.detail for each in report.rewrites if "tabul" in each.name} == {"3001 positions"}
    assert not report.holes and "position-limit" in finding_codes(report)
    with pytest.raises(requant.RequantError, match="position 3000, which `--max-positions 3000` leaves out"):
        converted(model, step(3), samples, max_positions=3000)
    with pytest.raises(requant.RequantError, match="`--max-positions` is 0"):
        converted(model, step(3), samples, max_positions=0)


def test_a_short_table_is_verified_on_the_positions_that_it_holds():
    runner, _ = converted(model := attention(), step(3), max_positions=6)
    assert max(errors(model, runner, step(3, start=5))) < 2e-3


def test_negative_positions_keep_their_angles_in_float():
    model = attention()
    runner, report = converted(model, step(3), [step(3, start=-2), step(3)], max_positions=64)
    assert "position-limit" not in finding_codes(report)
    assert max(errors(model, runner, step(3, start=-500))) < 2e-3


def test_a_runtime_with_floats_gets_no_table_and_no_limit():
    model = attention()
    result, report = optimized(model, target="generic", samples=[step(3), step(0, 5)], allow=["calibrate"])
    assert ops(result)["Cos"] == 1 and "position-limit" not in finding_codes(report)
    assert largest_error(model, result, [step(7, 2, start=50000, masked=3)]) < 2e-3


@pytest.mark.parametrize("sampled", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.int16, 3e-3), (np.int8, 0.08)])
@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_slot_gets_no_attention_though_no_sample_had_one(mask, dtype, tolerance, sampled):
    model, additive = attention(mask=mask, dtype=dtype), mask == "given"
    samples = [step(11, seed=seed, additive=additive) for seed in range(4)]
    runner, report = converted(model, samples[0], samples if sampled else None, max_positions=64)
    assert rewrites(report)["mask-grid"] and not report.holes
    feed = step(11, masked=11, seed=9, additive=additive)
    feed["past_key"][:] = 1.4 * np.sign(run(model, [feed])[0][1][:, -1:])  # the masked slots score highest
    assert not runner(**feed)["weights"][..., :11].any()
    assert errors(model, runner, step(11, masked=4, seed=9, additive=additive))[0] < tolerance


def test_a_count_of_unmasked_tokens_is_not_cut_to_what_the_samples_held():
    model = graph(
        """(float[1,12] x, int64[1,12] attention_mask) => (float[1,1] y) { xq = Pair(x, g)
        m = Cast<to=1>(attention_mask) kept = Mul(xq, m) sum = ReduceSum(kept, one)
        sq = Pair(sum, wide) n = ReduceSum(m, one) y = Div(sq, n) }""",
        g=grid(1e-4, 0, np.int16),
        wide=grid(1e-3, 0, np.int16),
        one=[1],
    )
    x, short = np.full((1, 12), 2, np.float32), (np.arange(12) < 3).astype(np.int64)[None]
    result, _ = optimized(model, target="generic", samples=[{"x": x, "attention_mask": short}], allow=["calibrate"])
    assert largest_error(model, result, [{"x": x, "attention_mask": np.ones_like(short)}]) < 1e-3


def port_grids(runner):
    ports = runner.get_input_details() | runner.get_output_details()
    return [ports[name]["quantization"] for name in ("past_key", "present_key")]


@pytest.mark.parametrize("stated_past", [False, True])
def test_a_cache_is_fed_back_as_codes(stated_past):
    runner, _ = converted(attention(stated_past=stated_past), step(5), [step(5)], integer_io=True)
    past, present = port_grids(runner)
    assert past == present and past[0] > 0


def test_prefill_and_decode_get_the_same_grids_from_the_same_samples():
    model = attention()
    for node in [node for node in model.graph.node if node.output[0] in ("key_q", "key", "scores_q", "scores")]:
        node.op_type = "Identity"  # so that these are measured
        del node.input[1:]
    samples = [step(0, 6), step(6, seed=1), step(9, seed=2)]
    found = []
    for feed in (step(0, 6), step(6), step(20)):
        runner, report = converted(model, feed, samples, integer_io=True)
        placed = {(each.node, each.detail) for each in report.rewrites if each.name in ("calibrate", "mask-grid")}
        found.append((port_grids(runner)[1], placed))
    assert found[0] == found[1] == found[2] and len(found[0][1]) >= 5


def test_a_prefill_has_no_past():
    model, feed = attention(), step(0, 6, masked=2)
    runner, report = converted(model, feed, [step(0, 6)])
    assert rewrites(report)["drop-idle"] == 1 and max(errors(model, runner, feed)) < 2e-3


def test_a_stated_grid_on_the_past_stays_where_floats_are_fed_back():
    _, report = converted(attention(stated_past=True), step(5), [step(5)])
    assert "cache-grid" not in rewrites(report)


def test_a_measured_range_of_16_bits_holds_values_that_outgrow_the_samples():
    model = attention()
    for node in [node for node in model.graph.node if node.output[0] in ("scores_q", "scores")]:
        node.op_type = "Identity"
        del node.input[1:]
    samples = [step(5, seed=seed) for seed in range(4)]
    runner, _ = converted(model, samples[0], samples)
    louder = [feed | {"x": feed["x"] * 1.2, "past_key": feed["past_key"] * 1.4} for feed in samples]
    assert max(errors(model, runner, feed)[0] for feed in louder) < 2e-3


def test_what_fused_attention_leaves_in_an_export_needs_no_float_op():
    model = graph(
        """(float[1,4] x, bool[1,4] attention_mask) => (float[1,4] y) { p = Pair(x, g) c = Concat<axis=0>(p)
        flat = Flatten<axis=2>(attention_mask) picked = Gather(flat, places) open = Reshape(picked, row)
        masked = Where(open, c, lowest) w = Softmax(masked) nan = IsNaN(w) y = Where(nan, nothing, w) }""",
        g=grid(0.03, 0, np.int8),
        places=np.arange(4),
        row=[1, 4],
        lowest=-np.inf,
        nothing=0.0,
    )
    feed = {"x": np.float32([[0.3, 3, -1, 0]]), "attention_mask": np.array([[True, False, True, True]])}
    result, report = optimized(model, target="qnn", samples=[feed], verify=False)
    assert not {"IsNaN", "Gather", "Concat"} & set(ops(result)) and not report.holes
    assert largest_error(model, result, [feed]) < 0.02


@pytest.mark.parametrize("stated", [False, True])
def test_a_past_shares_the_grid_of_an_output_that_holds_the_new_rows_alone(stated):
    model = graph(
        f"""(float[1,1,4] x, float[1,5,4] past_key) => (float[1,6,1] y, float[1,1,4] present_key) {{ p = Pair(x, g)
        k = Mul(p, p) present_key = {"Pair(k, g)" if stated else "Identity(k)"}
        all = Concat<axis=1>(past_key, present_key) query = Transpose<perm=[0,2,1]>(p) y = MatMul(all, query) }}""",
        g=grid(1e-4, 0, np.int16),
    )
    feed = {"x": np.float32([[[1, -1.5, 0, 0.5]]]), "past_key": np.full((1, 5, 4), 2.2, np.float32)}
    past, present = port_grids(converted(model, feed, [feed], integer_io=True)[0])
    assert past == present and past[0] > 0
