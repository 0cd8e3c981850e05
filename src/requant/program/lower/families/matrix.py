"""Gemm and MatMul: DENSE with a constant matrix, and else MATMUL."""

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.nodes import attribute, is_float, operand, rank
from requant.grid import UINT8, Array
from requant.kernels.layer import Layer
from requant.program.builder import broadcast
from requant.program.ir import FLOAT, Tensor
from requant.program.layout import View, ordered
from requant.program.lower.translation import Translation
from requant.program.lower.weights import Parameters, parameters
from requant.program.ops import Conv, Kind, MatMul, Window
from requant.program.sizes import product

_MOST_AXES = 5


def _product(t: Translation, node: ir.Node) -> None:
    layer = Layer(node)
    if not is_float(layer.weight):
        raise t.unsupported("it multiplies plain integers")
    if any(0 in t.view(value).shape for value in node.inputs[:2]):
        raise t.unsupported("an operand has no elements")
    if is_constant(layer.weight) and rank(layer.weight) == 2:
        view, holds_bias = _fully_connected(t, layer)
    else:
        view, holds_bias = _batch_matmul(t, layer), False
    if not holds_bias and layer.bias_value is not None:
        (y, bias), layout = t.aligned([view, t.operand(layer.bias_value, None)])
        beta = attribute(node, "beta", 1.0)
        total = t.binary(Kind.ADD, y, bias if beta == 1 else t.binary(Kind.MUL, bias, beta))
        view = layout.holding(total) if isinstance(layout, View) else View.of(total, layout)
    t.views[layer.output] = view


def _flipped(view: View, node: ir.Node, name: str) -> View:
    return view.transposed((1, 0)) if attribute(node, name) else view


def _fully_connected(t: Translation, layer: Layer) -> tuple[View, bool]:
    """The result, and whether the bias is in it."""
    # Codes that are rounded at run time lie as their real values do.
    source = _flipped(t.view(layer.input), layer.node, "transA")
    last = source.rank - 1
    # A flattened image has its channels last. The weight's columns follow it, and the image need not move.
    source, columns = source.unscrambled(last)

    def arrange(weight: Array) -> Array:
        rows = layer.by_channel(weight)
        return rows if columns is None else rows[:, columns]

    given = parameters(t, layer, Kind.DENSE, arrange)
    order = (*(axis for axis in source.order if axis != last), last)
    x = t.place(source.holding(given.input(t, layer).tensor), order)
    t.require_equal(x.shape[-1], given.weight.shape[1])
    shape = (*x.shape[:-1], given.weight.shape[0])
    if t.capabilities.flat_products and (given.plan is None or given.plan.storage == UINT8):
        return View.of(t.reshape(_flat_rows(t, x, given), shape), order), given.holds_bias
    return View.of(t.add(Kind.DENSE, [x, *given.operands], shape, given.holds), order), given.holds_bias


def _flat_rows(t: Translation, x: Tensor, given: Parameters) -> Tensor:
    """onert's DENSE takes two axes, and reads only the first scale of uint8 weights. CONV reads all."""
    weight, rows = given.weight, product(x.shape[:-1])
    outputs, inputs = weight.shape
    if weight.grid is None or weight.grid.per_tensor:
        return t.add(Kind.DENSE, [t.reshape(x, (rows, inputs)), weight, given.bias], (rows, outputs), given.holds)
    operands = [t.reshape(x, (rows, 1, 1, inputs)), t.reshape(weight, (outputs, 1, 1, inputs)), given.bias]
    return t.add(Conv(Kind.CONV, Window(pads=None)), operands, (rows, 1, 1, outputs), given.holds)


def _batch_matmul(t: Translation, layer: Layer) -> View:
    node, alpha = layer.node, attribute(layer.node, "alpha", 1.0)
    if t.capabilities.float_sums:
        grids = [(own := t.view(value).tensor.grid) and t.carrier(own) for value in node.inputs[:2]]
        grid = grids[0] if all(g and t.capabilities.has_kernel(Kind.MATMUL, g.storage) for g in grids) else None
    else:
        grid = t.plan(Kind.MATMUL, *node.inputs[:2]) if alpha == 1 and layer.bias_value is None else None
    left = _flipped(t.operand(layer.input, grid), node, "transA")
    right = _flipped(t.operand(layer.weight, grid), node, "transB")
    count = max(left.rank, right.rank, 2)
    if count > _MOST_AXES:
        raise t.unsupported(f"it has more than {_MOST_AXES} axes")
    right = right.widened(2).transposed((1, 0)) if right.rank == 1 else right
    left, right = left.widened(count), right.widened(count)
    (a, adjoint_a), (b, adjoint_b) = _matrices(t, left), _matrices(t, right)
    shape = (*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    y = t.add(MatMul((adjoint_a, adjoint_b)), [a, b], shape, FLOAT if t.capabilities.float_sums else grid)
    y = y if alpha == 1 else t.binary(Kind.MUL, y, alpha)
    vectors = [count - 2 + side for side in (0, 1) if rank(operand(node, side)) == 1]
    kept = [axis for axis in range(count) if axis not in vectors]
    return View.of(t.reshape(y, ordered(shape, kept)))


def _matrices(t: Translation, view: View) -> tuple[Tensor, bool]:
    """The operand, and whether its last two axes are the other way round."""
    plain = tuple(range(view.rank))
    swapped = (*plain[:-2], plain[-1], plain[-2])
    in_place = [view.sequence(order) == sorted(view.sequence(order)) for order in (plain, swapped)]
    adjoint = in_place == [False, True]
    return t.place(view, swapped if adjoint else plain), adjoint


TABLE = {"Gemm": _product, "MatMul": _product}
