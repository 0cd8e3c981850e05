"""Judge the grids that a result adds or changes. The reference adopts them, so no region can show a bad one."""

import math

import numpy as np

from requant.execution.metrics import sqnr_db
from requant.execution.ort import load_reference
from requant.execution.segments import can_cross
from requant.execution.session import Feed
from requant.execution.stepper import Stepper
from requant.frontend.codes import same_step
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.grid import Array, Grid
from requant.record import RegionCheck, Verification
from requant.report.units import count
from requant.targets.target import middle_code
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
    strays = _strays(alignment)
    checks = [_judge(new, tensors.take(new.tensor), strict, stray=new in strays) for new in grids]
    worst = min(checks, key=lambda check: check.sqnr_db)
    changed = sum(new.old is not None for new in grids)
    added = count(len(grids) - changed, "Q/DQ pair")
    record.notes.append(
        f"the result adds {added} and changes {changed}, and the reference took them over; "
        f"the one on `{worst.tensor}` loses most, at {worst.sqnr_db:.1f} dB"
    )
    return [check for check in checks if not check.passed]


def _strays(alignment: Alignment) -> list[NewGrid]:
    """The stated grids that were changed for no reason that a tool has. A tool that measured again changes most."""
    changed = [new for new in alignment.new_grids if new.old is not None]
    olds = {new.old for new in changed}
    if len(olds) > 1 and 2 * len(olds) > alignment.stated_steps:
        return []

    def has_reason(new: NewGrid, old: Grid) -> bool:
        grid, (low, high) = new.grid, old.bounds
        if not (grid.per_tensor and old.per_tensor) or grid.storage.bits != old.storage.bits:
            return True
        centred = grid.zero_point == middle_code(grid.storage) and old.zero_point != middle_code(old.storage)
        shared = alignment.states(grid) or any(same_step(grid, other.grid) and other.old != old for other in changed)
        fixed = math.frexp(grid.step)[0] == 0.5 != math.frexp(old.step)[0]
        covers = grid.full.bounds[0] <= low + grid.step and grid.full.bounds[1] >= high - grid.step
        return fixed or shared or bool(centred and covers)

    return [new for new in changed if new.old is not None and not has_reason(new, new.old)]


def _judge(new: NewGrid, arrays: list[Array], strict: bool, *, stray: bool) -> RegionCheck:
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
        passed, was = (close or decibels >= _CHANGED_FLOOR_DB) and not stray, f"the original's is {new.old}"
    detail = f"its quantization ({new.grid}) leaves {decibels:.1f} dB of `{new.tensor}`; {was}"
    return RegionCheck(new.tensor, name_of(new.node), new.node.op_type, passed, decibels, detail=detail)
