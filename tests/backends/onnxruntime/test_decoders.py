import ml_dtypes
import numpy as np
import pytest
from graphs import codes, floats, graph, grid, kernels, largest_error, ops, optimized, rewrites

HEADS, SHARED, SIZE, WIDTH = 6, 2, 8, 48

_SIZES = "{x}_b = Shape<end=1>({x})   {x}_t = Shape<start=2,end=3>({x})"
_WIDE = _SIZES + "   {x}_u = Unsqueeze({x}, two)   {x}_s = Concat<axis=0>({x}_b, two, three, {x}_t, size)"
_JOIN = "{x}_j = Concat<axis=0>({x}_b, heads, {x}_t, size)   {x}_all = Reshape({x}_e, {x}_j)"
REPEATS = {
    "dynamo": f"{_WIDE}   {{x}}_e = Expand({{x}}_u, {{x}}_s)   {_JOIN}",
    "torchscript": _WIDE
    + """   {x}_f = Reshape({x}_s, rest)   {x}_n = Equal({x}_f, marks)   {x}_w = Where({x}_n, ones, {x}_f)
        {x}_e = Expand({x}_u, {x}_w)   """
    + _JOIN,
    "tile": f"{_WIDE}   {{x}}_e = Tile({{x}}_u, copies)   {_JOIN}",
    "gather": "{x}_all = Gather<axis=1>({x}, in_groups)",
}
OTHER_ORDERS = {
    "gather": "{x}_all = Gather<axis=1>({x}, in_turns)",
    "expand": _SIZES
    + """   {x}_u = Unsqueeze({x}, one)   {x}_s = Concat<axis=0>({x}_b, three, two, {x}_t, size)
        {x}_e = Expand({x}_u, {x}_s)   """
    + _JOIN,
}
_SWAP = "kt = Transpose<perm=[0,1,3,2]>(keys_all)"
SCORES = {
    "eager": f"{_SWAP}   p = MatMul(qr, kt)   scores = Mul(p, root)",
    "sdpa": """t = Shape<start=2,end=3>(keys_all)   flat = Concat<axis=0>(rest, t, size)   k3 = Reshape(keys_all, flat)
        k3t = Transpose<perm=[0,2,1]>(k3)   b = Shape<end=2>(keys_all)   back = Concat<axis=0>(b, size, t)
        kt = Reshape(k3t, back)   qs = Mul(qr, root)   ks = Mul(kt, root)   scores = MatMul(qs, ks)""",
    "coded factor": f"{_SWAP}   p = MatMul(qr, kt)   factor = Weight(code, g)   scores = Mul(p, factor)",
    "capped": f"{_SWAP}   p = MatMul(qr, kt)   d = Div(p, wide)   scores = Tanh(d)",
    "integer": f"{_SWAP}   qq = Pair(qr, g)   kq = Pair(kt, g)   p = MatMul(qq, kq)   scores = Mul(p, root)",
    "codes": f"{_SWAP}   qq = Pair(qr, g)   kq = Pair(kt, g)   p = MatMul(qq, kq)   scores = Pair(p, coarse)",
}
_SLICES = "{x}1 = Slice({x}h, zero, half, three)   {x}2 = Slice({x}h, half, far, three, one)"
_TURN = "{x}n = Neg({x}2)   {x}t0 = Concat<axis=-1>({x}n, {x}1)"
_SUM = "{x}a = Mul({x}h, cos)   {x}b = Mul({x}t0, sin)   {x}r = Add({x}a, {x}b)"
ROTATIONS = {
    "slices": f"{_SLICES}   {_TURN}   {_SUM}",
    "split": "{x}1, {x}2 = Split<axis=-1,num_outputs=2>({x}h)   "
    + _TURN
    + "   {x}a = Mul(cos, {x}h)   {x}b = Mul(sin, {x}t0)   {x}r = Add({x}b, {x}a)",
}
OTHER_ROTATIONS = {
    "backwards": f"{_SLICES}   {{x}}n = Neg({{x}}1)   {{x}}t0 = Concat<axis=-1>({{x}}2, {{x}}n)   {_SUM}",
    "rounded": ROTATIONS["slices"].replace("{x}a = Mul({x}h, cos)", "{x}f = Mul({x}h, cos)   {x}a = Pair({x}f, g)"),
}
WEIGHTS = {
    "float": "{x}p = MatMul(n, {x}_floats)",
    "blocks": "{x}w = Weight<axis=0,block_size=16>({x}_nibbles, {x}_blocks)   {x}p = MatMul(n, {x}w)",
    "bytes": "{x}w = Weight<axis=1>({x}_bytes, {x}_columns)   {x}m = MatMul(nq, {x}w)   {x}p = Add({x}m, {x}_bias)",
}


