"""Parked subscriptions move to a fixed document while their cells are killed, on a real etcd.

    python -m bench.migration [--runs 1000] [--cells 3] [--kill-every 4]

The payment provider is a file, and takes an effect key once. The script fails unless each subscription was
billed once for each period, at the price of the document that it then followed, and verifies as complete.
"""

import argparse
import asyncio
import contextlib
import io
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from bench.rig import BenchError, launch, machine
from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import scan
from tests.support.cells import Cells, mesh
from tests.support.etcd import Etcd
from tests.support.runs import write

PERIODS = 4
LEASE = 5
AT_ONCE = 32
PATIENCE = 900
SKILLS = """
import json, os
import cellmesh

@cellmesh.skill
def charge(period: int, cents: int):
    context = cellmesh.context()
    with open(os.path.join(os.environ["TEST_MESH_FOLDER"], "charges.jsonl"), "a") as provider:
        provider.write(json.dumps([context.run, period, context.effect_key, cents]) + "\\n")

@cellmesh.skill
def receipt():
    pass
"""
BROKEN = """
nodes:
  life:
    type: climb
    state: 0
    until: state == size(input.dates)
    body:
      output: ${{ state + 1 }}
      nodes:
        due:
          type: inbox
          agent: ${{ run.id }}
          match: message == state
          timeout: ${{ input.dates[state] }}
        either: {type: join, strategy: any}
        charge: {type: skill, skill: charge, input: {period: "${{ state }}", cents: 10}}
      edges:
        - {from: due, to: either}
        - {from: due, to: either, case: timeout}
        - {from: either, to: charge}
"""
FIXED = BROKEN.replace("cents: 10}}", "cents: 1000}}\n        receipt: {type: skill, skill: receipt}")
FIXED += "        - {from: charge, to: receipt}\n"


async def each(work: Callable[[Any], Awaitable[Any]], items: Iterable[Any]) -> list[Any]:
    places = asyncio.Semaphore(AT_ONCE)

    async def one(item: Any) -> Any:
        async with places:
            return await work(item)

    return await asyncio.gather(*map(one, items))


async def keep_killing(cells: Cells, every: float, kills: Counter[str], phase: list[str]) -> None:
    """Each is replaced under a new name, since its own stays taken until its lease has ended."""
    chance, alive = random.Random(0), list(cells.processes)
    while True:
        alive.pop(chance.randrange(len(alive))).kill()
        kills[phase[0]] += 1
        alive.append(await cells.add(f"cell{len(cells.processes)}", skills="billing.py", lease=LEASE))
        await asyncio.sleep(every)


async def park(cells: Cells, runs: int) -> list[str]:
    """The first period is billed at once. The last waits for `move`, so that no run ends first."""
    second = datetime.now(UTC) + timedelta(seconds=15 + runs * 0.09)
    dates = [datetime.now(UTC), *(second + timedelta(seconds=8 * n) for n in range(PERIODS - 2))]
    dates.append(second + timedelta(days=30))
    document, given = write(cells.folder, BROKEN), {"dates": [date.isoformat() for date in dates]}
    started = await each(lambda _: cells.client.start(document, given), range(runs))
    while sum([1 async for _ in scan(cells.storage.store, keys.DUE)]) < runs:
        if datetime.now(UTC) > second:
            raise BenchError("the runs did not all park before their second period: use a quieter machine")
        await asyncio.sleep(0.2)
    return [run.id for run in started]


async def move(cells: Cells, run: str) -> None:
    await cells.client.migrate(run, "flow")
    await cells.client.send(run, PERIODS - 1)


async def judge(cells: Cells, run: str, charges: list[list[Any]]) -> int:
    """Gives the number of periods that were billed at the fixed price."""
    if (status := (await cells.client.get(run)).status) != "completed":
        raise BenchError(f"{run} is {status}")
    if (
        verdict := verify(await cells.client.export(run, wait=False), cells.home.trust()).verdict
    ) is not Verdict.COMPLETE:
        raise BenchError(f"{run} verifies as {verdict}")
    entries = await cells.entries(run)
    [moved] = [entry.seq for entry in entries if entry.kind == "migrate"]
    billing = [entry for entry in entries if entry.path and entry.path[-1][0] == "charge"]
    if [entry.path[0][1] for entry in billing if entry.kind == "completed"] != [*range(1, PERIODS + 1)]:
        raise BenchError(f"the journal of {run} does not bill once a period")
    began = {entry.path[0][1] - 1: entry.seq for entry in billing[::-1] if entry.kind == "executing"}
    owed = [(period, 1000 if seq > moved else 10) for period, seq in sorted(began.items())]
    if sorted((period, cents) for period, _, cents in set(map(tuple, charges))) != owed:
        raise BenchError(f"{run} was charged {charges}, and owed {owed}")
    return sum(cents == 1000 for _, cents in owed)


async def measure(folder: Path, store: str, runs: int, count: int, kill_every: float) -> str:
    (folder / "billing.py").write_text(SKILLS)
    kills, phase = Counter[str](), ["migrating"]
    async with mesh(folder, store) as cells:
        await cells.several([f"cell{n}" for n in range(count)], skills="billing.py", lease=LEASE)
        ids = await park(cells, runs)
        await cells.client.publish(write(folder, FIXED))
        killer, began = asyncio.create_task(keep_killing(cells, kill_every, kills, phase)), time.monotonic()
        try:
            await each(lambda run: move(cells, run), ids)
            seconds, phase[0] = time.monotonic() - began, "billing"
            for run in ids:
                await cells.client.wait(run, PATIENCE)
        finally:
            killer.cancel()
        charges = defaultdict(list)
        for run, *charge in map(json.loads, (folder / "charges.jsonl").read_text().splitlines()):
            charges[run].append(charge)
        fixed = sum([await judge(cells, run, charges[run]) for run in ids])
    return (
        f"{runs:,} parked runs migrated in {seconds:.1f} s. Cells were killed {kills['migrating']} times "
        f"meanwhile, and {kills['billing']} times as the runs billed on. Each of {runs * PERIODS:,} periods "
        f"was billed once, {fixed:,} at the fixed price, and each run verifies as complete. "
        f"{sum(map(len, charges.values())) - runs * PERIODS} calls were repeats under the same effect key."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--cells", type=int, default=3)
    parser.add_argument("--kill-every", type=float, default=4, help="seconds")
    options = parser.parse_args()
    print(machine())
    quietly = contextlib.redirect_stdout(io.StringIO())
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch, "etcd")) as etcd, quietly:
        result = asyncio.run(
            measure(Path(scratch), etcd.address, options.runs, options.cells, options.kill_every)
        )
    print(result)


if __name__ == "__main__":
    launch(main)
