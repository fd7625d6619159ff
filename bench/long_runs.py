"""What a long run costs beside a short one, on a real etcd. Linux only.

python -m bench.long_runs [--passes 10000] [--steps 10000] [--rounds 5]
"""

import argparse
import asyncio
import json
import statistics
import time
import tracemalloc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import uvloop

import cellmesh
from bench import shapes
from bench.parked import cpu_seconds
from bench.rig import BenchError, Rig, launch, machine, print_table, verdict
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Store, scan

FEW_PASSES = 100
SENDS_AT_ONCE = 50
WAITING_CLIENTS = 5
POLL_SECONDS = 1.0
"""How long each client's `wait` lasts before it asks again."""
VOTERS = [f"voter-{number}" for number in range(100)]
HEAR = {"type": "inbox", "agent": "loop"}
LOOP = {
    "cellmesh": 1,
    "metadata": {"name": "loop"},
    "nodes": {
        "ask": {"type": "human_approval", "approvers": VOTERS, "quorum": len(VOTERS)},
        "loop": {
            "type": "climb",
            "max_iterations": 100_000,
            "until": "false",
            "body": {"nodes": {"hear": HEAR}},
        },
    },
}

Cost = tuple[float, float, float]
"""Milliseconds, milliseconds of processor time, and the peak of allocated kilobytes."""


@asynccontextmanager
async def store_of(rig: Rig, address: str) -> AsyncIterator[tuple[Path, LocalClient, Store]]:
    """The config file for a mesh's cells, a client that is no cell, and the store."""
    config = rig.folder / "mesh.json"
    config.write_text(json.dumps({"store": address, "blobs": "home/blobs"}))
    async with connected(Home(rig.home).create(), configure(config)) as storage:
        yield config, LocalClient(storage), storage.store


async def emptied(store: Store, prefix: str) -> None:
    changes, present = store.watch(prefix), set()
    try:
        async for change in changes:
            present = {key for key in present | change.items.keys() if change.items.get(key, True)}
            if not present:
                return
    finally:
        await changes.aclose()


async def cost(work: Callable[[], Awaitable[object]], traced: bool) -> Cost:
    if traced:
        tracemalloc.start()
    wall, processor = time.perf_counter(), time.process_time()
    await work()
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1000 * wall, 1000 * processor, peak / 1000


