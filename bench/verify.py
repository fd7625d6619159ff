"""Entries verified in a second of processor time, against bare Ed25519: `python -m bench.verify`."""

import asyncio
import tempfile
import time
from collections.abc import Callable

from nacl.signing import VerifyKey

from cellmesh import open as open_mesh
from cellmesh import skill
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.audit import examiner, replay
from cellmesh.journal import verify as chains
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.keys import Label

STEPS = 1_000
ROUNDS = 5


@skill
def add(n: int) -> dict:
    return {"n": n + 1}


def chain(step: Callable[[int], dict]) -> dict:
    edges = [{"from": f"n{index}", "to": f"n{index + 1}"} for index in range(STEPS - 1)]
    nodes = {f"n{index}": step(index) for index in range(STEPS)}
    return {"cellmesh": 1, "metadata": {"name": "bench"}, "nodes": nodes, "edges": edges}


def adding(index: int) -> dict:
    return {
        "type": "skill",
        "skill": "add",
        "input": {"n": f"${{{{ nodes.n{index - 1}.n }}}}" if index else 0},
    }


def fan() -> dict:
    body = {
        "nodes": {
            "add": {"type": "skill", "skill": "add", "input": {"n": "${{ item }}"}},
            "fair": {"type": "gate", "effects": {"all": "${{ nodes.add.n > 0 ? 0.5 : -0.5 }}"}},
        },
        "edges": [{"from": "add", "to": "fair"}],
    }
    each = {"type": "parallel", "over": "input.items", "body": body}
    return {"cellmesh": 1, "metadata": {"name": "bench"}, "nodes": {"each": each}}


async def exported(home: str, document: dict) -> bytes:
    async with open_mesh(home, skills=[add]) as mesh:
        run = await mesh.start(document, {"items": list(range(STEPS // 2))})
        if (await mesh.wait(run.id)).status != "completed":
            raise SystemExit("the run did not complete")
        return await mesh.export(run.id)


def measure(title: str, document: dict) -> None:
    with tempfile.TemporaryDirectory() as home:
        bundle = asyncio.run(exported(home, document))
        trust, key = Home(home).trust(), VerifyKey(Home(home).cell_identity("local").key.public)
    entries = read_bundle(bundle)[0].entries
    commits = {signature: body for body, signature in entries}  # A commit's last entry is the signed one.

    def bare() -> bool:
        return all(key.verify(Label.ENTRY + body, signature) for signature, body in commits.items())

    def cold() -> bool:
        examiner.plans_for.cache_clear()
        return replay.verify(bundle, trust).verdict == "complete"

    works = {
        "bare Ed25519": bare,
        "signatures and chain": lambda: chains.verify(bundle, trust).verdict == "complete",
        "with replay, document loaded afresh": cold,
        "with replay, document known": lambda: replay.verify(bundle, trust).verdict == "complete",
    }
    best = dict.fromkeys(works, float("inf"))
    for _ in range(ROUNDS):
        for name, work in works.items():
            start = time.process_time()
            if not work():
                raise SystemExit(f"{name}: the bundle did not verify")
            best[name] = min(best[name], time.process_time() - start)
    print(f"{title}: {len(entries):,} entries")
    for name, seconds in best.items():
        print(f"  {name:36} {len(entries) / seconds:7,.0f}/s  {best['bare Ed25519'] / seconds:.2f} of bare")


if __name__ == "__main__":
    measure(f"a chain of {STEPS:,} skills", chain(adding))
    measure(f"a skill and a gate for each of {STEPS // 2} items", fan())
