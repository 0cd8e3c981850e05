"""Scale tables: reading them, and filling holes from them."""

import json
import random
import struct

import numpy as np
import pytest
from graphs import codes, finding_codes, floats, graph, grid, largest_error, optimized, runs_on_integers
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxruntime.quantization.quant_utils import write_calibration_table
from structure import Structure

import requant
from requant.grid import INT8, UINT8, UINT16, Grid, Interval
from requant.tables import Encoding, Unusable, read_table

RANGES = {"conv/out": Interval(-1.5, 2.25), "relu out": Interval(0.0, 1234.5)}
SPELLINGS = {
    "json": '{"version": 1, "tensors": {"conv/out": {"min": -1.5, "max": 2.25}, "relu out": [0, 1234.5]}}',
    "bare json": '{"conv/out": [-1.5, 2.25], "relu out": [0, 1234.5]}',
    "csv": "tensor,min,max\nconv/out,-1.5,2.25\nrelu out,0,1234.5\n",
    "no header": "conv/out,-1.5,2.25\nrelu out,0,1234.5",
    "semicolons": "Tensor;Min;Max\r\nconv/out;-1,5;2,25\r\nrelu out;0;1.234,5\r\n",
    "title": "Ranges, in May;;\n\n;;\ntensor;min;max\n\nconv/out;\u22121,5;2,25\nrelu out;0;1\u00a0234,5\n;;\n",
    "quoted commas": 'sep=,\nname,min,max\n"conv/out","-1,5","2,25"\n"relu out","0","1234,5"\n',
    "tabs": "max\tnote\ttensor\tmin\n2.25\tfine\tconv/out\t-1.5\n1.2345E+03\t\trelu out\t0\n",
    "pandas": ",min,max\nconv/out,-1.5,2.25\nrelu out,0.0,1234.5\n",
    "spaces": "# ranges\nconv/out   -1.5  2.25\nrelu out    0    1234.5\n",
}
TENSORRT = (
    f"TRT-8601-EntropyCalibration2\nconv:0: {struct.pack('>f', 0.25).hex()}\n(Unnamed Layer* 4)_output: 3c000000\n"
)
_OLD = {"bitwidth": 8, "dtype": "int", "min": 0, "max": 1}
AIMET = {
    "0.6.1": {
        "activation_encodings": {"c": [{**_OLD, "is_symmetric": "False", "offset": -100, "scale": 0.5}]},
        "param_encodings": {"w": [{**_OLD, "is_symmetric": "True", "offset": -128, "scale": s} for s in (0.25, 0.5)]},
    },
    "1.0.0": {
        "activation_encodings": [{"name": "c", "bw": 8, "dtype": "INT", "offset": [-100.0], "scale": [0.5]}],
        "param_encodings": [{"name": "w", "bw": 8, "dtype": "INT", "offset": [-128, -128], "scale": [0.25, 0.5]}],
    },
    "2.0.0": {
        "encodings": [
            {"name": "c", "output_dtype": "uint8", "y_scale": 0.5, "y_zero_point": 100},
            {"name": "w", "output_dtype": "int8", "y_scale": [0.25, 0.5], "axis": 0},
        ]
    },
}


@pytest.fixture
def table(tmp_path):
    def write(content, encoding="utf-8"):
        text = json.dumps(content) if isinstance(content, dict) else content
        (path := tmp_path / "table").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return path

    return write


@pytest.fixture
def onnxruntime_tables(tmp_path):
    data = {"conv out": TensorData(lowest=np.float32([-1.5]), highest=np.float32([2.25]))}
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, data), str(tmp_path))
    return [tmp_path / f"calibration.{suffix}" for suffix in ("json", "cache", "flatbuffers")]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_spelling_reads_the_same(table, spelling, encoding):
    assert read_table(table(SPELLINGS[spelling], encoding)) == RANGES


def test_onnx_runtime_s_own_files(onnxruntime_tables):
    spans = [read_table(path)["conv out"] for path in onnxruntime_tables]
    assert spans == [(-1.5, 2.25), (-2.25, 2.25), (-2.25, 2.25)]


def test_a_tensorrt_cache_holds_scales(table):
    assert read_table(table(TENSORRT)) == {
        "conv:0": (-31.75, 31.75),
        "(Unnamed Layer* 4)_output": (-127 / 128, 127 / 128),
    }


