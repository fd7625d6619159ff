"""Three cells and a three-member etcd under steady load, while processes and links fail. Needs root.

python -m bench.chaos [--minutes 30] [--rate 5] [--seed 0]
"""

import argparse
import asyncio
import shutil
import signal
import sys
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import aiohttp
import msgspec

import cellmesh
from bench.chaos import faults, load
from bench.chaos.evidence import Effect, Evidence, Fault
from bench.chaos.hosts import CELLS, MEMBERS, ZONES, Hosts
from bench.chaos.judge import Finding, judge
from bench.chaos.network import Network
from bench.chaos.observer import MeshObserver, keep_sampling, storage_of
from bench.rig import BUILD, BenchError, Rig, launch, machine, print_table, verdict
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.lifecycle import retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import Retention
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.store.addresses import StoreOptions, open_store
from cellmesh.journal.store.contract import StoreError

CALL_SECONDS = 3
RETENTION_SECONDS = 120
SETTLE_SECONDS = 90
"""How long the healed mesh has to end its runs."""
AUDIT_SECONDS = 90
SHOWN_FAILURES = 10


class Trial:
    def __init__(self, rig: Rig, network: Network, kept: Path, evidence: Evidence) -> None:
        self._rig, self._network, self._kept, self._evidence = rig, network, kept, evidence

    async def run(self, seed: int, rate: float) -> None:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            observer, evidence = self._observer, self._evidence
            async with asyncio.TaskGroup() as group:
                watching = [
                    observer.watch(),
                    observer.collect(),
                    observer.keep_checkpoint(evidence.seconds / 2),
                ]
                watching.append(keep_sampling(self._hosts, self._rig.folder, evidence.samples))
                tasks = [group.create_task(each) for each in watching]
                healed = asyncio.Event()
                offering = group.create_task(self._load.offer(rate, healed))
                await self._break(seed)
                healed.set()
                deadline = time.monotonic() + SETTLE_SECONDS
                while (observer.unended() or not offering.done()) and time.monotonic() < deadline:
                    await asyncio.sleep(0.5)
                if not offering.done():
                    evidence.mishaps.append("the healed mesh does not answer its callers")
                for task in [*tasks, offering]:
                    task.cancel()
            await self._finish()

    async def _start(self, stack: AsyncExitStack) -> None:
        home = Home(self._rig.home).create()
        self._ledger_key = ledger_identity(home)
        shutil.copy(home.root_public_file, self._kept)
        http = await stack.enter_async_context(aiohttp.ClientSession())
        hosts = self._hosts = Hosts(self._rig, self._network, http, self._kept, self._evidence.mishaps)
        await hosts.ready()
        # Compacting is left to the cells, since etcd's size is theirs to keep level.
        store = await retrying(partial(open_store, hosts.store, StoreOptions(compact=False)))
        stack.push_async_callback(store.close)
        storage = await storage_of(home, store)
        days = RETENTION_SECONDS / 86_400
        windows = Retention(start_key_days=days, message_id_days=days, finished_run_days=days)
        await retention_policy.publish(storage, home.root_key("set the retention policy"), windows)
        self._observer = MeshObserver(storage, self._evidence, self._kept / "bundles")
        await load.publish(LocalClient(storage))
        given = await LocalClient(storage).add_caller("chaos")
        connect = partial(
            cellmesh.connect,
            client_id=given.caller.client_id,
            client_secret=given.client_secret,
            allow_http=True,
            timeout=CALL_SECONDS,
        )
        clients = [await stack.enter_async_context(connect(hosts.url(cell))) for cell in CELLS]
        self._load = load.Load(clients, self._evidence)

    async def _break(self, seed: int) -> None:
        """Each fault is mended before the next of its series, so the mesh is whole when this returns."""
        evidence, breaker = self._evidence, faults.Breaker(self._hosts, self._network)

        def note(fault: Fault) -> None:
            evidence.faults.append(fault)
            print(
                f"{time.strftime('%X', time.localtime(fault.began / 1000))} {fault.kind} "
                f"({', '.join(fault.hosts)}) for {(fault.ended - fault.began) / 1000:.1f} s; "
                f"{len(evidence.orders):,} runs, {len(self._observer.unended()):,} under way",
                file=sys.stderr,
            )

        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(evidence.seconds))
            for blows in faults.plan(seed, evidence.seconds):
                group.create_task(breaker.strike(blows, note))

    async def _finish(self) -> None:
        evidence, cells = self._evidence, [self._hosts[cell] for cell in CELLS]
        for host in self._hosts:
            host.revive()
        await asyncio.gather(*(cell.stop(signal.SIGTERM) for cell in cells))
        for cell in cells:
            if count := cell.log.read_text(errors="replace").count("Traceback"):
                evidence.mishaps.append(f"{cell.name} logged {count} tracebacks")
        effects = Path(shutil.copy(self._rig.folder / "effects.jsonl", self._kept)).read_bytes()
        evidence.effects = msgspec.json.Decoder(Effect).decode_lines(effects)
        try:
            async with asyncio.timeout(AUDIT_SECONDS):
                await retrying(partial(self._observer.audit, self._ledger_key))
        except (StoreError, TimeoutError) as error:
            evidence.mishaps.append(f"the mesh could not be exported: {error!r}")


def report(findings: list[Finding]) -> None:
    def word(finding: Finding) -> str:
        return verdict(not finding.failures) if finding.judged else "too short to judge"

    print_table(["check", "measured", "verdict"], [(f.check, f.measured, word(f)) for f in findings])
    for finding in findings:
        for failure in finding.failures[:SHOWN_FAILURES]:
            print(f"- {finding.check}: {failure}")
        if (more := len(finding.failures) - SHOWN_FAILURES) > 0:
            print(f"- {finding.check}: and {more:,} more")


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chaos", description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=positive, default=30, help="of faults (default: 30)")
    parser.add_argument("--rate", type=positive, default=5, help="runs started a second (default: 5)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults (default: 0)")
    given = parser.parse_args()
    evidence = Evidence(given.minutes * 60, ZONES)
    kept = BUILD / "chaos" / time.strftime("%Y%m%d-%H%M%S")
    with Rig() as rig:
        network = Network(rig, [*MEMBERS, *CELLS])
        print(f"Seed {given.seed}, {given.minutes:g} minutes, {given.rate:g} runs a second. {machine()}\n")
        (kept / "bundles").mkdir(parents=True)
        print(f"Logs, bundles, effects, faults and samples go to {kept}", file=sys.stderr)
        network.enter()
        try:
            asyncio.run(Trial(rig, network, kept, evidence).run(given.seed, given.rate))
        except* BenchError as errors:
            evidence.mishaps.append(f"the run was cut short: {errors.exceptions[0]!r}")
        finally:
            for name, records in ("faults", evidence.faults), ("samples", evidence.samples):
                (kept / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    report(findings := judge(evidence))
    sys.exit(any(finding.failures for finding in findings))


if __name__ == "__main__":
    launch(main)
