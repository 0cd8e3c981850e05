"""A model with a KV cache is verified at prefill, at decode, at far positions, with padding and on its own cache."""

import itertools

import numpy as np
import onnx
import pytest
from graphs import floats, graph, grid, optimized, run

import requant
from requant.commands.bench import bench
from requant.frontend.opening import open_model
from requant.record import Report
from requant.report.text import summary
from requant.samples.samples import Samples
from requant.verification.reference import Reference

WORDS, WIDTH = 50, 8
USES = ["prefill", "decode", "far positions", "padding", "feedback"]
CONSTANTS = {
    "g": grid(0.03, 128),
    "table": floats(WORDS, WIDTH),
    "head": floats(WIDTH, WORDS, seed=1),
    "rates": np.geomspace(1, 0.001, WIDTH).astype(np.float32),
    "first": np.int64([1]),
    "last": np.int64([-1]),
    "one": 1.0,
    "fill": -1e4,
    "hair": 1e-5,
    "huge": 1e7,
    "near": 100.0,
}


def decoder(logits="logits = Identity(right)", *, sizes=("n", "past", "total"), kept="joined", at="place", by="seen"):
    """One head of attention. The arguments are the places where tests plant faults."""
    n, past, total = sizes
    text = f"""(int64[b,{n}] input_ids, int64[b,{total}] attention_mask, int64[b,{n}] position_ids,
                float[b,{past},{WIDTH}] past_key)
            => (float[b,{n},{WORDS}] logits, float[b,{total},{WIDTH}] present_key) {{
        place = Cast<to = 1>(position_ids)  capped = Min(place, near)  column = Unsqueeze({at}, last)
        angle = Mul(column, rates)  wave = Cos(angle)  word = Gather(table, input_ids)  turned = Mul(word, wave)
        x = Pair(turned, g)  joined = Concat<axis = 1>(past_key, x)  drifted = Add(joined, hair)
        present_key = Identity({kept})  keys = Transpose<perm = [0, 2, 1]>(joined)  scores = MatMul(x, keys)
        seen = Cast<to = 1>(attention_mask)  all = Max(seen, one)  hidden = Sub(one, {by})  low = Mul(hidden, fill)
        bias = Unsqueeze(low, first)  masked = Add(scores, bias)  weights = Softmax(masked)
        mixed = MatMul(weights, joined)  right = MatMul(mixed, head)  wrong = Neg(right)
        {logits} }}"""
    return graph(text, **CONSTANTS)


def feed(past, count, seed=0):
    """With the cache that the model itself makes."""
    ids = np.random.default_rng(seed).integers(0, WORDS, (1, past + count))
    cache = run(decoder(), [feed(0, past, seed)])[0][1] if past else np.zeros((1, 0, WIDTH), np.float32)
    return {
        "input_ids": ids[:, past:],
        "attention_mask": np.ones((1, past + count), np.int64),
        "position_ids": np.arange(past, past + count)[None],
        "past_key": cache,
    }


def ruined(record):
    return [check.use for check in record.decoding if check.loss and check.loss.ruined]


SAMPLES = {"none": None, "prompts": [feed(0, 12), feed(0, 9, 1)], "steps": [feed(12, 1), feed(9, 1, 1)]}
HAS_PAST = "size = Size(past_key)  some = Cast<to = 9>(size) "


@pytest.mark.parametrize("samples", SAMPLES)
def test_every_use_is_checked_whatever_the_samples_hold(samples):
    _, report = optimized(decoder(), samples=SAMPLES[samples])
    record = report.verification
    assert record.passed and not record.unexercised and [check.use for check in record.decoding] == USES
    assert all(check.sqnr_db > 60 for check in record.decoding) and any(
        "as a decoder" in line for line in summary(report)
    )


@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize(
    ("fault", "uses"),
    [
        (HAS_PAST + "logits = Where(some, right, wrong)", ["prefill"]),
        (HAS_PAST + "logits = Where(some, wrong, right)", USES[1:]),
    ],
    ids=["prefill", "decode"],
)
def test_a_result_that_is_wrong_in_one_phase_fails(fault, uses, samples):
    record = requant.verify(decoder(), decoder(fault), SAMPLES[samples])
    assert not record and [use for use in ruined(record) if use in USES] == uses


@pytest.mark.parametrize(
    ("fault", "uses"), [({"at": "capped"}, ["far positions", "long past"]), ({"by": "all"}, ["padding"])]
)
def test_what_no_sample_shows_is_found(fault, uses):
    record = requant.verify(decoder(), decoder(**fault), SAMPLES["steps"])
    assert not record and [check.use for check in record.decoding if check.loss] == uses


@pytest.mark.parametrize("sizes", [("n", "past", "total"), (1, 12, 13)], ids=["growing", "sliding"])
def test_a_result_that_is_wrong_only_on_its_own_cache_fails(sizes):
    """It writes its cache a hair off the grid, and cannot read such a one."""
    fault = """on = Pair(past_key, g)  off = Sub(past_key, on)  far = ReduceL1<keepdims = 0>(off)
               noise = Mul(far, huge)  logits = Add(right, noise)"""
    record = requant.verify(decoder(sizes=sizes), decoder(fault, sizes=sizes, kept="drifted"), [feed(12, 1)])
    assert ruined(record) == ["feedback"] and record.failure.startswith("with its own cache fed back")


def cases_of(model, samples=None, **options):
    opened = open_model(model)
    return Reference.of(opened, samples and Samples(samples, opened), **options).require()


