"""Where an op looks: the window of a convolution or a pool, and the axes of a reduction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import attribute, count_along, operand, optional_operand, rank, static_shape
from requant.grid import Array


@dataclass(frozen=True)
class Window:
    """A node's attributes with their defaults filled in. Lists have an entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    """All the fronts, then all the backs. Zeros unless the node states them."""
    same: Literal["upper", "lower", None]
    """For SAME padding, the end that gets an odd element."""
    ceil_mode: bool
    counts_padding: bool
    output_padding: list[int]
    output_shape: list[int] | None

    @staticmethod
    def of(node: ir.Node) -> Window:
        """The weight of a convolution must have a fixed shape."""
        kernel = list(attribute(node, "kernel_shape") or (static_shape(operand(node, 1)) or ())[2:])
        mode, count, wanted = attribute(node, "auto_pad", "NOTSET"), len(kernel), attribute(node, "output_shape")
        return Window(
            kernel,
            list(attribute(node, "strides", [1] * count)),
            list(attribute(node, "dilations", [1] * count)),
            list(attribute(node, "pads", [0] * 2 * count)) if mode == "NOTSET" else [0] * 2 * count,
            "upper" if mode == "SAME_UPPER" else "lower" if mode == "SAME_LOWER" else None,
            bool(attribute(node, "ceil_mode")),
            bool(attribute(node, "count_include_pad")),
            list(attribute(node, "output_padding", [0] * count)),
            None if wanted is None else list(wanted)[-count:],
        )

    @property
    def reaches(self) -> list[int]:
        """How many elements lie from the first tap to the last."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def explicit(self) -> bool:
        """Whether `pads` is the padding, whatever the input's size."""
        return self.same is None and self.output_shape is None

    @property
    def dense(self) -> bool:
        return set(self.dilations) == {1}

    @property
    def even(self) -> bool:
        """Whether an average divides every window by the same count."""
        return (self.counts_padding or (self.explicit and not any(self.pads))) and not self.ceil_mode

    def split(self, total: int) -> tuple[int, int]:
        """Padding that the node does not state, in front and behind."""
        return (total // 2, total - total // 2) if self.same == "upper" else (total - total // 2, total // 2)

    def padding(self, axis: int, size: int) -> tuple[int, int]:
        if self.same is None:
            return self.pads[axis], self.pads[axis + len(self.kernel)]
        return self.split(same_padding(size, self.reaches[axis], self.strides[axis]))

    def fits(self, axis: int, size: int) -> bool:
        """Whether there is an output. With `ceil_mode`, a window may overhang by less than a stride."""
        overhang = self.reaches[axis] - size - sum(self.padding(axis, size))
        return size > 0 and overhang < (self.strides[axis] if self.ceil_mode else 1)

    def skipped(self, axis: int, size: int) -> int:
        """Where the windows of an average need less than the whole input, SAME padding is negative, and drops this
        many elements in front."""
        spare = size - (-(-size // self.strides[axis]) - 1) * self.strides[axis] - self.reaches[axis]
        return 0 if self.same is None else max(spare - (self.same == "lower"), 0) // 2

    def divisors(self, axis: int, size: int, outputs: int) -> Array:
        """How many elements an average counts at each of its positions along an axis."""
        front, back = self.padding(axis, size)
        taps = np.arange(self.kernel[axis]) * self.dilations[axis]
        places = np.add.outer(np.arange(outputs) * self.strides[axis], taps) - front
        return np.asarray((places < size + back if self.counts_padding else (places >= 0) & (places < size)).sum(1))


def same_padding(size: int, reach: int, stride: int) -> int:
    """At both ends together, what gives one output for each stride of the input."""
    return max((-(-size // stride) - 1) * stride + reach - size, 0)


def as_conv_attributes(pool: ir.Node) -> dict[str, Any]:
    """The attributes that give a Conv the same window. A pool ignores `pads` beside an `auto_pad`, and a Conv refuses
    them."""
    own = ["ceil_mode", "count_include_pad", *["pads"] * (attribute(pool, "auto_pad", "NOTSET") != "NOTSET")]
    return {name: attr for name, attr in pool.attributes.items() if name not in own}


def reduced_axes(node: ir.Node, count: int | None = None) -> list[int] | None:
    """The axes of a Reduce op, a CumSum or a global pool, if they are known. `count` is its input's rank."""
    count, given = rank(operand(node)) if count is None else count, optional_operand(node, 1)
    axes = attribute(node, "axes", ()) if given is None else array_of(given)
    if count is None or axes is None:
        return None
    if node.op_type.startswith("Global"):
        return list(range(2, count))
    everything = [] if attribute(node, "noop_with_empty_axes") else list(range(count))
    return sorted({int(axis) % count for axis in np.ravel(axes)}) or everything


def reduced_count(node: ir.Node) -> float:
    """How many elements such an op makes one of; infinite if that is not known."""
    axes = reduced_axes(node)
    return count_along(operand(node), slice(None) if axes is None else axes)
