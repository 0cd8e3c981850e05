"""Other values for the inputs that steer a model: lengths, shapes, rates, indices and factors."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.decoders.roles import Roles
from requant.execution.session import Feed
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, name_of, op_of, static_shape
from requant.samples.generate import compared_with, expected_range, reached

Guess = Callable[[Feed, tuple[int, ...]], ArrayLike]
"""From the other inputs and an input's shape, to values that broadcast to that shape."""
Guesses = Mapping[str, Guess]
"""By the name of an input."""

_FEW = 8
"""Floats with more elements than this are data."""
_MOST_COMPARED = 4
_MOST_MEASURED = 2


def guesses(inputs: Sequence[ir.Value], feed: Feed) -> Iterator[Guesses]:
    """The likeliest first: the same kind of guess for all inputs, then a guess for one input, then for two.
    Only the shapes of the `feed` are read."""
    choices = {name_of(value): list(_guesses_for(value, feed)) for value in inputs if _may_steer(value)}
    turns = range(max(map(len, choices.values()), default=0))
    for turn in turns if len(choices) > 1 else ():
        yield {name: each[min(turn, len(each) - 1)] for name, each in choices.items()}
    for turn in turns:
        yield from ({name: each[turn]} for name, each in choices.items() if turn < len(each))
    for pair in itertools.combinations(choices, 2):
        yield from (dict(zip(pair, each, strict=True)) for each in itertools.product(*(choices[n] for n in pair)))


def full_lengths(model: ir.Model) -> Guesses:
    """Each input that says how much of a sequence is real gets the whole of it. At 1, it would mask nearly all."""
    inputs, lengths = fed_inputs(model), Roles(model).lengths
    axes = [
        (size is None, size or 0, -axis, name_of(value))
        for value in inputs
        for axis, size in enumerate(dims(value) or ())
        if axis and value not in lengths
    ]
    if not lengths or not axes:
        return {}
    _, _, axis, name = max(axes, key=lambda each: each[:3])
    return {name_of(value): partial(_size, name, -axis) for value in lengths}


def guessed(feed: Feed, chosen: Guesses) -> Feed:
    changes = {}
    for name, guess in chosen.items():
        old = feed[name]
        changes[name] = np.broadcast_to(guess(feed, old.shape), old.shape).astype(old.dtype, order="C")
    return {**feed, **changes}


def _may_steer(value: ir.Value) -> bool:
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return False
    small = (shape := static_shape(value)) is not None and math.prod(shape) <= _FEW
    return not value.dtype.is_floating_point() or (small and expected_range(value) is None)


def _guesses_for(value: ir.Value, feed: Feed) -> Iterator[Guess]:
    assert value.dtype is not None
    array = feed[name_of(value)]
    if not value.dtype.is_integer():
        yield partial(_number, int(value.dtype.is_floating_point()))
    yield from (partial(_number, number) for number in compared_with(value)[:_MOST_COMPARED])
    if value.dtype == ir.DataType.BOOL:
        return
    splits = any(op_of(node) in ("Split", "SplitToSequence") for _, node in reached(value))
    others = sorted((name for name in feed if name != value.name), key=lambda name: -feed[name].size)
    for name in others[:_MOST_MEASURED] if array.size <= _FEW else ():
        axes = sorted(range(feed[name].ndim), key=lambda axis: -feed[name].shape[axis])
        count = array.shape[-1] if array.ndim else 1
        if count > 1:
            yield from (partial(_sizes, name, start) for start in range(feed[name].ndim - count, -1, -1))
            yield from (partial(_parts if splits else _offsets, name, axis) for axis in axes)
        yield from (partial(_size, name, axis) for axis in axes)
    yield from (partial(_number, 0), _counting, partial(_number, 2), partial(_number, 16_000))


def _number(number: float, feed: Feed, shape: tuple[int, ...]) -> ArrayLike:
    return number


def _counting(feed: Feed, shape: tuple[int, ...]) -> ArrayLike:
    return np.arange(shape[-1]) if shape else 1


def _size(name: str, axis: int, feed: Feed, shape: tuple[int, ...]) -> ArrayLike:
    return int(feed[name].shape[axis])


def _sizes(name: str, start: int, feed: Feed, shape: tuple[int, ...]) -> ArrayLike:
    return np.resize(feed[name].shape[start:], shape[-1])


def _offsets(name: str, axis: int, feed: Feed, shape: tuple[int, ...]) -> ArrayLike:
    """Even steps from the start of another input's axis to its end."""
    return np.linspace(0, feed[name].shape[axis], shape[-1]).round()


def _parts(name: str, axis: int, feed: Feed, shape: tuple[int, ...]) -> ArrayLike:
    """Lengths that add up to another input's axis."""
    return np.diff(_offsets(name, axis, feed, (shape[-1] + 1,)))
