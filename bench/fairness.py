"""How much one large run delays another tenant's call, as a ratio to the same call on an idle cell.

python -m bench.fairness [--items 3000] [--step 1] [--call 0.1]
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import cellmesh

HEAD = "cellmesh: 1\nmetadata: {name: bench}\n"
NAP = '{one: {type: skill, skill: nap, input: {seconds: "${{ input.seconds }}"}}}'
CALL = f"{HEAD}nodes: {NAP}"
FLOOD = f'{HEAD}nodes: {{each: {{type: parallel, over: "${{{{ input.items }}}}", body: {{nodes: {NAP}}}}}}}'
CALLS = 9


@cellmesh.skill
async def nap(seconds: float) -> None:
    await asyncio.sleep(seconds)


async def measure(folder: Path, items: int, step: float, call: float) -> tuple[list[float], list[float]]:
    """The seconds that calls took on an idle cell, and those that began while the large run lasted."""
    config, one, many = folder / "cell.json", folder / "call.yaml", folder / "flood.yaml"
    config.write_text(json.dumps({"skill_policy": {"allow": [{"tenants": ["*"]}]}}))
    one.write_text(CALL)
    many.write_text(FLOOD)
    async with cellmesh.open(folder / "home", skills=[nap], config=config) as client:
        cell = client._cell
        other = type(client)(cell, "other")

        async def timed() -> float:
            began = time.perf_counter()
            run = await other.wait((await other.start(one, {"seconds": call})).id)
            if run.status != "completed":
                raise SystemExit(f"a call ended as {run.status}: {run.error}")
            return time.perf_counter() - began

        idle, busy = [await timed() for _ in range(CALLS)], []
        await client.start(many, {"items": [0] * items, "seconds": step})
        await asyncio.sleep(2 * step)
        while len(busy) < CALLS and cell.session.dispatcher.waiting()[0]:
            busy.append(await timed())
        return idle, busy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=3000)
    parser.add_argument("--step", type=float, default=1, help="seconds that each item takes")
    parser.add_argument("--call", type=float, default=0.1, help="seconds that the other tenant's step takes")
    with tempfile.TemporaryDirectory() as scratch:
        idle, busy = asyncio.run(measure(Path(scratch), **vars(parser.parse_args())))
    if not busy:
        raise SystemExit("the large run left no step waiting for a slot: raise --items")
    usual = statistics.median(idle)
    print(f"on an idle cell: {usual:.2f} s")
    for name, seconds in ("median", statistics.median(busy)), ("worst", max(busy)):
        print(f"beside the run, {name} of {len(busy)}: {seconds:.2f} s, {seconds / usual:.1f} times as long")


if __name__ == "__main__":
    main()
