"""How far one tensor is from another."""

import math
from collections.abc import Sequence

import numpy as np

from requant.grid import Array


def differences(want: Array, got: Array) -> Array:
    """Absolute errors in float64. Equal infinities and NaNs agree; any other non-finite value is infinitely off."""
    want, got = want.astype(np.float64), got.astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors = np.abs(want - got)
    if np.isfinite(errors).all():
        return np.asarray(errors)
    return np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0.0, np.where(np.isnan(errors), np.inf, errors))


def sqnr_db(wants: Sequence[Array], gots: Sequence[Array]) -> float:
    """Signal to noise over all samples: infinite when they agree, minus infinity when they cannot be compared."""
    signal = noise = 0.0
    for want, got in zip(wants, gots, strict=True):
        want, got = np.asarray(want), np.asarray(got)
        if want.shape != got.shape or (want.dtype.kind in "OU" and not np.array_equal(want, got)):
            return -math.inf
        if want.dtype.kind not in "OU":
            signal += float(np.square(want[np.isfinite(want)], dtype=np.float64).sum())
            noise += float(np.square(differences(want, got)).sum())
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf


def largest_error(wants: list[Array], gots: list[Array]) -> float:
    return max(float(differences(want, got).max(initial=0)) for want, got in zip(wants, gots, strict=True))


def same_bits(wants: Sequence[Sequence[Array]], gots: Sequence[Sequence[Array]]) -> bool:
    """By output, and then by sample."""
    return all(sqnr_db(want, got) == math.inf for want, got in zip(wants, gots, strict=True))
