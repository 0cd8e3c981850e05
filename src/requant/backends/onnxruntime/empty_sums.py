"""A product that sums over nothing is zero, but ONNX Runtime's integer kernels then leave their output unwritten."""

import re
from collections.abc import Iterable

import onnx_ir as ir

from requant.graph.lifted import Origin, grid_of
from requant.graph.nodes import name_of, operand, sizes_of
from requant.kernels.layer import layers_of
from requant.passes.job import Job


def pad_empty_sums(job: Job) -> None:
    """Give one more term, of zero, to a product of two activations whose depth may be zero on its own, as when
    attention reads an empty cache."""
    for layer in layers_of(job.model, "MatMul"):
        left, right, result = layer.input.shape, layer.weight.shape, layer.node.outputs[0].shape
        if not job.layers.is_integer(layer.node) or left is None or right is None or result is None or len(right) < 2:
            continue
        depths = (left[-1], right[-2])
        if any(isinstance(depth, int) or _symbols([depth]) & _symbols(result) for depth in depths):
            continue
        edit = job.editor.exact("pad-empty-sum", layer.node)
        for index, shape, axis in ((0, left, len(left) - 1), (1, right, len(right) - 2)):
            value, ends = operand(layer.node, index), [int(at == axis) for at in range(len(shape))]
            sizes = [None if at == axis else size for at, size in enumerate(sizes_of(value))]
            padded = edit.at(layer.node).Pad(value, [0] * len(shape) + ends, shape=sizes)
            grid = grid_of(value)
            assert grid is not None
            edit.set_input(layer.node, index, edit.pair(padded, grid.full, Origin("forward", name_of(layer.node))))


def _symbols(sizes: Iterable[int | ir.SymbolicDim]) -> set[str]:
    """The names in these sizes, which may be sums."""
    return {
        name
        for size in sizes
        if not isinstance(size, int)
        for name in re.findall(r"[A-Za-z_]\w*(?![\w(])", size.value or "")
    }
