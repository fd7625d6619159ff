import pytest

from tests.support.plays import document


@pytest.mark.parametrize(
    ("call", "wrong", "right"),
    [
        ("now + duration('{}')", "7d", "168h"),
        ("timestamp('{}')", "2030-01-31", "2030-01-31T09:00:00Z"),
        ("timestamp(input.day, '{}')", "Paris", "Europe/Paris"),
        ("[1].map(n, now.addMonths(n, '{}'))[0]", "CEST", "+02:00"),
        ("now.addDays(now.getDayOfWeek('{}'))", "utc", "UTC"),
    ],
)
def test_a_call_that_would_fail_months_later_is_warned_of_now(call, wrong, right):
    def warnings(text):
        node = f'type: parallel\n    delay: "${{{{ {call.format(text)} }}}}"'
        return document(f"cellmesh: 1\nmetadata: {{name: a}}\nnodes:\n  a:\n    {node}").warnings

    [warning] = warnings(wrong)
    assert warning.line == 6 and f"'{wrong}' is not a" in str(warning)
    assert warnings(right) == ()
