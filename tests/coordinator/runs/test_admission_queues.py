"""`metadata.concurrency`: runs past the limit wait their turn."""

import asyncio
import os
from collections import defaultdict

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import admission, admission_queues, keys
from cellmesh.journal.store.contract import scan
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.etcd import Etcd
from tests.support.runs import opened, until, write


def limited(limit=1, key="input.account", more="", name="pay"):
    return f"""
metadata: {{name: {name}, concurrency: {{limit: {limit}, key: {key}}}, {more}}}
nodes:
  one: {{type: skill, skill: work, input: {{gate: "${{{{ input.gate }}}}"}}}}
"""


class Workload:
    """A skill that ends when it is told to, and notes who is at it."""

    def __init__(self):
        self.began, self.gates, self.busy, self.most = [], defaultdict(asyncio.Event), 0, 0

        @cellmesh.skill
        async def work(gate):
            self.began.append(gate)
            self.busy += 1
            self.most = max(self.most, self.busy)
            try:
                await self.gates[gate].wait()
            finally:
                self.busy -= 1
            if gate == "bad":
                raise ValueError("it broke")

        self.skill = work


@pytest.fixture
def work():
    return Workload()


@pytest.fixture
async def bench(tmp_path, work):
    async with opened(tmp_path, [work.skill]) as bench, connected(bench.home, configure()) as storage:
        bench.store = storage.store
        yield bench


async def keys_under(store, *prefixes):
    return [item.key for prefix in prefixes async for item in scan(store, prefix)]


async def all_is_given_back(store):
    async def clear():
        return not await keys_under(
            store, admission_queues.WAITING, admission_queues.SLOTS, admission_queues.CHANGED, "shelf/"
        )

    return await until(clear)


async def test_runs_of_one_key_go_in_order_and_other_keys_pass_them(bench, work, monkeypatch):
    monkeypatch.setattr(admission, "ADMITTED_IN_A_ROW", 1)
    runs = [await bench.start(limited(2), {"account": "a", "gate": n}) for n in range(6)]
    await until(lambda: len(work.began) == 2)
    work.gates["other"].set()
    await bench.run(limited(2), {"account": "b", "gate": "other"})

    waiting = await bench.client.get(runs[4])
    assert (waiting.status, [step.state for step in waiting.steps]) == ("waiting", ["in_line"])
    assert "pay runs 2 at a time for each input.account: 2 under way" in waiting.steps[0].why
    assert runs[0] in waiting.steps[0].why and "2 ahead" in waiting.steps[0].why
    held = await keys_under(bench.store, keys.LIVE, keys.OWNERS, keys.MAIL, keys.DUE, "journal/")
    assert not [key for key in held for run in runs[2:] if run in key]

    work.most = 0
    for number, run in enumerate(runs):
        work.gates[number].set()
        assert (await bench.finish(run)).status == "completed"
        await until(lambda number=number: min(number + 2, 5) in work.began)
    assert (work.began[3:], work.most) == ([2, 3, 4, 5], 2)
    await all_is_given_back(bench.store)


async def test_a_waiting_run_is_cancelled_without_a_slot_and_any_ending_frees_one(bench, work):
    gates = ("bad", "never", "stopped", "last")
    bad, never, stopped, last = [await bench.start(limited(), {"account": 1, "gate": each}) for each in gates]
    await bench.client.cancel(never)
    assert (await bench.finish(never)).status == "cancelled"
    assert await bench.nodes(never, "executing") == []
    assert (await bench.client.get(stopped)).status == "waiting"
    work.gates["bad"].set()
    assert (await bench.finish(bad)).status == "failed"
    await until(lambda: "stopped" in work.began)
    await bench.client.cancel(stopped)
    work.gates["last"].set()
    await bench.finish(last)
    assert work.began == ["bad", "stopped", "last"]
    await all_is_given_back(bench.store)


