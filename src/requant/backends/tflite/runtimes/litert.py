"""LiteRT's interpreter on the CPU, as it comes: XNNPACK takes the operators that it can."""

import importlib.util
from collections.abc import Sequence

from requant.execution.child import call
from requant.execution.session import require
from requant.grid import Array
from requant.support.errors import as_run_error


def is_installed() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs of a .tflite file for each list of inputs."""
    return call("LiteRT", _run, content, feeds)


def _run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    module, results = require("ai_edge_litert.interpreter", "tflite"), []
    with as_run_error("LiteRT", "run"):
        interpreter = module.Interpreter(model_content=content)
        for feed in feeds:
            ports = list(zip(interpreter.get_input_details(), feed, strict=True))
            for port, array in ports:
                if tuple(port["shape"]) != array.shape:
                    interpreter.resize_tensor_input(port["index"], array.shape, strict=True)
            interpreter.allocate_tensors()
            for port, array in ports:
                interpreter.set_tensor(port["index"], array)
            interpreter.invoke()
            results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return results
