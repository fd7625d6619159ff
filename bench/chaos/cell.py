"""The `cellmesh` command, for a cell whose clock is off. It is given the clock's file and the run's folder.

It writes down the true time at which it signs each entry, and each second how many tasks it has.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.chaos.clocks import Clock, true_ns
from bench.chaos.evidence import SIGNED
from cellmesh.cell.runtime.server import Server
from cellmesh.coordinator.lifecycle import cold_records
from cellmesh.coordinator.runs.cold import trees
from cellmesh.journal import signatures
from cellmesh.journal.encoding import digest
from cellmesh.journal.keys import Key
from cellmesh.journal.records import Signed

Commits = Sequence[Sequence[bytes]]

_serve, _sign = Server.serve, signatures.sign


def noting_signatures(file: Path) -> Callable[[Key, Commits], list[list[Signed]]]:
    """Its one write comes before the commits are sent, so no durable entry lacks its time."""
    notes = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def sign(key: Key, commits: Commits) -> list[list[Signed]]:
        now = true_ns() // 1_000_000
        os.write(
            notes, "".join(f"\n{digest(body).hex()} {now} ." for each in commits for body in each).encode()
        )
        return _sign(key, commits)

    return sign


def _count_tasks() -> None:
    draft = Path(f"tasks-{os.getpid()}.new")
    draft.write_text(str(len(asyncio.all_tasks())))
    draft.replace(draft.with_suffix(""))
    asyncio.get_running_loop().call_later(1, _count_tasks)


async def _counted(server: Server) -> None:
    _count_tasks()
    await _serve(server)


if __name__ == "__main__":
    from cellmesh.__main__ import main

    Clock(Path(sys.argv.pop(1))).adopt()
    signatures.sign = noting_signatures(Path(sys.argv.pop(1)) / SIGNED)
    Server.serve = _counted
    # Scaled down to the few hundred runs that the mesh keeps, or no record would move to the blob store.
    cold_records.KEPT_RUNS, cold_records.RUNS_PER_STEP, trees.CACHED_BLOCKS = 100, 50, 4
    main()
