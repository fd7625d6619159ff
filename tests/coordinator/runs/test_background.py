"""One cell makes a background job's rounds, and the others stand by."""

from types import SimpleNamespace

import pytest

from cellmesh.coordinator.runs.background import led, turn


@pytest.mark.parametrize(
    ("leads", "first_in_line", "worked"),
    [
        (True, "abc", [0, 1, 2]),
        (False, "aabbcc", []),
        (False, [None] * 4, []),
        (False, "aaaabbb", [2, 3, 6]),
        pytest.param(False, range(130), [59, 119], id="new work hides what the leader leaves"),
    ],
)
async def test_other_cells_join_in_only_while_work_is_left_waiting(leads, first_in_line, worked):
    rounds = []

    async def first_waiting():
        return first_in_line[at]

    async def work():
        rounds.append(at)

    round_ = led(SimpleNamespace(leads=lambda job: leads), "job", first_waiting, work)
    for at in range(len(first_in_line)):  # noqa: B007
        await round_()
    assert rounds == worked


async def test_a_lease_that_has_ended_gets_no_turn(mesh):
    lease = await mesh.store.grant(60)
    async with turn(mesh.store, "job", lease.id) as ours:
        assert ours is not None
    await lease.revoke()
    async with turn(mesh.store, "job", lease.id) as ours:
        assert ours is None
