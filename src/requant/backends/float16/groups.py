"""Tensors that should share an exponent, because linear ops tie them together: a residual stream, for one."""

from __future__ import annotations

import onnx_ir as ir

from requant.backends.float16.windows import Window, Windows


class Groups:
    """A union-find in which each group keeps the exponents that suit all of its members.

    A request that cannot be met is dropped. That costs one explicit Mul, and is never wrong.
    """

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._parents: dict[ir.Value, ir.Value] = {}
        self._shared: dict[ir.Value, Window] = {}

    def leader(self, value: ir.Value) -> ir.Value:
        leader = value
        while leader in self._parents:
            leader = self._parents[leader]
        while value in self._parents:
            self._parents[value], value = leader, self._parents[value]
        return leader

    def __getitem__(self, value: ir.Value) -> Window:
        leader = self.leader(value)
        if leader not in self._shared:
            self._shared[leader] = self._windows.comfortable(leader)
        return self._shared[leader]

    def prefer(self, value: ir.Value, window: Window) -> bool:
        narrowed = self[value].meet(window)
        if not narrowed.empty:
            self._shared[self.leader(value)] = narrowed
        return not narrowed.empty

    def join(self, first: ir.Value, second: ir.Value) -> None:
        if self.leader(first) is not self.leader(second) and self.prefer(first, self[second]):
            self._parents[self.leader(second)] = self.leader(first)
