"""Run a native library from Python. It needs NumPy alone."""

import _ctypes
import contextlib
import ctypes
import itertools
import mmap
import os
import shutil
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from requant.backends.native.description import Description, PortDescription, read_description
from requant.backends.native.platforms import PATHS, Platform, host
from requant.options import check_timing
from requant.support.errors import InputError, RunError, unknown_name

Array = NDArray[Any]
_ALIGNMENT, _TEAM_BYTES = 64, 256


def load(path: str | os.PathLike[str], threads: int = 1, *, instructions: str | None = None) -> "Library":
    """Load a library that `optimize` wrote with the format `native`. A library is code: load only your own.

    Args:
        path: The .so, .dylib or .dll file.
        threads: How many threads each run may use.
        instructions: The path to run on, such as `avx2` or `plain`. By default, the fastest that the CPU has.

    Raises:
        InputError: The file is no such library, or is built for another system.
    """
    return Library(Path(path), threads, instructions)


class _Needs(NamedTuple):
    """What a run needs, for inputs of some shapes."""

    workspace_bytes: int
    helper_bytes: int
    shapes: list[tuple[int, ...]]
    """Of the outputs."""
    sizes: tuple[int, Array]
    """The address of the free sizes, and their array."""


class Library:
    """A compiled model. It is used as ONNX Runtime's `InferenceSession` is, from any number of threads."""

    def __init__(self, source: Path | bytes, threads: int = 1, instructions: str | None = None) -> None:
        check_timing(threads, 0)
        self._description, self._code, copy = _open(source)
        self._team = _Team(self._code, threads - 1, self._description.helper_bytes)
        weakref.finalize(self, _close, self._code, self._team, copy).atexit = False
        paths = PATHS.get(host().cpu, ("plain",))
        if instructions is not None and instructions not in paths:
            raise unknown_name("instruction set", instructions, paths)
        if (chosen := self._code.requant_prepare_v1(-1 if instructions is None else paths.index(instructions))) < 0:
            raise InputError(f"this CPU does not have {instructions}", "leave `instructions` out")
        self.instructions: str = paths[chosen]
        """The path that it runs on."""
        self._run = self._code.requant_run_v1
        self._run.argtypes = [ctypes.c_void_p] * 3
        self._inputs = [(port.name, port.dtype, tuple(port.shape)) for port in self._description.inputs]
        self._outputs = [port.dtype for port in self._description.outputs]
        self._places = {port.name: place for place, port in enumerate(self._description.outputs)}
        self._pack = struct.Struct(f"{len(self._inputs) + len(self._outputs) + 1}P").pack
        self._last: tuple[object, _Needs | None] = None, None
        """The shapes of the latest run's inputs, and what they need."""
        self._idle: list[tuple[int, Array]] = []
        """Workspaces that no run is using."""

    def get_inputs(self) -> list[PortDescription]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[PortDescription]:
        return list(self._description.outputs)

    def get_modelmeta(self) -> Description:
        """It has the model's `description` and `custom_metadata_map`."""
        return self._description

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The outputs with these names, or with None all of them. The GIL is released meanwhile. `run_options` are
        ONNX Runtime's, and have no effect."""
        inputs, needs = self._checked(input_feed)
        outputs = list(map(np.empty, needs.shapes, self._outputs))
        ports = self._pack(*map(_address, inputs + outputs), needs.sizes[0])
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _aligned(needs.workspace_bytes)
        if workspace[1].size < needs.workspace_bytes + _ALIGNMENT:
            workspace = _aligned(needs.workspace_bytes)
        if self._team.gather(needs.helper_bytes):
            try:
                status = self._run(self._team.address, workspace[0], ports)
            finally:
                self._team.dismiss()
        else:
            status = self._run(None, workspace[0], ports)
        self._idle.append(workspace)
        if status:
            raise RunError("these inputs lead to an index that is out of range", "check the inputs that hold indices")
        return [outputs[self._place(name)] for name in output_names] if output_names else outputs

    def time_steps(self, input_feed: Mapping[str, Any], seconds: float) -> list[float]:
        """The median time of each step on one thread, over whole runs."""
        arrays, needs = self._checked(input_feed)
        arrays += map(np.empty, needs.shapes, self._outputs)
        ports, workspace = self._pack(*map(_address, arrays), needs.sizes[0]), _aligned(needs.workspace_bytes)
        run_step, laps, end = self._code.requant_run_step_v1, list[list[float]](), time.perf_counter() + seconds
        run_step.argtypes = [ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p]
        while len(laps) < 3 or time.perf_counter() < end:
            laps.append([time.perf_counter()])
            for step in range(self._description.step_count):
                run_step(step, workspace[0], ports)
                laps[-1].append(time.perf_counter())
        return list(map(float, np.median(np.diff(laps), axis=0)))

    def _place(self, name: str) -> int:
        if name not in self._places:
            raise unknown_name("output", name, self._places)
        return self._places[name]

    def _checked(self, feed: Mapping[str, Any]) -> tuple[list[Array], _Needs]:
        if not hasattr(feed, "get"):
            raise InputError(f"the feed is a {type(feed).__name__}", "give a mapping from input names to arrays")
        arrays = []
        for name, dtype, shape in self._inputs:
            array = feed.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                array = self._converted(feed, name, dtype, shape)
            arrays.append(array if array.flags.carray else np.require(array, requirements=("C", "A")))
        if len(feed) > len(arrays):
            self._refuse_unknown(feed)
        shapes, (known, needs) = [array.shape for array in arrays], self._last
        if needs is None or shapes != known:
            self._last = shapes, (needs := self._needs_of(shapes))
        return arrays, needs

    def _needs_of(self, shapes: list[tuple[int, ...]]) -> _Needs:
        description, sizes = self._description, dict[str, int]()
        for port, shape in zip(description.inputs, shapes, strict=True):
            for size, count in zip(port.shape, shape, strict=False):
                if size in description.sizes:
                    sizes.setdefault(str(size), count)
            if len(shape) != len(port.shape) or any(
                isinstance(n, int) and n != count for n, count in zip(port.shape, shape, strict=True)
            ):
                message = f"the input `{port.name}` has the shape {list(shape)}, and must have {port.shape}"
                raise InputError(message, "its numbers are fixed; compile another library with `--input-shape`")
        given = np.array([*map(sizes.__getitem__, description.sizes), 0], np.int64)
        needs = [description.workspace_bytes, description.helper_bytes]
        ports = [*description.inputs, *description.outputs]
        if sizes:
            numbers = np.zeros(2 + sum(len(port.shape) for port in ports), np.int64)
            if self._code.requant_measure_v1(*(ctypes.c_void_p(_address(each)) for each in (given, numbers))):
                named = ", ".join(f"{name} = {count}" for name, count in sizes.items())
                raise InputError(f"the model does not take these sizes: {named}", "check the shapes of the inputs")
            needs = numbers.tolist()
        else:
            needs += [int(size) for port in ports for size in port.shape]
        rest = iter(needs[2:])
        wanted = [tuple(itertools.islice(rest, len(port.shape))) for port in ports]
        for port, shape, other in zip(description.inputs, shapes, wanted, strict=False):
            if shape != other:
                message = (
                    f"the input `{port.name}` has the shape {list(shape)}, where the other inputs imply {list(other)}"
                )
                raise InputError(message, f"its shape is {port.shape}")
        return _Needs(needs[0], needs[1], wanted[len(shapes) :], (_address(given), given))

    def _converted(
        self, feed: Mapping[str, Any], name: str, dtype: np.dtype[Any], shape: tuple[int | str, ...]
    ) -> Array:
        if name not in feed:
            self._refuse_unknown(feed)
            raise InputError(f"the input `{name}` is missing", f"give it as {dtype}{list(shape)}")
        try:
            array = np.asarray(feed[name], None if hasattr(feed[name], "dtype") else dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"the input `{name}` is no array of {dtype}: {error}") from error
        if array.dtype != dtype:
            raise InputError(
                f"the input `{name}` is {array.dtype}, and must be {dtype}", f"convert it with `.astype('{dtype}')`"
            )
        return array

    def _refuse_unknown(self, feed: Mapping[str, Any]) -> None:
        names = [name for name, _, _ in self._inputs]
        for name in (name for name in feed if name not in names):
            raise unknown_name("input", str(name), names)


