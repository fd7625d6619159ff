"""A large `File` passes from one cell to another, and neither holds it in memory.

    python -m bench.files [--megabytes 1000] [--s3]

Two real cells share a real etcd, and a blob folder or a real S3 server. The memory of a cell is the sum of
the peak resident sizes of its process and of every process below it, so shared pages count several times.
"""

import argparse
import asyncio
import os
import time
from pathlib import Path

from bench.rig import CELLMESH, BenchError, Rig, environment, launch, machine, megabytes, print_table, verdict
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient

TARGET_MEGABYTES = 200
DOCUMENT = {
    "cellmesh": 1,
    "metadata": {"name": "files", "output": "${{ nodes }}"},
    "nodes": {
        "write": {
            "type": "skill",
            "skill": "write",
            "input": {"size": "${{ input }}"},
            "placement": {"topology": {"zone": "writer"}},
        },
        "read": {
            "type": "skill",
            "skill": "read",
            "input": {"file": "${{ nodes.write.file }}"},
            "placement": {"topology": {"zone": "reader"}},
        },
    },
    "edges": [{"from": "write", "to": "read"}],
}
SKILLS = """
import hashlib, os, cellmesh

@cellmesh.skill
def write(size: int):
    file, hashed = cellmesh.File.create("large.bin"), hashlib.sha256()
    with file.open("wb") as out:
        for _ in range(size):
            hashed.update(data := os.urandom(1_000_000))
            out.write(data)
    return {"file": file, "sha256": hashed.hexdigest()}

@cellmesh.skill
def read(file: cellmesh.File):
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
"""


def family(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [
        pid,
        *(each for task in tasks for child in task.read_text().split() for each in family(int(child))),
    ]


async def measure(rig: Rig, size: int, s3: bool = False) -> tuple[float, dict[str, list[float]]]:
    """The seconds that the run took, and for each cell the peak of each of its processes."""
    store, blobs = rig.etcd(), str(rig.folder / "blobs")
    if s3:
        from tests.support.s3 import S3

        server = rig.enter_context(S3(rig.folder / "s3"))
        blobs = server.address
        os.environ.update(server.environment)
    (rig.folder / "skills.py").write_text(SKILLS)
    rig.run(CELLMESH, "init", "--home", rig.home)
    flags = ["--home", rig.home, "--store", store, "--listen", "127.0.0.1:0", "--skills", "skills.py"]
    env = environment(CELLMESH_BLOBS=blobs)
    cells = {
        name: rig.spawn(CELLMESH, "cell", "--name", name, "--topology", f"zone={name}", *flags, env=env)
        for name in ("writer", "reader")
    }
    for cell in cells.values():
        rig.wait_for(cell, "a cell", lambda: (rig.folder / "log").read_text().count(" is ready at ") == 2)
    async with connected(Home(rig.home), configure(store=store, blobs=blobs)) as storage:
        mesh, started = LocalClient(storage), time.perf_counter()
        run = await mesh.wait((await mesh.start(DOCUMENT, size)).id)
        seconds = time.perf_counter() - started
    if run.status != "completed":
        raise rig.failure(f"the run is {run.status}: {run.error}")
    written = run.output["write"]
    if not written["sha256"] == written["file"]["sha256"] == run.output["read"]:
        raise BenchError("the file that was read is not the one that was written")
    return seconds, {
        name: [megabytes(pid, peak=True) for pid in family(cell.pid)] for name, cell in cells.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--s3", action="store_true", help="through SeaweedFS, in place of a folder")
    options = parser.parse_args()
    print(machine(), end="\n\n")
    with Rig() as rig:
        seconds, peaks = asyncio.run(measure(rig, options.megabytes, options.s3))
    print(f"{options.megabytes:,} MB were written, passed and read in {seconds:.1f} s.\n")
    print_table(
        ["cell", "its own peak, MB", "with its workers, MB", f"under {TARGET_MEGABYTES} MB"],
        [
            [name, f"{each[0]:.0f}", f"{sum(each):.0f}", verdict(sum(each) < TARGET_MEGABYTES)]
            for name, each in peaks.items()
        ],
    )


if __name__ == "__main__":
    launch(main)
