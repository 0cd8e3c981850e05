"""A decoder's samples have many lengths, and a graph with fixed sizes takes one."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, fits, name_of
from requant.grid import Array
from requant.samples.samples import Samples


def fitted_samples(samples: Samples, model: ir.Model) -> Samples:
    """The samples that the model takes. If there are none, all of them, cut or repeated to its sizes."""
    inputs = [value for value in fed_inputs(model) if value.shape is not None]
    fitting = [
        at
        for at, feed in zip(samples.positions, samples, strict=True)
        if all(fits(value, feed[name_of(value)].shape) for value in inputs)
    ]
    return samples.only(fitting) if fitting else _Resized(samples, inputs)


class _Resized(Samples):
    def __init__(self, samples: Samples, inputs: list[ir.Value]) -> None:
        vars(self).update(vars(samples))
        self._sizes = {name_of(value): dims(value) or [] for value in inputs}

    def __iter__(self) -> Iterator[Feed]:
        for feed in super().__iter__():
            yield {name: resized(array, self._sizes.get(name, ())) for name, array in feed.items()}


def resized(array: Array, sizes: Sequence[int | None]) -> Array:
    """Cropped or repeated along each axis that has a size. What was empty is filled with zeros."""
    for axis, size in enumerate(sizes):
        if size is not None and array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
        elif size is not None:
            array = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    return np.asarray(array)
