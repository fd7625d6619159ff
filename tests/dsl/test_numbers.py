"""A number that is typed or sent keeps its digits, or is refused."""

import random

import pytest

from cellmesh.dsl.data import parse_text
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import NotJson, decode, double, encode


@pytest.mark.parametrize(
    "text", ["12345678901234567.89", "99999999999999.99", "1.000000000000000001", "1e-400"]
)
def test_one_that_would_lose_digits_is_refused_at_its_place(text):
    with pytest.raises(DocumentError, match=f"1:7: the number {text} has more digits"):
        parse_text(f'{{"a": {text}}}', "input.json")
    [fault] = parse_text(f"a: {text}", "input.yaml").faults
    assert f"1:4: the number {text} has more digits" in str(fault)
    with pytest.raises(NotJson, match=f"refused: the number {text} has more digits"):
        decode(f'{{"a": {text}}}', exact=True)


def test_a_double_is_taken_however_a_program_prints_it():
    chance = random.Random(1)
    some = [chance.uniform(-1, 1) * 10.0 ** chance.randint(-30, 30) for _ in range(2000)]
    for number in (0.0, -0.0, 0.1, 0.1 + 0.2, 5e-324, 1e23, *some):
        for text in (repr(number), encode(number).decode(), f"{number:.17g}", f"{number:.16E}"):
            assert double(text) == number
    assert double("+19.990000000000000000") == 19.99
