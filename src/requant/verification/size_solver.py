"""Find values of a model's symbolic sizes that its ops accept, without running it."""

import ast
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.graph.edit import copy_of
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, nodes_of
from requant.graph.shapes import infer_shapes
from requant.grid import Array
from requant.verification.size_rules import Formula, Rule, definitions_of, rules_of

Sizes = Mapping[Hashable, int]
_Trial = Mapping[Hashable, Array]
"""Many choices of sizes at once: the candidates for each symbol."""

_SIZES = np.unique(np.concatenate([np.arange(1.0, 2**14), *(np.arange(n, 2**19, n) for n in (50, 80, 256))]))
"""Sound comes in round numbers of samples, so the long sizes are thinned."""
_SIZE_PAIRS = np.mgrid[1:257, 1:257].reshape(2, -1).astype(float)
_MOST_MOVED = 5
_ROUNDING = 1e-6
"""Formulas hold fractions such as t/3 - 1/3, which floats give inexactly."""
_FUNCTIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.divide,
    ast.Pow: np.float_power,
    ast.USub: operator.neg,
    "floor": lambda x: np.floor(x + _ROUNDING),
    "ceiling": lambda x: np.ceil(x - _ROUNDING),
    "Mod": np.mod,
    "Max": lambda *sizes: functools.reduce(np.maximum, sizes),
    "Min": lambda *sizes: functools.reduce(np.minimum, sizes),
}


