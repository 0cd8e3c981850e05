"""From a program's typed ops to the schema's operators and option tables, and back."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from requant.backends.tflite.builtins import BUILTINS, NAMES, File, FileOperator
from requant.backends.tflite.dialect import Dialect
from requant.grid import INT16
from requant.program import ops
from requant.program.ir import INDEX, Operator, Program, Tensor
from requant.program.ops import Kind, Pair, Window
from requant.program.sizes import Shape
from requant.program.sliding import same_pads

_SAME, _VALID = 0, 1
_CLAMP = "fusedActivationFunction"
_CLAMP_CODES = {Kind.RELU: 1, Kind.CLAMP_TO_ONE: 2, Kind.RELU6: 3}
_PLACINGS: dict[ops.Placing, str] = {"half_pixel": "halfPixelCenters", "align_corners": "alignCorners"}
_NO_PADS = ((0, 0), (0, 0))
Options = dict[str, Any]


def encode(program: Program, dialect: Dialect) -> File:
    """The program must be legal: its windows have no padding, or as much as keeps the size."""
    operators = [_encode(operator, dialect) for operator in program.operators]
    return File(program.inputs, program.outputs, operators, program.description, program.metadata)


def _encode(operator: Operator, dialect: Dialect) -> FileOperator:
    name, inputs, options = _spelling(operator, dialect)
    if operator.clamp is not None:
        options[_CLAMP] = _CLAMP_CODES[operator.clamp]
    grid = operator.outputs[0].grid
    if operator.kind in (Kind.CONV, Kind.TRANSPOSED_CONV, Kind.DENSE) and grid is not None and grid.storage == INT16:
        options["quantizedBiasType"] = dialect.type_code(operator.inputs[2].dtype)  # it chooses the accumulator
    return FileOperator(inputs, operator.outputs, name, options)


def _spelling(operator: Operator, dialect: Dialect) -> tuple[str, list[Tensor], Options]:
    op, name, inputs, x, y = operator.op, NAMES[operator.kind], operator.inputs, operator.inputs[0], operator.outputs[0]

    def constant(values: ArrayLike) -> Tensor:
        array = np.asarray(values, INDEX)
        return Tensor(f"{operator.hint}/constant", INDEX, array.shape, None, array)

    match op:
        case ops.Conv(kind, window, multiplier):
            options = _sliding(window) | {
                "dilationHFactor": window.dilations[0],
                "dilationWFactor": window.dilations[1],
            }
            return name, inputs, options | ({"depthMultiplier": multiplier} if kind == Kind.DEPTHWISE_CONV else {})
        case ops.TransposedConv(strides):
            # Where taps and strides are equal, both crop nothing, but only VALID takes a longer output.
            padding = _SAME if op.crops != _NO_PADS and crops_to_same(op, inputs[1].shape) else _VALID
            options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
            return name, [inputs[3], inputs[1], x, inputs[2]], options
        case ops.Pool(_, window, size):
            return name, inputs, _sliding(window) | {"filterHeight": size[0], "filterWidth": size[1]}
        case ops.MatMul(transposes):
            return name, inputs, dict(zip(("adjX", "adjY"), transposes, strict=True))
        case ops.LeakyRelu(slope):
            return name, inputs, {"alpha": slope}
        case ops.Gelu() | ops.LocalResponseNorm():
            return name, inputs, dict(vars(op))
        case ops.Norm(_, epsilon):
            return name, inputs, {"epsilon": epsilon}
        case ops.Reduce(_, axes, keep):
            return name, [x, constant(axes)], {"keepDims": keep}
        case ops.OnAxis(Kind.SPLIT, axis):
            return name, [constant(axis), x], {"numSplits": len(operator.outputs)}
        case ops.OnAxis(Kind.ARG_MAX | Kind.ARG_MIN, axis):
            return name, [x, constant(axis)], {"outputType": dialect.type_code(y.dtype)}
        case ops.OnAxis(_, axis):
            return name, inputs, {"axis": axis}
        case ops.CumSum(axis, exclusive, reverse):
            return name, [x, constant(axis)], {"exclusive": exclusive, "reverse": reverse}
        case ops.Transpose(perm):
            return name, [x, constant(perm)], {}
        case ops.Slice(cuts) if is_block(op, x.shape):
            fronts = [cut.indices(n)[0] if isinstance(n, int) else 0 for n, cut in zip(x.shape, cuts, strict=True)]
            return name, [x, constant(fronts), constant([n if isinstance(n, int) else -1 for n in y.shape])], {}
        case ops.Slice(cuts):
            ends = [cut.start for cut in cuts], [cut.stop for cut in cuts]
            masks = (sum(1 << axis for axis, at in enumerate(side) if at is None) for side in ends)
            bounds = [*(constant([at or 0 for at in side]) for side in ends), constant([cut.step or 1 for cut in cuts])]
            return "STRIDED_SLICE", [x, *bounds], dict(zip(("beginMask", "endMask"), masks, strict=True))
        case ops.Pad(_, widths):
            return "PADV2" if inputs[1:] else name, [x, constant(widths), *inputs[1:]], {}
        case ops.Blocks(_, size):
            return name, inputs, {"blockSize": size}
        case ops.Resize(_, placing):
            return name, inputs, {_PLACINGS[placing]: True} if placing in _PLACINGS else {}
        case Kind.RESHAPE if not y.shape and not dialect.reshapes_to_scalars:
            return "SQUEEZE", [x], {"squeezeDims": list(range(len(x.shape)))}
        case Kind.DENSE:
            return name, inputs, {"keepNumDims": len(y.shape) != 2}
        case Kind.ADD | Kind.SUB:
            return name, inputs, {"potScaleInt16": False}
        case Kind.SOFTMAX:
            return name, inputs, {"beta": 1.0}
        case Kind.SHAPE:
            return name, inputs, {"outType": dialect.type_code(y.dtype)}
    return name, inputs, {}


def _sliding(window: Window) -> Options:
    padding = _VALID if window.pads == _NO_PADS else _SAME
    return {"padding": padding, "strideH": window.strides[0], "strideW": window.strides[1]}


def is_block(op: ops.Slice, shape: Shape) -> bool:
    """Whether SLICE can cut it: with steps of 1, and nothing off a symbolic axis."""
    axes = zip(shape, op.cuts, strict=True)
    return all(cut == slice(None) or (cut.step in (None, 1) and isinstance(size, int)) for size, cut in axes)


def crops_to_same(op: ops.TransposedConv, weight: Shape) -> bool:
    return op.crops == _same_crops(weight, op.strides)


def _same_crops(weight: Shape, strides: Pair) -> tuple[Pair, Pair]:
    """The crops that give `stride` outputs for each input."""
    excesses = (int(reach) - stride for reach, stride in zip(weight[1:3], strides, strict=True))
    rows, columns = ((max(excess, 0) // 2, excess - max(excess, 0) // 2) for excess in excesses)
    return rows, columns


def decode(file: File) -> Program:
    """The program of a file that `encode` made. It has the file's tensors."""
    clamps = {code: kind for kind, code in _CLAMP_CODES.items()}
    operators = []
    for each in file.operators:
        op, inputs = _meaning(each)
        clamp = clamps.get(each.options.get(_CLAMP, 0))
        operators.append(Operator(inputs, each.outputs, op, hint=each.outputs[0].name, clamp=clamp))
    return Program(file.inputs, file.outputs, operators, file.description, file.metadata)


