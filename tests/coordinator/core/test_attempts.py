"""Retries, timeouts and delays."""

import asyncio
import time
from datetime import timedelta

import pytest

import cellmesh
from tests.support.runs import opened, run, until
from tests.support.skills import COMMON


def flaky(*errors):
    """A skill that raises these in turn, and the calls that it saw."""
    calls = []

    @cellmesh.skill(name="flaky")
    def skill(**arguments):
        step = cellmesh.context()
        calls.append((step.attempt, step.effect_key, arguments))
        if len(calls) <= len(errors):
            raise errors[len(calls) - 1]
        return "done"

    return skill, calls


async def test_every_attempt_has_the_same_effect_key_and_arguments(tmp_path):
    skill, calls = flaky(OSError("down"), cellmesh.Transient("busy"), cellmesh.Uncertain("maybe"))
    text = """
        nodes:
          a: {type: skill, skill: flaky, input: {at: "${{ now }}"}, retry: {attempts: 4, backoff: 2ms}}
    """
    assert (await run(tmp_path, text, [skill])).output == {"a": "done"}
    assert [attempt for attempt, _, _ in calls] == [1, 2, 3, 4]
    assert len({(key, arguments["at"]) for _, key, arguments in calls}) == 1


@pytest.mark.parametrize(
    ("error", "retry", "attempts"),
    [
        (ValueError("no"), "", 1),
        (ValueError("no"), "retry: {attempts: 3, backoff: 1ms}", 3),
        (cellmesh.Rejected("no"), "retry: {attempts: 3, backoff: 1ms}", 1),
    ],
)
async def test_attempts_are_counted_in_all(tmp_path, error, retry, attempts):
    skill, calls = flaky(*[error] * 9)
    ended = await run(tmp_path, f"nodes: {{a: {{type: skill, skill: flaky, {retry}}}}}", [skill])
    assert (ended.status, len(calls)) == ("failed", attempts)


async def test_backoff_doubles_up_to_its_limit_and_yields_to_retry_after(tmp_path):
    skill, _ = flaky(*[OSError()] * 4, cellmesh.Transient("later", retry_after=0.2))
    async with opened(tmp_path, [skill]) as bench:
        text = (
            "nodes: {a: {type: skill, skill: flaky, retry: {attempts: 6, backoff: 20ms, max_backoff: 80ms}}}"
        )
        ended = await bench.run(text)
        failures, timers = await bench.entries(ended.id, "failed"), await bench.entries(ended.id, "timer")
    waits = [
        (timer.time - failed.time) / timedelta(milliseconds=1)
        for failed, timer in zip(failures, timers, strict=True)
    ]
    assert all(wait >= least for wait, least in zip(waits, [20, 40, 80, 80, 200], strict=True))


async def test_timeout_is_an_outcome_of_its_own_and_starts_after_the_delay(tmp_path):
    async with opened(tmp_path, COMMON) as bench:
        ended = await bench.run("""
            nodes:
              a: {type: skill, skill: hang, delay: 100ms, timeout: 50ms}
              late: {type: skill, skill: echo, input: {value: late}}
              broken: {type: skill, skill: echo}
            edges: [{from: a, to: late, case: timeout}, {from: a, to: broken, case: error}]
        """)
        (failed,) = await bench.entries(ended.id, "failed")
    assert ended.output == {"late": "late"}
    assert failed.time - ended.started >= timedelta(milliseconds=150)


async def test_the_timeout_of_a_container_stops_its_body(tmp_path):
    text = """
        nodes:
          each: {type: parallel, over: "[1]", timeout: 50ms, body: {nodes: {a: {type: skill, skill: hang}}}}
    """
    ended = await run(tmp_path, text, COMMON)
    assert (ended.status, ended.error) == ("failed", "each: no result within its timeout of 0.05 s")


async def test_retrying_a_container_repeats_none_of_its_completed_steps(tmp_path):
    calls = []

    def once_bad(name):
        calls.append(name)
        if name == "second 2" and calls.count(name) == 1:
            raise OSError
        return name

    text = """
        nodes:
          each:
            type: parallel
            over: "[1, 2]"
            max_concurrency: 1
            retry: {attempts: 2, backoff: 1ms}
            body:
              nodes:
                a: {type: skill, skill: once_bad, input: {name: "first ${{ item }}"}}
                b: {type: skill, skill: once_bad, input: {name: "second ${{ item }}"}}
              edges: [{from: a, to: b}]
    """
    assert (await run(tmp_path, text, [once_bad])).output == {"each": [{"b": "second 1"}, {"b": "second 2"}]}
    assert calls == ["first 1", "second 1", "first 2", "second 2", "second 2"]


@pytest.mark.parametrize(
    "node",
    [
        "{type: skill, skill: echo, delay: 1h}",
        "{type: skill, skill: fail, retry: {attempts: 2, backoff: 1h}}",
        "{type: inbox, agent: nobody, timeout: 1h}",
    ],
)
async def test_a_deadline_holds_across_a_resume(tmp_path, monkeypatch, node):
    async def deadline(bench, run):
        return next((step.deadline for step in (await bench.client.get(run)).steps if step.deadline), None)

    async with opened(tmp_path, COMMON) as bench:
        started = await bench.start(f"nodes: {{a: {node}}}")
        original = await until(lambda: deadline(bench, started))
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + 1800 * 10**9)
    async with opened(tmp_path, COMMON) as bench:
        assert await deadline(bench, started) == original
    ahead = int((original.timestamp() - 0.2) * 10**9) - real()
    monkeypatch.setattr(time, "time_ns", lambda: real() + ahead)
    async with opened(tmp_path, COMMON) as bench:
        await bench.finish(started)
        (timer,) = await bench.entries(started, "timer")
    assert original <= timer.time < original + timedelta(minutes=5)


async def test_no_more_skills_run_at_once_than_there_are_slots(tmp_path):
    running, most = 0, 0

    async def count():
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(0.02)
        running -= 1

    text = "nodes: {each: {type: parallel, over: input, body: {nodes: {a: {type: skill, skill: count}}}}}"
    await run(tmp_path, text, [count], list(range(12)), slots=3)
    assert most == 3
