"""What repeated payloads take on disk, and what a very large run takes in memory.

    python -m bench.payloads [--megabytes 2000] [--each 10]

All text is random, in base 64, so compression alone saves only a quarter. A live run's size is that of its
home's SQLite file and blob folder, in whole disk blocks. Memory is the peak resident size of a process.
"""

import argparse
import asyncio
import base64
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cellmesh
from bench.rig import (
    CELLMESH,
    BenchError,
    Rig,
    environment,
    free_port,
    launch,
    machine,
    megabytes,
    print_table,
    verdict,
)
from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.runs import keys

TARGET_MEGABYTES = 300
MEASURED = """
import atexit, pathlib, sys
from cellmesh.__main__ import main
atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
main()
"""


@cellmesh.skill
def text(size: int) -> str:
    return base64.b64encode(os.urandom(size * 3 // 4)).decode()


@cellmesh.skill
def length(document: str, item: int) -> int:
    return len(document)


@cellmesh.skill
def grow(history: list[str], more: int) -> list[str]:
    return [*history, *(text(1000) for _ in range(more))]


def document(node: dict[str, Any], output: str) -> dict[str, Any]:
    return {"cellmesh": 1, "metadata": {"name": "payloads", "output": output}, "nodes": {"all": node}}


def shared(items: int) -> dict[str, Any]:
    step = {"type": "skill", "skill": "length", "input": {"document": "${{ input }}", "item": "${{ item }}"}}
    node = {"type": "parallel", "over": list(range(items)), "body": {"nodes": {"step": step}}}
    return document(node, "${{ size(nodes.all) }}")


def loop(passes: int, step: dict[str, Any], output: str) -> dict[str, Any]:
    node = {"type": "climb", "state": [], "until": f"iteration == {passes}", "max_iterations": passes}
    body = {"nodes": {"step": {"type": "skill", **step}}, "output": output}
    return document(node | {"body": body}, "${{ nodes.all.iterations }}")


def growing(passes: int, more: int = 1) -> dict[str, Any]:
    step = {"skill": "grow", "input": {"history": "${{ state }}", "more": more}}
    return loop(passes, step, "${{ nodes.step }}")


class Workload(NamedTuple):
    name: str
    document: Any
    count: int
    input_bytes: int
    target_megabytes: int


WORKLOADS = (
    Workload("1 MB shared by 300 items", shared, 300, 1_000_000, 5),
    Workload("20 KB shared by 1,000 items", shared, 1000, 20_000, 5),
    Workload("a loop that adds 1 KB, 1,000 passes", growing, 1000, 0, 50),
    Workload("a chat of 100 turns, two messages of 1 KB each", lambda turns: growing(turns, 2), 100, 0, 5),
)


def on_disk(*paths: Path) -> int:
    return sum(each.stat().st_blocks * 512 for path in paths for each in (path, *path.rglob("*")))


async def completed(home: Path, workflow: dict[str, Any], given: str, count: int) -> str:
    async with cellmesh.open(home, skills=[text, length, grow]) as mesh:
        run = await mesh.wait((await mesh.start(workflow, given)).id)
    if run.output != count:
        raise BenchError(f"the run is {run.status}, with {run.output!r}: {run.error}")
    return run.id


async def sizes(folder: Path, workload: Workload, count: int) -> tuple[int, int, int]:
    """The bytes of the live run, of its archive and of its bundle."""
    home = folder / "home"
    run = await completed(home, workload.document(count), text(workload.input_bytes), count)
    live = on_disk(*home.glob("store.db*"), *home.glob("blobs"))
    async with connected(Home(home), Config()) as storage:
        await archive.rewrite(storage, run, lambda piece: piece)
        bundle = await LocalClient(storage).export(run, wait=False)
        if (found := cellmesh.verify(bundle, storage.trust)).verdict != "complete":
            raise BenchError(f"the bundle is {found.verdict}: {found.problem}")
    return live, on_disk(home / "blobs/archive"), len(bundle)


def size_rows() -> Iterator[list[str]]:
    for workload in WORKLOADS:
        with Rig() as rig:
            found = asyncio.run(sizes(rig.folder, workload, workload.count))
        met = verdict(max(found) < workload.target_megabytes * 1e6)
        yield [workload.name, *(f"{size / 1e6:.2f}" for size in found), str(workload.target_megabytes), met]


async def tidied(home: Path, run: str, cell: subprocess.Popen[str]) -> dict[str, str]:
    """Wait for the cell to archive the run. Gives the variables of a caller."""
    async with connected(Home(home), Config()) as storage:
        while await storage.store.get(keys.sealed(run)):
            if cell.poll() is not None:
                raise BenchError("the cell has stopped")
            await asyncio.sleep(0.1)
        made = await LocalClient(storage).add_caller(name="auditor", scopes=["read", "admin"])
    return {"CELLMESH_CLIENT_ID": made.caller.client_id, "CELLMESH_CLIENT_SECRET": made.client_secret}


def memory_rows(rig: Rig, size: int, each: int) -> Iterator[tuple[str, float, float]]:
    """What was done, its seconds and its peak megabytes."""
    passes = max(size // each, 1)
    workflow = loop(passes, {"skill": "text", "input": {"size": each * 10**6}}, "${{ iteration }}")
    run, address = asyncio.run(completed(rig.home, workflow, "", passes)), f"127.0.0.1:{free_port()}"
    began, home = time.perf_counter(), ("--home", rig.home)
    cell = rig.spawn(CELLMESH, "cell", "--name", "archiver", "--listen", address, *home)
    caller = environment(**asyncio.run(tidied(rig.home, run, cell)))
    yield "a cell archives it", time.perf_counter() - began, megabytes(cell.pid, peak=True)

    def command(*words: object) -> tuple[float, float]:
        began = time.perf_counter()
        rig.run(sys.executable, "-c", MEASURED, *words, env=caller)
        peak = (rig.folder / "status").read_text().partition("VmHWM:")[2].split()[0]
        return time.perf_counter() - began, int(peak) * 1024 / 1e6

    yield "`wait`", *command("wait", run, *home)
    yield "`export`", *command("export", run, "-o", "bundle", *home)
    yield (
        "`export --url`",
        *(over_http := command("export", run, "-o", "bundle", "--url", f"http://{address}")),
    )
    yield "the cell, having served that too", over_http[0], megabytes(cell.pid, peak=True)
    yield "`verify`", *command("verify", "bundle", *home)
    yield "`export --all`", *command("export", "--all", "-o", "bundle", *home)
    yield "`audit`", *command("audit", "bundle", "--root", rig.home / "root.pub")
    yield "`redact --entry 0`", *command("redact", run, "--entry", "0", "--no-copies", "--yes", *home)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=2000, help="of the large run")
    parser.add_argument("--each", type=int, default=10, help="megabytes of each of its results, up to 16")
    size, each = (options := parser.parse_args()).megabytes, options.each
    print(machine(), end="\n\n")
    print_table(["run", "live, MB", "archive, MB", "bundle, MB", "target, MB", ""], size_rows())
    with Rig() as rig:
        print_table(
            [
                f"{size:,} MB in results of {each} MB",
                "s",
                "peak MB",
                f"under {TARGET_MEGABYTES} MB",
            ],
            (
                [name, f"{seconds:.1f}", f"{peak:.0f}", verdict(peak < TARGET_MEGABYTES)]
                for name, seconds, peak in memory_rows(rig, size, each)
            ),
        )


if __name__ == "__main__":
    launch(main)
