"""Which process a step gets, what that process is given, and what follows when it dies."""

import os
import subprocess
import sys
from functools import partial

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.runtime.skill_hosts import _environment
from cellmesh.cell.worker import pool
from cellmesh.journal.bundles import read_bundle
from tests.support.runs import opened, run, until
from tests.support.workers import UNRULY, faults, survivors


async def test_steps_share_workers_unless_they_ask_for_their_own_or_may_have_to_be_killed(here):
    async with opened(here, [UNRULY], workers=2) as bench:
        started = await bench.start("""
            nodes:
              a: {type: skill, skill: pid, input: {gate: go}}
              b: {type: skill, skill: pid, input: {gate: go}}
              c: {type: skill, skill: pid, input: {gate: go}}
              d: {type: skill, skill: own_pid, input: {gate: go}}
              e: {type: skill, skill: pid, input: {gate: go}, timeout: 1h}
              f: {type: skill, skill: pid, input: {gate: go}, on_crash: hold}
        """)
        await until(lambda: all((here / f"began-{node}").exists() for node in "abcdef"))
        assert [step.node for step in (await bench.client.get(started)).steps if step.deadline] == ["e"]
        (here / "go").touch()
        pids = (await bench.finish(started)).output
        again = await bench.run("nodes: {a: {type: skill, skill: own_pid}}")
    assert len({pids[node] for node in "abc"}) == 2
    assert len({*pids.values(), os.getpid()}) == 6
    assert again.output["a"] in {pids[node] for node in "def"}
    (here / "pids").write_text(" ".join(map(str, pids.values())))
    assert (survivors(here), (here / "exited").exists()) == ([], True)


async def test_past_the_limit_a_timed_step_shares_a_worker_and_another_waits(here, monkeypatch):
    monkeypatch.setattr(pool, "MAX_DEDICATED", 1)
    async with opened(here, [UNRULY]) as bench:
        first = await bench.start("nodes: {a: {type: skill, skill: own_pid, input: {gate: go}}}")
        await until((here / "began-a").exists)
        waiting = await bench.start("nodes: {a: {type: skill, skill: own_pid}}")
        both = "nodes: {b: {type: skill, skill: pid, timeout: 1h}, c: {type: skill, skill: pid}}"
        assert len({*(await bench.run(both)).output.values()}) == 1
        (here / "go").touch()
        assert (await bench.finish(waiting)).output == (await bench.finish(first)).output


async def test_large_values_cross_in_both_directions(unruly):
    text = "nodes: {a: {type: skill, skill: echo, input: {value: '${{ input }}'}}}"
    assert (await unruly.run(text, ["é" * 1_000_000, 2**80])).output == {"a": ["é" * 1_000_000, 2**80]}


async def test_a_worker_gets_the_secrets_but_nothing_that_opens_the_store(here, monkeypatch):
    for name in ("CELLMESH_STORE_PASSWORD", "AWS_SECRET_ACCESS_KEY", "OWN"):
        monkeypatch.setenv(name, "given")
    seen = (await run(here, "nodes: {a: {type: skill, skill: surroundings}}", [UNRULY])).output["a"]
    assert [name for name, value in sorted(seen["environment"].items()) if value == "given"] == [
        "AWS_SECRET_ACCESS_KEY",
        "OWN",
    ]
    assert "AWS_SECRET_ACCESS_KEY" not in _environment(configure(blobs="s3://bucket").blobs)


def test_a_worker_imports_neither_the_engine_nor_asyncio():
    code = "import sys, cellmesh.cell.worker.serving; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    heavy = ("asyncio", "nacl", "cellmesh.journal", "cellmesh.coordinator", "cellmesh.dsl.expr")
    assert loaded and [name for name in loaded if name.startswith(heavy)] == []


async def test_a_step_that_kills_its_worker_is_an_incident_and_its_neighbour_loses_no_attempt(unruly, here):
    neighbour = await unruly.start("nodes: {a: {type: skill, skill: pid, input: {gate: go}}}")
    poison = await unruly.start(
        "nodes: {p: {type: skill, skill: die, input: {how: segfault, gate: began-a}}}"
    )
    held = await unruly.step(poison, "held")
    assert "signal 11 (SIGSEGV)" in held.why
    assert await faults(unruly, poison) == [("p", "crashed")] * 3
    assert [each.detail for each in await unruly.entries(poison, "timer")] == [{"for": "backoff"}] * 2
    (here / "go").touch()
    assert (await unruly.finish(neighbour)).status == "completed"
    assert await faults(unruly, neighbour) == [("a", "crashed")]


@pytest.mark.parametrize("how", ["supervisor", "garbage"])
async def test_a_worker_that_cannot_be_relied_on_is_killed_and_replaced(unruly, here, how):
    ended = await unruly.run(f"nodes: {{a: {{type: skill, skill: die, input: {{how: {how}, times: 1}}}}}}")
    assert (ended.output, await faults(unruly, ended.id)) == ({"a": "survived"}, [("a", "crashed")])
    assert how != "supervisor" or survivors(here) == []


PAYS = """
import cellmesh
@cellmesh.skill(process=True)
def pay():
    return "paid"
@cellmesh.skill
def refund():
    return "refunded"
exec(open("setup.txt").read())
"""
PAY = "nodes: {a: {type: skill, skill: pay, on_crash: hold, compensate: {type: skill, skill: refund}}}"


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("import nowhere_at_all", "nowhere_at_all"),
        ("import os; os._exit(7)", "exited with status 7"),
        ("del pay", "no longer defined"),
    ],
    ids=["import", "exit", "undefined"],
)
async def test_a_step_is_unstarted_until_its_skill_loads_again(here, monkeypatch, caplog, setup, cause):
    monkeypatch.setattr(pool, "RESTART_SECONDS", 0.01)
    (here / "steps.py").write_text(PAYS)
    (here / "setup.txt").touch()
    async with opened(here, ["steps.py"]) as bench:
        (here / "setup.txt").write_text(setup)
        kept, cancelled = await bench.start(PAY), await bench.start(PAY)
        for each in (kept, cancelled):
            await until(partial(bench.entries, each, "timer"))  # Attempts are spaced out from the second.
        await bench.client.cancel(cancelled)
        assert (await bench.finish(cancelled)).status == "cancelled"
        assert {entry.node for entry in await bench.entries(cancelled, "intent")} == {"a"}
        (journal,) = read_bundle(await bench.client.export(kept))
        assert any(cause.encode() in payload for payload in journal.objects.values())
        assert caplog.text.count("the skill 'pay' cannot start") == 1 and cause in caplog.text
        (here / "setup.txt").write_text("")
        assert (await bench.finish(kept)).output == {"a": "paid"}
        assert set(await faults(bench, kept)) == {("a", "unstarted")}
        assert (await bench.client.verify(kept)).verdict == "complete"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os; os._exit(7)", "exited with status 7"),
        ("import time; time.sleep(600)", "not loaded within"),
    ],
)
async def test_skills_that_end_or_hang_as_they_load_are_refused(here, monkeypatch, source, cause):
    monkeypatch.setattr(pool, "START_SECONDS", 0.1 if "sleep" in source else 600)
    (here / "steps.py").write_text(source)
    with pytest.raises(cellmesh.SkillError, match=cause):
        async with opened(here, ["steps.py"]):
            pass
