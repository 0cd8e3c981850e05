"""A formula comes to what the same arithmetic on ints does, and claims nothing that is false at some size."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from requant.program import sizes
from requant.program.lower.size_rules import slice_span
from requant.program.sizes import NeedsFixedSize, bounds, broadcast_size, evaluate, symbol

A, B = symbol("a"), symbol("b")
ON_INTS = {sizes.larger: max, sizes.smaller: min}
TREES = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, *ON_INTS]), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, st.sampled_from([1, 2, 3, 4, 6, -2]))
    ),
    max_leaves=8,
)


def compute(tree, values, functions):
    if isinstance(tree, tuple):
        return functions.get(tree[0], tree[0])(*(compute(part, values, functions) for part in tree[1:]))
    return values.get(tree, tree)


@settings(max_examples=300)
@given(TREES, st.integers(0, 40), st.integers(0, 40))
def test_a_formula_computes_as_ints_do(tree, a, b):
    formula, values = compute(tree, {"a": A, "b": B}, {}), {"a": a, "b": b}
    low, high = bounds(formula)
    assert low <= evaluate(formula, values) == compute(tree, values, ON_INTS) <= high


def test_two_ways_to_one_size_are_equal():
    assert ((A + 1) // 2 + 1) // 2 == (A - 1) // 4 + 1
    assert (A + B) * 64 * A // (A * 2 + B * 2) == A * 32
    assert 6 * A // 4 == 3 * A // 2 != A
    assert A - A == 0 and A * 4 % 2 == 0


def test_only_what_holds_at_every_size_has_an_answer():
    assert A + 1 > 0 and not A < 0 and A * B + 2 >= 2
    for use in (lambda: A > 0, lambda: A < B, lambda: int(A), lambda: range(A), lambda: A / 2, lambda: A * 0.5):
        with pytest.raises(NeedsFixedSize):
            use()


def test_broadcasting_prefers_the_size_that_cannot_be_the_lone_one():
    assert broadcast_size(A, sizes.smaller(A, 512)) == A
    assert broadcast_size((A + 1) // 2, (A + 3) // 4 * 2) == (A + 3) // 4 * 2
    assert [evaluate(broadcast_size(A, B), {"a": a, "b": b}) for a, b in ((1, 5), (5, 1), (1, 0))] == [5, 5, 0]


ENDS = st.none() | st.integers(-7, 7) | st.sampled_from([2**31 - 1, 1 - 2**31])


@settings(max_examples=300)
@given(ENDS, ENDS, st.sampled_from([1, 2, 3, -1, -2]), st.integers(0, 9))
def test_a_slice_of_a_free_size_takes_what_python_does(start, stop, step, size):
    first, count = (evaluate(part, {"a": size}) for part in slice_span(A, slice(start, stop, step)))
    assert [first + step * at for at in range(count)] == list(range(size)[start:stop:step])
