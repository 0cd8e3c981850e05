"""Plant one fault in each of many small networks, and count how many of those that change an output are caught."""

import argparse
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

import requant
from requant import compilation
from requant.execution.metrics import same_bits
from requant.execution.ort import load_reference
from requant.execution.session import run_all
from requant.frontend.opening import lift_model, open_model
from requant.graph.constants import Stored, values_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, node_grid
from requant.graph.lower import lowered_copy
from requant.graph.nodes import nodes_of
from requant.kernels.layer import layers_of
from requant.options import Options
from requant.passes import order
from requant.passes.layer_edits import set_bias
from requant.passes.manager import Pass
from requant.recovery import fallback

STAGES = ("simplify", "lossy", "fit")
SHAPE = (1, 4, 10, 10)


class Network:
    """Convs with Relus and skips, and a Gemm, on grids that fit their data. A `partial` one has float layers too."""

    def __init__(self, rng, partial):
        self.rng, self.nodes, self.constants = rng, [], []
        self.samples = rng.normal(size=(8, *SHAPE)).astype(np.float32)
        self.dtype = (np.uint8, np.int8)[rng.integers(2)]
        x, channels = self.pair("x"), SHAPE[1]
        for depth in range(rng.integers(2, 5)):
            width, kernel = int(rng.choice([8, 16])), int(rng.choice([1, 3]))
            y = self.layer("Conv", x, (width, channels, kernel, kernel), partial and depth == 1, pads=[kernel // 2] * 4)
            y = self.op("Relu", y) if rng.random() < 0.7 else y
            y = y if partial and depth == 0 else self.pair(y)
            x, channels = self.pair(self.op("Add", x, y)) if width == channels and rng.random() < 0.5 else y, width
        if rng.random() < 0.5:
            flat = self.op("Flatten", self.pair(self.op("MaxPool", x, kernel_shape=[5, 5], strides=[5, 5])))
            x = self.pair(self.layer("Gemm", self.pair(flat), (10, channels * 4), False, transB=1))
        self.model = self.ending_in(x)

    def ending_in(self, output):
        ports = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
            for name, shape in (("x", SHAPE), (output, None))
        ]
        graph = helper.make_graph(self.nodes, "planted", *ports, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def op(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [name := f"v{len(self.nodes)}"], f"n{name}", **attributes))
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def pair(self, value):
        seen = self.samples if value == "x" else np.array(self.outputs(ir.from_proto(self.ending_in(value))))
        scale = np.float32((max(seen.max(), 0) - min(seen.min(), 0)) / 255)
        zero = self.dtype(np.iinfo(self.dtype).min + round(-min(seen.min(), 0) / scale))
        return self.op("DequantizeLinear", self.op("QuantizeLinear", value, scale, zero), scale, zero)

    def layer(self, op, x, shape, in_float, **attributes):
        weights = self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        scales = np.abs(weights).reshape(len(weights), -1).max(1) / 127
        codes = np.rint(weights.T / scales).T.astype(np.int8)
        weight = weights if in_float else self.op("DequantizeLinear", codes, scales, axis=0)
        return self.op(op, x, weight, self.rng.normal(0, 0.3, shape[0]).astype(np.float32), **attributes)

    def outputs(self, model):
        return run_all(load_reference(model), [{"x": sample} for sample in self.samples])


def _pick(rng, items):
    items = list(items)
    return items[rng.integers(len(items))] if items else None


def _change_grid(change):
    def plant(edit, rng):
        pair = _pick(rng, nodes_of(edit.model, PAIR))
        edit.set_grid(pair, change(node_grid(pair)))

    return plant


def _change_weight(change):
    def plant(edit, rng):
        if layer := _pick(rng, (layer for layer in layers_of(edit.model) if layer.stored)):
            edit.set_constant(layer.node, 1, change(layer.stored, rng))

    return plant


def _next_zero_point(grid):
    return grid.but(zero_point=grid.zero_point + (1 if grid.zero_point.max() < grid.storage.highest else -1))


def _swap_channels(stored, rng):
    codes, (first, second) = stored.codes().copy(), rng.choice(stored.shape[0], 2, replace=False)
    codes[[first, second]] = codes[[second, first]]
    return Stored(ir.Tensor(codes), stored.grid)


def _drop_relu(edit, rng):
    """Where a grid that starts at zero has taken a Relu's place, it is moved to let negative values by."""
    clamps = [pair for pair in nodes_of(edit.model, PAIR) if node_grid(pair).bounds[0] == 0]
    if (pair := _pick(rng, clamps)) is not None:
        if (relu := pair.inputs[0].producer()) is not None and relu.op_type == "Relu":
            edit.replace(relu.outputs[0], relu.inputs[0])
        edit.set_grid(pair, (grid := node_grid(pair)).but(zero_point=grid.zero_point + 64))


def _zero_bias(edit, rng):
    layer = _pick(rng, (layer for layer in layers_of(edit.model) if layer.bias_value is not None))
    set_bias(edit, layer, np.zeros_like(values_of(layer.bias_value)))


FAULTS = {
    "activation zero point off by one": _change_grid(_next_zero_point),
    "weight zero point off by one": _change_weight(lambda w, rng: Stored(w.tensor, _next_zero_point(w.grid))),
    "swapped channel": _change_weight(_swap_channels),
    "dropped Relu": _drop_relu,
    "zeroed bias": _zero_bias,
    "activation scale 5% off": _change_grid(lambda grid: grid.times(1.05)),
    "weight scale 5% off": _change_weight(lambda w, rng: Stored(w.tensor, w.grid.times(0.95))),
    "halved grid": _change_grid(lambda grid: grid.times(0.5)),
}


def _changes_output(network, model, fault, rng):
    before = network.outputs(lowered_copy(model))
    FAULTS[fault](Edit(model), rng)
    return not same_bits(before, network.outputs(lowered_copy(model)))


def try_optimize(seed, fault):
    """Whether the fault was caught, or None if it changed nothing. A fall-back would hide it, and is switched off."""
    rng, stage, changed = np.random.default_rng(seed), STAGES[seed % len(STAGES)], []
    network = Network(rng, partial=stage == "lossy" or seed % 2 == 0)

    def plant(job):
        if not changed:
            job.editor.before_edit(stage == "lossy")
            changed.append(_changes_output(network, job.model, fault, rng))

    name, steps = {
        "simplify": ("SIMPLIFY", (order.SIMPLIFY, plant)),
        "lossy": ("COMPLETE", replace(order.COMPLETE, run=(order.COMPLETE.run, Pass(plant, lossy=True)))),
        "fit": ("FIT", (plant, order.FIT)),
    }[stage]
    with (
        mock.patch.object(compilation, name, steps),
        mock.patch.object(fallback, "_conservative_attempts", lambda *_: ()),
    ):
        try:
            requant.optimize(
                network.model, "generic" if seed % 4 == 1 else None, allow=["all"], samples={"x": network.samples}
            )
        except requant.VerificationError:
            return changed[0] or None
    return False if changed[0] else None


def try_verify(seed, fault):
    """The fault goes into a copy of the model, or into what `optimize` made of it. Half the runs have no samples."""
    rng = np.random.default_rng(seed)
    network = Network(rng, partial=False)
    right = network.model if seed % 2 else requant.optimize(network.model, "generic", verify=False).model
    samples = {"x": network.samples} if seed % 4 < 2 else None
    if not requant.verify(network.model, right, samples):
        raise AssertionError(f"seed {seed} fails with no fault in it")
    model = lift_model(open_model(right), Options(), requant.Report()).model
    if not _changes_output(network, model, fault, rng):
        return None
    return not requant.verify(network.model, lowered_copy(model), samples)


def measure(seeds):
    """By command and fault, how many changed an output and how many of those were caught; and the misses."""
    changed, caught, missed = Counter(), Counter(), []
    for command, attempt in (("optimize", try_optimize), ("verify", try_verify)):
        for seed in seeds:
            for position, fault in enumerate(FAULTS):
                outcome = attempt(own := seed + 1009 * position, fault)
                changed[command, fault] += outcome is not None
                caught[command, fault] += bool(outcome)
                missed += [(command, fault, own)] * (outcome is False)
    return changed, caught, missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="networks for each fault and command")
    changed, caught, missed = measure(range(parser.parse_args().seeds))
    print("| Fault | `optimize` | `verify` |\n|---|---|---|")
    for label, faults in [*((fault, [fault]) for fault in FAULTS), ("all", FAULTS)]:
        cells = (
            f"{sum(caught[command, f] for f in faults)} of {sum(changed[command, f] for f in faults)}"
            for command in ("optimize", "verify")
        )
        print("|", " | ".join([label, *cells]), "|")
    print("\nMissed:", missed)
