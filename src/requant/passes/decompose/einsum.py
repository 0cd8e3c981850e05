"""Write an Einsum as Transposes, sums and matrix products. A constant operand becomes a layer's weight."""

from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.nodes import attribute
from requant.passes.decompose.expansion import Expansion, Recipe, Results, sizes


class _Term(NamedTuple):
    value: ir.Value
    labels: list[str]
    """One for each axis. Those of an ellipsis are numbers, which count from its end."""

    def axes(self, labels: list[str]) -> list[tuple[ir.Value, int]]:
        return [(self.value, self.labels.index(label)) for label in labels]


def einsum(node: ir.Node) -> Recipe | None:
    sources, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms = []
    for text, value in zip(sources.split(","), node.inputs, strict=True):
        if value is None or value.shape is None:
            return None
        terms.append(_Term(value, _labels(text, len(value.shape) - len(text.replace("...", "")))))
        diagonals = [size for size, label in zip(value.shape, terms[-1].labels, strict=True) if text.count(label) > 1]
        if not all(isinstance(size, int) for size in diagonals):
            return None
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in sources if letter.isalpha() and sources.count(letter) == 1)
        )
    spread = max(sum(label.isdigit() for label in term.labels) for term in terms)
    return partial(_contract_all, terms, _labels(result, spread))


def _labels(text: str, spread: int) -> list[str]:
    front, dots, back = text.partition("...")
    return [*front, *map(str, range(spread if dots else 0, 0, -1)), *back]


def _contract_all(terms: list[_Term], result: list[str], at: Expansion) -> Results:
    left, *others = (_diagonal(at, term) for term in terms)
    for position, right in enumerate(others):
        needed = {*result, *(label for term in others[position + 1 :] for label in term.labels)}
        pair = (right, left) if is_constant(left.value) else (left, right)
        left = _contract(at, *pair, needed)
    return [_arranged(at, _summed(at, left, set(result)), result).value]


def _diagonal(at: Expansion, term: _Term) -> _Term:
    """The diagonal of two axes with one label: every (n + 1)th element of the flattened axes."""
    twice = next((label for label in term.labels if term.labels.count(label) > 1), None)
    if twice is None:
        return term
    pair = [axis for axis, label in enumerate(term.labels) if label == twice][:2]
    rest, count = [axis for axis in range(len(term.labels)) if axis not in pair], sizes(term.value)[pair[0]]
    assert isinstance(count, int)
    groups = [*([(term.value, axis)] for axis in rest), [(term.value, axis) for axis in pair]]
    flat = at.regrouped(at.transposed(term.value, [*rest, *pair]), groups)
    picked = at.cut(flat, len(rest), 0, count * count, count + 1)
    return _diagonal(at, _Term(picked, [*(term.labels[axis] for axis in rest), twice]))


def _summed(at: Expansion, term: _Term, needed: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    value = at.ReduceSum(term.value, axes, keepdims=0) if axes else term.value
    return _Term(value, [label for label in term.labels if label in needed])


def _arranged(at: Expansion, term: _Term, labels: list[str]) -> _Term:
    return _Term(at.transposed(term.value, [term.labels.index(label) for label in labels]), labels)


def _contract(at: Expansion, left: _Term, right: _Term, needed: set[str]) -> _Term:
    # An axis of 1 broadcasts against its namesake, and so is as good as absent.
    left, right = (_summed(at, a, set(a.labels) - _stretched(a, b)) for a, b in ((left, right), (right, left)))
    left, right = _summed(at, left, {*needed, *right.labels}), _summed(at, right, {*needed, *left.labels})
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows, columns = ([label for label in a.labels if label not in b.labels] for a, b in ((left, right), (right, left)))
    if not inner:
        labels = [*left.labels, *columns]
        return _Term(at.Mul(_widened(at, left, labels), _widened(at, right, labels)), labels)
    a = _grouped(at, left, [*([label] for label in batch), *([rows] if batch else ([row] for row in rows)), inner])
    b = _grouped(at, right, [*([label] for label in batch), inner, columns])
    axes = [*left.axes([*batch, *rows]), *right.axes(columns)]
    return _Term(at.regrouped(at.MatMul(a, b), [[axis] for axis in axes]), [*batch, *rows, *columns])


def _stretched(term: _Term, other: _Term) -> set[str]:
    theirs = dict(zip(other.labels, sizes(other.value), strict=True))
    return {
        label for label, size in zip(term.labels, sizes(term.value), strict=True) if size == 1 != theirs.get(label, 1)
    }


def _grouped(at: Expansion, term: _Term, groups: list[list[str]]) -> ir.Value:
    ordered = _arranged(at, term, [label for group in groups for label in group])
    return at.regrouped(ordered.value, [term.axes(group) for group in groups])


def _widened(at: Expansion, term: _Term, labels: list[str]) -> ir.Value:
    value = _arranged(at, term, [label for label in labels if label in term.labels]).value
    missing = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return at.Unsqueeze(value, missing) if missing else value
