"""Choose the regions of a graph that become native. Whatever is in doubt stays with ONNX Runtime."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from requant.analysis.dynamic import MEASURES, PACKED_PRODUCT, multiplies_blocks
from requant.backends.native.legalize import CAPABILITIES, legalize
from requant.backends.native.plan import Plan, make_plan
from requant.backends.native.plan.steps import Style
from requant.graph.constants import is_constant, stored_of, tensor_of
from requant.graph.lifted import is_kept
from requant.graph.nodes import fixed_values, is_float, name_of, needs, op_of
from requant.kernels.layer import LAYER_OPS
from requant.passes.job import Job
from requant.program.ir import FLOAT, Operator, Program
from requant.program.lower.graph import Lowered, has_no_translation, lower
from requant.program.ops import COMPARISONS, LAYERS, SEGMENTS, Kind, OnAxis
from requant.program.sizes import evaluate, product
from requant.support.errors import InputError, Unsupported

_TYPES = frozenset(ir.DataType[name] for name in "FLOAT BOOL INT8 UINT8 INT16 UINT16 INT32 INT64".split())
_NARROW_INDICES = frozenset("GatherElements GatherND Mod OneHot ScatterElements ScatterND".split())
"""Their native forms count in 32 bits, and wrap an index that ONNX Runtime would refuse."""
_SLOW_KINDS = frozenset(
    {
        *(Kind.POW, Kind.LOG, Kind.SIN, Kind.COS, Kind.FLOOR, Kind.CEIL, Kind.SIGN, Kind.FLOOR_MOD, Kind.ATAN2),
        *(Kind.SELECT, Kind.AND, Kind.OR, Kind.NOT, Kind.CUMSUM, Kind.TOP_K, Kind.ARG_MAX, Kind.ARG_MIN),
        *(Kind.REDUCE_MIN, Kind.REDUCE_PROD, Kind.MATMUL, Kind.FREE_PRODUCT, *COMPARISONS, *SEGMENTS.values()),
    }
)
"""The kinds whose kernels use no vectors, or pack an operand at each run."""
_FEW = 2048
"""On so few values, even a slow kernel takes less time than leaving the region and coming back."""
_LONG = 256
"""The value assumed for a symbolic size other than the batch, when kernels are compared."""
_LARGE_FLOATS = 1 << 20
"""A float table or matrix of this size gains nothing, and may be tied to another that ONNX Runtime holds."""
_MOST_WEIGHT_BYTES = 500 << 20
"""A library addresses 2 GB, for its weights and their packed form."""


@dataclass(frozen=True)
class Region:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    lowered: Lowered
    plan: Plan


def find_regions(job: Job) -> list[Region]:
    """In running order. A node that cannot be lowered, or that would be slower, is left out, and the search repeats."""
    native, tried = _candidates(job), dict[object, Region]()
    while True:
        regions, left_out = _try_regions(job, native, tried)
        if not left_out:
            return regions
        native -= left_out


def _candidates(job: Job) -> set[ir.Node]:
    if job.editor.options.exact:
        return set()
    found, fixed, weight_bytes = set(), fixed_values(job.model), 0
    for node in job.model.graph:
        op, values = op_of(node), [value for value in (*node.inputs, *node.outputs) if value and value.name]
        fused = op in (MEASURES, "DequantizeLinear", "IsNaN") or multiplies_blocks(node)
        if is_kept(node) or op in _NARROW_INDICES or (not fused and has_no_translation(node)):
            continue
        if not node.outputs or node.outputs[0] in fixed or name_of(node) in job.editor.exact_only:
            continue
        varying = [value for value in values if not is_constant(value)]
        if any(not isinstance(value.type, ir.TensorType) or value.dtype not in _TYPES for value in varying):
            continue
        if op in ("Div", "Pow") and not is_float(node.outputs[0]) and node.outputs[0].shape not in ((), (1,)):
            continue
        tensors = (stored.tensor if (stored := stored_of(value)) else tensor_of(value) for value in values)
        weight_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
        if weight_bytes <= _MOST_WEIGHT_BYTES:
            found.add(node)
    return found


def _phases(graph: ir.Graph, native: Collection[ir.Node]) -> dict[ir.Node, int]:
    """Native nodes get odd phases, and the others even ones, each as early as it can. No path then leaves a phase and
    comes back to it. If ONNX Runtime needs a value before any layer, such as a mask, it computes all of it."""
    after_layers, early = set[ir.Node](), set[ir.Node]()
    sources = {node: [each for value in needs(node) if (each := value.producer())] for node in graph}
    for node in graph:
        if (node in native and _is_layer(node)) or not after_layers.isdisjoint(sources[node]):
            after_layers.add(node)
    for node in reversed(graph):
        if node in early or (node not in native and node not in after_layers):
            early.update([node, *sources[node]])
    phases: dict[ir.Node, int] = {}
    for node in graph:
        latest = max(map(phases.__getitem__, sources[node]), default=0)
        wants_odd = node in native and node not in early
        phases[node] = latest if latest % 2 == wants_odd else latest + 1
    return phases


def _is_layer(node: ir.Node) -> bool:
    return op_of(node) in (*LAYER_OPS, PACKED_PRODUCT)


def _try_regions(job: Job, native: set[ir.Node], tried: dict[object, Region]) -> tuple[list[Region], set[ir.Node]]:
    """From the last phase to the first, since only then is it known which values a region must give."""
    members = defaultdict(list)
    for node, phase in _phases(job.model.graph, native).items():
        members[phase].append(node)
    wanted, regions, left_out = set(job.model.graph.outputs), list[Region](), set[ir.Node]()
    for phase, nodes in sorted(members.items(), reverse=True):
        outputs = [value for node in nodes for value in node.outputs if value in wanted]
        region = None
        if phase % 2 and outputs and any(map(_is_layer, nodes)):
            key = *nodes, *outputs
            region, unfit = (tried[key], set[ir.Node]()) if key in tried else _lowered(job, nodes, outputs)
            left_out |= unfit
        if region is not None:
            tried[key] = region
            regions.insert(0, region)
            wanted.update(region.inputs)
            continue
        for node in reversed(nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(needs(node))
    return regions, left_out


def _lowered(job: Job, nodes: list[ir.Node], outputs: list[ir.Value]) -> tuple[Region | None, set[ir.Node]]:
    """The region, or else the nodes to leave out."""
    report, count = job.editor.report, len(job.editor.report.rewrites)
    try:
        lowered = lower(job, nodes, CAPABILITIES, results=outputs, legalize=legalize)
        sizes = {name: _LONG if axis else 1 for name, (_, axis) in lowered.program.symbols.items()}
        names = {operator.node for operator in lowered.program.operators if _is_slower(operator, sizes)}
        if not names and lowered.inputs and _gains(job, lowered.program):
            values = {name_of(value): value for node in job.model.graph for value in (*needs(node), *node.outputs)}
            inputs = [values[port.view.tensor.name] for port in lowered.inputs]
            return Region(nodes, inputs, outputs, lowered, make_plan(lowered.program, Style(tuned=True))), set()
    except InputError as error:
        names = set(error.nodes if isinstance(error, Unsupported) else ())
    del report.rewrites[count:]
    return None, {node for node in nodes if name_of(node) in names} or set(nodes)


def _is_slower(operator: Operator, sizes: Mapping[str, int]) -> bool:
    (x, *others), result = operator.inputs, operator.outputs[0]
    if max(evaluate(x.count, sizes), count := evaluate(result.count, sizes)) <= _FEW:
        return False
    if operator.kind in LAYERS:
        grouped = operator.kind == Kind.DEPTHWISE_CONV or others[0].shape[-1] != x.shape[-1]
        return x.is_float and (grouped or (others[0].is_float and others[0].size > _LARGE_FLOATS))
    if isinstance(operator.op, OnAxis) and operator.kind == Kind.GATHER:
        singly = product(x.shape[operator.op.axis + 1 :]) == 1 and count > _FEW
        return singly or (x.is_constant and x.is_float and x.size > _LARGE_FLOATS)
    if operator.kind == Kind.CAST:
        return x.dtype.itemsize > 2 or result.dtype != FLOAT
    return operator.kind in _SLOW_KINDS


def _gains(job: Job, program: Program) -> bool:
    """Whether it has an integer layer, a 4-bit product or attention. A decoder's attention alone gains nothing."""
    return any(
        (operator.kind in LAYERS and operator.inputs[0].grid is not None)
        or operator.kind == Kind.BLOCK_PRODUCT
        or (operator.kind == Kind.ATTENTION and not job.cache_ports)
        for operator in program.operators
    )
