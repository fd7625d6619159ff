"""What a step costs a mesh in processor time as cells are added.

Meshes of each size stand side by side, each on its own etcd, and take turns at the same runs of ten steps.
A figure counts every cell and its workers, from the first start until the last run is archived.
Idle cells use some time too, so each ratio is given twice: in all, and net of what the idle mesh uses.

Processes that share cores also evict each other from the caches. So where every cell takes starts, a control
gives the same load to as many meshes of one cell, which share an etcd and know nothing of each other.
"""

import argparse
import asyncio
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain

import uvloop

import cellmesh
from bench import shapes
from bench.compare.jobs import repeat
from bench.rig import CELLMESH, BenchError, Rig, cpu_seconds, launch, machine, print_table
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.addresses import open_store

STEPS, IN_FLIGHT, IN_FLIGHT_ON_EACH = 10, 50, 10
WARM_UP_RUNS = 15
"""For each coordinator, so that it has loaded all that a run needs, and knows how long the steps take."""
IDLE_SECONDS = 10
SKILLS = ("add_one", "pause", "compute")
CONTROLLED = "all"
"""The load that has a control. In the others, it would only add idle cells."""


@dataclass(frozen=True)
class Used:
    """Seconds of processor time."""

    cpu: float
    net: float
    """Less what the mesh would have used meanwhile with no runs."""

    def since(self, before: "Used", more: float = 0) -> "Used":
        return Used(self.cpu - before.cpu + more, self.net - before.net + more)


class Mesh:
    idle_cores = 0.0

    def __init__(self, rig: Rig, size: int, store: str = "", skills: Sequence[str] = SKILLS) -> None:
        self.home, self.store = rig.home, store or rig.etcd()
        self.cells = rig.cells([f"cell{index}" for index in range(size)], self.store)
        self.urls = re.findall(r"is ready at (\S+)", rig.log.read_text())
        for skill in skills:
            data = shapes.chain(STEPS)
            data["metadata"]["name"] = skill
            for node in data["nodes"].values():
                node["skill"] = skill
            self._command("publish", shapes.saved(data, rig.folder / f"{skill}.json"))
        added = self._command("admin", "callers", "add", "bench", "--scope", "read", "--scope", "drive")
        self.secret = added.partition("CELLMESH_CLIENT_SECRET=")[2].split()[0]

    async def until_archived(self) -> None:
        store = await open_store(self.store)
        try:
            while (await store.range(keys.SEALED, limit=1)).items:
                await asyncio.sleep(0.1)
        finally:
            await store.close()

    def _command(self, *words: object) -> str:
        command = [CELLMESH, *words, "--home", self.home, "--store", self.store]
        return subprocess.check_output([str(each) for each in command], text=True, stderr=subprocess.STDOUT)


def separate_meshes(rigs: ExitStack, count: int) -> list[Mesh]:
    etcd, own = rigs.enter_context(Rig()).etcd(), [rigs.enter_context(Rig()) for _ in range(count)]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(lambda at: Mesh(own[at], 1, f"{etcd}/mesh{at}", SKILLS[:1]), range(count)))


def used(meshes: Sequence[Mesh]) -> Used:
    cpu = sum(cpu_seconds(cell.pid) for mesh in meshes for cell in mesh.cells)
    return Used(cpu, cpu - sum(mesh.idle_cores for mesh in meshes) * time.monotonic())


async def _drive(
    clients: Sequence[cellmesh.Client], runs: int, in_flight: int = IN_FLIGHT, skill: str = "add_one"
) -> None:
    async def one(client: cellmesh.Client) -> None:
        if (run := await client.wait((await client.start(skill)).id)).output != STEPS:
            raise BenchError(f"a wrong result: {run.status}, {run.output}, {run.error}")

    shares = [len(range(first, runs, len(clients))) for first in range(len(clients))]
    await asyncio.gather(
        *(repeat(partial(one, each), share, in_flight) for each, share in zip(clients, shares, strict=True))
    )


async def over_http(*meshes: Mesh, runs: int, entries: int | None, skill: str = "add_one") -> Used:
    """With so many cells of each mesh, or all, taking the starts."""
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(
                cellmesh.connect(url, client_id="bench", client_secret=mesh.secret)
            )
            for mesh in meshes
            for url in mesh.urls[:entries]
        ]
        before = used(meshes)
        await _drive(clients, runs, IN_FLIGHT if entries else IN_FLIGHT_ON_EACH, skill)
        for mesh in meshes:
            await mesh.until_archived()
        return used(meshes).since(before)