async def loop_costs(passes: int, rounds: int) -> tuple[dict[str, Cost], tuple[int, int]]:
    """Of an inbox loop beside an approval. Then its most bytes in etcd: in its first tenth, and in all."""
    with Rig() as rig:
        async with store_of(rig, rig.etcd()) as (config, client, store):
            run = (await client.start(shapes.saved(LOOP, rig.folder / "loop.json"))).id
            samples: dict[str, list[Cost]] = {}
            sizes, voters = [], iter(VOTERS)

            async def one_pass(count: int = 1) -> None:
                await asyncio.gather(*(client.send("loop", number) for number in range(count)))
                await emptied(store, keys.INBOXES)

            async def vote() -> None:
                await client.approve(run, next(voters))
                await emptied(store, keys.mailbox(run))

            async def size() -> int:
                prefixes = keys.journal(run), keys.snapshot(run), keys.trimmed(run), keys.summary(run)
                return sum([len(i.key) + len(i.value) for each in prefixes async for i in scan(store, each)])

            async with cellmesh.open(rig.home, config=config):
                for done in range(0, passes, SENDS_AT_ONCE):
                    await one_pass(min(SENDS_AT_ONCE, passes - done))
                    sizes.append(await size())
                await emptied(store, keys.live(run))
            works: dict[str, Callable[[], Awaitable[object]]] = {
                "takeover": one_pass,  # By a new cell, which has not seen the run.
                "cold wake": one_pass,
                "vote": vote,
                "get": lambda: client.get(run),
            }
            for traced in [False] * rounds + [True] * rounds:
                async with cellmesh.open(rig.home, config=config):
                    for name, work in works.items():
                        samples.setdefault(name, []).append(await cost(work, traced))
                        await emptied(store, keys.live(run))
    medians = {
        name: (
            statistics.median(each[0] for each in found[:rounds]),
            statistics.median(each[1] for each in found[:rounds]),
            statistics.median(each[2] for each in found[rounds:]),
        )
        for name, found in samples.items()
    }
    return medians, (max(sizes[: max(len(sizes) // 10, 1)]), max(sizes))


async def latencies(mesh: cellmesh.Client, path: Path, seconds: float) -> str:
    samples, end = [], time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        if await shapes.output(mesh, path) != 1:
            raise BenchError("a one-step run gave a wrong result")
        samples.append(1000 * (time.monotonic() - began))
    return f"median {statistics.median(samples):.1f} ms, worst {max(samples):.0f} ms"


async def chain_costs(steps: int, seconds: float) -> list[tuple[str, str]]:
    """Of a chain that waits before its last step."""
    document = shapes.chain(steps)
    document["nodes"]["hear"] = HEAR
    document["edges"][-1:] = [
        {"from": f"n{steps - 2}", "to": "hear"},
        {"from": "hear", "to": f"n{steps - 1}"},
    ]
    with Rig() as rig:
        address, short = rig.etcd(), shapes.saved(shapes.chain(1), rig.folder / "short.json")
        async with store_of(rig, address) as (config, client, store):
            async with cellmesh.open(rig.home, config=config, skills=shapes.SKILLS) as mesh:
                run = (await mesh.start(shapes.saved(document, rig.folder / "chain.json"))).id
                await emptied(store, keys.live(run))

                async def keep_waiting() -> None:
                    while True:
                        await mesh.wait(run, POLL_SECONDS)

                rows = [("one-step runs beside it", await latencies(mesh, short, seconds))]
                async with asyncio.TaskGroup() as group:
                    waits = [group.create_task(keep_waiting()) for _ in range(WAITING_CLIENTS)]
                    beside = await latencies(mesh, short, seconds)
                    for wait in waits:
                        wait.cancel()
                rows.append((f"with {WAITING_CLIENTS} clients in `wait` on it", beside))
            (cell,) = rig.cells(["other"], address)
            for idle in keys.SEALED, keys.LEAVES:
                await emptied(store, idle)
            wall, processor = time.perf_counter(), cpu_seconds(cell.pid)
            await client.send("loop", None)
            await emptied(store, keys.INBOXES)
            wall, processor = time.perf_counter() - wall, cpu_seconds(cell.pid) - processor
            if (ended := await client.wait(run)).output != steps:
                raise BenchError(f"the chain gave a wrong result: {ended}")
    taken = f"{wall:.2f} s, {processor:.2f} s of processor time: {verdict(wall < 1)}"
    return [*rows, ("takeover by a process that has not seen the document", taken)]


async def main(passes: int, steps: int, rounds: int) -> None:
    print(machine(), end="\n\n")
    if passes:
        (few, _), (many, sizes) = await loop_costs(FEW_PASSES, rounds), await loop_costs(passes, rounds)
        shown = "{:.1f} ms, {:.1f} ms of processor time, {:,.0f} kB".format
        print_table(
            ["", f"after {FEW_PASSES} passes", f"after {passes:,}", "at most twice"],
            (
                [name, shown(*a), shown(*b), verdict(all(y <= 2 * x for x, y in zip(a, b, strict=True)))]
                for name, a, b in ((name, few[name], many[name]) for name in few)
            ),
        )
        print("The run's most bytes in etcd: {:,} in its first tenth, and {:,} in all.\n".format(*sizes))
    if steps:
        print_table([f"a chain of {steps:,} steps", ""], await chain_costs(steps, seconds=rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=10_000, help="0 leaves the loop out")
    parser.add_argument("--steps", type=int, default=10_000, help="0 leaves the chain out")
    parser.add_argument("--rounds", type=int, default=5)
    launch(lambda: uvloop.run(main(**vars(parser.parse_args()))))