def _meaning(operator: FileOperator) -> tuple[ops.Op, list[Tensor]]:
    kind, options, inputs, x = BUILTINS[operator.kind].kind, operator.options, operator.inputs, operator.inputs[0]

    def numbers(index: int) -> Any:
        return inputs[index].data.tolist()

    match kind:
        case Kind.CONV | Kind.DEPTHWISE_CONV:
            return ops.Conv(kind, _window(operator, inputs[1].shape[1:3]), options.get("depthMultiplier", 1)), inputs
        case Kind.TRANSPOSED_CONV:
            sizes, weight, x, bias = inputs
            strides = options["strideH"], options["strideW"]
            crops = _same_crops(weight.shape, strides) if options["padding"] == _SAME else _NO_PADS
            return ops.TransposedConv(strides, crops), [x, weight, bias, sizes]
        case Kind.AVERAGE_POOL | Kind.MAX_POOL:
            size = options["filterHeight"], options["filterWidth"]
            return ops.Pool(kind, _window(operator, size), size), inputs
        case Kind.MATMUL:
            return ops.MatMul((options["adjX"], options["adjY"])), inputs
        case Kind.LEAKY_RELU:
            return ops.LeakyRelu(options["alpha"]), inputs
        case Kind.GELU:
            return ops.Gelu(**options), inputs
        case Kind.LOCAL_RESPONSE_NORM:
            return ops.LocalResponseNorm(**options), inputs
        case Kind.RMS_NORM | Kind.INSTANCE_NORM:
            return ops.Norm(kind, options["epsilon"]), inputs
        case Kind.MEAN | Kind.SUM | Kind.REDUCE_PROD | Kind.REDUCE_MAX | Kind.REDUCE_MIN:
            return ops.Reduce(kind, tuple(numbers(1)), options["keepDims"]), [x]
        case Kind.SPLIT:
            return ops.OnAxis(kind, numbers(0)), inputs[1:]
        case Kind.ARG_MAX | Kind.ARG_MIN:
            return ops.OnAxis(kind, numbers(1)), [x]
        case Kind.CONCAT | Kind.GATHER:
            return ops.OnAxis(kind, options["axis"]), inputs
        case Kind.CUMSUM:
            return ops.CumSum(numbers(1), **options), [x]
        case Kind.TRANSPOSE:
            return ops.Transpose(tuple(numbers(1))), [x]
        case Kind.SLICE if operator.kind == "SLICE":
            blocks = zip(numbers(1), numbers(2), strict=True)
            return ops.Slice(tuple(slice(at, at + count) if count >= 0 else slice(None) for at, count in blocks)), [x]
        case Kind.SLICE:
            starts, stops = (
                [None if options[mask] >> axis & 1 else at for axis, at in enumerate(numbers(index))]
                for index, mask in enumerate(("beginMask", "endMask"), 1)
            )
            return ops.Slice(tuple(map(slice, starts, stops, numbers(3)))), [x]
        case Kind.PAD | Kind.REFLECT_PAD:
            return ops.Pad(kind, tuple(map(tuple, numbers(1)))), [x, *inputs[2:]]
        case Kind.DEPTH_TO_SPACE | Kind.SPACE_TO_DEPTH:
            return ops.Blocks(kind, options["blockSize"]), inputs
        case Kind.RESIZE_NEAREST | Kind.RESIZE_LINEAR:
            placings = [placing for placing, option in _PLACINGS.items() if options[option]]
            return ops.Resize(kind, placings[0] if placings else "asymmetric"), inputs
        case Kind.RESHAPE if operator.kind == "SQUEEZE":
            return kind, [x, replace(x, dtype=INDEX, shape=(0,), grid=None, content=np.zeros(0, INDEX))]
    return kind, inputs


def _window(operator: FileOperator, kernel: Shape) -> Window:
    options, sizes = operator.options, operator.inputs[0].shape[1:3]
    dilations = options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)
    window = Window((options["strideH"], options["strideW"]), dilations)
    if options["padding"] == _VALID:
        return window
    fixed = [size for size in sizes if isinstance(size, int)]
    return window._replace(pads=same_pads(fixed, list(map(int, kernel)), window) if len(fixed) == 2 else None)
