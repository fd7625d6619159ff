"""A compensation waits for the tasks, threads and executor work that its attempt left."""

import pytest

from cellmesh.cell.worker import worker
from tests.support import leaving_skills
from tests.support.runs import opened, until

FILE = [leaving_skills.__file__]
PID = "nodes: {a: {type: skill, skill: pid}}"


def leaving(how, more=""):
    undone = "compensate: {type: skill, skill: undo}"
    return f"nodes: {{a: {{type: skill, skill: leave, input: {{how: {how}}}, {undone}{more}}}}}"


def events(here):
    found = (here / "events").read_text().split()
    (here / "events").unlink()
    (here / "began").unlink(missing_ok=True)
    return found


@pytest.mark.parametrize("skills", [FILE, [leaving_skills]], ids=["worker", "caller"])
async def test_what_a_failed_or_cancelled_attempt_left_ends_before_its_compensation(here, skills):
    async with opened(here, skills) as bench:
        first = (await bench.run(PID)).output
        assert "no answer" in (await bench.run(leaving("gather"))).error
        assert events(here) == ["undone"]
        for how in ("task", "thread", "submit"):
            assert "no answer" in (await bench.run(leaving(how))).error
            assert (how, events(here)) == (how, ["booked", "undone"])
        assert (await bench.run(PID)).output == first
        for how in ("threads", "processes"):
            started = await bench.start(leaving(how))
            await until((here / "began").exists)
            await bench.client.cancel(started)
            assert (await bench.finish(started)).status == "cancelled"
            assert (how, events(here)) == (how, ["booked", "undone"])


async def test_a_task_that_does_not_end_costs_its_worker(here, monkeypatch):
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0.1)
    async with opened(here, FILE) as bench:
        first = (await bench.run(PID)).output
        assert "no answer" in (await bench.run(leaving("endless"))).error
        assert (await bench.run(PID)).output != first
        alone = "nodes: {a: {type: skill, skill: pid, timeout: 1m}}"
        first = (await bench.run(alone)).output
        assert "no answer" in (await bench.run(leaving("endless", ", timeout: 1m"))).error
        assert (await bench.run(alone)).output != first
    assert events(here) == ["undone", "undone"]