def test_generated_steps_follow_each_other():
    steps = cases_of(decoder()).rollouts[0].steps
    ids = np.concatenate([step.feed["input_ids"] for step in steps], 1)
    assert len(steps) == 5 and len(np.unique(ids)) > 10 and ids.min() >= 0 and ids.max() < WORDS
    assert np.concatenate([step.feed["position_ids"][0] for step in steps]).tolist() == list(range(ids.size))
    for before, step in itertools.pairwise(steps):
        assert np.array_equal(step.feed["past_key"], before.outputs[1]) and step.feed["attention_mask"].all()


def test_a_cache_of_fixed_length_forgets_its_oldest_rows():
    first, second, *_ = cases_of(decoder(sizes=(2, 6, 8)), [feed(6, 2)]).rollouts[0].steps
    assert np.array_equal(second.feed["past_key"], first.outputs[1][:, 2:])
    assert second.feed["position_ids"].tolist() == [[8, 9]]


def test_positions_stay_within_a_cache_that_is_written_in_place():
    text = """(float[1,1,4] inputs_embeds, int64[1] cache_position, float[1,12,4] past_key)
              => (float[1,12,1] y, float[1,12,4] present_key) {
        x = Pair(inputs_embeds, g)  at = Expand(cache_position, row)
        present_key = ScatterElements<axis = 1>(past_key, at, x)
        query = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(present_key, query) }"""
    model = graph(text, g=CONSTANTS["g"], row=np.int64([1, 1, 4]))
    cases = cases_of(model)
    assert [step.feed["cache_position"].item() for step in cases.rollouts[0].steps] == list(range(5))
    assert [case.feed["cache_position"].item() for case in cases.all if case.name == "far positions"] == [11]
    assert optimized(model)[1].verification.passed


def test_far_positions_stay_within_the_limit():
    (far,) = [case for case in cases_of(decoder(), positions=64).all if case.name == "far positions"]
    assert far.feed["position_ids"].max() == 63
    assert optimized(decoder(), max_positions=40)[1].verification.passed


def test_an_added_mask_is_causal():
    text = """(float[1,n,4] inputs_embeds, float[1,n,total] mask, float[1,past,4] past_key)
              => (float[1,n,4] y, float[1,total,4] present_key) {
        x = Pair(inputs_embeds, g)  present_key = Concat<axis = 1>(past_key, x)
        keys = Transpose<perm = [0, 2, 1]>(present_key)  scores = MatMul(x, keys)  masked = Add(scores, mask)
        weights = Softmax(masked)  y = MatMul(weights, present_key) }"""
    model = graph(text, g=CONSTANTS["g"])
    mask = cases_of(model).rollouts[0].steps[0].feed["mask"][0]
    assert np.array_equal(mask == 0, np.tri(len(mask), dtype=bool)) and mask.min() < -1e30
    assert [check.use for check in optimized(model)[1].verification.decoding] == USES


@pytest.mark.parametrize(
    ("samples", "lengths"),
    [(None, [(0, 16), (16, 1)]), ([feed(0, 5), feed(5, 1), feed(0, 5, 1), feed(4, 3)], [(0, 5), (5, 1), (4, 3)])],
    ids=["generated", "samples"],
)
def test_bench_times_each_shape(tmp_path, samples, lengths):
    for name in "ab":
        onnx.save(decoder(), tmp_path / f"{name}.onnx")
    for at, each in enumerate(samples or ()):
        np.savez(tmp_path / f"{at}.npz", **{name: array[None] for name, array in each.items()})
    timings = bench([tmp_path / "a.onnx", tmp_path / "b.onnx"], samples and tmp_path, "onnxruntime", 1, 0, {})
    timed = [(t.group, t.model, t.input_shapes["past_key"][1], t.input_shapes["input_ids"][1]) for t in timings]
    assert timed == [(at, model, *each) for at, each in enumerate(lengths) for model in ("a.onnx", "b.onnx")]
    assert "".join(summary(Report("a.onnx", command="bench", timings=timings))).count("inputs:") == len(lengths)


@pytest.mark.parametrize("sizes", [(1, 12, 13), (12, 0, 12)], ids=["decode", "prefill"])
@pytest.mark.parametrize("options", [{"format": "tflite"}, {"format": "float16"}], ids=["tflite", "float16"])
def test_other_formats_are_checked_as_decoders(options, sizes):
    pytest.importorskip("ai_edge_litert")
    count, past, _ = sizes
    samples = [feed(past, count, seed) for seed in range(8)]
    record = requant.optimize(decoder(sizes=sizes), samples=samples, **options).report.verification
    uses = ["decode", *USES[2:]] if past else ["prefill", *USES[2:4]]
    assert record.passed and [check.use for check in record.decoding] == uses


def test_the_bodies_of_a_merged_model_are_cut_into_regions():
    def body(side, op):
        return f"""{side}_branch = {side} () => (float[n,8] {side}_y) {{
            {side}_a = Pair(x, g)  {side}_b = {op}({side}_a)  {side}_c = Pair({side}_b, g)
            {side}_y = Sin({side}_c) }}"""

    text = f"""(float[n,8] x, bool[1] use_cache_branch) => (float[n,8] y) {{
        y = If(use_cache_branch) <{body("then", "Tanh")}, {body("else", "Erf")}> }}"""
    record = optimized(graph(text, g=CONSTANTS["g"]))[1].verification
    assert record.passed and {"then_c", "else_c"} <= {check.tensor for check in record.regions}
