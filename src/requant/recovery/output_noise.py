"""How much a set of roundings harms a model's outputs, as one figure that needs no labels and adds up."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from requant.accuracy.metrics import fitting_metric
from requant.accuracy.outputs import Run, class_scores, divergences, token_mask
from requant.decoders.roles import Roles
from requant.execution.session import Feed
from requant.graph.edit import Edit
from requant.graph.lower import lowered_copy
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.passes.quantize.rounding import Rounding
from requant.passes.quantize.trial import SwitchableModel, watched_values
from requant.verification.rounding_noise import RoundingNoise

_WORST = 10.0
"""Noise says nothing more once it is this much louder than the signal."""
_NATS = 2.0
"""A divergence counts as the noise that costs about as much accuracy."""


class OutputNoise:
    """Noise over signal in the worst part of any output, where the mean counts for no signal. Class scores are
    judged by their probabilities too, since a few of them decide all."""

    def __init__(self, model: ir.Model, roundings: Iterable[Rounding], feeds: Sequence[Feed]) -> None:
        edit = Edit(exposed := model.clone())
        names = list(map(name_of, watched := watched_values(exposed)))
        edit.expose(watched)
        rounding_noise = RoundingNoise(lowered := lowered_copy(exposed), feeds)
        self._labels = rounding_noise.parts.labels
        self._floors = [rounding_noise.resolution(part.name) for part in rounding_noise.parts.by_label]
        self._whole_floors = [rounding_noise.resolution(name_of(value)) for value in lowered.graph.outputs]
        self._switchable, self._feeds = SwitchableModel(model, roundings), feeds
        self._wants = self._switchable.run((), feeds)
        first = dict(zip(names, self._wants[0], strict=True))
        self._tokens = Roles(model).token_inputs
        self._classifies = (
            bool(first) and fitting_metric(Run(feeds[0], first, first, tokens=self._tokens)).name == "agreement"
        )
        self.is_finite = all(not np.isnan(array).any() for row in self._wants for array in row)

    def __call__(self, on: Collection[Rounding], count: int | None = None) -> float:
        """On the first `count` samples."""
        rows = self._switchable.run(on, self._feeds[:count])
        noises = [self._noise(at, gots) for at, gots in enumerate(zip(*rows, strict=True))]
        if self._classifies:
            noises.append(self._divergence([row[0] for row in rows]) / _NATS)
        return float(min(max(noises, default=0.0), _WORST))

    def _noise(self, position: int, gots: Sequence[Array]) -> float:
        sums: dict[int, Array] = {}
        for turn, got in enumerate(gots):
            want = self._wants[turn][position]
            if want.shape != got.shape:
                return _WORST
            labels = self._labels[position][turn] if position in self._labels else None
            counted = np.abs(want) < np.float64(1e30)
            if (mask := token_mask(self._feeds[turn], self._tokens, want)) is not None:
                counted &= mask[..., None]
            parts = np.unique(labels).astype(int) if labels is not None and labels.shape == want.shape else [-1]
            for part in parts:
                inside = counted if part < 0 else counted & (labels == part)
                wanted = want[inside].astype(np.float64)
                floor = self._whole_floors[position] if part < 0 else self._floors[part]
                errors = np.nan_to_num(np.abs(got[inside] - wanted), nan=1e30, posinf=1e30)
                errors[errors <= floor] = 0
                sums[part] = sums.get(part, 0) + np.array([wanted.size, wanted.sum(), wanted @ wanted, errors @ errors])
        return max((_ratio(*each) for each in sums.values()), default=0.0)

    def _divergence(self, gots: Sequence[Array]) -> float:
        values = []
        for feed, (want, *_), got in zip(self._feeds, self._wants, gots, strict=False):
            if want.shape == got.shape and want.size:
                # Probabilities under a step of 8 bits become zeros in any healthy model.
                got = np.where(np.abs(got - want) <= self._whole_floors[0], want, got) if self._whole_floors[0] else got
                each, mask = divergences(class_scores(want), class_scores(got)), token_mask(feed, self._tokens, want)
                values.append(each.ravel() if mask is None else each[mask])
        return float(np.concatenate(values).mean()) if sum(map(len, values)) else 0.0


def _ratio(size: float, total: float, power: float, noise: float) -> float:
    """Values that are all but constant still have a signal."""
    signal = max(power - total**2 / size, power / 100) if size >= 16 else power
    return noise / signal if signal else _WORST * bool(noise)
