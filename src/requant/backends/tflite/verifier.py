"""Check a program against the rules of its format and the limits of its target, without running it."""

from collections.abc import Iterator

import numpy as np

from requant.backends.tflite.cmsis import fault_of
from requant.backends.tflite.dialect import Dialect
from requant.grid import INT16, Grid
from requant.program.capabilities import FINE_SOFTMAX
from requant.program.ir import Operator, Program, Tensor
from requant.program.lower.translation import counts_codes, fixed_grid
from requant.program.ops import COMPARISONS, KEEP_GRID, LAYERS, ONNX_OPS, Kind
from requant.targets import Target

_NORMS = (Kind.RMS_NORM, Kind.INSTANCE_NORM)
"""Their other inputs are constants with a scale for each channel, in the type of the activations."""
_TWO_OPERANDS = (
    *COMPARISONS,
    *(Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.POW, Kind.FLOOR_MOD, Kind.ATAN2, Kind.MATMUL),
    *(Kind.MAXIMUM, Kind.MINIMUM, Kind.PRELU, Kind.AND, Kind.OR),
)
_CHANGE_TYPE = (
    *(Kind.QUANTIZE, Kind.DEQUANTIZE, Kind.CAST, Kind.SHAPE, Kind.FILL, Kind.RANGE),
    *(Kind.ARG_MAX, Kind.ARG_MIN, Kind.NON_ZERO, Kind.NON_MAX_SUPPRESSION),
)
_BIAS_TOLERANCE = 1e-6
"""Relative: a few roundings to float32. An absolute one passes any tiny scale, and fails right large ones."""


def violations(program: Program, dialect: Dialect, target: Target) -> Iterator[tuple[str, str]]:
    """For every broken rule, the ONNX node or output, and a sentence."""
    known = set(program.inputs)
    for operator in program.operators:
        unmade = [
            f"`{x.name}` is read before it is made" for x in operator.inputs if not x.is_constant and x not in known
        ]
        known.update(operator.outputs)
        tensors = [*operator.inputs, *operator.outputs]
        problems = [*unmade, *(problem for tensor in tensors for problem in _tensor_problems(tensor))]
        problems += [] if dialect.takes(operator) else [f"{target.name} has no kernel for it"]
        problems += [f"CMSIS-NN has no {fault}"] if dialect.integer_only and (fault := fault_of(operator)) else []
        for problem in problems or _operator_problems(operator, dialect, target):
            yield (
                operator.node,
                f"{dialect.name_of(operator.kind)} `{operator.node or operator.outputs[0].name}`: {problem}",
            )
    yield from ((x.name, f"the output `{x.name}` is never made") for x in program.outputs if x not in known)


def _tensor_problems(tensor: Tensor) -> Iterator[str]:
    grid = tensor.grid
    if grid is None:
        return
    if not (np.isfinite(grid.scale) & (grid.scale > 0)).all():
        yield f"`{tensor.name}` has a scale that is not a positive number"
    if grid.zero_point.min() < grid.storage.lowest or grid.zero_point.max() > grid.storage.highest:
        yield f"`{tensor.name}` has a zero point outside {grid.storage}"
    if grid.storage.bits >= 16 and grid.zero_point.any() and grid != FINE_SOFTMAX:
        yield f"`{tensor.name}` is {tensor.dtype}, and so its zero point must be 0"
    if grid.axis is not None and not tensor.is_constant:
        yield f"`{tensor.name}` is an activation with a scale for each channel"
    elif grid.axis is not None and tensor.shape[grid.axis : grid.axis + 1] != (grid.scale.size,):
        yield f"`{tensor.name}` has {grid.scale.size} scales on axis {grid.axis} of {list(tensor.shape)}"


