"""200 runs in flight on a three-member etcd, while one thing after another breaks."""

import asyncio
from collections import Counter

import pytest

from cellmesh import Status
from tests.support.cells import mesh
from tests.support.etcd import Etcd
from tests.support.runs import until, write

RUNS = 200
LEASE = 5
STAGES = ("killed", "leader", "away", "no_store", "no_peers")


def document():
    """Each step waits at the gate of its stage, and passes on a number that grows by one."""
    nodes, edges, value = [], [], "input.n"
    for before, stage in zip((None, *STAGES), STAGES, strict=False):
        given = f'{{gate: {stage}, value: "${{{{ {value} + 1 }}}}"}}'
        nodes.append(f"  {stage}: {{type: skill, skill: work, input: {given}}}")
        edges += [f"  - {{from: {before}, to: {stage}}}"] if before else []
        value = f"nodes.{stage}"
    return "\n".join(["nodes:", *nodes, "edges:", *edges])


def batches(items):
    return [items[at : at + 50] for at in range(0, len(items), 50)]


@pytest.mark.timeout(600)
async def test_every_run_completes_rightly_and_no_completed_step_runs_again(tmp_path):
    with Etcd(tmp_path / "etcd", members=3) as etcd:
        async with mesh(tmp_path, etcd.address) as cells:
            a, b, c = await cells.several("abc", "--slots", "40", lease=LEASE, relayed=True)
            flow = write(tmp_path, document())
            runs = []
            for batch in batches(range(RUNS)):
                runs += [
                    run.id
                    for run in await asyncio.gather(*(cells.client.start(flow, {"n": n}) for n in batch))
                ]

            async def under_way(stage):
                await until(lambda: len(cells.effects(node=stage)) >= 40)

            await under_way("killed")
            a.kill()
            a.spawn()
            cells.open_gate("killed")

            await under_way("leader")
            await a.ready()
            (await asyncio.to_thread(etcd.leader)).kill()
            b.kill()
            b.spawn()
            cells.open_gate("leader")

            await under_way("away")
            await b.ready()
            etcd.kill()
            cells.open_gate("away")
            for cell in (a, b, c):
                await cell.says("lost its lease")
                assert await cell.status("/readyz") == 503
            await asyncio.to_thread(etcd.start)

            await under_way("no_store")
            await until(lambda: cells.effects(node="no_store", cell="c"))
            for relay in c.store_relays:
                relay.cut()
            cells.open_gate("no_store")

            async def c_is_gone():
                return "c" not in await cells.members()

            await until(c_is_gone)
            for relay in c.store_relays:
                relay.heal()

            await under_way("no_peers")
            b.peer_relay.cut()
            cells.open_gate("no_peers")

            completed = {}

            async def check(n):
                ended = await cells.finish(run := runs[n])
                assert (ended.status, ended.output) == (Status.COMPLETED, {"no_peers": n + len(STAGES)})
                for entry in await cells.entries(run, "completed"):
                    completed[run, entry.node] = entry.attempt

            for batch in batches(range(RUNS)):
                await asyncio.gather(*map(check, batch))
            effects = Counter((e["run"], e["node"], e["attempt"]) for e in cells.effects())
            assert set(effects.values()) == {1}
            assert all(attempt <= completed[run, node] for run, node, attempt in effects)
            assert all((run, node, attempt) in effects for (run, node), attempt in completed.items())
            assert max(completed.values()) > 1
            assert all(cell.process.poll() is None for cell in (a, b, c))