async def test_a_timeout_counts_from_admission_and_mail_waits_with_the_run(bench, work):
    first = await bench.start(limited(), {"account": 1, "gate": "first"})
    hasty = await bench.start(limited(more="timeout: 50ms"), {"account": 1.0, "gate": "hasty"})
    patient = await bench.start(limited(more="output: '${{ vars.x }}'"), {"account": 1, "gate": "first"})
    await asyncio.sleep(0.1)
    await bench.client.set_variable(patient, "x", "set early")
    await bench.client.cancel(hasty)
    assert (await bench.finish(hasty)).status == "cancelled"
    work.gates["first"].set()
    await bench.finish(first)
    assert (await bench.finish(patient)).output == "set early"


async def test_a_rerun_waits_too_and_keeps_its_reused_results_ahead_of_its_mail(bench, work):
    work.gates["done"].set()
    old = await bench.run(limited(), {"account": 1, "gate": "done"})
    await bench.start(limited(), {"account": 1, "gate": "busy"})
    again = await bench.client.rerun(old.id, "one")
    assert again.status == "waiting"
    await bench.client.set_variable(again.id, "x", 1)
    work.gates["busy"].set()
    assert (await bench.finish(again.id)).status == "completed"
    assert work.began == ["done", "busy", "done"]


FAN = """
nodes:
  each:
    type: parallel
    over: input.accounts
    body:
      nodes:
        pay: {type: subgraph, workflow: ./pay.yaml, input: {account: "${{ item }}", gate: go}}
"""


async def test_children_wait_too_and_are_cancelled_with_their_parent(bench, work):
    write(bench.folder, limited(2), "pay")

    async def three_wait():
        return len(await keys_under(bench.store, admission_queues.WAITING)) == 3 and work.busy == 2

    cancelled = await bench.start(FAN, {"accounts": [1] * 5})
    await until(three_wait)
    await bench.client.cancel(cancelled)
    assert (await bench.finish(cancelled)).status == "cancelled"
    await all_is_given_back(bench.store)

    work.began.clear()
    run = await bench.start(FAN, {"accounts": [1] * 5})
    await until(three_wait)
    work.gates["go"].set()
    assert (await bench.finish(run)).status == "completed"
    assert (len(work.began), work.most) == (5, 2)


async def test_admitters_that_race_fill_only_the_free_slots(tmp_path):
    home = Home(tmp_path / "home").create()
    async with connected(home, configure()) as storage:
        path, client = write(tmp_path, limited(3)), LocalClient(storage)
        await asyncio.gather(*(client.start(path, {"account": 1, "gate": n}) for n in range(20)))
        name = admission_queues.name_of((await keys_under(storage.store, admission_queues.WAITING))[0])
        while any(await asyncio.gather(*(admission.admit_next(storage.store, name) for _ in range(5)))):
            pass
        assert len(await keys_under(storage.store, admission_queues.SLOTS)) == 3
        assert len(await keys_under(storage.store, admission_queues.WAITING)) == 17
        other = await LocalClient(storage, tenant="other").start(path, {"account": 1, "gate": 0})
        assert other.status == "running"


async def test_an_input_with_no_key_is_refused(bench):
    with pytest.raises(cellmesh.Invalid, match="no concurrency key"):
        await bench.start(limited(), {"gate": 1})
    assert (await bench.client.runs()).runs == []


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (limited(0), "limit"),
        (limited(1001), "limit"),
        (limited(key="vars.x"), "the only name is input"),
        (limited(key="nope(input)"), "unknown function"),
        (limited() + "  two: {type: subgraph, workflow: ./pay.yaml}", "subgraph of its own name"),
    ],
)
async def test_a_limit_that_cannot_work_is_a_fault_of_the_document(bench, text, fault):
    write(bench.folder, limited(), "pay")
    with pytest.raises(Exception, match=fault):
        await bench.start(text)


