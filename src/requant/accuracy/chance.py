"""Tell when a model scores no better than guessing. Such a score cannot show what a change to the model costs."""

import math

from requant.accuracy.outputs import class_scores, holds_classes, main_name
from requant.accuracy.scoring import Tally
from requant.execution.executable import Outputs
from requant.record import Finding
from requant.report.units import figure

_GUESSES = {"top1": 1, "top5": 5}
_LEAST_SKILL, _SURE_SKILL = 0.05, 0.25
"""Fractions of the way from chance to a perfect score. Labels that are off by one still score a little."""
_CHECK_LABELS = (
    "check that the labels count from 0 as the model's classes do, with or without a background class, and that the "
    "samples are prepared as in training; `agreement` needs no labels"
)


def at_chance(tally: Tally, outputs: Outputs, model: str) -> Finding | None:
    """`outputs` are the model's on one sample."""
    name, value, output = tally.metric.name, tally.value(), outputs[main_name(outputs)]
    if name not in (*_GUESSES, "perplexity") or not output.size or math.isnan(value):
        return None
    classes = None if holds_classes(output) else max(class_scores(output).shape[-1], 2)
    if name == "perplexity":
        chance, remedy = float(classes or math.inf), "check that the samples come from the model's own tokenizer"
        if value < chance:
            return None
    else:
        chance, remedy = _GUESSES[name] / classes if classes else 0.0, _CHECK_LABELS
        if chance >= 1 or _has_skill(value, chance, tally.rows[:, 1].sum()):
            return None
    shown = (figure(each, tally.metric.unit) for each in (value, chance))
    message = "{} is no better than chance: its {} is {}, and guessing gives {}".format(model, name, *shown)
    return Finding("baseline-at-chance", "warning", message, help=remedy)


def _has_skill(value: float, chance: float, count: float) -> bool:
    luck = 2 * math.sqrt(chance / (1 - chance) / count)
    return (value - chance) / (1 - chance) > min(max(luck, _LEAST_SKILL), _SURE_SKILL)
