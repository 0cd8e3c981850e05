"""Codes often tie, and some runtimes rank equal values in another order than ONNX does. A result cannot help that."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from requant.frontend.lift import RAW_OPS
from requant.graph.nodes import attribute, is_read, operand, produced_by, producer_of
from requant.verification.replay import Column


def is_ranking(value: ir.Value) -> bool:
    """Whether it holds the indices of a TopK, and they are used."""
    return produced_by(value, "TopK") is not None and value.index() == 1 and is_read(value)


def with_ties_in_order(value: ir.Value, wants: Column, gots: Column, inputs: Mapping[ir.Value, Column]) -> Column:
    """The indices that are wanted, wherever those that came are distinct and point at the same values."""
    if not is_ranking(value):
        return gots
    source, axis = operand(producer_of(value)), attribute(producer_of(value), "axis", -1)
    while source not in inputs and (node := produced_by(source, *RAW_OPS)) is not None:
        source = operand(node)
    ordered = []
    for want, got, ranked in zip(wants, gots, inputs.get(source, ()), strict=False):
        valid = want.shape == got.shape and ((got >= 0) & (got < ranked.shape[axis])).all()
        if valid and np.diff(np.sort(got, axis), axis=axis).all():
            got = np.where(np.take_along_axis(ranked, got, axis) == np.take_along_axis(ranked, want, axis), want, got)
        ordered.append(got)
    return ordered or gots
