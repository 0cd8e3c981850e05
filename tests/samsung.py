"""Samsung's verifier and reference runtime for Circle files, from the `tico` package."""

import importlib
import importlib.util
import sys

import pytest

CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}
"""Its kernels for these call PyTorch. The others need only NumPy."""
HAS_TORCH = importlib.util.find_spec("torch") is not None


def _module(name):
    pytest.importorskip("circle_schema")
    if "tico" not in sys.modules:
        if (spec := importlib.util.find_spec("tico")) is None:
            pytest.skip("tico is not installed; `make test` installs it")
        # The package's own __init__ imports its PyTorch exporter, so it is not run.
        sys.modules["tico"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"tico.circle.{name}")


def errors(content):
    report = _module("document").CircleDocument.from_bytes(content).verify(raise_on_error=False)
    return [issue.format() for issue in report.errors]


def run(content, feeds):
    """The outputs for each feed. The runtime verifies the file, and computes in float between its grids."""
    module = _module("runtime")
    runtime = module.CircleReferenceRuntime(content)
    return [runtime.run(list(feed.values()), mode=module.ExecutionMode.FAKE_QUANTIZE).outputs for feed in feeds]
