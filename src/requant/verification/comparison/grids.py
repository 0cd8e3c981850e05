"""Judge the grids that a result adds or changes. The reference adopts them, so no region can show a bad one."""

import numpy as np

from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.record import RegionCheck, Verification
from requant.report.units import count
from requant.runtimes.metrics import sqnr_db
from requant.runtimes.ort import load_reference
from requant.runtimes.segments import can_cross
from requant.runtimes.session import Feed
from requant.runtimes.stepper import Stepper
from requant.verification.comparison.alignment import Alignment, NewGrid

_CHANGED_FLOOR_DB, _CHANGED_STEPS = 20.0, 2
"""A grid in the place of a stated one is wrong if it misses both."""
_ADDED_FLOOR_DB = 10.0


def judge_new_grids(record: Verification, alignment: Alignment, feeds: list[Feed]) -> list[RegionCheck]:
    """The checks that fail. A note on all the new grids goes to the record."""
    known = values_by_name(alignment.reference)
    grids = [new for new in alignment.new_grids if new.tensor in known and can_cross(known[new.tensor])]
    if not grids:
        return []
    tensors = Stepper(alignment.reference, load_reference, feeds, [new.tensor for new in grids])
    # Generated inputs leave the ranges that were calibrated, and an added grid is to blame only if the outputs suffer.
    strict = record.inputs == "samples" and min(record.outputs_db.values()) < _ADDED_FLOOR_DB
    checks = [_judge(new, tensors.take(new.tensor), strict) for new in grids]
    worst = min(checks, key=lambda check: check.sqnr_db)
    changed = sum(new.old is not None for new in grids)
    added = count(len(grids) - changed, "grid")
    record.notes.append(
        f"the result adds {added} and changes {changed}, and the reference took them over; "
        f"the one on `{worst.tensor}` loses most, at {worst.sqnr_db:.1f} dB"
    )
    return [check for check in checks if not check.passed]


def _judge(new: NewGrid, arrays: list[Array], strict: bool) -> RegionCheck:
    gots = [new.grid.round(array) for array in arrays]
    if new.old is None:
        # A grid that starts at zero may stand for a Relu.
        low = max(new.window.low, 0.0) if new.grid.bounds[0] == 0 else new.window.low
        decibels = sqnr_db(*([np.clip(array, low, new.window.high) for array in side] for side in (arrays, gots)))
        passed, was = not strict or decibels >= _ADDED_FLOOR_DB, "the original has none"
    else:
        wants = [new.old.round(array) for array in arrays]
        decibels, limit = sqnr_db(wants, gots), _CHANGED_STEPS * float(new.old.scale.max())
        close = all(np.abs(want - got).max(initial=0) <= limit for want, got in zip(wants, gots, strict=True))
        passed, was = close or decibels >= _CHANGED_FLOOR_DB, f"the original's is {new.old}"
    detail = f"its grid ({new.grid}) leaves {decibels:.1f} dB of `{new.tensor}`; {was}"
    return RegionCheck(new.tensor, name_of(new.node), new.node.op_type, passed, decibels, detail=detail)
