"""Shares and limits on one real cell. Every test counts calls, and none times them."""

import asyncio
import json
from collections import Counter
from itertools import pairwise

import pytest

import cellmesh
from cellmesh.cell.config import ConfigError, configure
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.sharing import orphans, usage
from cellmesh.cell.sharing.declared import strictest
from cellmesh.executors.effects.config import Limit, Rate
from tests.support.effects import EVERYONE
from tests.support.runs import opened, until, write
from tests.support.scripted import scripted

EACH = """
nodes:
  each:
    type: parallel
    over: ${{ input.items }}
    body: {nodes: {one: {type: skill, skill: %s, input: {who: "${{ input.who }}"}}}}
"""


class Calls:
    """Two skills that end only when the test lets them."""

    def __init__(self):
        self.began, self.running = [], []

        @cellmesh.skill
        async def work(who):
            self.began.append(who)
            self.running.append(call := (who, asyncio.Event()))
            try:
                await call[1].wait()
            finally:
                self.running.remove(call)

        @cellmesh.skill
        async def free():
            return "done"

        self.skills = [work, free]

    def shares(self):
        return Counter(who for who, _ in self.running)

    async def end_oldest(self, times):
        """Each time, wait for the call that takes its place."""
        for _ in range(times):
            began = len(self.began)
            self.running[0][1].set()
            await until(lambda: len(self.began) > began)  # noqa: B023


def config(tmp_path, **limits):
    policy = {"allow": [{"tenants": ["*"]}], "limits": limits}
    (file := tmp_path / "cell.json").write_text(json.dumps({"skill_policy": policy}))
    return file


async def fan_out(bench, who, items, tenant="default"):
    client = LocalClient(bench.client._cell.storage, bench.client._cell, tenant)
    run = await client.start(write(bench.folder, EACH % "work"), {"who": who, "items": [0] * items})
    return run.id


async def waiting(bench, steps):
    dispatcher = bench.client._cell.session.dispatcher
    await until(lambda: dispatcher.waiting()[0] + dispatcher.limits.waiting() == steps)


async def test_a_call_does_not_wait_behind_3000_items_of_another_run(tmp_path):
    calls = Calls()
    async with opened(tmp_path, calls.skills, slots=4) as bench:
        await fan_out(bench, "flood", 3000)
        await waiting(bench, 2996)
        await fan_out(bench, "call", 1)
        await waiting(bench, 2997)
        await calls.end_oldest(1)
        assert calls.began == [*["flood"] * 4, "call"]


@pytest.mark.parametrize("scarce", ["slots", "limit"])
async def test_tenants_get_equal_shares_and_then_their_runs_do(tmp_path, scarce):
    calls, limits = Calls(), {"work": {"concurrency": 12}} if scarce == "limit" else {}
    options = {"slots": 12 if scarce == "slots" else 64, "config": config(tmp_path, **limits)}
    async with opened(tmp_path, calls.skills, **options) as bench:
        await fan_out(bench, "a1", 40, "a")
        await until(lambda: len(calls.running) == 12)
        for who in "a2", "a3", "b":
            await fan_out(bench, who, 40, who[0])
        await waiting(bench, 148)
        await calls.end_oldest(10)
        assert calls.shares() == {"a1": 2, "a2": 2, "a3": 2, "b": 6}


async def test_a_run_of_short_steps_keeps_its_share_beside_one_of_long_steps(tmp_path):
    calls = Calls()
    async with opened(tmp_path, calls.skills, slots=2) as bench:
        await fan_out(bench, "short", 9)
        await waiting(bench, 7)
        await fan_out(bench, "long", 9)
        await waiting(bench, 16)
        for ended in range(1, 5):
            await until(lambda: len(calls.running) == 2)
            next(end for who, end in calls.running if who == "short").set()
            await until(lambda: len(calls.began) == 2 + ended)  # noqa: B023
        assert calls.began == ["short", "short", "long", "short", "short", "short"]


async def test_children_count_as_their_topmost_run(tmp_path):
    calls = Calls()
    write(tmp_path, "nodes: {one: {type: skill, skill: work, input: {who: child}}}", "child")
    body = "{nodes: {one: {type: subgraph, workflow: child.yaml}}}"
    async with opened(tmp_path, calls.skills, slots=6) as bench:
        await bench.start(f"nodes: {{each: {{type: parallel, over: {[0] * 20}, body: {body}}}}}")
        await waiting(bench, 14)
        await fan_out(bench, "other", 20)
        await waiting(bench, 34)
        await calls.end_oldest(3)
        assert calls.shares() == {"child": 3, "other": 3}


