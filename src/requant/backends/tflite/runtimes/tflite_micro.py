"""TFLite Micro's interpreter, with its reference kernels."""

import importlib.util
from collections.abc import Sequence

from requant.execution.child import call
from requant.execution.session import require
from requant.grid import Array
from requant.support.errors import RunError, as_run_error

_STEP = 256
_SMALLEST_TRIED = 2048
"""In less, the allocator may have no room for itself."""


def is_installed() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def run(content: bytes, feeds: Sequence[Sequence[Array]], outputs: int, arena_bytes: int) -> list[list[Array]]:
    """The outputs of a .tflite file for each list of inputs. The interpreter tells neither how many there are nor how
    much memory it needs."""
    return call("TFLite Micro", _run, content, feeds, outputs, arena_bytes)


def _run(content: bytes, feeds: Sequence[Sequence[Array]], outputs: int, arena_bytes: int) -> list[list[Array]]:
    module, results = require("tflite_micro", "tflite-micro").runtime, []
    with as_run_error("TFLite Micro", "run"):
        interpreter = module.Interpreter.from_bytes(content, arena_size=arena_bytes)
        for feed in feeds:
            for position, array in enumerate(feed):
                interpreter.set_input(array, position)
            interpreter.invoke()
            results.append([interpreter.get_output(position).copy() for position in range(outputs)])
    return results


def least_arena(content: bytes, too_few: int, enough: int) -> int:
    """The bytes with which the file just loads, found by bisection."""
    low, high = max(too_few, _SMALLEST_TRIED) // _STEP, -(-enough // _STEP)
    while high - low > 1:
        middle = min((low + high) // 2, 2 * low)
        try:
            run(content, [], 0, middle * _STEP)
            high = middle
        except RunError:  # some kernels crash when they get no memory
            low = middle
    return high * _STEP