@pytest.mark.parametrize("version", AIMET)
def test_aimet_encodings(table, version):
    entries = read_table(table({"version": version, **AIMET[version]}))
    assert entries["c"].grid == Grid.of(UINT8, 0.5, 100)
    assert entries["w"].grid == Grid.of(INT8, [0.25, 0.5], 0, 0)


def test_aimet_encodings_of_other_widths(table):
    records = [
        {"name": "half", "bw": 16, "dtype": "FLOAT"},
        {"name": "twelve", "bw": 12, "dtype": "INT", "offset": [-5], "scale": [0.5]},
    ]
    entries = read_table(table({"activation_encodings": records}))
    assert isinstance(entries["half"], Unusable)
    assert entries["twelve"] == Encoding(Grid.of(UINT16, 0.5, 5, codes=(0, 4095)), has_axis=False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("tensor,min,max\n", "lists no tensor"),
        ("tensor,scale,zero_point\na,0.1,3", "no row names the columns"),
        ("tensor,min,max\na,-1,5,2,25", "line 2 has 5 cells"),
        ("tensor,min,max\na,-1,", "line 2 .* nothing where a finite number"),
        ("tensor,min,max\na,nan,1", "`nan` where a finite number"),
        ("tensor,min,max\na,3,1", "above its maximum"),
        ('tensor,min,max\na,0,"1,234"', "may mean 1234 or 1.234"),
        ("tensor,min,max\na,0,1\na,0,2", "listed twice"),
        ('{"a": [0, 1], "a": [0, 2]}', "listed twice"),
        ('{"a": [0, 1],}', "not valid JSON"),
        ('// ranges\n{"a": [0, 1]}', "not valid JSON"),
        ('{"a": [0, Infinity]}', "not finite"),
        ('{"version": 2, "tensors": {}}', "version `2`"),
        ("TRT-8601-EntropyCalibration2\na: 0.25", "line 2"),
        ('{"encodings": [{"name": "a", "output_dtype": "int8", "y_scale": 0}]}', "must be positive"),
        (b"PK\x03\x04", "workbook"),
        (b"\x08\x00\x00\x00\xff\xff\xff\x7f\x01", "neither text nor"),
    ],
)
def test_a_bad_table_gets_a_message_that_names_the_cause(table, content, cause):
    with pytest.raises(requant.support.errors.InputError, match=cause):
        read_table(table(content))


def test_a_missing_table_is_bad_input(tmp_path):
    with pytest.raises(requant.support.errors.InputError, match="cannot read"):
        read_table(tmp_path / "absent.csv")


def test_damaged_tables_are_read_or_refused_and_never_crash(table, onnxruntime_tables):
    texts = [*SPELLINGS.values(), TENSORRT, *map(json.dumps, AIMET.values())]
    seeds = [*(text.encode() for text in texts), *(path.read_bytes() for path in onnxruntime_tables)]
    scraps = b'|\0|\xff|"|,|;|\n|-|[|]|{}|[]|null|true|1e999|NaN|9999999999999999999999|.5|""'.split(b"|")
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data) + 1)
            data = data[:at] + rng.choice(scraps) + data[at + rng.choice([0, 1, 1, 3, 4, 9]) :]
        try:
            entries = read_table(table(data)).values()
            assert all(entry.finite and entry.low <= entry.high for entry in entries if isinstance(entry, Interval))
            outcomes.add("read")
        except requant.support.errors.InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def conv(**constants):
    text = """(float[1,4,5,5] x) => (float[1,2,5,5] y) {
        p = Pair(x, g) w = Weight(k, h) conv_out = Conv(p, w) r = Relu(conv_out) y = Sin(r) }"""
    return graph(text, g=grid(0.03, 128), k=codes(2, 4, 1, 1), h=grid(0.01, 0, np.int8), **constants)


def test_a_range_puts_a_layer_on_integers(table):
    result, report = optimized(conv(), target="ort-cpu", scales=table({"conv_out": [-9, 5.1]}))
    assert runs_on_integers(result)
    assert [(one.node, one.fidelity) for one in report.rewrites if one.name == "scale-table"] == [("conv_out", "lossy")]
    assert largest_error(conv(), result, optimized=True) <= 0.0101


def test_a_symmetric_range_after_a_relu_becomes_unsigned_and_reaches_back(table):
    result, _ = optimized(conv(), target="generic", scales=table("r 5.1"))
    assert Structure(result).range_after("Conv") == pytest.approx((0, 5.1))


