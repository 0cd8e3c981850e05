"""Measure the grids that neither the model nor mathematics gives. Stated grids stay, and are in effect."""

import itertools
import statistics

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.ranges import Ranges
from requant.analysis.unquantized import leaders_of, tensors_to_quantize
from requant.decoders.mask_ranges import masked_values
from requant.decoders.positions import positional_values
from requant.decoders.states import state_loop
from requant.execution.observe import observe
from requant.execution.subgraph_probes import with_probes
from requant.graph.lifted import PAIR, node_grid
from requant.graph.lower import lowered_copy
from requant.graph.names import values_by_name
from requant.graph.nodes import attribute, name_of, nodes_of, op_of, rank, readers, sole_reader
from requant.graph.opset import opset_of
from requant.graph.unrunnable import after_unrunnable
from requant.grid import INT16, Array, Grid, Storage
from requant.kernels.layer import layers_of
from requant.ops import rule_of
from requant.passes.job import Job, ProposedGrid
from requant.passes.legalize.edges import is_narrow_factor
from requant.passes.quantize.activation_curve import activation_curve
from requant.passes.quantize.backoff import Verdict, judge
from requant.passes.quantize.beyond import Beyond
from requant.passes.quantize.fill import usual_storage
from requant.passes.quantize.grid_choice import GridChoice
from requant.passes.quantize.histogram import Histogram
from requant.passes.simplify.leaky import leak_after
from requant.record import Finding, RewriteName
from requant.report.units import count
from requant.samples.extremes import with_extremes
from requant.samples.measuring import are_blank
from requant.samples.samples import Samples
from requant.support.errors import InputError

_COUNTED = 1 << 17
"""How many values of a tensor min-max counts in each sample. It needs their spread only roughly."""
_SOFTMAX_DEPTH = 16.0
"""A score this far under the best of its row has no weight that a grid could show."""


def propose_measured_grids(job: Job) -> None:
    unquantized = _wanted(job)
    if unquantized and "calibrate" in job.editor.options.allow:
        unmeasurable = {*positional_values(job.model), *masked_values(job.model), *after_unrunnable(job.model)}
        unquantized = [value for value in unquantized if value not in unmeasurable]
    spare = {layer.output for layer in layers_of(job.model, "Conv") if leak_after(job, layer)}
    if "calibrate" not in job.editor.options.allow:
        for value in dict.fromkeys(leaders_of([tensor for tensor in unquantized if tensor not in spare]).values()):
            job.editor.lossy(RewriteName.CALIBRATE, value, allow="calibrate")
    elif job.samples is None and (missing := len(set(unquantized) - spare)):
        message = f"there are no samples on which to measure the missing scales ({missing})"
        job.editor.find(Finding("no-samples", "warning", message, help="give `--samples FILE`"))
    elif job.samples is not None and unquantized:
        from requant.verification.gate import FAITHFUL_DB, USABLE_DB

        grids, clarity = _choose(job, _histograms(job, unquantized), usual_storage(job))
        leaders = leaders_of(list(grids))
        on_trial = {value: grids[value] for value in sorted(dict.fromkeys(leaders.values()), key=clarity.__getitem__)}
        forced = {leader for value, leader in leaders.items() if _is_forced(job, value)}
        needed_db = (
            USABLE_DB
            if job.has_done(RewriteName.ROUND_WEIGHTS) or job.has_done(RewriteName.DROP_DYNAMIC)
            else FAITHFUL_DB
        )
        verdict = (
            judge(job, on_trial, needed_db, spare, forced) if job.plan is None else Verdict([], needed_db, needed_db)
        )
        _report(job, verdict, spare)
        if verdict.refused:
            still_wanted = _wanted(job, {value for value, leader in leaders.items() if leader in verdict.refused})
            useful = {leaders[value] for value in still_wanted if value in leaders}
            grids = {value: grid for value, grid in grids.items() if leaders[value] in useful}
        job.proposed.update({value: ProposedGrid(grid, "calibrated") for value, grid in grids.items()})
        _report_narrowing(job, grids)
        for value in (value for value in unquantized if value not in grids):
            why = (
                "a Q/DQ pair there cost too much accuracy"
                if value in leaders
                else "the samples give it no finite range"
            )
            job.unmeasured.update({name_of(each): why for each in [value, value.producer(), *readers(value)] if each})


def measured_grids(job: Job, values: list[ir.Value], samples: Samples, storage: Storage) -> dict[ir.Value, Grid]:
    """For those to which the samples and their extremes give a finite range."""
    if values and are_blank(samples, job.model):
        raise InputError("the samples are blank, so no scale can be measured on them", "give real inputs")
    if values and not samples.extremes:
        samples = with_extremes(samples, lowered_copy(job.model), job.editor.options.max_positions)
    return _choose(job, _measure(job, job.model, values, samples), storage)[0]


def _wanted(job: Job, refused: set[ir.Value] | None = None) -> list[ir.Value]:
    exact_only = (value for name, value in values_by_name(job.model).items() if name in job.editor.exact_only)
    return tensors_to_quantize(
        job.model, job.support, ports=job.editor.options.integer_io, refused={*(refused or ()), *exact_only}
    )


def _is_forced(job: Job, value: ir.Value) -> bool:
    return job.target.complete == "all" or _is_integer_port(job, value)


def _is_integer_port(job: Job, value: ir.Value) -> bool:
    return job.editor.options.integer_io and (value.is_graph_input() or value.is_graph_output())


