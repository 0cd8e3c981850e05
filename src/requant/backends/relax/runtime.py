"""Apache TVM: import a model as Relax, compile it for LLVM, and run it."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from requant.execution.child import Remote
from requant.execution.executable import Executable
from requant.execution.session import Feed, Session, require
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, nodes_of, operand, static_shape
from requant.graph.save import INLINE_LIMIT, serialize, weight_bytes
from requant.grid import Array
from requant.support.errors import RunError
from requant.targets import Target
from requant.verification.runtime import Runtime


def load(model: ir.Model, threads: int = 0) -> Session:
    """TVM takes its thread count from TVM_NUM_THREADS alone."""
    inputs = [name_of(value) for value in fed_inputs(model)]
    return Remote(
        "TVM", _open_serialized, lambda: contextlib.nullcontext((_as_proto(model).SerializeToString(), inputs))
    )


TVM = Runtime("tvm", load)


def runtime(target: Target | None) -> Runtime:
    return TVM


def load_saved(text: str, inputs: Sequence[str]) -> Session:
    """From the JSON of a module."""
    return Remote("TVM", _open, lambda: contextlib.nullcontext((text, inputs)))


def load_file(path: Path, like: ir.Model, threads: int) -> Executable:
    """An ONNX file, or the .json of a module. Kernels that nobody has tuned take one thread."""
    arguments = path, list(map(name_of, fed_inputs(like)))
    return Executable(like, TVM.name, Remote("TVM", _open_file, lambda: contextlib.nullcontext(arguments)))


def _open_file(path: Path, inputs: Sequence[str]) -> Session:
    with path.open("rb") as file:
        saved = file.read(1) == b"{"
    with _as_run_error("read"):
        source = path.read_text(encoding="utf-8") if saved else onnx.load(path, format="protobuf")
    return _open(source, inputs)


def _open_serialized(content: bytes, inputs: Sequence[str]) -> Session:
    return _open(onnx.ModelProto.FromString(content), inputs)


def _open(source: onnx.ModelProto | str, inputs: Sequence[str]) -> Session:
    saved = isinstance(source, str)
    return _compile(require("tvm", "relax").ir.load_json(source) if saved else _import(source), inputs)


def import_module(model: ir.Model) -> Any:
    """An IRModule that holds its weights. `main` takes the model's inputs in order, under their own names."""
    return _import(_as_proto(model))


def _as_proto(model: ir.Model) -> onnx.ModelProto:
    if weight_bytes(model) > INLINE_LIMIT:
        raise RunError("TVM's importer takes models of up to 2 GB")
    proto: onnx.ModelProto = onnx.ModelProto.FromString(serialize(_with_integer_zero_points(model)))
    _name_dimensions(proto.graph)
    return proto


def _with_integer_zero_points(model: ir.Model) -> ir.Model:
    """`R.dequantize` takes float8 codes, but no zero point of their type. ONNX's must be 0 anyway."""

    def on_floats(each: ir.Model) -> list[ir.Node]:
        nodes = nodes_of(each, "DequantizeLinear")
        return [node for node in nodes if (dtype := operand(node).dtype) and dtype.is_floating_point()]

    if not on_floats(model):
        return model
    edit = Edit(model.clone())
    for node in on_floats(edit.model):
        edit.set_input(node, 2, edit.constant(np.zeros(static_shape(operand(node, 1)) or (), np.int8), "zero_point"))
    return edit.model


def _import(proto: Any) -> Any:
    frontend = require("tvm.relax.frontend.onnx", "relax")
    with _as_run_error("import"):
        return frontend.from_onnx(proto, sanitize_input_names=False)


def _compile(module: Any, inputs: Sequence[str]) -> Session:
    tvm, relax = require("tvm", "relax"), require("tvm.relax", "relax")
    with _as_run_error("compile"):
        module = relax.transform.DecomposeOpsForInference()(module)
        main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]

    def run(feed: Feed) -> list[Array]:
        with _as_run_error("run"):
            result = main(*(tvm.runtime.tensor(np.asarray(feed[name], order="C")) for name in inputs))
            single = isinstance(result, tvm.runtime.Tensor | tvm.runtime.ShapeTuple | int)
            return [np.asarray(r.numpy() if hasattr(r, "numpy") else r) for r in ([result] if single else result)]

    return run


def _name_dimensions(graph: onnx.GraphProto) -> None:
    """The importer takes -1 for a size, and reads a name such as `batch-size` as arithmetic."""
    names: dict[object, str] = {}
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                continue
            key = dim.dim_param or (value.name, axis)
            dim.dim_param = dim.dim_param if dim.dim_param.isidentifier() else names.setdefault(key, f"_n{len(names)}")


@contextlib.contextmanager
def _as_run_error(verb: str) -> Iterator[None]:
    """The importer warns freely, and names the op that it fails on only by printing it."""
    printed = io.StringIO()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(printed):
            yield
    except Exception as error:  # it raises every built-in kind
        op = re.search(r"Error converting operator (\w+)", printed.getvalue())
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise RunError(f"TVM cannot {verb} {f'a {op[1]} of ' if op else ''}the model: {cause}") from error
