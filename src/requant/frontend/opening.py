"""Open a model for questions, without changing what it computes or how a runtime treats it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from requant.frontend.inference import infer_operators
from requant.frontend.lift import lift
from requant.frontend.load import ModelSource, load
from requant.frontend.normalize import flatten, normalize
from requant.graph.editor import Editor
from requant.graph.interface import fix_input_shapes
from requant.graph.names import name_nodes
from requant.graph.shapes import infer_shapes
from requant.options import Options
from requant.record import Report

Shapes = Mapping[str, Sequence[int]]


def open_model(source: ModelSource, shapes: Shapes | None = None, *, skip_unknown: bool = False) -> ir.Model:
    """Every node is named, and every shape inferred."""
    model = load(source)
    inputs = {value.name for value in model.graph.inputs}
    fix_input_shapes(
        model, {name: tuple(s) for name, s in (shapes or {}).items() if name in inputs or not skip_unknown}
    )
    if model.functions:
        InlinePass()(model)
        name_nodes(model)
    infer_shapes(model)
    infer_operators(model)
    return model


def file_bytes(path: Path, model: ir.Model) -> int:
    """The size of the file that a model was loaded from, with its external data."""
    return sum(file.stat().st_size for file in (path, *model.meta["data_files"]))


def lift_model(model: ir.Model, options: Options, report: Report) -> Editor:
    """From any dialect to pairs and integer constants, in place. Every rewrite is exact. Shapes must be inferred."""
    flatten(model)
    editor = Editor(model, options, report)
    normalize(editor)
    lift(editor)
    return editor
