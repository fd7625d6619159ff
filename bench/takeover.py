"""How long a run stands still when its coordinator is killed or told to stop.

    python -m bench.takeover [ROUNDS]

Two real cells share a real etcd, or SQLite, at a 2 s lease. The run is a chain of short steps, so the
figure is the time from the signal to the first step that the peer starts.
"""

import asyncio
import contextlib
import io
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.cells import mesh
from tests.support.etcd import Etcd

LEASE = 2
STEPS = 500
CHAIN = """
nodes:
  peer_is_up: {type: skill, skill: work, input: {gate: go}}
  chain:
    type: parallel
    over: input.items
    max_concurrency: 1
    body: {nodes: {step: {type: skill, skill: work, delay: 20ms}}}
edges: [{from: peer_is_up, to: chain}]
"""


async def measure(folder: Path, store: str | None, number: signal.Signals, wait: float) -> float:
    folder.mkdir()
    async with mesh(folder, store) as cells:
        first = await cells.add("first", "--cost", "0", lease=LEASE)
        await cells.start(CHAIN, {"items": list(range(STEPS))})
        await cells.effect(cell="first")
        await cells.add("peer", lease=LEASE)
        cells.open_gate("go")
        await asyncio.sleep(wait)
        if cells.effects(cell="peer"):
            sys.exit("a cell lost its lease before the signal: run this on a quieter machine")
        signalled = time.time()
        first.process.send_signal(number)
        return float((await cells.effect(cell="peer"))["time"]) - signalled


def main() -> None:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    chance = random.Random(0)  # The signal falls anywhere between two renewals.
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch, "etcd")) as etcd:
        for store in ("etcd", "sqlite"):
            for number in (signal.SIGKILL, signal.SIGTERM):
                seconds = []
                for name in (f"{store}-{number.name}-{n}" for n in range(rounds)):
                    address = f"{etcd.address}/{name}" if store == "etcd" else None
                    with contextlib.redirect_stdout(io.StringIO()):
                        work = measure(Path(scratch, name), address, number, chance.uniform(0.5, 1))
                        seconds.append(asyncio.run(work))
                median, worst = statistics.median(seconds), max(seconds)
                print(f"{store:6} {number.name}  median {median:.2f} s  worst {worst:.2f} s", flush=True)


if __name__ == "__main__":
    main()
