"""What `optimize` returns."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from requant.backends.backend import Artifact
from requant.backends.destination import check_output
from requant.backends.registry import find_format
from requant.graph.save import serialize
from requant.record import Report
from requant.support.errors import InputError


class Result:
    """A compiled model, and the report of how it came about."""

    def __init__(
        self,
        artifact: Artifact,
        report: Report,
        *,
        as_proto: bool,
        source: object = None,
        read: Iterable[Path] = (),
    ) -> None:
        self._source = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._read = [path.absolute() for path in read]
        self._format = find_format(report.format)
        data_files = artifact.model.meta.get("data_files", ()) if isinstance(artifact.model, ir.Model) else ()
        self._stamps = {file: _stamp(file) for file in data_files}
        self.artifact = artifact
        self._as_proto = as_proto
        self.report = report

    @cached_property
    def model(self) -> Any:
        """For ONNX formats, an `onnx.ModelProto` if one was given, and else an `onnx_ir.Model`. For `c` it is the
        source as text, and for `native` the library's bytes."""
        model = self.artifact.model
        return onnx.ModelProto.FromString(serialize(model)) if self._as_proto and isinstance(model, ir.Model) else model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. If that fails, what was at `path` is still there. The suffix must not be that of another
        format. An ONNX result may replace the input model, but nothing replaces any other file that was read."""
        check_output(Path(path), self._format, self._source, self._read)
        # Weights that no pass changed are read from the input's data files only now.
        for file, stamp in self._stamps.items():
            if file.exists() and _stamp(file) != stamp:
                raise InputError(f"{file} has changed since the model was compiled from it", "compile the model again")
        self.artifact.save(Path(path))


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
