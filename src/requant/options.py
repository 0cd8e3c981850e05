"""What the user asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from requant.support.errors import InputError, unknown_name

ALLOWANCES = {
    "calibrate": "measure missing scales on the samples",
    "weights": "round float weights to integers",
    "merge-grids": "let tensors with different stated scales share one",
    "regrid": "replace stated quantization parameters that the target cannot take",
}
ACCEPT_LOSS = "loss"
"""The `--allow` name that accepts a loss of accuracy. It permits no rewrite, and is no part of `all`."""
CALIBRATIONS = ("minmax", "percentile", "mse")
FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Options:
    exact: bool = False
    allow: frozenset[str] = frozenset()
    scales: Path | None = None
    calibration: str = "minmax"
    standard_ops: bool = False
    integer_io: bool = False
    channels_last_io: bool = False
    float16_limit: float = FLOAT16_MAX
    float16_headroom: float = 2.0
    keep_float: tuple[str, ...] = ()
    max_positions: int | None = None

    def __post_init__(self) -> None:
        if self.calibration not in CALIBRATIONS:
            raise unknown_name("calibration method", self.calibration, CALIBRATIONS)
        if not (1 <= self.float16_limit <= FLOAT16_MAX and 1 <= self.float16_headroom <= self.float16_limit):
            remedy = "give a limit from 1 to 65504, and a headroom from 1 to the limit"
            raise InputError("the float16 limit or headroom is out of range", remedy)
        if self.max_positions is not None and (type(self.max_positions) is not int or self.max_positions < 1):
            raise InputError(f"`--max-positions` is {self.max_positions!r}", "give a whole number of at least 1")
        if self.exact and self.scales:
            raise InputError("`--exact` refuses the new Q/DQ pairs that `--scales` gives", "give only one of them")
        if self.exact and self.allow - {ACCEPT_LOSS}:
            raise InputError("`--exact` refuses the lossy rewrites that `--allow` permits", "give only one of them")

    @property
    def accepts_loss(self) -> bool:
        return ACCEPT_LOSS in self.allow


def one_or_many(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def parse_allowances(names: Iterable[str]) -> frozenset[str]:
    chosen, known = set(one_or_many(names)), [*ALLOWANCES, ACCEPT_LOSS, "all"]
    for name in sorted(chosen.difference(known)):
        raise unknown_name("`--allow` name", name, known)
    return frozenset(chosen.union(ALLOWANCES) - {"all"} if "all" in chosen else chosen)


def check_timing(threads: int, seconds: float) -> None:
    if not isinstance(threads, int) or not 1 <= threads <= 1024:
        raise InputError(f"cannot run on {threads} threads", "give `--threads` from 1 to 1024")
    if not 0 <= seconds <= 86400:
        raise InputError(f"cannot time for {seconds:g} seconds", "give `--seconds` from 0 to 86400")
