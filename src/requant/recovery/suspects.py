"""The nodes and tensors whose regions fall back first."""

import math

from requant.record import Verification


def suspects(record: Verification) -> set[str]:
    """The wrong regions; or what a failure names; or, for a loss, the noisier half of the regions."""
    if wrong := in_wrong_regions(record):
        return wrong
    if record.cause is not None:
        return set(record.cause.names)
    inexact = sorted((check for check in record.regions if check.sqnr_db < math.inf), key=lambda check: check.sqnr_db)
    return {name for check in inexact[: math.ceil(len(inexact) / 2)] for name in (check.node, check.tensor)}


def in_wrong_regions(record: Verification) -> set[str]:
    return {name for check in record.regions if not check.passed for name in (check.node, check.tensor)}