def _address(array: Any) -> int:
    """The first way takes a third of the time, but only arrays that can be written and are not empty."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def _aligned(size: int) -> tuple[int, Array]:
    """An address, and the array that owns the memory."""
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, memory


class _Team:
    """The threads that help one run at a time. They sleep between bursts of runs."""

    def __init__(self, code: ctypes.CDLL, helpers: int, scratch_bytes: int) -> None:
        self._code, self._leading, self._closed = code, threading.Lock(), False
        self._alarms = [threading.Event() for _ in range(helpers)]
        self._equip(scratch_bytes)
        self._threads = [
            threading.Thread(target=self._help, args=(number,), name="requant", daemon=True)
            for number in range(helpers)
        ]
        for thread in self._threads:
            thread.start()

    def _equip(self, scratch_bytes: int) -> None:
        """More scratch memory comes with a new team, which no helper that still holds the old memory can be in."""
        self._scratch_bytes = scratch_bytes
        self._equipment = _aligned(_TEAM_BYTES), [_aligned(scratch_bytes) for _ in self._alarms]
        self.address = self._equipment[0][0]

    def gather(self, scratch_bytes: int) -> bool:
        """False if there are no helpers, or another run has them."""
        if not self._alarms or not self._leading.acquire(blocking=False):
            return False
        if scratch_bytes > self._scratch_bytes:
            self._equip(2 * scratch_bytes)
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        return True

    def dismiss(self) -> None:
        self._leading.release()

    def close(self) -> None:
        self._closed = True
        for alarm, thread in zip(self._alarms, self._threads, strict=True):
            alarm.set()
            if thread is not threading.current_thread():  # the collector may run on any thread
                thread.join()

    def _help(self, number: int) -> None:
        while not self._closed and self._alarms[number].wait() and not self._closed:
            team, scratches = self._equipment
            self._code.requant_help_v1(ctypes.c_void_p(team[0]), ctypes.c_void_p(scratches[number][0]))
            if not self._leading.locked():
                self._alarms[number].clear()


def _open(source: Path | bytes) -> tuple[Description, ctypes.CDLL, Path]:
    """It loads a private copy. The system would otherwise hand back an older library of the same name, and crash the
    process if the file were overwritten."""
    name = str(source) if isinstance(source, Path) else "the library"
    try:
        handle, copy = tempfile.mkstemp(host().suffix if host().is_known else "", "requant-")
    except OSError as error:
        raise InputError(f"cannot copy {name} to the temporary folder: {error.strerror}", "set TMPDIR") from error
    try:
        os.close(handle)
        shutil.copyfile(source, copy) if isinstance(source, Path) else Path(copy).write_bytes(source)
        return _describe(Path(copy), name), ctypes.CDLL(copy), Path(copy)
    except OSError as error:
        remedy = "check the path, and that the temporary folder has room and may hold programs"
        raise InputError(f"cannot load {name}: {error.strerror or error}", remedy) from error
    finally:
        _remove(Path(copy))


def _describe(path: Path, name: str) -> Description:
    if not (size := path.stat().st_size):
        raise InputError(f"{name} is empty", "copy or compile it again")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        # Linux maps a file that was cut short, and crashes on its missing part. An ELF file ends with its sections.
        if content[:6] == b"\x7fELF\2\1" and size >= 64:
            start, entry, count = struct.unpack_from("<Q10xHH", content, 40)
            if size < start + entry * count:
                raise InputError(f"{name} is cut short", "copy or compile it again")
        description = read_description(content, name)
    if Platform.named(description.platform) != host():
        message = f"{name} is built for {description.platform}, and this machine is {host().name}"
        raise InputError(message, "compile the model without `--target` to run it here")
    return description


def _remove(copy: Path) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a library until it is unloaded
        copy.unlink()


def _close(code: ctypes.CDLL, team: _Team, copy: Path) -> None:
    team.close()
    if sys.platform == "win32":
        _ctypes.FreeLibrary(code._handle)
        _remove(copy)
    else:
        _ctypes.dlclose(code._handle)
