"""Give buffers offsets, so that those in use at one time do not overlap."""

import functools
from collections.abc import Sequence
from typing import overload

from requant.backends.native.plan.steps import Buffer
from requant.program.sizes import Size, ceil_div, larger, typical

ALIGNMENT = 64


@overload
def aligned(size: int, multiple: int = ...) -> int: ...
@overload
def aligned(size: Size, multiple: int = ...) -> Size: ...
def aligned(size: Size, multiple: int = ALIGNMENT) -> Size:
    return ceil_div(size, multiple) * multiple


def assign_offsets(uses: Sequence[Sequence[Buffer]], *, reuse: bool = True) -> Size:
    """`uses` are the buffers of each moment. It gives the total size.

    At typical sizes, the largest goes first, into the lowest gap. At any others they keep that order.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    for moment, buffers in enumerate(uses):
        for buffer in buffers:
            spans[buffer] = spans.get(buffer, (moment,))[0], moment
    total: Size = 0
    if not reuse:
        for buffer in spans:
            buffer.offset, total = total, total + aligned(buffer.size)
        return total
    sizes, starts = {buffer: max(typical(buffer.size), 1) for buffer in spans}, dict[Buffer, int]()
    living: list[list[Buffer]] = [[] for _ in uses]

    def neighbours(buffer: Buffer) -> list[Buffer]:
        return list(dict.fromkeys(each for at in range(spans[buffer][0], spans[buffer][1] + 1) for each in living[at]))

    for buffer in sorted(spans, key=lambda buffer: -sizes[buffer]):
        start = 0
        for other in sorted(neighbours(buffer), key=starts.__getitem__):
            if start + sizes[buffer] <= starts[other]:
                break
            start = max(start, aligned(starts[other] + sizes[other]))
        starts[buffer] = start
        for buffers in living[spans[buffer][0] : spans[buffer][1] + 1]:
            buffers.append(buffer)
    ends: dict[Buffer, Size] = {}
    for buffer in sorted(starts, key=starts.__getitem__):
        buffer.offset = largest([ends[other] for other in neighbours(buffer) if other in ends])
        ends[buffer] = buffer.offset + aligned(buffer.size)
    return largest(list(ends.values()))


def largest(sizes: Sequence[Size]) -> Size:
    """In halves, so that the formula stays shallow."""
    distinct = list(dict.fromkeys(sizes)) or [0]
    if len(distinct) <= 8:
        return functools.reduce(larger, distinct)
    return larger(largest(distinct[: len(distinct) // 2]), largest(distinct[len(distinct) // 2 :]))
