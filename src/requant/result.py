"""What `optimize` returns."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from requant.backends.backend import Artifact
from requant.graph.save import check_destination, serialize
from requant.record import Report


class Result:
    """A compiled model, and the report of how it came about."""

    def __init__(self, artifact: Artifact, report: Report, *, as_proto: bool, read: Iterable[Path] = ()) -> None:
        self._read = [path.absolute() for path in read]
        self._artifact = artifact
        self._as_proto = as_proto
        self.report = report

    @cached_property
    def model(self) -> Any:
        """For ONNX formats, an `onnx.ModelProto` if one was given, and else an `onnx_ir.Model`."""
        model = self._artifact.model
        return onnx.ModelProto.FromString(serialize(model)) if self._as_proto and isinstance(model, ir.Model) else model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. If that fails, what was at `path` is still there. It may replace the input model,
        but no other file that was read."""
        check_destination(Path(path), self._read)
        self._artifact.save(Path(path))
