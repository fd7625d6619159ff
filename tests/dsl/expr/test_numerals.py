"""Text that spells a number never gives a result that the number would not."""

from decimal import Decimal

import pytest

import cellmesh.testing
from cellmesh.dsl.expr import Expression, ExpressionError, evaluate

NAMES = {"big": "100", "small": "9", "zero": "0.00", "tiny": "0E-8", "code": "009", "word": "a"}


@pytest.mark.parametrize(
    "source",
    [
        "big + small",
        "big + '0.50'",
        "big + code",
        "[big][?0].orValue('0') + small",
        "big > small",
        "big <= '20'",
        "zero == 0",
        "0.0 != zero",
        "zero == '0'",
        "tiny == zero",
        "string(big) == 100",
        "100 != string(big)",
        "[big, small].sort()",
        "[big, small].sortBy(x, x)",
    ],
)
def test_a_result_that_is_wrong_for_the_numbers_is_an_error(source):
    with pytest.raises(ExpressionError, match=r"written as text.*double\(.*string\("):
        evaluate(source, NAMES)
    Expression(source, 1).evaluate(NAMES)


def test_the_error_of_a_sort_gives_a_spelling_that_works():
    with pytest.raises(ExpressionError, match=r"sortBy\(x, string\(x\)\)"):
        evaluate("[big, small].map(x, string(x)).sort()", NAMES)


def test_what_is_meant_or_the_same_either_way_is_given():
    results = {
        "double(big) + double(small)": 109,
        "string(big) + small + big": "1009100",
        "string(big) + small < '2'": True,
        "big + '.' + small": "100.9",
        "word + big + small": "a1009",
        "'1' + '2'": "12",
        "big > zero": True,
        "big == small": False,
        "big == 9": False,
        "string(big) == string(100)": True,
        "string(zero) == '0'": False,
        "big == null": False,
        "big == double('NaN')": False,
        "code == small": False,
        "[small, zero].sort()": ["0.00", "9"],
        "[word, small, big].sort()": ["100", "9", "a"],
        "[big, small].sortBy(x, double(x))": ["9", "100"],
        "[small, big].sortBy(x, string(x))": ["100", "9"],
    }
    assert {source: evaluate(source, NAMES) for source in results} == results


def test_the_sum_of_two_decimal_results_is_not_paid_as_their_digits():
    paid = []

    def pay(amount: Decimal) -> Decimal:
        paid.append(amount)
        return amount

    amounts = {"a": 100, "b": 9, "c": "${{ nodes.a + nodes.b }}"}
    document = {
        "cellmesh": 1,
        "metadata": {"name": "sum"},
        "nodes": {id: {"type": "skill", "skill": "pay", "input": {"amount": n}} for id, n in amounts.items()},
        "edges": [{"from": "a", "to": "b"}, {"from": "b", "to": "c"}],
    }
    with cellmesh.testing.mesh(skills=[pay]) as mesh:
        run = mesh.wait(mesh.start(document).id)
    assert (run.status, paid) == ("failed", [100, 9])
