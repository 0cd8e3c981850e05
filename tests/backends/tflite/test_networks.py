"""Whole networks: a Llama that is built here, and real ones where they are at hand."""

import json

import numpy as np
import onnx
import pytest
import samsung
from detectors import detector, images
from flat_cases import convert, float_kinds, ints, kinds
from graphs import SHARED, codes, floats, graph, grid, run

from requant.backends.tflite.runtimes import litert

pytest.importorskip("ai_edge_litert")
pytest.importorskip("circle_schema")

TOKENS, WIDTH, HEADS, HEAD, WORDS = 6, 32, 4, 8, 50
PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}


class Llama:
    """Symmetric 16-bit pairs follow most arithmetic. Data movement, the norms and the masked scores have none."""

    def __init__(self):
        self.nodes, self.paired, self.constants = [], [], {}
        angles = np.tile(np.outer(np.arange(TOKENS), 100.0 ** -np.linspace(0, 1, HEAD // 2)), 2)
        self.cos, self.sin = self.constant(np.cos(angles)), self.constant(np.sin(angles))
        x = self.op("Gather", self.weight(WORDS, WIDTH, axis=0), "ids")
        for _ in range(2):
            x = self.rounded("Add", x, self.attention(self.norm(x)))
            h = self.norm(x)
            gate = self.linear(h, WIDTH, 48)
            gate = self.rounded("Mul", gate, self.rounded("Sigmoid", gate))
            x = self.rounded("Add", x, self.linear(self.rounded("Mul", gate, self.linear(h, WIDTH, 48)), 48, WIDTH))
        self.nodes.append(f"logits = Identity({self.linear(self.norm(x), WIDTH, WORDS)})")

    def constant(self, value):
        self.constants[name := f"k{len(self.constants)}"] = value
        return name

    def op(self, op, *inputs):
        self.nodes.append(f"v{len(self.nodes)} = {op}({', '.join(inputs)})")
        return f"v{len(self.nodes) - 1}"

    def rounded(self, op, *inputs):
        self.paired.append(value := self.op(op, *inputs))
        return self.op("Pair", value, f"g{value}")

    def weight(self, *shape, axis):
        scales = grid(np.linspace(0.003, 0.005, shape[axis]), 0, np.int8)
        return self.op(
            f"Weight<axis={axis}>", self.constant(codes(*shape, seed=len(self.nodes))), self.constant(scales)
        )

    def linear(self, x, inputs, outputs):
        return self.rounded("MatMul", x, self.weight(inputs, outputs, axis=1))

    def norm(self, x):
        mean = self.op("ReduceMean", self.op("Pow", x, self.constant(2.0)), self.constant(ints(-1)))
        inverse = self.op("Reciprocal", self.op("Sqrt", self.op("Add", mean, self.constant(1e-5))))
        return self.rounded("Mul", self.constant(1 + floats(WIDTH, spread=0.1)), self.rounded("Mul", x, inverse))

    def heads(self, x, count):
        split = self.op("Reshape", self.linear(x, WIDTH, count * HEAD), self.constant(ints(1, TOKENS, count, HEAD)))
        return self.op("Transpose<perm=[0,2,1,3]>", split)

    def rotated(self, x):
        low, high = (
            self.op("Slice", x, *(self.constant(ints(n)) for n in (at, at + HEAD // 2, 3))) for at in (0, HEAD // 2)
        )
        turned = self.rounded("Concat<axis=-1>", self.op("Neg", high), low)
        return self.rounded("Add", self.rounded("Mul", x, self.cos), self.rounded("Mul", turned, self.sin))

    def repeated(self, x):
        wide = self.op(
            "Expand", self.op("Unsqueeze", x, self.constant(ints(2))), self.constant(ints(1, 2, 2, TOKENS, HEAD))
        )
        return self.op("Reshape", wide, self.constant(ints(1, HEADS, TOKENS, HEAD)))

    def attention(self, x):
        query, key = self.rotated(self.heads(x, HEADS)), self.repeated(self.rotated(self.heads(x, 2)))
        scores = self.rounded("MatMul", query, self.op("Transpose<perm=[0,1,3,2]>", key))
        mask = self.constant(np.triu(np.full((TOKENS, TOKENS), np.finfo(np.float32).min), 1))
        weights = self.rounded("Softmax", self.op("Add", self.rounded("Mul", scores, self.constant(HEAD**-0.5)), mask))
        mixed = self.op("Transpose<perm=[0,2,1,3]>", self.rounded("MatMul", weights, self.repeated(self.heads(x, 2))))
        return self.linear(self.op("Reshape", mixed, self.constant(ints(1, TOKENS, WIDTH))), WIDTH, WIDTH)

    def model(self, reaches, more_outputs=()):
        grids = {
            f"g{value}": grid(reach / 32767, 0, np.int16) for value, reach in zip(self.paired, reaches, strict=True)
        }
        ports = f"(int64[1,{TOKENS}] ids) => ({', '.join([f'float[1,{TOKENS},{WORDS}] logits', *more_outputs])})"
        return graph(f"{ports} {{ {' '.join(self.nodes)} }}", **self.constants, **grids)


@pytest.fixture(scope="module")
def llama():
    net, ids = Llama(), codes(8, 1, TOKENS, low=0, high=WORDS - 1, dtype=np.int64)
    rows = run(net.model([32.0] * len(net.paired), net.paired), [{"ids": one} for one in ids])
    return net.model([np.abs(column).max() for column in list(zip(*rows, strict=True))[1:]]), {"ids": ids}


@pytest.mark.parametrize("target", ["circle", "circle-int16"])
def test_llama_is_all_integer_in_circle(llama, target):
    result, flat = convert(llama[0], "circle", target=target, samples=llama[1])
    assert not float_kinds(flat)
    assert {x.dtype.name for x in flat.tensors() if x.grid is not None and not x.is_constant} == {"int16"}
    counts = kinds(flat)
    assert (counts["FULLY_CONNECTED"], counts["BATCH_MATMUL"], counts["RMS_NORM"]) == (15, 4, 5)
    assert result.report.verification.outputs_db["logits"] > 60


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_llama_needs_no_samples_for_its_products(llama, format):
    result, flat = convert(llama[0], format)
    assert PRODUCTS.isdisjoint(float_kinds(flat))
    assert all(status.integer for status in result.report.layers)
    assert result.report.verification.outputs_db["logits"] > 60


def test_llama_runs_in_tico_without_samples(llama):
    result, flat = convert(llama[0], "circle", target="circle-int16")
    # Only the embedding's rows are scaled in float.
    assert [op.kind for op in flat.operators if op.outputs[0].is_float] == ["CAST", "GATHER", "MUL", "DEQUANTIZE"]
    inputs = [{"ids": ids} for ids in llama[1]["ids"]]
    want, got = np.array(run(llama[0], inputs)), np.array(samsung.run(result.model, inputs))
    assert np.linalg.norm(want - got) < 1e-3 * np.linalg.norm(want)


@pytest.mark.skipif(not SHARED.exists(), reason="the real networks are not at hand")
@pytest.mark.parametrize(
    ("name", "format", "runtime"),
    [
        ("ortq_micro_kws_qdq", "tflite", "litert"),
        ("tf2onnx_mlperf_kws_dscnn_qdq", "tflite", "litert"),
        ("tflite2onnx_mlperf_vww_mobilenetv1_qdq", "tflite", "litert"),
        ("tf2onnx_mlperf_resnet8_qdq", "circle", "onert"),
    ],
)
def test_real_networks(name, format, runtime):
    if runtime == "onert":
        pytest.importorskip("onert")
    result, flat = convert(onnx.load(SHARED / "models" / f"{name}.onnx"), format)
    floor = 22 if format == "circle" else json.loads((SHARED / "models" / "floors.json").read_text())[name]
    assert result.report.verification.runtime == runtime
    assert min(result.report.verification.outputs_db.values()) >= floor
    assert not float_kinds(flat)


def test_a_transformer_block_takes_any_batch_and_length():
    g, gw = grid(0.04, 0, np.int8), grid(0.004, 0, np.int8)
    model = graph(
        """(int64[N,T] ids, int64[N,T] mask) => (float[N,T,16] y) {
            table = Weight(rows, g) e = Gather(table, ids) n = LayerNormalization(e, gain) a = Pair(n, g)
            w = Weight(c, gw) p = MatMul(a, w) b = Pair(p, g)
            sizes = Shape<end=2>(b) split = Concat<axis=0>(sizes, heads) r = Reshape(b, split)
            q = Transpose<perm=[0,2,1,3]>(r) k = Transpose<perm=[0,2,3,1]>(r) s = MatMul(q, k) t = Pair(s, g)
            m = Cast<to=1>(mask) u = Unsqueeze(m, axes) off = Sub(one, u) low = Mul(off, lowest) z = Add(t, low)
            soft = Softmax(z) v = Pair(soft, unit) o = MatMul(v, q) h = Pair(o, g)
            back = Transpose<perm=[0,2,1,3]>(h) merged = Reshape(back, whole) f = Gelu(merged) y = Pair(f, g) }""",
        g=g,
        gw=gw,
        unit=grid(1 / 256, -128, np.int8),
        rows=codes(20, 16),
        c=codes(16, 16),
        gain=np.ones(16),
        heads=ints(2, 8),
        whole=ints(0, 0, 16),
        axes=ints(1, 2),
        one=1.0,
        lowest=np.finfo(np.float32).min,
    )
    result, flat = convert(model)
    assert PRODUCTS.isdisjoint(float_kinds(flat))
    for shape in [(3, 5), (1, 9)]:
        feed = {"ids": codes(*shape, low=0, high=19, dtype=np.int64)}
        feed["mask"] = (np.indices(shape)[1] < 4).astype(np.int64)
        ((got,),) = litert.run(result.model, [list(feed.values())])
        np.testing.assert_allclose(got, run(model, [feed])[0][0], atol=0.041, strict=True)


def test_a_detector_converts_with_its_head():
    model = detector()
    result, flat = convert(model, samples=images())
    assert not float_kinds(flat) and kinds(flat)["TOPK_V2"] == 1
    assert all(layer.integer for layer in result.report.layers)
    makers = flat.producers()
    gates = [makers[op.inputs[0]].kind for op in flat.operators if op.kind == "QUANTIZE" and op.inputs[0] in makers]
    assert gates.count("LOGISTIC") <= 1 < kinds(flat)["LOGISTIC"]  # the scores keep their stated grid
