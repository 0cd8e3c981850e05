"""What convolution and pooling share: images with channels last, and a window that slides over them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.kernels import Padding
from requant.backends.tflite.layout import View, channels_last
from requant.backends.tflite.model import Shape, Size, Tensor
from requant.backends.tflite.translation import Translation
from requant.ops.geometry import Window, same_padding


def image_shape(t: Translation, shape: Shape) -> Shape:
    """NHWC. A sequence is an image of one row."""
    if len(shape) not in (3, 4):
        raise t.unsupported(f"it has {len(shape) - 2} spatial axes, and kernels take 1 or 2")
    return (shape[0], *(1, *shape[2:])[-2:], shape[1])


def image(t: Translation, view: View) -> Tensor:
    return t.place(view, channels_last(view.rank), image_shape(t, view.shape))


def image_order(rank: int) -> tuple[int | None, ...]:
    return (0, None, 2, 1) if rank == 3 else channels_last(4)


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
        if self.pads is None or isinstance(self.size, str) or isinstance(self.count, str):
            return self.pads
        return self.pads[0], max((self.count - 1) * self.stride + self.reach - self.size - self.pads[0], 0)

    @property
    def is_same(self) -> bool:
        if self.pads is None:
            return True
        if isinstance(self.size, str):
            return self.stride == 1 and self.pads == _halves(self.reach - 1)
        same = _halves(same_padding(self.size, self.reach, self.stride))
        return self.count == -(-self.size // self.stride) and self.needed == same


def slides(t: Translation, node: ir.Node) -> list[Slide]:
    """For height and width."""
    sizes, counts, window = t.view(node.inputs[0]).shape[2:], t.shape_of(node.outputs[0])[2:], Window.of(node)
    found = [Slide(1, 1, 1, 1, 1, (0, 0))]
    for axis, size in enumerate(sizes):
        if isinstance(size, str) and (window.ceil_mode or window.same == "lower"):
            raise t.needs_sizes()
        pads = window.padding(axis, size) if isinstance(size, int) else None if window.same else window.padding(axis, 0)
        found.append(Slide(size, counts[axis], window.kernel[axis], window.strides[axis], window.dilations[axis], pads))
    return found[-2:]


def padded(
    t: Translation, x: Tensor, window: Sequence[Slide], fill: float = 0.0, *, averages: bool = False
) -> tuple[Tensor, dict[str, int]]:
    """The input, and the options for a window. Kernels pad in two ways only; any other takes a PAD."""
    padding = own_padding(window)
    if t.dialect.for_npu and padding != Padding.VALID and max(slide.stride for slide in window) > 3 and not averages:
        # The NPU takes long strides only without padding. Vela would merge a PAD into the window, and then crash.
        for axis, slide in enumerate(window, 1):
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in slide.needed or (0, 0)]
            front, back = (t.like(np.full(t.fixed(shape), fill), x) for shape in shapes)
            x, padding = t.concat([part for part in (front, x, back) if part.shape[axis]], axis), Padding.VALID
    if padding is None:
        x = t.pad(x, [(0, 0), *(slide.needed or (0, 0) for slide in window), (0, 0)], fill)
    mode = Padding.VALID if padding is None else padding
    return x, {"padding": int(mode), "strideH": window[0].stride, "strideW": window[1].stride}


def own_padding(window: Sequence[Slide]) -> Padding | None:
    if all(slide.needed == (0, 0) for slide in window):
        return Padding.VALID
    return Padding.SAME if all(slide.is_same for slide in window) else None


def _halves(total: int) -> tuple[int, int]:
    return total // 2, total - total // 2
