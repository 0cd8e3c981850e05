"""What a result keeps of the outputs that a metric does not read."""

import math
from collections import defaultdict

import numpy as np

from requant.accuracy.metrics import Metric
from requant.accuracy.outputs import Run, holds_classes, token_mask
from requant.execution.metrics import differences
from requant.grid import Array

_MISS = 0.2
"""The noise that one wrong class counts as: scores at 20 dB change about one class in twenty."""
_FEW = 16


class OtherOutputs:
    def __init__(self) -> None:
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(4))
        """By output: its size, sum, power and noise."""

    def add(self, run: Run, metric: Metric | None = None) -> None:
        """With no metric, every output counts."""
        read = metric.reads(run) if metric else ()
        for name, want in run.reference.items():
            # How many boxes pass a threshold may turn on one rounding.
            if name in read or want.dtype.kind not in "fiub" or want.shape != (got := run.outputs[name]).shape:
                continue
            if (mask := token_mask(run.inputs, run.tokens, want)) is not None:
                want, got = want[mask], got[mask]
            if holds_classes(want):
                self._sums[name] += [want.size, 0, want.size, np.count_nonzero(want != got) * _MISS]
            else:
                finite = want[np.abs(want) < np.float64(1e30)].astype(np.float64)
                self._sums[name] += [
                    finite.size,
                    finite.sum(),
                    finite @ finite,
                    np.square(differences(want, got)).sum(),
                ]

    def decibels(self) -> dict[str, float]:
        """Signal to noise, where the mean counts for little signal."""
        return {name: _decibels(*sums) for name, sums in self._sums.items()}

    def worst_noise(self) -> float:
        """Noise over signal, up to 1."""
        return 10 ** (-max(min(self.decibels().values(), default=math.inf), 0) / 10)


def _decibels(size: float, total: float, power: float, noise: float) -> float:
    if not noise or not size:
        return math.inf
    signal = max(power - total**2 / size, power / 100) if size >= _FEW else power
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf
