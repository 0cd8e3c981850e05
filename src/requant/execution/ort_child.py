"""ONNX Runtime's sessions, in the child process. It imports little, so that the child starts quickly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from requant.support.errors import as_run_error
from requant.support.installed import import_onnxruntime

NAME = "ONNX Runtime"

onnxruntime = import_onnxruntime()
onnxruntime.disable_telemetry_events()


@dataclass(frozen=True)
class Settings:
    """Session options, in a form that can be sent to the child process."""

    threads: int = 0
    """With none, the runtime chooses."""
    level: str = "ORT_ENABLE_ALL"
    fields: Mapping[str, Any] = field(default_factory=dict)
    entries: Mapping[str, str] = field(default_factory=dict)
    in_order: bool = False
    """Whether nodes run in the model's order. In its own, the runtime may dequantize every weight before it starts."""

    libraries: Sequence[Path] = ()
    """Of custom ops."""

    def options(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, self.level)
        options.intra_op_num_threads, options.log_severity_level = self.threads, 4
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not self.threads:  # such a session runs once or twice, and is not timed
            options.enable_mem_pattern = False
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        for library in self.libraries:
            options.register_custom_ops_library(str(library))
        for name, value in self.fields.items():
            setattr(options, name, value)
        for name, entry in self.entries.items():
            options.add_session_config_entry(name, entry)
        return options


class Loaded:
    def __init__(self, session: Any) -> None:
        self._session, self._wanted = session, [value.name for value in session.get_inputs()]

    def __call__(self, feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        with as_run_error(NAME, "run"):
            outputs: list[NDArray[Any]] = self._session.run(None, {name: feed[name] for name in self._wanted})
        return outputs

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())


def open_loaded(source: bytes | Path, settings: Settings) -> Loaded:
    with as_run_error(NAME, "load"):
        return Loaded(onnxruntime.InferenceSession(source, settings.options(), providers=["CPUExecutionProvider"]))
