"""Ties a probe to its row of docs/limits.md, and to the constant that the row states."""

import pytest

ROWS = {}
"""By row, its value and whether it is tried with a lower one."""
ELSEWHERE = []


def stated(row, value, lowered=None):
    """The probe gets `most`: the value, or `lowered` for a limit that would take long to reach."""
    assert row not in ROWS
    ROWS[row] = value, lowered is not None
    return pytest.mark.parametrize("most", [lowered or value])


def elsewhere(row, value, test, lowered=False):
    """For a limit that only a scenario reaches, which has its test among those of its part."""
    ROWS[row] = value, lowered
    ELSEWHERE.append(test)


def edge(attempt, most, error, words):
    """`attempt` passes at the limit, and one past it is refused in these words."""
    attempt(most)
    with pytest.raises(error, match=words):
        attempt(most + 1)


async def async_edge(attempt, most, error, words):
    await attempt(most)
    with pytest.raises(error, match=words):
        await attempt(most + 1)


def nested(depth, inner=1):
    for _ in range(depth):
        inner = [inner]
    return inner
