"""`cellmesh audit` with ten controls, against the plain audit of the same export. Linux only.

python -m bench.controls [--runs 100000 ...]

The runs are refunds of examples/quarter. One in twenty is large and has two signed votes, and one in fifty
breaches a control. The mesh grows to each size in turn. Times are the processor's.
"""

import argparse
import asyncio
import json
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import uvloop

import cellmesh
from bench.audit import AT_ONCE, high_water
from bench.rig import BenchError
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.dsl.data import read_data
from cellmesh.journal.certificates import Purpose
from examples.quarter import skills
from tests.support.cli import Cli
from tests.support.needs import ROOT
from tests.support.upkeep import upkept

EXAMPLE = ROOT / "examples/quarter"
VOTERS = ("controller", "treasurer")
FURTHER_RULES = (
    "steps.filter(s, s.node == 'pay').all(s, s.output.refunded == input.amount)",
    "steps.all(s, s.cell == null || (s.clearance == 'secret' && s.source != 'mock'))",
    "status == 'completed' && run.ended - run.started < duration('72h') && output.pay.refunded > 0",
    "!admin.exists(a, a.act == 'sign_in_link' && a.subject == initiator)",
)
SIDES = {
    "plain": (),
    "ten controls": ("--controls=controls.json",),
    "with table and report": ("--controls=controls.json", "--table=runs.csv", "--report=period.html"),
}


async def prepare(folder: Path, sizes: Sequence[int]) -> None:
    further = [{"name": rule, "require": rule} for rule in FURTHER_RULES]
    controls = read_data(EXAMPLE / "controls.yaml")["controls"] + further
    (folder / "controls.json").write_text(json.dumps({"controls": controls}))
    async with upkept(folder, skills=skills, release="2026.1") as mesh:
        client: cellmesh.Client = mesh.client
        await client.publish(EXAMPLE / "refund.yaml")
        await client.save_person("clerk")
        for name in VOTERS:
            mesh.home.enroll(Purpose.PERSON, name, roles=["finance"])
            await client.save_person(name, roles=["finance"])
        voters = [mesh.home.person_identity(name) for name in VOTERS]

        async def keep_running(numbers: range) -> None:
            for number in numbers:
                given = {"order": f"A-{number}", "amount": 90 if number % 20 else 900}
                by = "clerk" if number % 50 else None
                run = await client.start("refund", given, initiator=by, anonymous=by is None)
                if not number % 20:
                    await mesh.step(run.id, "approval")
                    for voter in voters:
                        await client.approve(run.id, voter)
                await client.wait(run.id)

        for done, size in zip((0, *sizes), sizes, strict=False):
            await asyncio.gather(
                *(keep_running(range(done + n, size, AT_ONCE - 1)) for n in range(AT_ONCE - 1))
            )
            with (folder / f"{size}.export").open("wb") as file:
                await export_all(mesh.storage, file, ledger_identity(mesh.home))


def measure(folder: Path, size: int, options: Sequence[str]) -> tuple[float, int]:
    """Seconds, and the peak in bytes."""
    before, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0
    with Cli(folder).spawn("audit", f"{size}.export", "--root=home/root.pub", "--json", *options) as audit:
        while audit.popen.poll() is None:
            peak = max(peak, high_water(audit.popen.pid))
            time.sleep(0.02)
        found = json.loads(audit.stdout)
    breaches = sum(len(each["runs"]) for control in found["controls"] for each in control["breaches"])
    held = [control["result"] == "held" for control in found["controls"]]
    expected = (len(range(0, size, 50)), 9) if options else (0, 0)
    if found["bundles"] != {"complete": size} or (breaches, sum(held)) != expected:
        raise BenchError(f"the audit gave a wrong result: {str(found['controls'])[:2000]}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak


def main(runs: list[int]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        uvloop.run(prepare(Path(scratch), sorted(runs)))
        print(f"made {max(runs):,} runs in {time.perf_counter() - started:.0f} s", flush=True)
        for size in sorted(runs):
            plain = 0.0
            for side, options in SIDES.items():
                seconds, peak = measure(Path(scratch), size, options)
                plain = plain or seconds
                figures = (
                    f"{seconds:.1f} s, {seconds / plain:.2f} of the plain audit, peak {peak / 1e6:.0f} MB"
                )
                print(f"{size:,} runs, {side}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[100_000])
    main(**vars(parser.parse_args()))
