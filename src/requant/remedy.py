"""What the user can do about a finding, as data. The `help:` line is rendered from it."""

from dataclasses import dataclass
from enum import StrEnum


class Flag(StrEnum):
    SAMPLES = "--samples FILE"
    CALIBRATE = "--allow calibrate"
    WEIGHTS = "--allow weights"
    REGRID = "--allow regrid"
    MERGE_GRIDS = "--allow merge-grids"


@dataclass(frozen=True)
class Remedy:
    effect: str
    """What the flags do. With no flags, the whole advice."""
    flags: tuple[Flag, ...] = ()

    def text(self, command: str = "") -> str:
        """With a `command`, the flags are shown as its arguments."""
        words = " ".join(filter(None, [command, *self.flags]))
        return f"`{words}` {self.effect}" if self.flags else self.effect


def calibration(effect: str) -> Remedy:
    return Remedy(effect, (Flag.SAMPLES, Flag.CALIBRATE))