def _operator_problems(operator: Operator, dialect: Dialect, target: Target) -> Iterator[str]:
    result, keeps_grid = operator.outputs[0], operator.kind in KEEP_GRID
    if operator.kind in (Kind.QUANTIZE, Kind.DEQUANTIZE):
        source = operator.inputs[0]
        coded, wrong = (
            (result, source.grid is None and not source.is_float)
            if operator.kind == Kind.QUANTIZE
            else (source, not result.is_float)
        )
        if coded.grid is None or wrong or (source.dtype.name, result.dtype.name) in dialect.missing_casts:
            yield f"it cannot turn {source.dtype} into {result.dtype}"
    if operator.kind == Kind.CAST and not dialect.casts_codes and not counts_codes(operator.inputs[0]):
        yield "its input is quantized, and consumers disagree on whether it reads integers or real values"
    if operator.kind in _NORMS and len(types := set(map(_kind_of, operator.inputs))) > 1:
        yield f"it mixes {' and '.join(sorted(types))}"
    data = _activations(operator)
    if (
        operator.kind == Kind.SOFTMAX
        and dialect.fine_softmax
        and data[0].dtype == np.int8
        and result.grid == FINE_SOFTMAX
    ):
        return
    results = [result] if operator.kind == Kind.TOP_K else operator.outputs
    tensors = data if result.dtype == bool or not data else [*data, *results]
    grids = [tensor.grid for tensor in tensors if tensor.grid is not None]
    if len({(tensor.dtype, tensor.grid is None) for tensor in tensors}) > 1:
        yield f"it mixes {' and '.join(dict.fromkeys(map(_kind_of, tensors)))} with no QUANTIZE between them"
        return
    if operator.kind in LAYERS:
        yield from _layer_problems(operator, grids[0] if grids else None, dialect, target)
    if not grids:
        return
    storage = grids[0].storage
    # Integer inputs and outputs keep their type, so moving their codes needs no kernel of the target's.
    if not keeps_grid and not (dialect.has_kernel(operator.kind, storage) and storage.name in target.activation_types):
        yield f"{target.name} has no {storage} kernel for it"
    if not all(grid.per_tensor for grid in grids):
        yield "an operand has a scale for each channel"
    if (keeps_grid or ONNX_OPS.get(operator.kind) in target.same_grid_ops) and len(set(grids)) > 1:
        yield f"its tensors must share one scale and zero point, and have {'; '.join(map(str, dict.fromkeys(grids)))}"
    if (fixed := fixed_grid(target, operator.kind, storage)) not in (None, result.grid):
        yield f"its kernel writes {fixed}, and its output has {result.grid}"


def _activations(operator: Operator) -> list[Tensor]:
    """The inputs that must have the type of the result."""
    if operator.kind in _CHANGE_TYPE:
        return []
    if operator.kind in _TWO_OPERANDS or operator.kind in (Kind.CONCAT, Kind.PAD):
        return operator.inputs
    return operator.inputs[1:] if operator.kind == Kind.SELECT else operator.inputs[:1]


def _kind_of(tensor: Tensor) -> str:
    return f"plain {tensor.dtype}" if tensor.grid is None and not tensor.is_float else tensor.dtype.name


def _layer_problems(operator: Operator, source: Grid | None, dialect: Dialect, target: Target) -> Iterator[str]:
    weight, bias = operator.inputs[1], operator.inputs[2]
    if source is None or weight.grid is None or bias.grid is None:
        if source is not None or not (weight.is_float and bias.is_float):
            yield "some of its input, weight and bias are quantized, and some are not"
        return
    types = [name for name in dialect.weight_types.get(source.storage.name, ()) if name in target.weight_types]
    if weight.dtype.name not in types:
        yield f"{weight.dtype} weights do not go with {source.storage} activations"
    if weight.grid.storage.signed and weight.grid.zero_point.any():
        yield "its weights are signed, and so their zero points must be 0"
    if weight.grid.axis not in (None, LAYERS[operator.kind] if target.per_channel_weights else None):
        yield f"its weight has scales on axis {weight.grid.axis}"
        return
    wide = ("int64", "int32") if dialect.narrow_accumulators else ("int64",)
    if bias.dtype.name not in (wide if source.storage == INT16 else ("int32",)):
        yield f"an {bias.dtype} bias does not go with {source.storage} activations"
    if bias.shape != (weight.shape[LAYERS[operator.kind]],):
        yield f"its bias has the shape {list(bias.shape)}"
    elif not np.allclose(bias.grid.scale, weight.grid.scale.astype(np.float64) * source.step, _BIAS_TOLERANCE, 0):
        yield "the scale of its bias is not that of its input times that of its weight"
