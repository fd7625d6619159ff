"""A result does not depend on whether JSON spelt a whole number as 7 or as 7.0."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellmesh.dsl.expr import Expression, ExpressionError, Template, evaluate

RESULTS = {
    "a + a * 20 / 100": 8.4,
    "a / b": 3.5,
    "(a + 1) / b": 4,
    "-a / 2": -3.5,
    "xs[0] / 2": 3.5,
    "xs.map(x, x / 2)": [3.5, 1],
    "cel.bind(x, a, x / 2)": 3.5,
    "(a > 0 ? a : 1) / 2": 3.5,
    "math.abs(a) / 2": 3.5,
    "a / size(xs)": 3.5,
    "a % b": 1,
    "math.round(a)": 7,
    "math.floor(a / b)": 3,
    "lists.range(b)": [0, 1],
    "'abc'.substring(b)": "c",
    "xs[b / 2]": 2,
    "timestamp(a)": "1970-01-01T00:00:07Z",
    "type(a) == int": True,
    "7 / 2": 3,
    "int(a) / 2": 3,
    "int(a) / int(b)": 3,
    "(size(xs) + 1) / 2": 1,
    "index / 2": 3,
    "iteration / 2": 3,
    "cel.bind(x, 7, x / 2)": 3,
    "[7, 9].map(x, x / 2)": [3, 4],
    "lists.range(4).map(i, i / 2)": [0, 0, 1, 1],
    "xs.transformList(i, x, [i / 2, x / 2])": [[0, 3.5], [0, 1]],
    "xs.map(index, index / 2)": [3.5, 1],
    "timestamp('2030-06-07T00:00:00Z').getMonth() / 3": 1,
}


def names(a, b):
    return {"a": a, "b": b, "xs": [a, b], "index": a, "iteration": a}


@pytest.mark.parametrize(("a", "b"), [(7, 2), (7.0, 2), (7, 2.0), (7.0, 2.0)])
def test_either_spelling_gives_the_right_result(a, b):
    assert {source: evaluate(source, names(a, b)) for source in RESULTS} == RESULTS
    assert Template("${{ a }} of ${{ xs }}").render(names(a, b)) == "7 of [7,2]"
    with pytest.raises(ExpressionError, match="division by zero"):
        evaluate("a / (b - 2) > 1", names(a, b))


def outcome(source, a, b):
    try:
        return evaluate(source, names(a, b))
    except ExpressionError:
        return "error"


ARITHMETIC = st.recursive(
    st.sampled_from(["a", "b", "xs[1]", "3", "0.5", "int(a)", "size(xs)", "index"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*/%"), inner),
    max_leaves=5,
)


@given(ARITHMETIC, st.integers(-99, 99), st.integers(-99, 99))
def test_any_arithmetic_gives_the_same_for_either_spelling(source, a, b):
    assert outcome(source, a, b) == outcome(source, float(a), float(b)) == outcome(source, a, float(b))


def test_an_exact_quotient_keeps_every_digit():
    assert evaluate("id / 1", {"id": 2**62 + 1}) == 2**62 + 1


def test_format_1_still_goes_by_the_spelling():
    assert [Expression("a / 2", 1).evaluate({"a": a}) for a in (7, 7.0)] == [3, 3.5]
