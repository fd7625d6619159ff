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
        "zero in [0, 5]",
        "zero in ['a', [], '-0']",
        "0 in [big, zero]",
        "0 in [tiny]",
        "big in [100.0]",
        "big in ['1E+2']",
        "string(big) in [100]",
        "big in {100: 1}",
        "100 in {big: 1}",
        "'0' in {zero: 1}",
        "zero in {'0': 1}",
        "[zero] == [0]",
        "{'a': [zero]} != {'a': ['0']}",
        "optional.of(zero) == optional.of(0)",
        "{'a': zero} in [{'a': 1}, {'a': 0}]",
        "[zero, word, 0].distinct()",
        "[big, '100.0'].distinct()",
        "[{'a': [zero]}, {'a': [tiny]}].distinct()",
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
        "big in ['10', '1000', 1, '-100', '0100', true, null]": False,
        "big in [100, '100']": True,
        "code in [9, '9']": False,
        "small in [code]": False,
        "double(zero) in [0]": True,
        "string(zero) in ['0']": False,
        "string(zero) in {'0': 1}": False,
        "'0' in [zero].map(x, string(x))": False,
        "big in {'10': 1, 1: 1, '1000': 1}": False,
        "'1' in {true: big}": False,
        "[zero, 1] == [0, 2]": False,
        "[zero, big] == ['0.00', '100']": True,
        "[string(zero)] == ['0']": False,
        "[zero] in [[0], ['0.00']]": True,
        "[zero, 1] in [[0, true]]": False,
        "[big, code, small, big, '1', true].distinct()": ["100", "009", "9", "1", True],
        "[[zero, 1], [0, 2]].distinct()": [["0.00", 1], [0, 2]],
        "[zero, 0].map(x, double(x)).distinct()": [0],
        "[zero, 0].map(x, string(x)).distinct()": ["0.00", "0"],
        "[double('NaN'), double('NaN'), big].distinct().size()": 3,
        "[small, zero].sort()": ["0.00", "9"],
        "[word, small, big].sort()": ["100", "9", "a"],
        "[big, small].sortBy(x, double(x))": ["9", "100"],
        "[small, big].sortBy(x, string(x))": ["100", "9"],
    }
    assert {source: evaluate(source, NAMES) for source in results} == results


@pytest.mark.parametrize(
    ("value", "switch", "taken"),
    [
        (Decimal("0.00"), "nodes.read", None),
        (Decimal("12.50"), "nodes.read", None),
        (Decimal("0.000010"), "nodes.read", None),
        (7.1, "nodes.read", None),
        (Decimal("0.00"), "double(nodes.read)", "0"),
        (Decimal("12.50"), "double(nodes.read)", "12.5"),
        (Decimal("0"), "nodes.read", "0"),
        (Decimal("3.00"), "nodes.read", "default"),
        ("10115", "nodes.read", "10115"),
        ("010115", "nodes.read", "default"),
        ("7.10", "nodes.read", "7.10"),
        ("7.1", "string(nodes.read)", "default"),
    ],
)
def test_a_switch_on_an_amount_does_not_pass_its_case_by(value, switch, taken):
    def read():
        return value

    pick = {"type": "conditional", "switch": switch}
    cases = [0, 12.5, 0.00001, 10115, "7.10", "default"]
    document = {
        "cellmesh": 1,
        "metadata": {"name": "route"},
        "nodes": {
            "read": {"type": "skill", "skill": "read"},
            "pick": pick,
        }
        | {f"to{at}": {"type": "parallel"} for at in range(len(cases))},
        "edges": [{"from": "read", "to": "pick"}]
        + [{"from": "pick", "to": f"to{at}", "case": case} for at, case in enumerate(cases)],
    }
    with cellmesh.testing.mesh(skills=[read]) as mesh:
        run = mesh.wait(mesh.start(document).id)
    if taken is None:
        assert run.status == "failed" and "double()" in run.error
    else:
        assert [str(cases[int(id[2:])]) for id in run.output] == [taken]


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