async def embedded(mesh: Mesh, *, runs: int, skill: str = "add_one") -> Used:
    """This process is a cell too, and its time counts."""
    async with cellmesh.open(mesh.home, store=mesh.store) as client:
        await _drive([client], WARM_UP_RUNS, skill=skill)
        await mesh.until_archived()
        before, began = used([mesh]), time.process_time()
        await _drive([client], runs, skill=skill)
        own = time.process_time() - began
    await mesh.until_archived()
    return used([mesh]).since(before, own)


LOADS: dict[str, tuple[str, Callable[..., Coroutine[None, None, Used]]]] = {
    "one": (f"one cell takes the starts, {IN_FLIGHT} in flight", partial(over_http, entries=1)),
    "all": (
        f"every cell takes starts, {IN_FLIGHT_ON_EACH} in flight on each",
        partial(over_http, entries=None),
    ),
    "embedded": (f"a cell without the skill coordinates, {IN_FLIGHT} in flight", embedded),
    "waiting": ("as the first, but steps sleep for 20 ms", partial(over_http, entries=1, skill="pause")),
    "spread": (
        "as the first, but steps also compute for 2 ms, and so spread",
        partial(over_http, entries=1, skill="compute"),
    ),
    "remote": ("those steps, all handed off by a cell without the skill", partial(embedded, skill="compute")),
}


def rows(
    name: str, meshes: Sequence[Mesh], separate: Sequence[Mesh], runs: int, rounds: int
) -> Iterator[list[str]]:
    title, load = LOADS[name]
    sides = [[mesh] for mesh in meshes]
    if name == CONTROLLED:
        sides += [list(separate[: len(mesh.cells)]) for mesh in meshes[1:]]
    by_round = [[uvloop.run(load(*side, runs=runs)) for side in sides] for _ in range(rounds)]
    samples = list(zip(*by_round, strict=True))

    def figure(side: Sequence[Used]) -> str:
        micros = statistics.median(each.cpu for each in side) / (runs * STEPS) * 1e6
        return f"{micros:,.0f} µs ({ratios(side, samples[0])})"

    joined, controls = samples[: len(meshes)], samples[len(meshes) :]
    yield [title, *map(figure, joined)]
    if controls:
        yield ["the same, on as many meshes of one cell", "", *map(figure, controls)]
        yield ["one mesh against those", "", *map(ratios, joined[1:], controls)]


def ratios(side: Sequence[Used], base: Sequence[Used]) -> str:
    pairs = list(zip(side, base, strict=True))
    ratio = statistics.median(each.cpu / other.cpu for each, other in pairs)
    net = statistics.median(each.net / other.net for each, other in pairs)
    return f"{ratio:.2f}; {net:.2f}"


def measure_idling(meshes: Sequence[Mesh]) -> None:
    began, before = time.monotonic(), [used([mesh]).cpu for mesh in meshes]
    time.sleep(IDLE_SECONDS)
    for mesh, then in zip(meshes, before, strict=True):
        mesh.idle_cores = (used([mesh]).cpu - then) / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--cells", type=int, nargs="+", default=[1, 3, 10])
    parser.add_argument("-l", "--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("-r", "--rounds", type=int, default=3, help="samples of each figure (default: 3)")
    parser.add_argument("--runs", type=int, default=1000, help="in each sample (default: 1000)")
    options = parser.parse_args()
    print(f"{machine()}\n")
    with ExitStack() as rigs:
        meshes = [Mesh(rigs.enter_context(Rig()), size) for size in options.cells]
        separate = separate_meshes(rigs, max(options.cells)) if CONTROLLED in options.loads else []
        for mesh in meshes + separate:
            uvloop.run(over_http(mesh, runs=WARM_UP_RUNS * len(mesh.cells), entries=None))
        measure_idling(meshes + separate)
        idle = ["no runs: each cell's share of a core"]
        idle += [f"{mesh.idle_cores / len(mesh.cells):.1%}" for mesh in meshes]
        loads = (rows(name, meshes, separate, options.runs, options.rounds) for name in options.loads)
        header = [
            "CPU time a step (ratio; net of idling), by cells",
            *map(str, options.cells),
        ]
        print_table(header, chain([idle], chain.from_iterable(loads)))


if __name__ == "__main__":
    launch(main)
