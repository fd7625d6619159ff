"""Nothing follows an attempt until it has ended, with every process that it started."""

import asyncio
import threading

import pytest

import cellmesh
from cellmesh.cell.worker import pool, worker
from tests.support.cli import Cli
from tests.support.runs import opened, until, write
from tests.support.workers import UNRULY, faults, survivors

UNDONE = "compensate: {type: skill, skill: survivors}"
TWICE = "retry: {attempts: 2, backoff: 1ms}"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0.1)


def test_a_program_of_a_step_that_timed_out_runs_neither_beside_its_retry_nor_after_the_run(tmp_path):
    write(tmp_path, f"nodes: {{a: {{type: skill, skill: shell, timeout: 500ms, {TWICE}}}}}")
    ended = Cli(tmp_path).json("run", "flow.yaml", "--skills", UNRULY, status=1)
    assert ended["error"] == "a: no result within its timeout of 0.5 s"
    assert survivors(tmp_path) == []


async def test_a_silent_step_is_killed_but_not_while_it_beats(unruly, here):
    text = f"nodes: {{a: {{type: skill, skill: beat, input: {{times: 16}}, heartbeat: 500ms, {TWICE}}}}}"
    ended = await unruly.run(text)
    [failed] = await unruly.entries(ended.id, "failed")
    assert (ended.output, failed.outcome, (here / "beaten").exists()) == ({"a": []}, "timeout", True)


async def test_only_a_skill_takes_a_heartbeat(bench):
    with pytest.raises(cellmesh.DocumentError, match="only a skill sends heartbeats"):
        await bench.start("nodes: {a: {type: parallel, heartbeat: 1s}}")


async def test_the_start_of_a_worker_takes_nothing_from_a_timeout(unruly, here):
    (here / "slow-import").touch()
    assert (await unruly.run("nodes: {a: {type: skill, skill: pid, timeout: 900ms}}")).status == "completed"


@pytest.mark.parametrize("skill", ["shell", "async_shell"])
async def test_a_cancel_kills_the_programs_of_one_step_in_a_shared_worker(unruly, here, skill):
    neighbour = await unruly.start("nodes: {b: {type: skill, skill: pid, input: {gate: go}}}")
    started = await unruly.start(f"nodes: {{a: {{type: skill, skill: {skill}, {UNDONE}}}}}")
    await until(lambda: (here / "hanging").exists() and (here / "began-b").exists())
    await unruly.client.cancel(started)
    assert (await unruly.finish(started)).status == "cancelled"
    assert (here / "survivors").read_text() == ""
    (here / "go").touch()
    assert await faults(unruly, (await unruly.finish(neighbour)).id) == []


@pytest.mark.parametrize(("skill", "gate"), [("hang", "go"), ("on_a_thread", "thread")])
async def test_a_compensation_waits_for_a_thread_in_a_shared_worker(unruly, here, skill, gate):
    """The thread ends by itself, or with its worker once the neighbour has ended."""
    free = "nodes: {c: {type: skill, skill: pid}}"
    first = (await unruly.run(free)).output
    neighbour = await unruly.start("nodes: {b: {type: skill, skill: pid, input: {gate: go}}}")
    started = await unruly.start(f"nodes: {{a: {{type: skill, skill: {skill}, {UNDONE}}}}}")
    await until(lambda: (here / "hanging").exists() and (here / "began-b").exists())
    await unruly.client.cancel(started)

    async def replaced():
        return (await unruly.run(free)).output != first

    await until(replaced)
    assert await faults(unruly, started) == []
    (here / gate).touch()
    assert (await unruly.finish(started)).status == "cancelled"
    assert (here / "survivors").read_text() == ""
    (here / "go").touch()
    assert await faults(unruly, (await unruly.finish(neighbour)).id) == []


async def test_a_cancel_does_not_wait_for_neighbours_that_the_step_itself_blocks(unruly, here, monkeypatch):
    monkeypatch.setattr(pool, "SILENCE_SECONDS", 0.1)
    started = await unruly.start("nodes: {a: {type: skill, skill: block_the_loop}}")
    await until((here / "hanging").exists)
    neighbour = await unruly.start("nodes: {b: {type: skill, skill: echo}}")
    await until(lambda: unruly.entries(neighbour, "executing"))
    await unruly.client.cancel(started)
    assert ((await unruly.finish(started)).status, survivors(here)) == ("cancelled", [])
    assert (await unruly.finish(neighbour)).status == "completed"


async def test_a_failed_attempt_takes_its_processes_with_it_but_not_a_shared_executor(unruly, here):
    ended = await unruly.run(f"nodes: {{a: {{type: skill, skill: fail_and_leave, {TWICE}}}}}")
    assert (ended.output, len((here / "pids").read_text().split())) == ({"a": []}, 4)
    (here / "pids").unlink()
    assert (await unruly.run(f"nodes: {{a: {{type: skill, skill: use_executor, {TWICE}}}}}")).output["a"]


class Stubborn:
    """A function in the test's process, whose first attempt returns only when the test lets it."""

    def __init__(self):
        self.release, self.events, self.context = threading.Event(), [], None

    @cellmesh.skill
    def book(self):
        if self.context is None:
            self.context = cellmesh.context()
            self.release.wait()
        self.events.append("booked")

    @cellmesh.skill
    def undo(self):
        self.events.append("undone")


@pytest.mark.parametrize(
    ("then", "events"),
    [(TWICE, ["booked", "booked"]), ("compensate: {type: skill, skill: undo}", ["booked", "undone"])],
)
async def test_what_follows_a_function_of_the_callers_waits_for_its_thread(tmp_path, then, events):
    skills = Stubborn()
    async with opened(tmp_path, skills) as bench:
        started = await bench.start(f"nodes: {{a: {{type: skill, skill: book, timeout: 200ms, {then}}}}}")
        await until(lambda: skills.context and skills.context.cancelled.is_set())
        await asyncio.sleep(2 * worker.GRACE_SECONDS)
        assert await faults(bench, started) == []
        skills.release.set()
        await bench.finish(started)
    assert skills.events == events


async def test_a_thread_that_never_returns_is_an_incident_that_a_cancel_does_not_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "STUCK_SECONDS", 0.05)
    skills, undone = Stubborn(), "compensate: {type: skill, skill: undo}"
    async with opened(tmp_path, skills) as bench:
        started = await bench.start(f"nodes: {{a: {{type: skill, skill: book, timeout: 200ms, {undone}}}}}")
        assert "cannot be killed" in (await bench.step(started, "held")).why
        await bench.client.cancel(started)
        await until(lambda: bench.entries(started, "cancel"))
        skills.release.set()
        await until(lambda: skills.events)
        await bench.client.resolve(started, "fail")
        assert (await bench.finish(started)).status == "cancelled"
    assert skills.events == ["booked", "undone"]


async def test_with_nothing_to_follow_the_run_fails_at_once_but_the_thread_keeps_its_slot(tmp_path):
    skills = Stubborn()
    async with opened(tmp_path, skills, slots=1) as bench:
        assert "timeout" in (await bench.run("nodes: {a: {type: skill, skill: book, timeout: 200ms}}")).error
        started = await bench.start("nodes: {a: {type: skill, skill: undo}}")
        await bench.step(started, "queued")
        skills.release.set()
        await bench.finish(started)
    assert skills.events == ["booked", "undone"]
