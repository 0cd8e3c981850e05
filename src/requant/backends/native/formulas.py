"""Formulas of sizes as straight-line C, in which each part is computed once."""

from collections.abc import Iterable

from requant.program.sizes import Atom, Formula, Size


class Formulas:
    """`symbols` are in the order of the array `sizes`."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.lines: list[str] = []
        self._symbols = {name: f"sizes[{at}]" for at, name in enumerate(symbols)}
        self._names: dict[Formula | Atom, str] = {}
        self._variables: dict[str, str] = {}

    def of(self, size: Size) -> str:
        """A number, or the name of a variable."""
        if not isinstance(size, Formula):
            return str(int(size))
        if size not in self._names:
            terms = [self._term(count, atoms) for atoms, count in size.terms.items()]
            self._names[size] = terms[0] if len(terms) == 1 else self._variable(" + ".join(terms))
        return self._names[size]

    def _term(self, count: int, atoms: tuple[Atom, ...]) -> str:
        text, *others = [*map(self._atom, atoms), *[str(count)] * (count != 1 or not atoms)]
        for factor in others:
            text = self._variable(f"rq_times({text}, {factor})")
        return text

    def _atom(self, atom: Atom) -> str:
        if atom.function is None:
            return self._symbols[atom.text]
        if atom not in self._names:
            self._names[atom] = self._variable(f"rq_{atom.function}({', '.join(map(self.of, atom.operands))})")
        return self._names[atom]

    def _variable(self, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = name = f"n{len(self._variables)}"
            self.lines.append(f"const int64_t {name} = {expression};")
        return self._variables[expression]
