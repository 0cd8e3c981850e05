"""Give buffers offsets, so that those in use at one time do not overlap."""

from collections.abc import Sequence

from requant.backends.native.plan.steps import Buffer

ALIGNMENT = 64


def aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def assign_offsets(uses: Sequence[Sequence[Buffer]], *, reuse: bool = True) -> int:
    """`uses` are the buffers of each moment. The largest goes first, into the lowest gap. It gives the total size."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for moment, buffers in enumerate(uses):
        for buffer in buffers:
            spans[buffer] = (spans.get(buffer, (moment,))[0], moment) if reuse else (0, 0)
    living: list[list[Buffer]] = [[] for _ in uses]
    total = 0
    for buffer in sorted(spans, key=lambda buffer: -buffer.size):
        moments = living[spans[buffer][0] : spans[buffer][1] + 1]
        buffer.offset = 0 if reuse else total
        for other in sorted(
            {other for buffers in moments for other in buffers} if reuse else (), key=lambda b: b.offset
        ):
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = max(buffer.offset, aligned(other.offset + other.size))
        for buffers in moments:
            buffers.append(buffer)
        total = max(total, aligned(buffer.offset + buffer.size))
    return total