def _histograms(job: Job, unquantized: list[ir.Value]) -> dict[ir.Value, Histogram]:
    found = {value: each for share in job.measuring(unquantized) for value, each in _measure(job, *share).items()}
    return {value: found[value] for value in unquantized if value in found}


def _measure(job: Job, model: ir.Model, unquantized: list[ir.Value], samples: Samples) -> dict[ir.Value, Histogram]:
    probe, names = with_probes(model, unquantized)
    histograms, known = {value: Histogram() for value in names}, values_by_name(probe)
    thinned = job.editor.options.calibration == "minmax"
    if not names:
        return {}
    feeds = itertools.chain(samples, (each.feed for each in samples.extremes))
    runs = observe(probe, [known[name] for name in names.values()], feeds)
    for tensors in itertools.islice(runs, len(samples)):
        for value, histogram in histograms.items():
            array = _as_softmax_sees(value, tensors[names[value]])
            histogram.add(array, (array.size // _COUNTED) | 1 if thinned else 1)
    beyond = Beyond(histograms, usual_storage(job).bits)
    for extreme, tensors in zip(samples.extremes, runs, strict=True):
        for value in histograms:
            beyond.add(value, extreme.use, _as_softmax_sees(value, tensors[names[value]]))
    unbounded = set() if job.target.integer_io else {v for v in beyond.unbounded(job) if not _is_integer_port(job, v)}
    return {value: histogram for value, histogram in histograms.items() if histogram.usable and value not in unbounded}


def _as_softmax_sees(value: ir.Value, array: Array) -> Array:
    """Masked scores are very negative, and would otherwise take the whole range."""
    softmax = sole_reader(value, "Softmax")
    if softmax is None or not array.size or array.ndim != rank(value):
        return array
    best = array.max(attribute(softmax, "axis", -1)).astype(np.float32)
    unmasked = best[best > best.max() - 5e3]
    return np.asarray(np.maximum(array, unmasked.min() - _SOFTMAX_DEPTH)) if unmasked.size else array


def _choose(
    job: Job, histograms: dict[ir.Value, Histogram], usual: Storage
) -> tuple[dict[ir.Value, Grid], dict[ir.Value, float]]:
    """Each tensor's grid, and its own ratio of signal to noise on it."""
    ranges, target = Ranges(job.model), job.target
    roomy = _can_spare_a_bit(job, list(histograms)) if usual.bits == 16 else set()
    # A state sums up the past, so a stream unlike the samples takes it further than any one frame would.
    carried = {value for state, place in job.state_ports for value in state_loop(state, job.model.graph.outputs[place])}
    grids, clarity = {}, {}
    for value, histogram in histograms.items():
        assert value.dtype is not None
        storage = (target.activation_storage(INT16) if value.name in job.widened else None) or usual
        curve = activation_curve(value, histogram.extent, opset_of(job.model))
        window = ranges[value].clamped(downstream_tolerance(value, ranges).window)
        room = 1 + (value in roomy or (value in carried and storage.bits == 16))
        choice = GridChoice(histogram, curve, window, storage, target.symmetric(storage), value.dtype.numpy(), room)
        stated = [node_grid(node) for node in readers(value) if op_of(node) == PAIR]
        usable = [grid for grid in stated if grid.per_tensor and grid.stable and target.takes_activation(grid)]
        if (grid := choice.best(job.editor.options.calibration, usable)).stable:
            grids[value], clarity[value] = grid, choice.clarity(grid)
    return grids, clarity


def _can_spare_a_bit(job: Job, values: list[ir.Value]) -> set[ir.Value]:
    """A decoder's values turn with the position, and outgrow the samples. Those that are narrowed again cannot."""
    if not job.cache_ports:
        return set()
    narrowed = {layer.weight for layer in layers_of(job.model) if is_narrow_factor(layer.node, 1, job.target)}
    for node in nodes_of(job.model, reverse=True):
        if (op_of(node) == PAIR or rule_of(node).carries_grids) and not narrowed.isdisjoint(node.outputs):
            narrowed.update(value for _, value in rule_of(node).data_inputs(node))
    return set(values) - narrowed


def _report_narrowing(job: Job, grids: dict[ir.Value, Grid]) -> None:
    usual = statistics.median_low([node_grid(pair).storage.bits for pair in nodes_of(job.model, PAIR)] or [0])
    narrower = [value for value, grid in grids.items() if grid.storage.bits < usual]
    if narrower:
        message = f"{count(len(narrower), 'calibrated tensor')} will have fewer bits than the model's own"
        note = f"the integer kernels of {job.target.name} take no more; the first is on `{narrower[0].name}`"
        job.editor.find(Finding("grid-too-coarse", "warning", message, notes=(note,)))


def _report(job: Job, verdict: Verdict, spare: set[ir.Value]) -> None:
    refused = [name_of(value) for value in verdict.refused if value not in spare]
    if refused:
        message = f"measured scales cost too much accuracy, so {len(refused)} of them were left out"
    elif not verdict.refused and verdict.all_db < verdict.needed_db:
        message = f"the measured scales cost much accuracy, and {job.target.name} needs them all"
    else:
        return
    notes = [f"with all of them, the outputs have an SQNR of {verdict.all_db:.1f} dB on the samples"]
    notes += [f"the most harmful are {', '.join(f'`{name}`' for name in refused[:5])}"] if refused else []
    other = "percentile" if job.editor.options.calibration == "mse" else "mse"
    remedy = f"`--calibration {other}` clips outliers in another way, and an entry in a scale table sets a range"
    job.editor.find(Finding("grid-too-coarse", "warning", message, notes=tuple(notes), help=remedy))
