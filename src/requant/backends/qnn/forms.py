"""Write the ops that QNN refuses, or reads otherwise than ONNX does, in forms that it takes."""

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import (
    LIFTED,
    attribute,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    rank,
    static_shape,
)
from requant.kernels.layer import Layer
from requant.ops import Trait, has_trait
from requant.ops.geometry import Window
from requant.ops.sampling import resize_places, sample_places
from requant.passes.decompose import decompose
from requant.passes.decompose.expansion import Expansion, Recipe, Results, expand
from requant.passes.decompose.formulas import FORMULAS, norm_of_rows
from requant.passes.decompose.layers import plain_gemm, transposed_as_conv
from requant.passes.decompose.plain_forms import PLAIN_FORMS
from requant.passes.job import Job
from requant.passes.legalize.padding import drop_ceil_mode
from requant.record import Finding

_PLACINGS = ("half_pixel", "asymmetric", "align_corners")
_EARLY = ("AveragePool", "MaxPool", "Resize", "Gemm", "LayerNormalization", "RMSNormalization", *PLAIN_FORMS)
_MOST_AXES = 5


def _refusal(node: ir.Node) -> str:
    op, count = op_of(node), rank(operand(node)) or 0
    if op in ("AveragePool", "MaxPool"):
        if not Window.of(node).dense:
            return "dilation"
        if op == "MaxPool":
            return "three spatial axes" if count > 4 else ""
        return "this padding" if _miscounts(node) else ""
    if op == "ConvTranspose":
        layer = Layer(node)
        by_channel = layer.groups > 1 and layer.stored is not None and not layer.stored.grid.per_tensor
        dilated = any(gap > 1 for gap in attribute(node, "dilations", ()))
        return "dilation" if dilated else "groups with several scales" if by_channel else ""
    if op == "Gemm":
        bias, columns = Layer(node).bias_value, (static_shape(node.outputs[0]) or (0,))[-1]
        scaled = attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1
        one_row = bias is None or static_shape(bias) in ((columns,), (1, columns))
        return "alpha or beta" if scaled else "" if one_row else "a bias that is not one row"
    if op == "Pad":
        return "wrapping" if attribute(node, "mode") == "wrap" else "`axes`" if optional_operand(node, 3) else ""
    if op == "CumSum":
        return " and ".join(f"`{name}`" for name in ("reverse", "exclusive") if attribute(node, name))
    if op == "InstanceNormalization":
        return "more than two spatial axes" if count > 4 else ""
    if op == "Resize":
        return "its way of placing samples" if _resize_attributes(node) != _stated(node) else ""
    return "several axes" if count > 0 and attribute(node, "axis", -1) % count != count - 1 else ""


def _miscounts(pool: ir.Node) -> bool:
    """An average is right where its padding is left out of the count, and is at most half of a window."""
    window, before, after = Window.of(pool), static_shape(operand(pool)), static_shape(pool.outputs[0])
    for axis, (size, count) in enumerate(zip((before or ())[2:], (after or ())[2:], strict=False)):
        (front, back), reach = window.padding(axis, size), window.reaches[axis]
        beyond = (count - 1) * window.strides[axis] + reach > front + size + back
        if beyond or max(front, back) > (0 if window.counts_padding else reach // 2):
            return True
    return False


def _stated(node: ir.Node) -> dict[str, str]:
    mode = attribute(node, "mode", "nearest")
    stated = {
        "mode": mode,
        "coordinate_transformation_mode": attribute(node, "coordinate_transformation_mode", "half_pixel"),
    }
    stated |= {"nearest_mode": attribute(node, "nearest_mode", "round_prefer_floor")} if mode == "nearest" else {}
    return stated | {name: "" for name in ("axes", "keep_aspect_ratio_policy") if name in node.attributes}


def _resize_attributes(node: ir.Node) -> dict[str, str] | None:
    """The attributes with which QNN takes the same samples. QNN goes by the ratio of the sizes, whatever the scales
    are."""
    places, before, mode = resize_places(node), static_shape(operand(node)), attribute(node, "mode", "nearest")
    if places is None or before is None or min(places, default=2) < 2:
        return None
    if mode == "nearest":
        repeats = all(np.array_equal(at, np.arange(before[a]).repeat(len(at) // before[a])) for a, at in places.items())
        usual = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return usual if repeats and len(before) == 4 else None
    for placing in _PLACINGS:
        theirs = {
            axis: sample_places(placing, before[axis], len(at)).clip(0, before[axis] - 1) for axis, at in places.items()
        }
        if all(np.allclose(at, theirs[axis], 0, 1e-4) for axis, at in places.items()):
            return {"mode": mode, "coordinate_transformation_mode": placing}
    return None


def _recipe(node: ir.Node) -> Recipe | None:
    op = op_of(node)
    if op == "Resize" and (attributes := _resize_attributes(node)) is not None:
        kept = {name: attr for name, attr in node.attributes.items() if name in ("cubic_coeff_a", "exclude_outside")}

        def restate(at: Expansion) -> Results:
            return [
                at.Resize(operand(node), None, None, list(static_shape(node.outputs[0]) or ()), **attributes, **kept)
            ]

        return restate
    return {"ConvTranspose": transposed_as_conv, "Gemm": plain_gemm, **FORMULAS, **PLAIN_FORMS}.get(op, norm_of_rows)(
        node
    )


def _rewrite(job: Job, *ops: str) -> None:
    for node in nodes_of(job.model, *ops):
        recipe = _recipe(node) if (refusal := _refusal(node)) else None
        if recipe is not None and (edit := job.editor.bounded("replace-op", node, f"{node.op_type} with {refusal}")):
            expand(edit, node, recipe)


def unroll_recurrent_layers(job: Job) -> None:
    """The compiler stops at an LSTM or a GRU in float. Their steps are matrix products, which it takes."""
    if any(has_trait(node, Trait.RECURRENT) for node in job.model.graph):
        decompose(job, lambda node: has_trait(node, Trait.RECURRENT))


def rewrite_refused_ops(job: Job) -> None:
    """Before calibration, as the new nodes need grids."""
    _rewrite(job, *_EARLY)
    for node in nodes_of(job.model, "AveragePool", "MaxPool"):
        if op_of(node) == "MaxPool":
            drop_ceil_mode(job, node)
        elif attribute(node, "ceil_mode") and not _miscounts(node):  # no window needs it
            job.editor.exact("explicit-padding", node).set_attributes(node, ceil_mode=None)


def rewrite_transposed_convs(job: Job) -> None:
    """Once their weights have grids."""
    _rewrite(job, "ConvTranspose")


def report_refused_ops(job: Job) -> None:
    for node in nodes_of(job.model):
        count = max((rank(value) or 0 for value in (*node.inputs, *node.outputs) if value), default=0)
        refusal = _refusal(node) if op_of(node) in ("ConvTranspose", *_EARLY) else ""
        if not (refusal := refusal or (f"{count} axes" if count > _MOST_AXES and node.domain != LIFTED else "")):
            continue
        note = f"QNN does not take a {node.op_type} with {refusal}"
        if op_of(node) in ("ConvTranspose", "Gemm"):
            job.layers.pin(Layer(node), "no-kernel", note)
        remedy = "leave out `--exact`" if job.editor.options.exact else "replace the op in the model"
        message = f"the result does not suit {job.target.name}: `{node.name}` stays on the CPU"
        job.editor.find(Finding("target-limit", "warning", message, name_of(node), (note,), remedy))
