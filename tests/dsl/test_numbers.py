"""A number is taken however another program writes it, and one that was rounded never passes for exact."""

import random
from decimal import Decimal

import pytest

from cellmesh.dsl.data import parse_text
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import NotJson, checked_double, decode, double, encode, is_exact


@pytest.mark.parametrize("text", ["12345678901234567.89", "99999999999999.99"])
def test_one_that_would_lose_its_cents_is_refused_at_its_place(text):
    with pytest.raises(DocumentError, match=f"1:7: the number {text} has more digits"):
        parse_text(f'{{"a": {text}}}', "input.json")
    [fault] = parse_text(f"a: {text}", "input.yaml").faults
    assert f"1:4: the number {text} has more digits" in str(fault)
    with pytest.raises(NotJson, match=f"refused: the number {text} has more digits"):
        decode(f'{{"a": {text}}}', checked_double)


def test_a_double_is_taken_however_a_program_prints_it():
    chance = random.Random(1)
    some = [chance.uniform(-1, 1) * 10.0 ** chance.randint(-30, 30) for _ in range(2000)]
    prices = [cents / 100 for cents in range(1, 2000)]
    for number in (0.0, -0.0, 0.1 + 0.2, 5e-324, 1e23, *some, *prices):
        printed = [format(number, each) for each in (".15f", ".20f", ".16g", ".17g", ".16E", ".18e")]
        for text in (repr(number), encode(number).decode(), *printed):
            assert checked_double(text) == float(text)
    assert checked_double("+19.990000000000000000") == 19.99


@pytest.mark.parametrize(
    "text",
    ["3.14159265358979323846", "33.3333333333333333", "-122.41941550000000123", "1.000000000000000001"],
)
def test_a_long_one_is_taken_but_is_not_exact(text):
    for name, written in (("input.json", f"[{text}]"), ("input.yaml", f"- {text}")):
        parsed = parse_text(written, name)
        assert not parsed.faults and parsed.data == [pytest.approx(float(text), rel=1e-15)]
        assert not is_exact(parsed.data[0])


def test_an_amount_that_passes_for_exact_is_the_one_that_was_written():
    chance = random.Random(1)
    for _ in range(20_000):
        amount = Decimal(chance.randrange(10 ** chance.randint(1, 22))).scaleb(-chance.randint(1, 18))
        number, length = double(f"{amount:f}"), len(amount.normalize().as_tuple().digits)
        assert not is_exact(number) or amount in (Decimal(repr(number)), Decimal(f"{number:.{length}g}"))
