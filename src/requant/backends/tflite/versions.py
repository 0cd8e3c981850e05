"""The version that an operator must state, so that a runtime which is too old refuses it and does not misread it.

The rules are those of TensorFlow's `op_version.cc`.
"""

from requant.backends.tflite.builtins import BUILTINS, FileOperator

_BY_TYPE = {
    "ABS": {"int32": 5},
    "ADD": {"int16": 5, "int64": 4},
    "SUB": {"int64": 4},
    "MUL": {"int16": 7, "int64": 5},
    "SIGN": {"int32": 2},
    "SPLIT": {"int32": 3},
    "FILL": {"bool": 2, "int8": 3, "int16": 3},
    **{kind: {"int8": 2} for kind in "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL".split()},
    **{kind: {"bool": 3} for kind in "GATHER TRANSPOSE STRIDED_SLICE ARG_MAX ARG_MIN".split()},
    **{kind: {"bool": 5} for kind in ("PAD", "PADV2")},
}
"""For tensors with no grid."""
_CASTS = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5}
_FROM_FIVE_AXES = {"TRANSPOSE": 4, "SLICE": 5, "STRIDED_SLICE": 4, "PAD": 4, "PADV2": 4}
_BROADCASTING_FIVE_AXES = {"SUB": 3, "DIV": 2, "MAXIMUM": 3, "MINIMUM": 3}
_WITH_BIAS_TYPE = {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5}


def version_of(operator: FileOperator) -> int:
    kind, options, x, y = operator.kind, operator.options, operator.inputs[0], operator.outputs[0]
    held = y if kind in ("SPLIT", "FILL") else x
    coded = next((tensor for tensor in (y, *operator.inputs) if tensor.grid is not None), None)
    if kind == "CAST":
        return max(_CASTS.get(tensor.dtype.name, 1) for tensor in (x, y))
    width = {"int8": 1, "uint8": 1, "int16": 2}.get((coded or held).dtype.name, 0)
    needs = [1, BUILTINS[kind].versions[width], 0 if coded else _BY_TYPE.get(kind, {}).get(held.dtype.name, 0)]
    if len(y.shape) > 4:
        needs.append(6 if kind == "TRANSPOSE" and len(y.shape) > 5 else _FROM_FIVE_AXES.get(kind, 0))
        needs.append(_BROADCASTING_FIVE_AXES.get(kind, 0) * (x.shape != operator.inputs[-1].shape))
    if options.get("quantizedBiasType"):
        needs.append(_WITH_BIAS_TYPE[kind])
    if kind == "CONV_2D" and x.shape[3] != operator.inputs[1].shape[3]:
        needs.append(6)
    if kind == "DEPTHWISE_CONV_2D" and {options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)} != {1}:
        needs.append(2)
    if kind == "DEQUANTIZE" and x.grid is not None and not x.grid.per_tensor:
        needs.append(5)
    if kind == "MUL" and x.grid and y.grid and (other := operator.inputs[1].grid):
        needs.append(3 * (x.grid.step * other.step >= y.grid.step))
    return max(needs)
