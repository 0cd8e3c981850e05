"""Read a model into a private copy, and refuse one that is not well formed."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from requant.frontend.mend import mend
from requant.frontend.parse import parse, refuse_other_formats
from requant.frontend.validate import AGAIN, check_versions, graphs_of, refuse_if_inconsistent, validate
from requant.frontend.vendors import define_vendor_ops
from requant.graph.data_files import usual_names
from requant.graph.maps import hide_maps
from requant.graph.names import name_nodes, name_values
from requant.graph.nodes import NATIVE_KERNELS, name_of, nodes_of
from requant.graph.opset import strip_weights
from requant.graph.save import serialize
from requant.ops.weight_choice import read_choices
from requant.support.errors import InputError, RequantError, RunError

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model


def load(source: ModelSource, *, with_kernels: bool = False) -> ir.Model:
    """A sorted model with named nodes, in a form that ONNX Runtime can run as the reference. It shares nothing that
    requant changes with `source`. A file that calls requant's custom ops is refused, unless `with_kernels`."""
    misfits: dict[tuple[str, ...], int] = {}
    if isinstance(source, ir.Model):
        check_versions(source.ir_version, source.opset_imports)
        try:
            model = source.clone()
        except RuntimeError as error:
            remedy = "call `model.graph.sort()`, and check that something makes every input of a node"
            raise InputError("the model reads a value before it is made", remedy) from error
        model.meta.update({key: source.meta[key] for key in ("mended", "vendors", "data_parts") if key in source.meta})
        _borrow_tensors(model)
    elif isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        model, misfits = _from_proto(proto, None)
    elif isinstance(source, str | os.PathLike):
        model, misfits = _from_proto(parse(Path(source)), Path(source).absolute())
        if not with_kernels and any(domain.startswith(NATIVE_KERNELS) for domain in model.opset_imports):
            raise InputError(
                f"{Path(source).name} is a result for ort-native, and runs only with its library",
                f"give {Path(source).stem}.kernels.so (.dylib, .dll) to bench, eval or verify, "
                "and the original model to other commands",
            )
    else:
        raise InputError(f"a {type(source).__name__} is not a model", "pass a path, a ModelProto or an onnx_ir.Model")
    _check_connections(model)
    model.meta["mended"] = (*model.meta.get("mended", ()), *mend(model, misfits))
    define_vendor_ops(model)
    read_choices(model)
    return model


def display_name(source: ModelSource) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else source.graph.name or "model"


@contextlib.contextmanager
def blaming_invalid(source: ModelSource) -> Iterator[None]:
    """Rewrites assume valid types and shapes. When something breaks, say so if the model is what is at fault."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) or not isinstance(error, RequantError):
            refuse_invalid(source)
        raise


def refuse_invalid(source: ModelSource) -> None:
    model = load(source)
    strip_weights(model)
    refuse_if_inconsistent(onnx.load_model_from_string(serialize(model)))


def _from_proto(proto: onnx.ModelProto, path: Path | None) -> tuple[ir.Model, dict[tuple[str, ...], int]]:
    if not proto.graph.output:
        raise InputError(f"{path or 'the model'} holds no graph with outputs", "export or copy it again")
    misfits = validate(proto)
    try:
        for graph in graphs_of(proto.graph):
            graph.initializer.extend(map(_densified, graph.sparse_initializer))  # onnx-ir would drop them
            del graph.sparse_initializer[:]
        hide_maps(proto.graph)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"the model is malformed: {str(_first_cause(error))[:400]}", AGAIN) from error
    for node, written in zip(model.graph, proto.graph.node, strict=True):
        node.name = written.name  # so that a node with none is named after its output, and not its position
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    model.meta["data_files"] = _locate_external_data(model, path)
    return model, misfits


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _densified(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _borrow_tensors(model: ir.Model) -> None:
    """Renaming a value renames its tensor, which a clone shares with the caller's model."""
    files = set()
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor):
                files.add(Path(tensor.path).resolve())
            if isinstance(tensor, ir.serde.TensorProtoTensor):
                tensor = ir.LazyTensor(lambda t=tensor: t, tensor.dtype, tensor.shape, name=tensor.name)  # type: ignore[misc]
            value.const_value = copy.copy(tensor)
    model.meta["data_files"] = frozenset(files)


def _locate_external_data(model: ir.Model, path: Path | None) -> frozenset[Path]:
    """Point each external tensor at its real file, which must lie beside the model."""
    files: dict[str, tuple[Path, int]] = {}

    def located(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        location = os.fspath(tensor.location)
        if location not in files:
            file = _data_file(path, location)
            files[location] = file, file.stat().st_size
        file, size = files[location]
        if (tensor.offset or 0) < 0 or tensor.length not in (None, tensor.nbytes):
            raise InputError(f"the place of `{tensor.name}` in {location} does not fit its shape", AGAIN)
        if (tensor.offset or 0) + tensor.nbytes > size:
            refuse_other_formats(file)
            raise InputError(f"{location} ends before the data of `{tensor.name}` does", "copy the whole file again")
        place = (file.name, tensor.offset, tensor.length, tensor.dtype)
        return ir.ExternalTensor(*place, shape=tensor.shape, name=tensor.name or "", base_dir=file.parent)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = located(value.const_value)
    for node in nodes_of(model, "Constant", "ConstantOfShape"):
        for name, attr in list(node.attributes.items()):
            if isinstance(attr.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(np.array(located(attr.value).numpy())))
    if path is not None and set(files) == set(usual_names(path.name, len(files))):
        model.meta["data_parts"] = len(files)
    return frozenset(file for file, _ in files.values())


def _data_file(model_path: Path | None, location: str) -> Path:
    if model_path is None:
        raise InputError(f"the model's weights are in {location}, and were not loaded", "pass the model's path")
    if not isinstance(location, str) or "\0" in location:
        raise InputError(f"the external data path {location!r} is no file name", AGAIN)
    file = (model_path.parent / location).resolve()
    # In the Hugging Face cache, the model and its data are both links into one folder of blobs.
    if not any(file.is_relative_to(folder) for folder in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise InputError(f"the external data path {location} leaves the model's folder", "put the data beside it")
    if not os.path.isfile(file):  # noqa: PTH113, as Path.is_file raises on a name that is too long
        raise InputError(f"the external data file {location} is missing", f"copy it to {model_path.parent}")
    return file


def _check_connections(model: ir.Model) -> None:
    name_nodes(model)
    name_values(model)
    done: set[ir.Node] = set()
    in_order = True
    for node in nodes_of(model):
        for value in node.inputs:
            if value is None:
                continue
            producer = value.producer()
            if producer is None and not (value.is_graph_input() or value.is_initializer()):
                raise InputError(f"`{node.name}` reads `{name_of(value)}`, which nothing makes", "export it again")
            in_order = in_order and (producer is None or producer in done)
        done.add(node)
    for value in (value for graph in model.graphs() for value in graph.outputs):
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise InputError(f"nothing makes the output `{name_of(value)}`", "export the model again")
    if not in_order:
        try:
            model.graph.sort()
        except ValueError as error:
            raise InputError("the graph has a cycle", "export the model again") from error