class SizeSolver:
    """`axes` has, by the name of an input, a size or a symbol for each of its axes."""

    def __init__(self, model: ir.Model, axes: Mapping[str, Sequence[Hashable]]) -> None:
        free = dict.fromkeys(each for sizes in axes.values() for each in sizes if type(each) is not int)
        names = {symbol: f"size_{at}" for at, symbol in enumerate(free)}
        self._symbols = {name: symbol for symbol, name in names.items()}
        for value in fed_inputs(model := copy_of(model)):
            if value.name in axes:
                value.shape = ir.Shape([each if type(each) is int else names[each] for each in axes[name_of(value)]])
        infer_shapes(model)
        self._definitions: dict[str, Formula] = {}
        self._reads = functools.cache(self._symbols_in)
        rules: dict[Rule, None] = {}
        for node in nodes_of(model):
            with contextlib.suppress(IndexError, ZeroDivisionError):
                for size, formula in definitions_of(node):
                    if (name := size.strip("()")).isidentifier() and self._is_new(name, formula):
                        self._definitions[name] = formula
                rules.update((rule, None) for rule in rules_of(node) if self._movable(rule))
        self._rules = list(rules)

    def nearest(self, wish: Sizes, pinned: Collection[Hashable] = ()) -> Sizes:
        """Mends one broken rule after the other, in running order. One that no size meets is passed over, since
        inference may be wrong, or the rule may lie in a branch that is not taken."""
        sizes, rules = dict(wish), list(self._rules)
        while (broken := self._reach(rules, _single(sizes))[0]) < len(rules):
            free = {each: size for each, size in sizes.items() if each not in pinned}
            moves = self._moves([each for each in self._movable(rules[broken]) if each in free], free)
            reach, _, best = max(
                (self._best(rules, sizes, move) for move in moves), key=lambda each: each[:2], default=(0, 0, sizes)
            )
            if reach > broken:
                sizes = best
            else:
                del rules[broken]
        return sizes

    @staticmethod
    def _moves(symbols: Sequence[Hashable], sizes: Sizes) -> Iterator[_Trial]:
        """Some of the symbols take one new size, alone or with those that equal them; or two take any two sizes."""
        symbols = symbols[-_MOST_MOVED:]
        groups = [group for count in range(len(symbols)) for group in itertools.combinations(symbols, count + 1)]
        groups += [tuple(other for other in sizes if sizes[other] == sizes[each]) for each in symbols]
        yield from (dict.fromkeys(group, _SIZES) for group in dict.fromkeys(groups))
        yield from (dict(zip(pair, _SIZE_PAIRS, strict=True)) for pair in itertools.combinations(symbols, 2))

    def _best(self, rules: Sequence[Rule], sizes: Sizes, move: _Trial) -> tuple[int, float, dict[Hashable, int]]:
        """How many rules a move can meet, how near to `sizes` it then stays, and with which sizes."""
        reach, move = self._reach(rules, {**_single(sizes), **move})
        distance = sum(np.log(move[each] / max(size, 0.5)) ** 2 for each, size in sizes.items() if move[each].all())
        at = int(np.argmin(distance))
        chosen = {each: int(np.broadcast_to(move[each], np.shape(distance))[at]) for each in sizes}
        return reach, -float(np.min(distance)), chosen

    def _reach(self, rules: Sequence[Rule], trial: _Trial) -> tuple[int, _Trial]:
        """How many of the first rules some candidate meets, and the candidates that do."""
        known: dict[Formula, Array] = {}
        for at, rule in enumerate(rules):
            with np.errstate(all="ignore"):
                met = rule.test(self._value(rule.left, trial, known), self._value(rule.right, trial, known))
            if not met.any():
                return at, trial
            if not met.all():
                trial, known = {each: sizes[met] if sizes.size > 1 else sizes for each, sizes in trial.items()}, {}
        return len(rules), trial

    def _value(self, formula: Formula, trial: _Trial, known: dict[Formula, Array]) -> Array:
        def evaluate(term: ast.AST) -> Any:
            if isinstance(term, ast.Constant):
                return term.value
            if not isinstance(term, ast.Name):
                function, arguments = _call(term)
                return function(*map(evaluate, arguments))
            if term.id in self._symbols:
                return trial[self._symbols[term.id]]
            return self._value(self._definitions[term.id], trial, known)

        if formula not in known:
            known[formula] = np.round(evaluate(_parsed(formula)), 4)
        return known[formula]

    def _is_new(self, name: str, formula: Formula) -> bool:
        return name not in self._symbols and name not in self._definitions and self._reads(formula) is not None

    def _movable(self, rule: Rule) -> list[Hashable]:
        """The symbols that decide a rule. There are none if it also reads a size that has no formula."""
        left, right = self._reads(rule.left), self._reads(rule.right)
        if left is None or right is None or rule.left == rule.right:
            return []
        return [symbol for name, symbol in self._symbols.items() if name in left | right]

    def _symbols_in(self, formula: Formula) -> frozenset[str] | None:
        def names(term: ast.AST) -> frozenset[str]:
            if isinstance(term, ast.Constant) and isinstance(term.value, int):
                return frozenset()
            if not isinstance(term, ast.Name):
                return frozenset[str]().union(*map(names, _call(term)[1]))
            if term.id in self._symbols:
                return frozenset([term.id])
            return self._reads(self._definitions[term.id]) or frozenset()

        try:
            return names(_parsed(formula))
        except (KeyError, SyntaxError, RecursionError):  # a file may give a size any name
            return None


def _single(sizes: Sizes) -> _Trial:
    return {symbol: np.array([float(size)]) for symbol, size in sizes.items()}


@functools.lru_cache(4096)
def _parsed(formula: Formula) -> ast.AST:
    return ast.parse(formula, mode="eval").body


def _call(term: ast.AST) -> tuple[Callable[..., Any], Sequence[ast.AST]]:
    """Raises KeyError for anything but the arithmetic of sizes."""
    if isinstance(term, ast.BinOp):
        return _FUNCTIONS[type(term.op)], (term.left, term.right)
    if isinstance(term, ast.UnaryOp):
        return _FUNCTIONS[type(term.op)], (term.operand,)
    if isinstance(term, ast.Call) and isinstance(term.func, ast.Name):
        return _FUNCTIONS[term.func.id], term.args
    raise KeyError(type(term))
