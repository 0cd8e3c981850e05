"""What convolution and pooling share: the layout of images, and a window that slides over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from requant.ops.geometry import Window, same_padding
from requant.program import ops
from requant.program.ir import Tensor
from requant.program.layout import View, channels_last
from requant.program.lower.translation import Translation
from requant.program.sizes import Formula, Shape, Size
from requant.program.sliding import halves

T = TypeVar("T")


@dataclass(frozen=True)
class ImageLayout:
    """The order of an image's four axes. A sequence is an image of one row."""

    channels_first: bool

    @property
    def spatial(self) -> slice:
        return slice(2, 4) if self.channels_first else slice(1, 3)

    def arranged(self, batch: T, channels: T, rows: T, columns: T) -> list[T]:
        return [batch, channels, rows, columns] if self.channels_first else [batch, rows, columns, channels]

    def shape(self, t: Translation, shape: Shape) -> Shape:
        if len(shape) not in (3, 4):
            raise t.unsupported(f"it has {len(shape) - 2} spatial axes, and kernels take 1 or 2")
        return tuple(self.arranged(*shape[:2], *(1, *shape[2:])[-2:]))

    def image(self, t: Translation, view: View) -> Tensor:
        return t.place(view, None if self.channels_first else channels_last(view.rank), self.shape(t, view.shape))

    def order(self, rank: int) -> list[int | None]:
        """The ONNX axis of each of the image's."""
        return self.arranged(0, 1, *((None, 2) if rank == 3 else (2, 3)))


CHANNELS_LAST = ImageLayout(channels_first=False)


def layout_of(t: Translation) -> ImageLayout:
    """The one that the back end asks for."""
    return ImageLayout(t.capabilities.channels_first)


@dataclass(frozen=True)
class Slide:
    """A window's way along one axis."""

    size: Size
    count: Size
    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int] | None
    """None is SAME padding of a symbolic size."""

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def needed(self) -> tuple[int, int] | None:
        """The padding that some window reads: more than is given with `ceil_mode`, and often less."""
        if self.pads is None or isinstance(self.size, Formula) or isinstance(self.count, Formula):
            return self.pads
        return self.pads[0], max((self.count - 1) * self.stride + self.reach - self.size - self.pads[0], 0)

    @property
    def is_same(self) -> bool:
        if self.pads is None:
            return True
        if isinstance(self.size, Formula):
            return self.stride == 1 and self.pads == halves(self.reach - 1)
        same = halves(same_padding(self.size, self.reach, self.stride))
        return self.count == -(-self.size // self.stride) and self.needed == same


def slides(t: Translation, node: ir.Node) -> list[Slide]:
    """For height and width."""
    sizes, counts, window = t.view(node.inputs[0]).shape[2:], t.shape_of(node.outputs[0])[2:], Window.of(node)
    found = [Slide(1, 1, 1, 1, 1, (0, 0))]
    for axis, size in enumerate(sizes):
        # Native pools skip what hangs over the edge, as they do padding.
        skips = t.capabilities.size_formulas and not (window.counts_padding and any(window.pads))
        overhangs = window.ceil_mode and not skips
        if isinstance(size, Formula) and (overhangs or window.same == "lower"):
            raise t.needs_sizes()
        pads = window.padding(axis, size) if isinstance(size, int) else None if window.same else window.padding(axis, 0)
        found.append(Slide(size, counts[axis], window.kernel[axis], window.strides[axis], window.dilations[axis], pads))
    return found[-2:]


def window_of(ways: Sequence[Slide], layout: ImageLayout) -> ops.Window:
    rows, columns = ways
    pads = None if rows.needed is None or columns.needed is None else (rows.needed, columns.needed)
    return ops.Window((rows.stride, columns.stride), (rows.dilation, columns.dilation), pads, layout.channels_first)


def is_same_or_none(ways: Sequence[Slide]) -> bool:
    """Whether the window has no padding, or just as much as gives one output for each stride."""
    return all(slide.needed == (0, 0) for slide in ways) or all(slide.is_same for slide in ways)