def test_a_stated_grid_is_not_replaced(table):
    result, report = optimized(conv(), target="generic", scales=table({"x": [-1, 1], "p": [-1, 1]}))
    assert Structure(result).grid_before("Conv") == grid(0.03, 128)
    assert "2 of" in next(finding.message for finding in report.findings if finding.code == "unused-range")


def test_unknown_names_come_with_near_matches(table):
    _, report = optimized(conv(), scales=table({"conv_uot": [-1, 1]}))
    assert "did you mean `conv_out`" in next(one for one in report.findings if one.code == "unknown-tensor").notes[0]


def test_samples_fill_what_the_table_leaves(table):
    options = {"scales": table({"r": [0, 2.55]}), "samples": {"x": floats(8, 4, 5, 5)}, "allow": ["calibrate"]}
    result, report = optimized(conv(), target="generic", **options)
    assert Structure(result).range_after("Conv") == pytest.approx((0, 2.55))
    assert not report.holes


@pytest.mark.parametrize("version", AIMET)
def test_aimet_encodings_give_the_model_that_they_describe(table, version):
    text = "(float[1,4,5,5] x) => (float[1,2,5,5] y) {{ {} y = Sin(c) }}"
    w = floats(2, 4, 1, 1, spread=5)
    result, report = optimized(
        graph(text.format("c = Conv(x, w)"), w=w), target="generic", scales=table(AIMET[version]), allow=["loss"]
    )
    body = "v = Pair<axis=0>(w, rows) o = Conv(x, v) c = Pair(o, g)"
    described = graph(text.format(body), w=w, rows=grid([0.25, 0.5], 0, np.int8), g=grid(0.5, 100))
    assert largest_error(described, result) == 0
    assert "unused-range" not in finding_codes(report)


def test_an_encoding_of_the_wrong_size_is_reported(table):
    model = graph("(float[1,4,5,5] x) => (float[1,3,5,5] c) { c = Conv(x, w) }", w=floats(3, 4, 1, 1))
    _, report = optimized(model, target="generic", scales=table(AIMET["1.0.0"]))
    assert "does not fit" in next(one for one in report.findings if one.code == "unused-range").notes[0]


def test_paddle_ends_each_name_with_a_colon_and_lists_it_twice(table):
    path = table("conv_out: 5.100000\nconv_out.quantized.dequantized: 5.100000\n")
    result, report = optimized(conv(), scales=path)
    assert runs_on_integers(result) and "unknown-tensor" not in finding_codes(report)
    assert read_table(table("x:0: 2.5\n")) == {"x:0": Interval(-2.5, 2.5)}


@pytest.mark.parametrize(("scale", "want"), [([0.1], [0, 0.1, 0.3, 0.7]), ([0.1, 0.1, 0.25, 0.5], [0, 0.1, 0.25, 0.5])])
def test_an_encoding_rounds_any_constant(table, scale, want):
    text = "(float[2,4] x) => (float[2,4] y) { y = PRelu(x, slope) }"
    encoding = {"name": "slope", "bw": 8, "scale": scale, "offset": [-128] * len(scale)}
    path = table({"version": "1.0.0", "param_encodings": [encoding]})
    result, report = optimized(graph(text, slope=[0.04, 0.14, 0.26, 0.66]), target="generic", scales=path)
    assert largest_error(graph(text, slope=want), result) < 1e-6 and "unused-range" not in finding_codes(report)


def test_blocks_raise_an_older_opset(table):
    text, scales = "(float[2,32] x) => (float[2,4] y) {{ {} }}", np.abs(floats(2, 4)) + 0.1
    encoding = {"name": "w", "output_dtype": "int8", "y_scale": scales.tolist(), "axis": 0, "block_size": 16}
    path, w = table({"version": "2.0.0", "encodings": [encoding]}), floats(32, 4)
    result, report = optimized(graph(text.format("y = MatMul(x, w)"), 17, w=w), target="generic", scales=path)
    described = graph(
        text.format("v = Pair<axis=0, block_size=16>(w, g) y = MatMul(x, v)"), w=w, g=grid(scales, 0, np.int8)
    )
    assert report.verification.passed and largest_error(described, result) == 0


@pytest.mark.parametrize("suffix", ["json", "cache", "flatbuffers"])
def test_a_table_of_maxima_alone_gets_a_warning(onnxruntime_tables, tmp_path, suffix):
    _, report = optimized(conv(), scales=tmp_path / f"calibration.{suffix}")
    assert ("one-sided-table" in finding_codes(report)) == (suffix != "json")