def decoder(repeat=REPEATS["dynamo"], scores="eager", rotation=ROTATIONS["slices"], weights="float", angles="f, f"):
    split = "{x}4 = Reshape({x}p, parted)   {x}h = Transpose<perm=[0,2,1,3]>({x}4)"
    cache, longer = f"[batch,{SHARED},past,{SIZE}]", f"[batch,{SHARED},?,{SIZE}]"
    text = f"""(float[batch,new,{WIDTH}] x, int64[batch,new] positions, float[batch,1,new,total] mask,
        float{cache} past_key, float{cache} past_value)
        => (float[batch,{HEADS},new,{SIZE}] y, float{longer} keys, float{longer} values) {{
        sq = Mul(x, x)   mean = ReduceMean(sq, rest)   e = Add(mean, epsilon)   r = Sqrt(e)   i = Reciprocal(r)
        unit = Mul(x, i)   n = Mul(gain, unit)   nq = Pair(n, g)
        u = Unsqueeze(positions, odd)   c = Cast<to=1>(u)   f = Mul(c, frequencies)   f2 = Add(f, f)
        angle = Concat<axis=-1>({angles})   cos = Cos(angle)   sin = Sin(angle)
        tokens = Shape<end=2>(x)   parted = Concat<axis=0>(tokens, rest, size)
        {"   ".join(f"{WEIGHTS[weights]}   {split}".format(x=x) for x in "qkv")}
        {rotation.format(x="q")}   {rotation.format(x="k")}
        keys = Concat<axis=2>(past_key, kr)   values = Concat<axis=2>(past_value, vh)
        {repeat.format(x="keys")}   {repeat.format(x="values")}   {SCORES[scores]}
        masked = Add(scores, mask)   shares = Softmax(masked)   y = MatMul(shares, values_all) }}"""
    constants = {
        **{"zero": [0], "one": [1], "two": [2], "three": [3], "odd": [1, 3], "rest": [-1], "far": [2**62]},
        **{"heads": [HEADS], "size": [SIZE], "half": [SIZE // 2], "marks": [-1] * 5, "ones": [1] * 5},
        **{"copies": [1, 1, 3, 1, 1], "in_groups": [0, 0, 0, 1, 1, 1], "in_turns": [0, 1, 0, 1, 0, 1]},
        **{"root": 0.6, "code": np.uint8(140), "wide": 5.0, "epsilon": 1e-5, "gain": 1 + floats(WIDTH, spread=0.1)},
        **{"frequencies": 30.0 ** -np.arange(4), "g": grid(0.04, 128), "coarse": grid(0.1, 128)},
    }
    for seed, (x, count) in enumerate({"q": HEADS * SIZE, "k": SHARED * SIZE, "v": SHARED * SIZE}.items()):
        constants |= {
            f"{x}_floats": floats(WIDTH, count, spread=0.1, seed=seed),
            f"{x}_nibbles": codes(WIDTH, count, low=-8, high=7, dtype=ml_dtypes.int4, seed=seed),
            f"{x}_blocks": grid(floats(3, count, spread=0.03, seed=seed), 0, ml_dtypes.int4),
            f"{x}_bytes": codes(WIDTH, count, seed=seed),
            f"{x}_columns": grid(0.002 + np.abs(floats(count, spread=0.001, seed=seed)), 0, np.int8),
            f"{x}_bias": floats(count, spread=0.1, seed=seed),
        }
    return graph(text, **constants)


def steps():
    """Prompts, chunks and single tokens, at any positions. Masks have holes, hide whole rows and show the future."""
    rng = np.random.default_rng(0)
    return [
        {
            "x": floats(batch, new, WIDTH, seed=past),
            "positions": rng.integers(-5, 3000, (batch, new)),
            "mask": np.where(rng.random((batch, 1, new, past + new)) < 0.6, 0, np.finfo("f").min).astype("f"),
            "past_key": floats(batch, SHARED, past, SIZE, seed=1),
            "past_value": floats(batch, SHARED, past, SIZE, seed=2),
        }
        for batch, past, new in [(1, 0, 1), (1, 0, 7), (3, 0, 4), (1, 9, 1), (2, 5, 1), (3, 4, 3)]
    ]


def compiled(model, tolerance=1e-5, **options):
    result, report = optimized(model, **options)
    assert report.verification.status == "passed" and "fell-back" not in {each.code for each in report.findings}
    assert largest_error(model, result, steps(), optimized=True) < tolerance
    return result, rewrites(report)


@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.parametrize("scores", ["eager", "sdpa", "coded factor", "capped"])
def test_the_cache_is_not_copied_for_each_query_head(repeat, scores):
    result, done = compiled(decoder(REPEATS[repeat], scores))
    assert done["group-queries"] == 2
    readers = {node.op_type for node in result.graph.node if {"keys", "values"} & set(node.input)}
    assert readers == {"Transpose", "MatMul"} and kernels(result)["FusedMatMul"] == 1


@pytest.mark.parametrize(("scores", "kernel"), [("integer", "MatMulIntegerToFloat"), ("codes", "QLinearMatMul")])
def test_queries_are_grouped_through_pairs(scores, kernel):
    result, done = compiled(decoder(scores=scores))
    assert done["group-queries"] == 2 and ops(result)[kernel] == 1


@pytest.mark.parametrize("repeat", OTHER_ORDERS)
def test_heads_that_are_repeated_in_another_order_stay(repeat):
    _, done = compiled(decoder(OTHER_ORDERS[repeat]))
    assert "group-queries" not in done


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("options", [{}, {"max_positions": 4096}])
def test_rotary_embeddings_and_norms_run_as_one_kernel_each(rotation, options):
    result, _ = compiled(decoder(rotation=ROTATIONS[rotation]), **options)
    found = kernels(result)
    assert (found["RotaryEmbedding"], found["SimplifiedLayerNormalization"], found["Neg"]) == (2, 1, 0)
    assert found["Flatten"] == 2  # the queries and the keys share their tables


@pytest.mark.parametrize("other", [*({"rotation": each} for each in OTHER_ROTATIONS.values()), {"angles": "f, f2"}])
def test_what_the_rotary_kernel_would_change_stays(other):
    result, _ = compiled(decoder(**other))
    assert "RotaryEmbedding" not in ops(result)


@pytest.mark.parametrize(("weights", "kernel"), [("blocks", "MatMulNBits"), ("bytes", "MatMulIntegerToFloat")])
def test_queries_keys_and_values_come_from_one_product(weights, kernel):
    result, done = compiled(decoder(weights=weights))
    assert done["merge-projections"] == 1 and ops(result)[kernel] == 1 and ops(result)["Split"] == 1


def test_exact_keeps_every_bit():
    result, _ = optimized(model := decoder(), exact=True)
    assert largest_error(model, result, steps()) == 0


def test_a_mask_that_broadcasts_disproves_no_shape():
    model = decoder()
    model.graph.input[2].type.tensor_type.shape.dim[3].dim_param = "new + past"
    _, report = optimized(model, samples=[steps()[3], steps()[3] | {"mask": np.zeros((1, 1, 1, 1), "f")}])
    assert "unknown-shape" not in {finding.code for finding in report.findings}
    assert rewrites(report)["group-queries"] == 2
