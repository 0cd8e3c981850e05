"""Keep apart the constants and the pairs that an NPU's compiler would take for one, though their scales differ."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.graph.constants import Stored, stored_of
from requant.graph.nodes import DEQUANTIZE, PAIR, name_of, node_grid, nodes_of, operand, produced_by
from requant.grid import Grid
from requant.ops.layers import layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias
from requant.targets.target import middle_code


def unshare_codes(job: Job) -> None:
    """In an integer model a tensor has one grid, so codes that are read on two must be stored twice."""
    first: dict[ir.Value, Grid] = {}
    for node in nodes_of(job.model, DEQUANTIZE) if job.target.integer_only else ():
        stored = stored_of(node.outputs[0])
        if stored is not None and first.setdefault(operand(node), stored.grid) != stored.grid:
            edit = job.editor.respell()
            copy = edit.constant(stored.recoded(stored.grid).tensor, f"{name_of(node.outputs[0])}_codes")
            edit.set_input(node, 0, copy)


def tell_biases_apart(job: Job) -> None:
    """Of two Convs on an image whose bias codes are equal, QNN gives the second the first's scale. One count more
    in one channel prevents it."""
    first: dict[bytes, bytes] = {}
    for layer in layers_of(job.model, "Conv") if job.target.runtime == "qnn" else ():
        units, bias, stored = layer.product_scales, layer.bias(), layer.stored
        if units is None or bias is None or stored is None or stored.shape[1] * layer.groups > 4 or not bias.any():
            continue
        codes, added = np.rint(bias / units), 0
        while first.setdefault(codes.tobytes(), units.tobytes()) != units.tobytes():
            codes[0], added = codes[0] + 1, added + 1
        fits = 0 < added * abs(units[0]) <= downstream_tolerance(layer.output).slack / 2
        if fits and (edit := job.editor.bounded("distinct-bias", layer.node)):
            set_bias(edit, layer, codes * units)


def keep_pairs_apart(job: Job) -> None:
    """A product with 1 costs what a conversion does, and no optimizer takes it for nothing."""
    for pair in nodes_of(job.model, PAIR) if job.target.merges_pairs else ():
        source, grid = operand(pair), node_grid(pair)
        earlier = produced_by(source, PAIR)
        if earlier is None or node_grid(earlier).storage != grid.storage or node_grid(earlier).full == grid.full:
            continue
        edit = job.editor.exact("separate-pairs", pair)
        unit = Grid.of(grid.storage, grid.scale.dtype.type(1 / 64), middle_code(grid.storage))
        one = edit.stored(Stored.rounding(ir.Tensor(np.ones((), grid.scale.dtype)), unit), pair, "one")
        edit.set_input(pair, 0, edit.add("Mul", [source, one], before=pair, like=source))