async def test_a_step_that_waits_for_a_limit_holds_no_slot_runs_no_timeout_and_says_why(tmp_path):
    calls, file = Calls(), config(tmp_path, work={"concurrency": 1})
    async with opened(tmp_path, calls.skills, slots=2, config=file) as bench:
        holder = await fan_out(bench, "holder", 1)
        await until(lambda: calls.running)
        cancelled = await fan_out(bench, "cancelled", 5)
        run = await bench.start("nodes: {one: {type: skill, skill: work, input: {who: next}, timeout: 1h}}")
        await waiting(bench, 6)
        step = await bench.step(run, "queued")
        assert step.why == "waits for the concurrency limit of the skill 'work': 1 at a time across the mesh"
        assert step.deadline is None
        assert (await bench.run("nodes: {one: {type: skill, skill: free}}")).status == "completed"

        for each in cancelled, holder:
            await bench.client.cancel(each)
            await bench.finish(each)
        await until(lambda: calls.shares() == {"next": 1})
        assert calls.began == ["holder", "next"]


async def test_a_dead_coordinators_permit_is_kept_only_while_its_step_runs(tmp_path):
    calls, dead = Calls(), 12345
    async with opened(tmp_path, calls.skills, slots=1) as bench:
        text, cell = "nodes: {one: {type: skill, skill: work, input: {who: me}}}", bench.client._cell
        ended = (await bench.run("nodes: {one: {type: skill, skill: free}}")).id
        running = await bench.start(text)
        await until(lambda: calls.running)
        unplaced = await bench.start(text)
        await bench.step(unplaced, "queued")
        holders = [
            usage.Holder(usage.attempt_id(run, (("one", None),), 1), run, ("default", run), dead)
            for run in (ended, running, unplaced)
        ]
        record = usage.Usage(holders, [], [usage.Waiter(("default", unplaced), dead, 3, granted=2)])
        (await orphans.inspect(cell.storage, record, cell.session.lease)).apply(record)
    assert [holder.run for holder in record.holders] == [running]
    # The step that ended may have made its call without a record of it.
    assert (record.running(), [calls.count for calls in record.calls]) == (1, [1])


def test_the_stricter_limit_applies_where_cells_disagree():
    slow, fast = Rate(calls=100, seconds=60), Rate(calls=10)
    cells = {"a": Limit(rate=fast, concurrency=2)}, {"a": Limit(rate=slow)}, {"a": Limit(concurrency=5)}, {}
    assert strictest(cells) == {"a": Limit(rate=slow, concurrency=2)}


async def test_a_rate_outlasts_the_cell_that_used_it_up(tmp_path):
    file, text = (
        config(tmp_path, free={"rate": {"calls": 2, "seconds": 3600}}),
        "nodes: {one: {type: skill, skill: free}}",
    )
    for _ in range(2):
        async with opened(tmp_path, Calls().skills, config=file) as bench:
            assert (await bench.run(text)).status == "completed"
    async with opened(tmp_path, Calls().skills, config=file) as bench:
        run = await bench.start(text)
        await waiting(bench, 1)
        why = (await bench.step(run, "queued")).why
        assert why == "waits for the rate limit of the skill 'free': 2 in 3600 s across the mesh"
    async with opened(tmp_path, Calls().skills, config=config(tmp_path)) as bench:
        assert (await bench.finish(run)).status == "completed"


async def test_the_tools_of_a_server_share_its_rate_and_a_denied_call_uses_none(tmp_path):
    async with scripted(*[1] * 4) as server:
        rule = {"tenants": ["default"], "tools": ["find", "buy"]}
        shop = {"url": server.url, "endpoints": {"find": {}, "buy": {}, "steal": {}}, "allow": [rule]}
        slow = {"url": server.url, "endpoints": {"find": {}}, "allow": EVERYONE}
        tools = {
            "shop": shop | {"rate": {"calls": 2, "seconds": 3600}},
            "slow": slow | {"rate": {"calls": 1, "seconds": 0.2}},
        }
        (file := tmp_path / "cell.json").write_text(json.dumps({"tools": tools}))
        call = "nodes: {one: {type: tool, tool: %s}}"
        async with opened(tmp_path, config=file) as bench:
            ends = [(await bench.run(call % f"shop.{tool}")).status for tool in ("steal", "find", "buy")]
            assert ends == ["refused", "completed", "completed"]
            assert (
                "rate limit of the tool 'shop'"
                in (await bench.step(await bench.start(call % "shop.buy"), "queued")).why
            )

            runs = [(await bench.run(call % "slow.find")).id for _ in range(2)]
            placed = [(await bench.entries(run, "executing"))[0].time for run in runs]
            assert all((b - a).total_seconds() >= 0.2 for a, b in pairwise(placed))
        assert len(server.requests) == 4


async def test_a_step_with_no_limit_never_touches_a_limits_record(tmp_path, monkeypatch):
    async with opened(tmp_path, Calls().skills, config=config(tmp_path, work={"concurrency": 1})) as bench:
        asked = []
        monkeypatch.setattr(usage, "key", asked.append)
        assert (await bench.run("nodes: {one: {type: skill, skill: free}}")).status == "completed"
        assert asked == []


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"work": {}}, "give it `rate`, `concurrency` or both"),
        ({"work*": {"concurrency": 1}}, "list each skill"),
        ({"work": {"concurrency": 0}}, "concurrency"),
        ({"work": {"rate": 5}}, "rate"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(limits, words):
    with pytest.raises(ConfigError, match=words):
        configure(skill_policy={"limits": limits})
