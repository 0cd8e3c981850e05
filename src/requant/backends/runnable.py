"""A model of either format, loaded in a runtime, that takes and gives arrays as another version of it does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from requant.accuracy.outputs import Outputs
from requant.backends import find_runtime
from requant.backends.flat_file import RUNTIME, FlatModel, is_flat
from requant.execution.session import Feed, Session
from requant.frontend.load import ModelSource
from requant.frontend.opening import Shapes, open_model
from requant.graph.interface import fed_inputs
from requant.graph.nodes import fits, name_of
from requant.grid import Array
from requant.support.errors import InputError
from requant.verification.runtime import Runtime


@dataclass(frozen=True)
class Runnable:
    model: ir.Model
    """Of a .tflite file, only the inputs and outputs."""
    runtime: str
    session: Session
    flat: FlatModel | None = None

    @staticmethod
    def of_flat(source: ModelSource | bytes, threads: int = 0) -> "Runnable":
        flat = FlatModel(source, threads)  # type: ignore[arg-type]
        return Runnable(flat.interface, RUNTIME, flat.session, flat)

    def fitted(self, feed: Feed) -> Feed | None:
        """Another version's feed, by name or else by position, with channels moved if need be. None if it cannot be."""
        inputs = fed_inputs(self.model)
        arrays = _paired(list(map(name_of, inputs)), feed)
        if arrays is None:
            return None
        fitted = {}
        for value, array in zip(inputs, arrays, strict=True):
            moved = _moved(array, lambda shape, value=value: value.shape is None or fits(value, shape))  # type: ignore[misc]
            dtype = array.dtype if value.dtype is None or value.meta.get("span") else value.dtype.numpy()
            if moved is None or (dtype.kind == "f") != (array.dtype.kind == "f"):
                return None
            fitted[name_of(value)] = moved.astype(dtype, copy=False)
        return fitted

    def stored(self, feed: Feed) -> Feed:
        """What `session` takes."""
        return self.flat.stored(feed) if self.flat else feed

    def run(self, feed: Feed, like: Outputs | None = None) -> Outputs:
        """With `like`, the outputs have its names and layouts."""
        arrays = self.flat.run(feed, like) if self.flat else self.session(feed)
        if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            raise InputError("an output is a sequence or a map, which no metric reads", "cut it off with `--outputs`")
        outputs = dict(zip(map(name_of, self.model.graph.outputs), map(np.asarray, arrays), strict=True))
        if like is None:
            return outputs
        if (paired := _paired(list(like), outputs)) is None:
            message = f"one model has {len(like)} outputs, and another {len(outputs)} with other names"
            raise InputError(message, "give versions of one model")
        moved = (_moved(array, want.shape.__eq__) for array, want in zip(paired, like.values(), strict=True))
        return {name: array if new is None else new for name, array, new in zip(like, paired, moved, strict=True)}


def runtime_for_onnx(name: str | None, sources: Sequence[object]) -> Runtime:
    """A .tflite file runs in LiteRT, whatever the others do."""
    if name == RUNTIME and not all(map(is_flat, sources)):
        raise InputError("LiteRT runs no ONNX model", "leave `--runtime` out: .tflite files run in LiteRT anyway")
    return find_runtime("onnxruntime" if name in (None, RUNTIME) else str(name))


def load_runnable(source: ModelSource | bytes, runtime: Runtime, shapes: Shapes | None = None) -> Runnable:
    if isinstance(source, bytes) or is_flat(source):
        return Runnable.of_flat(source)
    model = open_model(source, shapes, skip_unknown=True)
    return Runnable(model, runtime.name, load_as_users_do(source, model, runtime, 0))


def load_as_users_do(source: ModelSource, model: ir.Model, runtime: Runtime, threads: int) -> Session:
    """A runtime that can reads the file itself, unless its data lies behind links, which it refuses."""
    if runtime.load_file and isinstance(source, Path) and not (source.is_symlink() and model.meta["data_files"]):
        return runtime.load_file(source, threads)
    return runtime.load(model, threads=threads) if threads else runtime.load(model)


def _paired(names: Sequence[str], arrays: Mapping[str, Array]) -> list[Array] | None:
    if set(names) <= set(arrays):
        return [arrays[name] for name in names]
    return list(arrays.values()) if len(arrays) == len(names) else None


def _moved(array: Array, suits: Callable[[tuple[int, ...]], bool]) -> Array | None:
    """As it is, or with its channels last or first."""
    turned = [np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1)] if array.ndim > 2 else []
    return next((np.asarray(each, order="C") for each in [array, *turned] if suits(each.shape)), None)
