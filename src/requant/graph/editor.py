"""The gate: a graph is changed only through an `Edit`, and an `Edit` is only had by declaring its class."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.nodes import name_of
from requant.graph.unrunnable import after_unrunnable
from requant.grid import Grid
from requant.options import Options
from requant.record import Fidelity, Finding, Report, Rewrite


@dataclass(frozen=True)
class GridChange:
    """The grid that a rewrite removes, and the one that it places."""

    before: Grid | None = None
    after: Grid | None = None
    wording: str = "{}"
    """The report's text, with `{}` where the grids are named."""

    def __str__(self) -> str:
        grids = str(self.after) if self.before is None else f"{self.before} to {self.after or 'none'}"
        return self.wording.replace("{}", grids, 1)


Detail = str | Grid | GridChange
"""What the report says of a rewrite besides its name. A `Grid` is the one that it places."""


class Editor:
    def __init__(self, model: ir.Model, options: Options, report: Report) -> None:
        self.model = model
        self.options = options
        self.report = report
        self._edit = Edit(model)
        self._seen: set[Finding | Rewrite] = set()
        self.in_lossy_pass = False
        self.exact_only: Container[str] = ()
        """The nodes and tensors that get no rewrite but exact ones."""
        self.has_unrunnable = False
        """Whether a node is marked as one that cannot be run. No lossy pass may rewrite what follows it."""
        self.before_edit: Callable[[bool], None] = lambda lossy: None
        """Called while the graph is still as it was, with whether the edit to come is lossy."""

    @property
    def used_names(self) -> set[str]:
        """The name of every value that the model has had."""
        return self._edit.names.value.taken

    def exact(self, name: str, at: ir.Node | ir.Value, detail: Detail = "") -> Edit:
        """Begin a rewrite that keeps every bit."""
        return self._grant(_rewrite(name, Fidelity.EXACT, at, detail))

    def bounded(
        self, name: str, at: ir.Node | ir.Value, detail: Detail = "", *, error: float = 0.0, slack: float = 0.0
    ) -> Edit | None:
        """Begin a rewrite that moves one tensor by at most a step of the next stated grid, if options permit.
        One that does more than reorder arithmetic gives its largest `error`, and that step as the `slack`."""
        if not error <= slack or name_of(at) in self.exact_only:
            return None
        return self._request(_rewrite(name, Fidelity.BOUNDED, at, detail), not self.options.exact)

    def lossy(self, name: str, at: ir.Node | ir.Value, detail: Detail = "", *, allow: str) -> Edit | None:
        """Begin a rewrite that changes the function. An empty `allow` means that the target or format needs it.
        Verification fails if it adds or removes a Q/DQ pair whose grid `detail` does not give."""
        if self.in_lossy_pass and (name_of(at) in self.exact_only or self._is_unmeasurable(at)):
            return None
        permitted = allow in self.options.allow if allow else not self.options.exact
        return self._request(_rewrite(name, Fidelity.LOSSY, at, detail, allow), permitted)

    def exact_if(self, exact: bool, name: str, at: ir.Node | ir.Value, detail: Detail = "") -> Edit | None:
        return self.exact(name, at, detail) if exact else self.bounded(name, at, detail)

    def cheapest(
        self, name: str, at: ir.Node, detail: Detail = "", *, error: float = 0.0, slack: float = 0.0, allow: str = ""
    ) -> Edit | None:
        """Begin a rewrite in the class that its `error` earns. One limit may cost nothing at one node and accuracy at
        the next, so such a pass runs twice: as a lossy pass for the lossy cases, and again for the others."""
        if self.in_lossy_pass:
            return None if error <= slack else self.lossy(name, at, detail, allow=allow)
        return self.bounded(name, at, detail, error=error, slack=slack) if error else self.exact(name, at, detail)

    def respell(self) -> Edit:
        """Begin a change of notation alone, such as lifting or lowering. It is not worth a line of the report."""
        self.before_edit(False)
        return self._edit

    def find(self, finding: Finding) -> None:
        if finding not in self._seen:
            self._seen.add(finding)
            self.report.findings.append(finding)

    def _is_unmeasurable(self, at: ir.Node | ir.Value) -> bool:
        values = at.outputs if isinstance(at, ir.Node) else [at]
        return self.has_unrunnable and not after_unrunnable(self.model).isdisjoint(values)

    def _grant(self, rewrite: Rewrite) -> Edit:
        self.before_edit(rewrite.fidelity == Fidelity.LOSSY)
        self.report.rewrites.append(rewrite)
        return self._edit

    def _request(self, rewrite: Rewrite, permitted: bool) -> Edit | None:
        if permitted:
            return self._grant(rewrite)
        if rewrite not in self._seen:
            self._seen.add(rewrite)
            self.report.withheld.append(rewrite)
        return None


def _rewrite(name: str, fidelity: Fidelity, at: ir.Node | ir.Value, detail: Detail, allow: str = "") -> Rewrite:
    change = GridChange(after=detail) if isinstance(detail, Grid) else detail
    grids = (change.before, change.after) if isinstance(change, GridChange) else ()
    return Rewrite(str(name), fidelity, name_of(at), str(change), allow, *grids)
