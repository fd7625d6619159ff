import pytest

from cellmesh import evaluate
from cellmesh.dsl.expr import ExpressionError


@pytest.mark.parametrize(
    ("start", "call", "expected"),
    [
        ("2030-01-31T09:00:00.5Z", "addMonths(1)", "2030-02-28T09:00:00.5Z"),
        ("2030-01-31T09:00:00Z", "addMonths(2.0)", "2030-03-31T09:00:00Z"),
        ("2032-02-29T09:00:00Z", "addMonths(12)", "2033-02-28T09:00:00Z"),
        ("2030-03-31T09:00:00Z", "addMonths(-4)", "2029-11-30T09:00:00Z"),
        ("2030-01-31T08:00:00Z", "addMonths(3, 'Europe/Paris')", "2030-04-30T07:00:00Z"),
        # It is 1 February in Tokyo, and 31 January in UTC.
        ("2030-01-31T20:00:00Z", "addMonths(1, 'Asia/Tokyo')", "2030-02-28T20:00:00Z"),
        ("2030-02-28T20:00:00Z", "addMonths(1, 'Asia/Tokyo')", "2030-03-31T20:00:00Z"),
        ("2030-03-30T11:00:00Z", "addDays(1, 'Europe/Paris')", "2030-03-31T10:00:00Z"),
        ("2030-03-30T11:00:00Z", "addDays(1, '+01:00')", "2030-03-31T11:00:00Z"),
        # 02:30 is skipped on 31 March, and comes twice on 27 October.
        ("2030-03-30T01:30:00Z", "addDays(1, 'Europe/Paris')", "2030-03-31T01:30:00Z"),
        ("2030-10-28T01:30:00Z", "addDays(-1, 'Europe/Paris')", "2030-10-27T00:30:00Z"),
        ("2030-10-27T01:30:00Z", "addDays(0, 'Europe/Paris')", "2030-10-27T01:30:00Z"),
    ],
)
def test_days_and_months_keep_the_time_on_the_clock(start, call, expected):
    assert evaluate(f"timestamp(t).{call}".replace("2.0", "n"), {"t": start, "n": 2.0}) == expected


def test_a_local_date_or_time_is_read_in_its_zone():
    assert evaluate("timestamp('2030-07-01', 'Europe/Paris')") == "2030-06-30T22:00:00Z"
    assert evaluate("timestamp('2030-01-31T09:00', 'America/New_York')") == "2030-01-31T14:00:00Z"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("timestamp(0).addMonths(9223372036854775807)", "out of range"),
        ("timestamp(0).addDays(-9223372036854775807)", "out of range"),
        ("timestamp(0).addDays(3000000, 'Europe/Paris')", "out of range"),
        ("timestamp('0001-01-01', 'Asia/Tokyo')", "out of range"),
        ("timestamp(0).addDays(1, 'Paris')", "not a time zone"),
        ("timestamp(0).addDays(1.5)", "no timestamp.addDays"),
        ("timestamp('2030-02-30', 'UTC')", "not a local date"),
        ("timestamp('2030-02-03T09:00:00Z', 'UTC')", "not a local date"),
    ],
)
def test_mistakes(text, said):
    with pytest.raises(ExpressionError, match=said):
        evaluate(text)
