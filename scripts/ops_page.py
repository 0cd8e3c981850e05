"""Write docs/ops.md from the op table: python scripts/ops_page.py"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from requant.ops import TABLE, Kind, Rule, Scaling, Trait, ops_with

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
_INTRODUCTION = """\
# Ops

What requant knows of each op. `python scripts/ops_page.py` writes this page from the table in `src/requant/ops`.
An op that is not listed is left as it is, and no scale crosses it.
[Missing scales](scales.md#propagation) explains how scales cross ops.

| Column | Meaning |
|---|---|
| When | The condition under which the row applies. An op's first row whose condition holds is used |
| Scales | Which scales cross the op: `all` includes those per axis and in blocks, where the op keeps their axes apart |
| Range | Whether bounds of the output follow from bounds of the inputs |
| Scaling | What multiplying the inputs by 2^k does to the output |
"""
_KINDS = {
    Kind.MOVE: "Each output element is an element of the input, or a constant fill.",
    Kind.JOIN: "Each output element is an element of one of several inputs.",
    Kind.SELECT: "Elements are chosen by comparing them, and rounding keeps their order.",
    Kind.SCALE: "y = a*x + b, where a and b are constants: scalars, or vectors along one axis.",
    Kind.CONTRACT: "Products of two inputs, perhaps summed.",
    Kind.SUM: "Sums and averages.",
    Kind.NORMALIZE: "The output does not depend on the size of the input.",
    Kind.OPAQUE: "Other functions.",
}
_TRAITS = {
    Trait.ELEMENTWISE: "A lookup table can stand for it",
    Trait.GENTLE: "It is continuous and grows slowly, as activation functions do",
    Trait.DISCONTINUOUS: "The least rounding of an input can change the result by a whole unit",
    Trait.DECISION: "It ranks or picks values",
    Trait.COMPARES: "A factor on all its inputs changes nothing",
    Trait.FOLDABLE: "On constants, it is done ahead of time",
    Trait.FIXED_POINT: "Integers can compute it, with a multiplier and a shift",
    Trait.POWERS: "It takes powers inside, where no factor can reach them",
    Trait.FILLS: "It writes a fill beside the elements that it moves",
    Trait.IMAGE: "It takes its axes as batch, channels and space",
    Trait.RANDOM: "It draws random numbers",
    Trait.RECURRENT: "It carries a state along a sequence",
}


def _cells(rule: Rule, is_first: bool) -> tuple[str, ...]:
    crosses = rule.commutes or rule.kind == Kind.SCALE
    grids = "" if not crosses else "per tensor" if rule.links is Rule.links else "all"
    scaling = "" if rule.scaling == Scaling.NONE else rule.scaling
    return rule.condition or ("" if is_first else "otherwise"), grids, "yes" if rule.image else "", scaling


def page() -> str:
    sections = [_INTRODUCTION]
    for kind, meaning in _KINDS.items():
        rows = defaultdict(list)
        for op, rules in sorted(TABLE.items()):
            for rule in (rule for rule in rules if rule.kind == kind):
                rows[_cells(rule, rule is rules[0])].append(op)
        lines = "".join(f"| {' | '.join([', '.join(ops), *cells])} |\n" for cells, ops in rows.items())
        head = "| Ops | When | Scales | Range | Scaling |\n|---|---|---|---|---|"
        sections.append(f"## {kind.capitalize()}\n\n{meaning}\n\n{head}\n{lines}")
    lines = "".join(f"| {_TRAITS[trait]} | {', '.join(sorted(ops_with(trait)))} |\n" for trait in Trait)
    return "\n".join([*sections, f"## Traits\n\n| Trait | Ops |\n|---|---|\n{lines}"])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
