"""The time and peak memory of `cellmesh audit` over a mesh of real runs. Linux only.

python -m bench.audit [--runs 100000]
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import uvloop

from cellmesh.cell.home.connect import ledger_identity
from cellmesh.coordinator.ledger.export import export_all
from tests.support.cli import Cli
from tests.support.runs import write
from tests.support.upkeep import ECHO, upkept

AT_ONCE = 50


async def prepare(folder: Path, runs: int) -> None:
    async with upkept(folder) as mesh:
        document = write(folder, ECHO)

        async def keep_running(count: int) -> None:
            for number in range(count):
                await mesh.client.wait((await mesh.client.start(document, {"value": number})).id)

        await keep_running(1)
        (folder / "kept").write_text(await mesh.checkpoint(), encoding="utf-8")
        await asyncio.gather(*(keep_running(len(range(hand, runs - 1, AT_ONCE))) for hand in range(AT_ONCE)))
        started = time.perf_counter()
        with (folder / "period").open("wb") as file:
            await export_all(mesh.storage, file, ledger_identity(mesh.home))
            rate = runs / (time.perf_counter() - started)
            print(f"exported {file.tell() / 1e6:,.0f} MB at {rate:,.0f} runs/s")


def high_water(pid: int) -> int:
    """In bytes, or 0 once it has ended. Unlike getrusage, it leaves out the parent at the fork."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(prepare(Path(scratch), runs))
        started, peak = time.perf_counter(), 0
        with Cli(scratch).spawn("audit", "period", "--root=home/root.pub", "--since=kept", "--json") as audit:
            while audit.popen.poll() is None:
                peak = max(peak, high_water(audit.popen.pid))
                time.sleep(0.02)
            found = json.loads(audit.stdout)
        rate = found["runs"] / (time.perf_counter() - started)
        print(f"{found['verdict']}: {found['runs']:,} runs at {rate:,.0f} runs/s, peak {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    main(**vars(parser.parse_args()))
