"""`--max-drop`: the fastest result whose score stays within a budget."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from requant.accuracy.metrics import Metric
from requant.compilation import Attempt, Compilation, Exclusions
from requant.graph.constants import array_of
from requant.graph.editor import Editor
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.passes.quantize.rounding import Rounding
from requant.passes.quantize.weight_grids import fitted_grid
from requant.passes.search import ScoredOption, Step, shortest_prefix, steps_by_worth
from requant.record import Budget, Finding, Report, RewriteName, Score, TradeOff
from requant.recovery.alternatives import Alternatives, Kind, Option, Plan, TensorGroup, plan_after
from requant.recovery.culprits import Culprit, most_harmful_first
from requant.recovery.judging import Judge, Judgement, as_reference, as_shipped
from requant.report.units import count, drop, figure
from requant.samples.samples import Samples
from requant.support import progress
from requant.support.errors import InputError
from requant.verification.baseline import Baseline
from requant.verification.gate import USABLE_DB

_MOST_CALIBRATED = 64
_LEAST_MARGIN, _MOST_MARGIN = 0.1, 0.25
"""The part of the budget that is set aside for chance, and for inputs unlike the samples."""
_ROOM = 0.6
"""A plan that uses no more of the budget than this has stepped back too far."""
_ENOUGH = 0.02
_OTHERWISE: dict[str, Kind | None] = {RewriteName.CALIBRATE: None, RewriteName.NARROW_GRID: "16 bits"}
"""What a tensor has without a rewrite, where that is not float. None means that it has several options."""
_OTHERS_DB = 20.0
"""What the search leaves an output that the metric does not read. A cache or a state need only stay usable."""
_FEWEST_FLIPS = 3
"""A share tells nothing of a drop that fewer rows than this would make."""


@dataclass(frozen=True)
class AccuracyBudget:
    """A budget, and the samples that it is judged on."""

    metric: Metric
    max_drop: float
    calibrating: Samples
    judging: Samples

    @staticmethod
    def of(metric: Metric, max_drop: float, samples: Samples) -> "AccuracyBudget":
        calibrating = samples.at_most(min(max(len(samples) // 2, 1), _MOST_CALIBRATED))
        others = set(samples.positions) - set(calibrating.positions)
        return AccuracyBudget(metric, max_drop, calibrating, samples.only(others) if others else samples)

    def drop(self, score: Score) -> float:
        return (
            math.inf
            if score.difference is None or math.isnan(score.difference)
            else -self.metric.sign * score.difference + 0.0
        )

    def holds(self, score: Score, *, with_margin: bool = True) -> bool:
        """The search keeps the first plan that holds, which favours one that was lucky."""
        margin = min(max(score.error or 0.0, _LEAST_MARGIN * self.max_drop), _MOST_MARGIN * self.max_drop)
        return self.drop(score) + margin * with_margin <= self.max_drop + 1e-9

    def test(self, judge: Judge) -> Callable[[ir.Model], bool]:
        return lambda model: self.holds(judge.judge(as_reference(model), self.judging).scores[-1])

    def check_baseline(self, judge: Judge) -> None:
        """Refuse a budget that any result would keep."""
        if self.metric.compares and self.metric.name != "detections":
            return
        judgement = judge.judge(None, self.judging)
        (score,) = judgement.scores
        if judgement.chance is not None:
            cause, remedy = judgement.chance.message, judgement.chance.help
        elif math.isnan(score.value):
            cause, remedy = f"the samples give `{score.metric}` nothing to count", "give samples like real inputs"
        elif score.unit == "share" and score.value <= self.max_drop:
            cause, remedy = f"{score.metric} is only {figure(score.value, score.unit)}", "give a smaller budget"
        else:
            return
        raise InputError(f"`--max-drop` cannot bound a loss: {cause}", remedy)


def keeps_others(judgement: Judgement, judge: Judge) -> bool:
    """Whether the outputs that the metric does not read are as good as a search should leave them."""
    kept = judgement.others_db.items()
    return all(decibels >= (USABLE_DB if name in judge.fed_back else _OTHERS_DB) for name, decibels in kept)


def within_budget(
    compilation: Compilation,
    start: Exclusions,
    budget: AccuracyBudget,
    judge: Judge,
    finish: Callable[[Exclusions], Attempt],
) -> Attempt:
    """`finish` compiles and verifies. If no plan holds, the attempt is the most careful one, and its budget says so."""
    budget.check_baseline(judge)
    compilation.samples = budget.calibrating
    search = _Search(compilation, replace(start, plan=()), budget, judge)
    size, stride = search.fewest_steps(), 1
    while True:
        attempt = finish(search.exclusions(size))
        if not attempt.record.passed and (not attempt.record.losses or size == len(search.rank())):
            return attempt
        judgement = judge.judge(as_shipped(compilation, attempt), budget.judging, final=True)
        scores, lost = judgement.scores, list(_lost_outputs(judgement, attempt, compilation.options.accepts_loss))
        met = attempt.record.passed and budget.holds(scores[-1], with_margin=False)
        if (met and not any(each.severity == "error" for each in lost)) or size == len(search.rank()):
            break
        # The runtime rounds a little otherwise than the reference did.
        size, stride = min(size + stride, len(search.steps)), 4 * stride
    attempt.report.scores, attempt.report.budget = scores, search.record(size, scores[-1], met)
    attempt.report.findings += [*lost, *_doubts(budget, scores[-1])]
    return attempt


def _lost_outputs(judgement: Judgement, attempt: Attempt, accepted: bool) -> Iterator[Finding]:
    """The budget accepts no loss in an output that its metric does not read."""
    losses, metric = {loss.output for loss in attempt.record.losses}, judgement.scores[-1].metric
    for name, decibels in judgement.others_db.items():
        if name in losses and decibels < USABLE_DB:
            message = f"the output `{name}` keeps {decibels:.1f} dB, and a budget in `{metric}` does not cover it"
            remedy = "`--allow loss` accepts the loss, and `--outputs` leaves the output out"
            yield Finding("output-loss", "warning" if accepted else "error", message, name, help=remedy)


class _Search:
    def __init__(self, compilation: Compilation, start: Exclusions, budget: AccuracyBudget, judge: Judge) -> None:
        self._compilation, self._start, self._budget, self._judge = compilation, start, budget, judge
        self._job, baseline = compilation.settle(start)
        assert baseline is not None
        self._baseline: Baseline = baseline
        self._judged = {0: self._judgement(baseline)}
        self._options_by_group: list[list[ScoredOption[Option]]] = []
        self._zones: dict[TensorGroup, frozenset[str]] = {}
        self._earlier: list[TradeOff] = []
        self._alternatives: Alternatives | None = None
        self.steps: list[Step[Option]] = []

    def fewest_steps(self) -> int:
        if self._suffices(()) or not self.rank():
            return 0
        if not (size := shortest_prefix(self.steps, self._suffices)):
            return self._most_careful()
        if size == 1 or self._budget.drop(self._judged[size].scores[-1]) > _ROOM * self._budget.max_drop:
            return size
        # The last step was a long one. With it first, some of those before it may not be needed.
        last, group = self.steps[size - 1], self.steps[size - 1].after.option.group
        before = [step for step in self.steps[: size - 1] if step.after.option.group is not group]
        self._earlier = self._points(size)
        self._judged = {len(before) + 1: self._judged[size]}
        self.steps = [last, *before, *self.steps[size:]]
        return shortest_prefix(self.steps[: len(before) + 1], self._suffices)

    def rank(self) -> list[Step[Option]]:
        """Only once the fastest plan has proved not to do."""
        if self._alternatives is None and self._baseline.checkpoints:
            progress.step("ranking the lossy rewrites")
            lossless, culprits = self._baseline.checkpoints[0], most_harmful_first(self._baseline)
            groups = _tensor_groups(self._job, lossless, culprits)
            self._zones = {group: culprit.zone for culprit, group in zip(culprits, groups, strict=True)}
            job = replace(self._job, editor=Editor(lossless, self._job.editor.options, Report()))
            tried = [group for group in groups if group.roundings]
            self._alternatives = Alternatives(
                job, tried, self._budget.calibrating, self._job.editor.exact_only, new=True
            )
            self._options_by_group = self._alternatives.rank(_ENOUGH)[0] if tried else []
            # The others cannot be switched on and off, so the noise beside them stands for their harm.
            cost = 1 / max(len(list(layers_of(lossless))), 1)
            self._options_by_group += [
                [
                    ScoredOption(Option(group, "as it is"), 10 ** (-min(max(each.decibels, 0), 200) / 10), 0),
                    ScoredOption(Option(group, "left out"), 0, cost),
                ]
                for each, group in zip(culprits, groups, strict=True)
                if not group.roundings
            ]
            self.steps = steps_by_worth(self._options_by_group)
        return self.steps

    def exclusions(self, size: int) -> Exclusions:
        options = [scored.option for scored in self._plan(size).values() if scored.option.kind != "as it is"]
        exact_only = self._start.exact_only.union(*(self._zone(option) for option in options if not option.roundings))
        return replace(
            self._start, exact_only=exact_only, plan=tuple(each for option in options for each in option.roundings)
        )

    def record(self, size: int, score: Score, met: bool) -> Budget:
        budget = self._budget
        points = [*self._earlier, *self._points(size), replace(self._point(size, score), chosen=True)]
        points.sort(key=lambda point: (point.time or 0, point.steps))
        options = Counter[str](
            scored.option.kind for scored in self._plan(size).values() if scored.option.kind != "as it is"
        )
        counts = len(budget.calibrating), len(budget.judging)
        return Budget(budget.max_drop, budget.drop(score), met, *counts, dict(options), points)

    def _points(self, chosen: int) -> list[TradeOff]:
        """The other plans that were tried."""
        return [self._point(size, each.scores[-1]) for size, each in self._judged.items() if size != chosen]

    def _point(self, size: int, score: Score) -> TradeOff:
        time = self._alternatives.time_of(self._plan(size)) if self._alternatives else None
        return TradeOff(size, time, self._budget.drop(score), score.error)

    def _plan(self, size: int) -> Plan:
        return plan_after(self._options_by_group, self.steps[:size])

    def _zone(self, option: Option) -> frozenset[str]:
        """A layer that loses its grid keeps its weights too, and is not rounded in another way."""
        layers = self._alternatives.served(option.group) if self._alternatives and option.kind == "float" else ()
        return self._zones[option.group].union(map(name_of, layers))

    def _suffices(self, steps: Sequence[Step[Option]]) -> bool:
        if len(steps) not in self._judged:
            progress.step(f"trying {count(len(steps), 'step')} back")
            _, baseline = self._compilation.settle(self.exclusions(len(steps)))
            assert baseline is not None
            self._judged[len(steps)] = self._judgement(baseline)
        judgement = self._judged[len(steps)]
        return self._budget.holds(judgement.scores[-1]) and keeps_others(judgement, self._judge)

    def _most_careful(self) -> int:
        """With no room for chance, a plan may still be within the budget, and leave the other outputs usable."""
        within = (
            size
            for size, (scores, others_db, *_) in self._judged.items()
            if self._budget.holds(scores[-1], with_margin=False)
            and min(others_db.values(), default=math.inf) >= USABLE_DB
        )
        return min(within, default=len(self.steps))

    def _judgement(self, baseline: Baseline) -> Judgement:
        return self._judge.judge(as_reference(baseline.intended), self._budget.judging)


def _tensor_groups(job: Job, lossless: ir.Model, culprits: Sequence[Culprit]) -> list[TensorGroup]:
    """A group for each lossy rewrite, with the rounding that stands for it, if one does."""
    values, layers, groups = values_by_name(lossless), {layer.name: layer for layer in layers_of(lossless)}, []
    for rewrite in (culprit.rewrite for culprit in culprits):
        name, layer = rewrite.node, layers.get(rewrite.node)
        weights = array_of(layer.weight) if layer is not None and rewrite.name == RewriteName.ROUND_WEIGHTS else None
        if layer is not None and weights is not None:
            rounding = Rounding(name_of(layer.weight), fitted_grid(weights, layer.weight_axis, job.target))
            groups.append(TensorGroup(name, (rounding,), "float"))
        elif name in job.placed and name in values and values[name].graph is lossless.graph:
            otherwise = _OTHERWISE.get(rewrite.name, "float")
            groups.append(TensorGroup(name, (Rounding(name, job.placed[name]),), otherwise))
        else:
            groups.append(TensorGroup(name, ()))
    return groups


def _doubts(budget: AccuracyBudget, score: Score) -> list[Finding]:
    limit, error = drop(budget.max_drop, score.unit), score.error
    if budget.judging.positions == budget.calibrating.positions:
        why = "with one sample, it is judged on what it was calibrated on"
    elif error is None:
        why = "one row gives no standard error"
    elif 2 * error > budget.max_drop + 1e-9:
        why = f"the standard error of the drop is {drop(error, score.unit)}"
    elif score.unit == "share" and 0 < score.count * budget.max_drop < _FEWEST_FLIPS:
        why = f"one row alone is {drop(1 / score.count, score.unit)}"
    else:
        return []
    message = f"{count(score.count, 'sample')} cannot tell whether {score.metric} drops by {limit}"
    return [Finding("too-few-samples", "warning", message, notes=(why,), help="give more samples, or a wider budget")]


def check_budget(metric: Metric | None, max_drop: float) -> None:
    if metric is None:
        raise InputError("`--max-drop` needs a metric", "give `--metric`, such as top1, agreement or cosine")
    if metric.unit == "dB":
        remedy = "the input is infinitely close to itself; use `cosine`, `agreement` or `kl`"
        raise InputError(f"`{metric.name}` cannot drop by an amount", remedy)
    if not 0 <= max_drop < (1 if metric.unit == "share" else math.inf):
        remedy = "it is in the metric's own unit: 0.01 is one point of a percentage"
        raise InputError(f"`--max-drop {max_drop:g}` is out of range for `{metric.name}`", remedy)
