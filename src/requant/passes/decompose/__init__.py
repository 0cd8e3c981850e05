"""Write ops that a consumer lacks in simpler ones. This is mathematics from ONNX to ONNX, for any back end."""

from collections.abc import Callable

import onnx_ir as ir

from requant.analysis.dynamic import MEASURES
from requant.graph.constants import array_of
from requant.graph.nodes import LIFTED, attribute, is_float, name_of, op_of, static_shape
from requant.graph.opset import opset_of
from requant.graph.shapes import shape_doubts
from requant.ops import Trait, has_trait
from requant.passes.decompose.branches import without_branches
from requant.passes.decompose.constants import float_codes
from requant.passes.decompose.einsum import einsum
from requant.passes.decompose.expansion import Recipe, expand, infer_outputs, known_outputs
from requant.passes.decompose.formulas import FORMULAS
from requant.passes.decompose.fourier import short_time_transform, transform
from requant.passes.decompose.functions import function_body
from requant.passes.decompose.integer_products import INTEGER_PRODUCTS, exact_product
from requant.passes.decompose.layers import planar_conv, transposed_as_conv
from requant.passes.decompose.recurrent import unrolled
from requant.passes.decompose.sampling import deformable_conv, grid_sample
from requant.passes.job import Job

IN_FLOAT = ("DFT", "DeformConv", "GridSample", "STFT", *INTEGER_PRODUCTS)
"""Their steps compute places, spectra or exact sums, which a measured scale would ruin."""
_RECIPES: dict[str, Callable[[ir.Node], Recipe | None]] = {
    **FORMULAS,
    **dict.fromkeys(INTEGER_PRODUCTS, exact_product),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), float_codes),
    "Conv": planar_conv,
    "ConvTranspose": transposed_as_conv,
    "DeformConv": deformable_conv,
    "Einsum": einsum,
    "GridSample": grid_sample,
    "If": without_branches,
    "STFT": short_time_transform,
}


def decompose(job: Job, lacks: Callable[[ir.Node], bool], *, forced: bool = False) -> None:
    """Write ops in simpler ones, and fold what fixed sizes decide: shapes, small constants and the branch of an If.
    `forced` is for a writer that has no other way to hold these nodes, whatever the options say."""
    opset, pending, doubts = opset_of(job.model), list(reversed(job.model.graph)), shape_doubts(job.model)
    while pending:
        node = pending.pop()
        if node.graph is None or not node.outputs:
            continue
        # With SAME padding, runtimes do not always give the size that the standard does.
        trusted = node.name not in doubts and "SAME" not in attribute(node, "auto_pad", "")
        if trusted and None in map(static_shape, node.outputs):
            infer_outputs(node, opset)
        folded = _folded(node, opset)
        recipe = folded or (recipe_for(node, opset) if node.domain != LIFTED and lacks(node) else None)
        if recipe is None:
            continue
        decided = op_of(node) == "If" and array_of(node.inputs[0]) is not None
        exact = decided or (folded is not None and not any(map(is_float, node.outputs)))
        if edit := job.editor.respell() if forced else job.editor.exact_if(exact, "replace-op", node, node.op_type):
            pending += reversed(expand(edit, node, recipe))


def recipe_for(node: ir.Node, opset: int) -> Recipe | None:
    op = op_of(node)
    if has_trait(node, Trait.RECURRENT):
        return unrolled(node)
    if op == MEASURES:  # its rounding is dropped later, or made static
        return None
    if op == "DFT":
        return transform(node, opset)
    return _RECIPES[op](node) if op in _RECIPES else function_body(node, opset)


def _folded(node: ir.Node, opset: int) -> Recipe | None:
    """An output needs a node to make it."""
    is_final = op_of(node) in ("Constant", "Identity") and node.outputs[0].is_graph_output()
    arrays = None if is_final else known_outputs(node, opset)
    return None if arrays is None else lambda at: [at.edit.constant(array, name_of(node)) for array in arrays]
