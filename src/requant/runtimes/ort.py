"""ONNX Runtime on the CPU."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from requant.graph.nodes import CONTRIB, attribute, nodes_of
from requant.graph.save import save, serialize, weight_bytes
from requant.grid import Array
from requant.ops import Trait, ops_with
from requant.runtimes.session import Feed, Session, as_run_error

_IN_MEMORY_LIMIT = 500_000_000

onnxruntime.disable_telemetry_events()


def load_reference(model: ir.Model, threads: int = 0) -> Session:
    """The model as the ONNX specification reads it: no graph optimization."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Packing constant weights reorders sums, so results would depend on which weights are constants.
    # But only packed does MatMulNBits round its input as it says it will.
    if not any(attribute(node, "accuracy_level") == 4 for node in nodes_of(model, f"{CONTRIB}.MatMulNBits")):
        options.add_session_config_entry("session.disable_prepacking", "1")
    return as_session(open_session(model, options, threads))


def load_optimized(model: ir.Model, threads: int = 0) -> Session:
    return as_session(open_session(model, onnxruntime.SessionOptions(), threads))


def load_file(path: Path, threads: int = 0) -> Session:
    """As an application loads a model: from its file, with default options."""
    options = _configured(onnxruntime.SessionOptions(), threads)
    with as_run_error("ONNX Runtime", "load"):
        return as_session(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]))


def optimized_graph(model: ir.Model) -> onnx.GraphProto:
    """What ONNX Runtime makes of the model, before it changes layouts. Large weights are left out."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        open_session(model, options)
        return onnx.load(options.optimized_model_filepath, load_external_data=False).graph


def _configured(options: Any, threads: int) -> Any:
    """With no thread count, the runtime chooses."""
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not threads:  # such a session runs once or twice, and is not timed
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def open_session(model: ir.Model, options: Any, threads: int = 0) -> Any:
    _configured(options, threads)
    with (
        as_run_error("ONNX Runtime", "load"),
        _seeded(model),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        if weight_bytes(model) < _IN_MEMORY_LIMIT:
            return onnxruntime.InferenceSession(serialize(model), options, providers=["CPUExecutionProvider"])
        save(model, path := Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@contextlib.contextmanager
def _seeded(model: ir.Model) -> Iterator[None]:
    """The runtime seeds a random op by its position, so two versions of a model would draw different noise."""
    unseeded = [node for node in nodes_of(model, *ops_with(Trait.RANDOM)) if "seed" not in node.attributes]
    for node in unseeded:
        node.attributes["seed"] = ir.AttrFloat32("seed", 0.0)
    try:
        yield
    finally:
        for node in unseeded:
            del node.attributes["seed"]


def as_session(session: Any) -> Session:
    wanted = [value.name for value in session.get_inputs()]

    def run(feed: Feed) -> list[Array]:
        with as_run_error("ONNX Runtime", "run"):
            outputs: list[Array] = session.run(None, {name: feed[name] for name in wanted})
        return outputs

    return run
