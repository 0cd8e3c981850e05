"""Compare an integer model with the graph that it was translated from, from one pair to the next.

The model is cut at the tensors that hold a pair's result. Each region is fed the reference's own codes, so its error
is its own, and must be within a step.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.kernels import KERNELS, LAYERS
from requant.backends.tflite.model import Model, Operator, Tensor
from requant.backends.tflite.ports import Port
from requant.backends.tflite.translate import Translated
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.grid import Array, Grid
from requant.record import RegionCheck
from requant.runtimes.metrics import differences, sqnr_db
from requant.runtimes.session import REFERENCE, Feed, loader_for
from requant.runtimes.stepper import Stepper
from requant.verification.regions import FLOAT_FLOOR_DB

Run = Callable[[Model, Sequence[Sequence[Array]]], list[list[Array]]]
"""From a model and its inputs for each sample, to its outputs for each sample."""

_MOST_ELEMENTS = 8 << 20
"""In the results and weights of the regions that run together."""
_WIDE_STEPS = 3.0
"""A 16-bit step is near the error of float32 sums, and of a multiplier that is held in 16 bits."""
_PLUMBING = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "TRANSPOSE", "CAST")


@dataclass(frozen=True)
class _Check:
    name: str
    """Of the reference's tensor."""
    port: Port
    grid: Grid | None


def check_regions(translated: Translated, reference: ir.Model, feeds: list[Feed], run: Run) -> list[RegionCheck]:
    model, known = translated.model, values_by_name(reference)
    cuts = {c.view.tensor: _Check(c.name, Port(c.view, True), c.grid) for c in translated.cuts if c.name in known}
    checks = dict(cuts)
    for port, value in zip(translated.outputs, reference.graph.outputs, strict=True):
        checks.setdefault(port.view.tensor, _Check(name_of(value), port, port.view.tensor.grid))
    fed = {port.view.tensor: _Check(port.view.tensor.name, port, None) for port in translated.inputs} | cuts
    producers = model.producers()
    regions = {x: _region(x, producers, fed) for x in producers if x in checks}
    parts = [_part(model, {x: regions[x] for x in batch}, fed) for batch in _batches(regions)]
    requests = [fed[x].name for _, sources in parts for x in sources]
    requests += [checks[x].name for part, _ in parts for x in part.outputs]
    truth, results = Stepper(reference, loader_for(REFERENCE), feeds, requests), []
    for part, sources in parts:
        columns = [[fed[x].port.stored(array) for array in truth.take(fed[x].name)] for x in sources]
        rows = run(part, [[column[turn] for column in columns] for turn in range(len(feeds))])
        for at, x in enumerate(part.outputs):
            wants = [checks[x].port.stored(array) for array in truth.take(checks[x].name)]
            results.append(_judge(checks[x], regions[x], wants, [row[at] for row in rows]))
    return results


def _region(end: Tensor, producers: dict[Tensor, Operator], fed: Collection[Tensor]) -> list[Operator]:
    """The operators that lead to a tensor from the cuts before it, nearest first."""
    found = [producers[end]]
    seen = set(found)
    for operator in found:
        for source in operator.sources:
            if source not in fed and (before := producers.get(source)) is not None and before not in seen:
                seen.add(before)
                found.append(before)
    return found


def _batches(regions: dict[Tensor, list[Operator]]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    load = 0
    for end, operators in regions.items():
        batch.append(end)
        tensors = [end, *(x for operator in operators for x in operator.sources if x.data is not None)]
        load += sum(int(np.prod([n if isinstance(n, int) else 32 for n in x.shape])) for x in tensors)
        if load > _MOST_ELEMENTS:
            yield batch
            batch, load = [], 0
    if batch:
        yield batch


def _part(model: Model, regions: dict[Tensor, list[Operator]], fed: Collection[Tensor]) -> tuple[Model, list[Tensor]]:
    """A model of these regions side by side, and the tensor that each of its inputs stands in for."""
    inside = {operator for operators in regions.values() for operator in operators}
    operators = [operator for operator in model.operators if operator in inside]
    inputs = {x: replace(x) for operator in operators for x in operator.sources if x in fed}
    copies = [replace(operator, inputs=[x and inputs.get(x, x) for x in operator.inputs]) for operator in operators]
    return Model(list(inputs.values()), list(regions), copies), list(inputs)


def _table_error(operator: Operator, longest: int) -> float:
    """In steps, for 16-bit kernels. Softmax's table ends at -10, so each score under that counts for two steps."""
    if operator.outputs[0].grid is None:
        return 0
    length = operator.outputs[0].shape[-1] if operator.kind == "SOFTMAX" else 0
    return KERNELS[operator.kind].steps_at_16_bits + 2 * (length if isinstance(length, int) else longest)


def _judge(check: _Check, region: list[Operator], wants: list[Array], gots: list[Array]) -> RegionCheck:
    culprit = min(region, key=lambda operator: (operator.kind not in LAYERS, operator.kind in _PLUMBING))
    place = (check.name, culprit.node, culprit.op)
    if any(want.shape != got.shape for want, got in zip(wants, gots, strict=True)):
        return RegionCheck(*place, False, -np.inf)
    wants, gots = ([check.port.real(array) for array in arrays] for arrays in (wants, gots))
    decibels = sqnr_db(wants, gots)
    if check.grid is None and wants[0].dtype.kind == "f":
        return RegionCheck(*place, decibels >= FLOAT_FLOOR_DB, decibels)
    error = max(float(differences(want, got).max(initial=0)) for want, got in zip(wants, gots, strict=True))
    real = check.grid is not None and wants[0].dtype.kind == "f"
    steps = float(np.rint(error / float(check.grid.scale.max()))) if check.grid is not None and real else error
    limit = 1.0
    if check.grid is not None and check.grid.storage.bits == 16:
        limit = _WIDE_STEPS + sum(_table_error(op, max(want.shape, default=1)) for op in region for want in wants[:1])
    return RegionCheck(*place, steps <= limit, decibels, steps, limit)
