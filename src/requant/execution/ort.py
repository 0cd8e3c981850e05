"""ONNX Runtime on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from requant.execution.child import Remote
from requant.execution.ort_child import NAME, Settings, open_loaded
from requant.execution.scratch import scratch_folder, writing_scratch
from requant.execution.session import Session, for_loading
from requant.graph.edit import Edit
from requant.graph.lower import tidy
from requant.graph.nodes import CONTRIB, attribute, nodes_of
from requant.graph.save import serialize, weight_bytes
from requant.ops import Trait, ops_with
from requant.ops.unsigned import Overflow, SignedWeights, signed_weights, unsign_weights
from requant.ops.weight_choice import host_overflow, with_choices
from requant.support.errors import as_run_error

LIBRARY = "library"
"""A key of a node's `meta`, for a function that gives the library of its custom op. No file can set it."""
_IN_MEMORY_LIMIT = 1 << 20


def load_reference(model: ir.Model, threads: int = 0) -> Session:
    """The model as the ONNX specification reads it: no graph optimization."""
    # Packing constant weights reorders sums, so results would depend on which weights are constants.
    # But only packed does MatMulNBits round its input as it says it will.
    packs = any(attribute(node, "accuracy_level") == 4 for node in nodes_of(model, f"{CONTRIB}.MatMulNBits"))
    model = _unsigned(model, Overflow.ANY, lambda weights: weights.holder is weights.layer)
    entries = {} if packs else {"session.disable_prepacking": "1"}
    return open_session(model, Settings(threads, "ORT_DISABLE_ALL", entries=entries, in_order=True))


def load_optimized(model: ir.Model, threads: int = 0, *, without: Overflow = Overflow.NONE) -> Session:
    """Load a model with graph optimization on. It gives the results of a CPU `without` some kinds of overflow, even if
    this one has them."""
    return open_session(_unsigned(model, without, lambda weights: True), Settings(threads))


def load_signed(model: ir.Model, threads: int = 0) -> Session:
    """With the fusions that it makes on Arm, which keep int8 activations."""
    model = _unsigned(model, Overflow.SATURATION, lambda weights: not weights.signed_input)
    return open_session(model, Settings(threads, entries={"session.qdqisint8allowed": "1"}))


def _unsigned(model: ir.Model, overflow: Overflow, wanted: Callable[[SignedWeights], bool]) -> ir.Model:
    """The model with uint8 weights in the `wanted` layers that could overflow so on this machine."""

    def at_risk(weights: SignedWeights) -> bool:
        possible = overflow & (Overflow.WRAPPING if weights.depthwise else host_overflow())
        return bool(possible and wanted(weights) and possible & weights.overflow())

    if not overflow or not any(map(at_risk, signed_weights(model))):
        return model
    edit = Edit(model.clone())
    for weights in filter(at_risk, signed_weights(edit.model)):
        unsign_weights(edit, weights.holder)
    tidy(edit.model)
    return edit.model


def load_file(path: Path, threads: int = 0, *libraries: Path) -> Session:
    """As an application loads a model: from its file, with default options."""
    settings = Settings(threads, libraries=[library.absolute() for library in libraries])
    return Remote(NAME, open_loaded, lambda: contextlib.nullcontext((path.absolute(), settings)))


def optimized_graph(model: ir.Model) -> onnx.GraphProto:
    """What ONNX Runtime makes of the model, before it changes layouts. Large weights are left out."""
    with scratch_folder() as folder:
        fields = {"optimized_model_filepath": (path := str(folder / "optimized.onnx"))}
        entries = {"session.optimized_model_external_initializers_file_name": "weights"}
        open_session(model, Settings(0, "ORT_ENABLE_EXTENDED", fields, entries))
        return onnx.load(path, load_external_data=False).graph


def open_session(model: ir.Model, settings: Settings) -> Remote:
    if settings.level != "ORT_DISABLE_ALL":
        model = with_choices(model)

    @contextlib.contextmanager
    def arguments() -> Iterator[tuple[bytes | Path, Settings]]:
        with as_run_error(NAME, "load"), _seeded(model), contextlib.ExitStack() as stack:
            libraries = {node.domain: node.meta[LIBRARY] for node in model.graph if LIBRARY in node.meta}
            own = replace(settings, libraries=[_written(stack, content()) for content in libraries.values()])
            if weight_bytes(model) < _IN_MEMORY_LIMIT:
                yield serialize(model), own
            else:
                yield stack.enter_context(for_loading(model)), own

    return Remote(NAME, open_loaded, arguments)


def _written(stack: contextlib.ExitStack, library: bytes) -> Path:
    path = stack.enter_context(scratch_folder()) / "kernels.bin"
    with writing_scratch():
        path.write_bytes(library)
    return path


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