async def test_show_says_what_a_run_waits_for(tmp_path):
    cli = Cli(tmp_path)
    async with connected(Home(tmp_path / ".cellmesh").create(), configure()) as storage:
        path, client = write(tmp_path, limited()), LocalClient(storage)
        first, second = [await client.start(path, {"account": 1, "gate": 1}) for _ in range(2)]
    shown = cli("show", second.id).stdout
    assert "waits its turn" in shown and first.id in shown


async def test_the_limit_holds_across_cells_and_a_kill(tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        async with mesh(tmp_path, f"{etcd.address}/{os.urandom(4).hex()}") as cells:
            await cells.several("ab", lease=4)
            start = [cells.start(limited(2), {"account": 1, "gate": "go"}) for _ in range(12)]
            runs = await asyncio.gather(*start)
            await until(lambda: len({effect["run"] for effect in cells.effects()}) == 2)
            (await cells.coordinator(cells.effects()[0]["run"])).kill()
            cells.open_gate("go")
            spans = []
            for run in runs:
                assert (await cells.finish(run)).status == "completed"
                entries = await cells.entries(run)
                spans.append((entries[0].time, entries[-1].time))
            assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 2
            await all_is_given_back(cells.storage.store)


async def test_a_cancel_also_takes_a_run_with_nothing_to_do_out_of_its_queue(bench):
    await bench.start(limited(key="'1'"), {"gate": "shut"})
    idle = await bench.start(
        "metadata: {name: pay, concurrency: {limit: 1, key: '1'}}\nnodes: {a: {type: parallel}}"
    )
    assert (await bench.client.get(idle)).status == "waiting"
    await bench.client.cancel(idle)
    await bench.finish(idle)


BRANCHING = """
metadata: {name: pay, concurrency: {limit: 1}, output: "${{ [vars.?x.orValue(0), nodes.?ask.orValue(0)] }}"}
nodes:
  pick: {type: conditional, switch: input.way}
  one: {type: skill, skill: work, input: {gate: first}}
  ask: {type: inbox, link: true}
  none: {type: parallel}
edges:
  - {from: pick, to: one, case: work}
  - {from: pick, to: ask, case: ask}
  - {from: pick, to: none, case: none}
"""


@pytest.mark.parametrize(
    ("then", "status"), [("skill, skill: work, input: {gate: x}", "cancelled"), ("parallel", "completed")]
)
async def test_a_signal_that_was_acknowledged_goes_before_a_waiting_runs_cancel(bench, work, then, status):
    document = BRANCHING.replace("edges:", f"  then: {{type: {then}}}\nedges:\n  - {{from: ask, to: then}}")
    await bench.start(BRANCHING, {"way": "work"})
    await until(lambda: work.began)
    run = await bench.start(document, {"way": "ask"})
    await bench.client.signal(run, message=7)
    await bench.client.cancel(run)
    assert ((await bench.finish(run)).status, await bench.nodes(run, "message")) == (status, ["ask"])
    assert len(work.began) == 1
    work.gates["first"].set()


@pytest.mark.parametrize("cancelled", [True, False])
@pytest.mark.parametrize("way", ["none", "ask"])
async def test_a_waiting_run_that_needs_no_effect_takes_its_orders_first(bench, work, way, cancelled):
    await bench.start(BRANCHING, {"way": "work"})
    await until(lambda: work.began)
    run = await bench.start(BRANCHING, {"way": way})
    await bench.client.set_variable(run, "x", 1)
    await bench.client.set_variable(run, "x", 2)
    if way == "ask" and not cancelled:
        await bench.client.signal(run, message=7)
    if cancelled:
        await bench.client.cancel(run)
        assert ((await bench.finish(run)).status, await bench.nodes(run, "intent")) == ("cancelled", [])
    work.gates["first"].set()
    ended = await bench.finish(run)
    if not cancelled:
        assert (ended.output[0], bool(ended.output[1])) == (2, way == "ask")
    if not cancelled and way == "none":
        assert (await bench.finish((await bench.client.rerun(run, "none")).id)).output[0] == 2
    await all_is_given_back(bench.store)
