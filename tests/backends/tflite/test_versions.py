"""What the file states beside its values: operator versions, types of biases, and counts of scales."""

import pytest
from flat_cases import build, convert, samples

from requant.backends.tflite.dialect import CIRCLE, TFLITE

pytest.importorskip("ai_edge_litert")


def stated(name, storage, kind, format="tflite", sampled=True, **options):
    """The last operator of a kind as the schema has it, its version, and its input tensors."""
    model, dialect = build(name, storage), TFLITE if format == "tflite" else CIRCLE
    content = convert(model, format, samples=samples(model) if sampled else None, **options)[0].model
    root = dialect.schema("ModelT").InitFromObj(dialect.schema("Model").GetRootAs(content, 0))
    code, (graph,) = getattr(dialect.schema("BuiltinOperator"), kind), root.subgraphs
    operator = [op for op in graph.operators if root.operatorCodes[op.opcodeIndex].builtinCode == code][-1]
    return root.operatorCodes[operator.opcodeIndex].version, [graph.tensors[at] for at in operator.inputs]


@pytest.mark.parametrize(
    ("name", "storage", "kind", "version"),
    [
        ("conv", "int8", "CONV_2D", 3),
        ("conv-grouped", "int8", "CONV_2D", 6),
        ("conv", "int16", "CONV_2D", 8),
        ("gemm", "int16", "FULLY_CONNECTED", 11),
        ("deconv", "int16", "TRANSPOSE_CONV", 5),
        ("conv-multiplier", None, "DEPTHWISE_CONV_2D", 2),
        ("cube", "int8", "CAST", 3),
        ("top-k", "int16", "TOPK_V2", 3),
    ],
)
def test_versions(name, storage, kind, version):
    assert stated(name, storage, kind, sampled=storage is not None)[0] == version


def test_a_16_bit_transposed_conv_has_the_bias_that_micro_reads():
    assert stated("deconv", "int16", "TRANSPOSE_CONV")[1][3].type == TFLITE.schema("TensorType").INT64


def test_circle_repeats_the_scale_of_signed_weights():
    pytest.importorskip("circle_schema")
    _, weight, bias = stated("average-pool", "int8", "DEPTHWISE_CONV_2D", "circle", target="circle-int8")[1]
    assert len(weight.quantization.scale) == len(bias.quantization.scale) == 4
    assert (weight.quantization.quantizedDimension, len(set(weight.quantization.scale))) == (3, 1)


@pytest.mark.parametrize("name", ["elu", "exp"])
def test_circle_has_a_table_for_what_one_imports_only_as_uint8(name):
    pytest.importorskip("circle_schema")
    assert stated(name, "int8", "GATHER", "circle", target="circle-int8")[1][0].shape.tolist() == [256]
