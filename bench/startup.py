"""How long `cellmesh run` takes from the shell on a document of three steps, and an idle cell's memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from bench import shapes
from bench.rig import CELLMESH, BenchError, Rig, launch, machine, megabytes, print_table, verdict

STEPS = 3
RUN_SECONDS = 0.6
IDLE_MEGABYTES = 80
SETTLE_SECONDS = 3


def timed(rig: Rig, *command: object) -> tuple[float, str]:
    started = time.perf_counter()
    process = rig.spawn(*command, stdout=subprocess.PIPE)
    printed = process.communicate()[0]
    if process.returncode:
        raise rig.failure(f"{command[0]} failed: {printed}")
    return time.perf_counter() - started, printed


def command_rows(repeats: int) -> list[list[str]]:
    with Rig() as rig:
        path = shapes.saved(shapes.chain(STEPS), rig.folder / "small.yaml")

        def run(home: object) -> float:
            command = [CELLMESH, "run", path, "--skills", shapes.__file__, "--home", home, "--json"]
            seconds, printed = timed(rig, *command)
            if json.loads(printed)["output"] != STEPS:
                raise BenchError(f"a wrong result: {printed}")
            return seconds

        run(rig.home)  # Caches the bytecode, and makes the home.
        turns = [
            (timed(rig, sys.executable, "-c", "pass")[0], run(rig.home), run(os.urandom(8).hex()))
            for _ in range(repeats)
        ]
    bare, used, new = map(statistics.median, zip(*turns, strict=True))
    return [
        ["`python -c pass`", f"{bare:.3f} s", "", ""],
        ["`cellmesh run`", f"{used:.3f} s", f"{RUN_SECONDS} s", verdict(used < RUN_SECONDS)],
        ["`cellmesh run`, making its home", f"{new:.3f} s", f"{RUN_SECONDS} s", verdict(new < RUN_SECONDS)],
    ]


def idle_row(store: str) -> list[str]:
    with Rig() as rig:
        [cell] = rig.cells(["idle"], rig.etcd() if store == "etcd" else None)
        time.sleep(SETTLE_SECONDS)
        if cell.poll() is not None:
            raise rig.failure("the idle cell has exited")
        resident = megabytes(cell.pid)
    title = f"an idle `cellmesh cell` on {store}, resident"
    return [title, f"{resident:.0f} MB", f"{IDLE_MEGABYTES} MB", verdict(resident < IDLE_MEGABYTES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--repeats", type=int, default=9, help="samples of each time (default: 9)")
    parser.add_argument("--stores", nargs="*", choices=["sqlite", "etcd"], default=["sqlite", "etcd"])
    options = parser.parse_args()
    print(f"{machine()}\n")
    rows = [*command_rows(options.repeats), *map(idle_row, options.stores)]
    print_table(["what", "measured", "limit", ""], rows)


if __name__ == "__main__":
    launch(main)
