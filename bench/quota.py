"""One run tries to fill a small etcd that two real cells share. It must be held, and then be cancelled.

python -m bench.quota [--megabytes 64]
"""

import argparse
import asyncio
import time
from functools import partial

from bench.rig import CELLMESH, Rig, environment, launch, machine, print_table
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from tests.support.etcd import Etcd

SKILLS = """
import os, cellmesh

@cellmesh.skill
def noise(size: int):
    return os.urandom(size // 2).hex()
"""
STEP = '{type: skill, skill: noise, input: {size: "${{ input.size }}"}}'
CHILD = '{type: subgraph, workflow: child.yaml, input: {size: "${{ input.size }}"}}'
LOOP = "{type: climb, max_iterations: 1000, until: iteration == 1000, body: {nodes: {a: {type: parallel}}}}"
CASES = {
    "Loops without effects": (LOOP, 20_000, True),
    "Results of 20 kB": (STEP, 20_000, True),
    "Results of 1 MB, with no blob store": (STEP, 1_000_000, False),
    "Children with results of 20 kB, with no blob store": (CHILD, 20_000, False),
}
HELD_SECONDS = 8
"""Long enough for several compactions, which is when the file grows most."""
PATIENCE = 600


async def measure(rig: Rig, quota: int, item: str, size: int, shared: bool) -> list[str]:
    etcd = rig.enter_context(Etcd(rig.folder / "etcd", flags=[f"--quota-backend-bytes={quota}"]))
    fan = f"{{type: parallel, over: input.items, body: {{output: 0, nodes: {{one: {item}}}}}}}"
    for name, node in (("child", STEP), ("hog", fan)):
        text = f"cellmesh: 1\nmetadata: {{name: {name}}}\nnodes: {{only: {node}}}\n"
        (rig.folder / f"{name}.yaml").write_text(text)
    (rig.folder / "skills.py").write_text(SKILLS)
    rig.run(CELLMESH, "init", "--home", rig.home)
    blobs = str(rig.folder / "blobs") if shared else None
    flags = ["--home", rig.home, "--store", etcd.address, "--listen", "127.0.0.1:0", "--skills", "skills.py"]
    env, log = environment(**{"CELLMESH_BLOBS": blobs} if blobs else {}), rig.folder / "log"
    for cell in [rig.spawn(CELLMESH, "cell", "--name", name, *flags, env=env) for name in ("east", "west")]:
        rig.wait_for(cell, "a cell", lambda: log.read_text().count(" is ready at ") == 2)
    async with connected(Home(rig.home), configure(store=etcd.address, blobs=blobs)) as storage:
        mesh, items = LocalClient(storage), [0] * min(8 * quota // size, 100_000)
        run = await mesh.start(rig.folder / "hog.yaml", {"size": size, "items": items})
        while not (await mesh.runs(status="held", limit=1)).runs:
            if (run := await mesh.wait(run.id, 0.5)).status.final:
                raise rig.failure(f"the run was never held, and is {run.status}")
        await asyncio.sleep(HELD_SECONDS)
        began = time.perf_counter()
        await mesh.cancel(run.id)
        run = await mesh.wait(run.id, PATIENCE)
    if run.status != "cancelled" or etcd.control("alarm", "list") or "lost its lease" in log.read_text():
        raise rig.failure(f"the run is {run.status}, or etcd reached its quota, or a lease was lost")
    return [f"{etcd.status()['dbSize'] / quota:.0%}", f"{time.perf_counter() - began:.1f}"]


def main(megabytes: int) -> None:
    print(machine(), end="\n\n")
    rows = []
    for name, case in CASES.items():
        with Rig() as rig:
            rows.append([name, *asyncio.run(measure(rig, megabytes * 2**20, *case))])
    print_table(["the run's fan-out", "largest file, of the quota", "seconds to cancel"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=64, help="etcd's quota")
    launch(partial(main, parser.parse_args().megabytes))
