"""What callers do over HTTP. As a program it runs under the release, and prints the ids of the runs."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import cellmesh

WORKFLOWS = Path(__file__).with_name("workflows")
MARKER = "zebra-4711"
"""It stands for users' data, which must not be left in clear."""
LARGE = MARKER * 5000
FINISHED = 150
"""Enough for the upgrade to be killed part way."""
PATIENCE = 60

LIVE: dict[str, tuple[str, Any, str, Any]] = {
    "in a step": ("in_step", MARKER, "running", [MARKER, 3]),
    "in a step that must not be repeated": ("payment", None, "running", "paid"),
    "at an approval": ("approval", MARKER, "approval", ["ann", "bob"]),
    "at an inbox": ("inbox", None, "message", [len(LARGE), MARKER]),
    "in a fan-out": ("fan_out", list(range(12)), "running", list(range(0, 24, 2))),
    "with a child": ("parent", None, "child", [MARKER, MARKER]),
    "compensating": ("saga", None, "running", "flight: sold out"),
    "held": ("held", None, "held", "mended"),
    "paused": ("paused", None, "message", MARKER),
    "holding a slot": ("single", {"account": MARKER, "turn": 1}, "running", 1),
    "queued": ("single", {"account": MARKER, "turn": 2}, "in_line", 2),
    "in a loop": ("loop", None, "message", 11),
    "above the lowest level": ("levels", MARKER, "message", [MARKER, "high", "mid"]),
    "between service calls": ("services", None, "message", ["kept", [{"n": 5}]]),
    "in a backoff": ("backoff", None, "sleeping", "mended"),
    "in a delay": ("delay", None, "sleeping", "woke"),
}
"""By kind: the workflow, its input, the state of a step at the upgrade, and its output or else its error."""


async def until(what: str, condition: Callable[[], Awaitable[Any]]) -> Any:
    for _ in range(PATIENCE * 10):
        if found := await condition():
            return found
        await asyncio.sleep(0.1)
    raise TimeoutError(f"gave up waiting for {what}")


async def step(mesh: cellmesh.Client, run: str, state: str, node: str = "") -> cellmesh.Step:
    async def found() -> cellmesh.Step | None:
        if (now := await mesh.get(run)).status.final:
            raise RuntimeError(f"no step of {now.workflow} was {state}, and it has ended: {now.error}")
        return next((each for each in now.steps if each.state == state and node in each.node), None)

    return await until(f"a step of {(await mesh.get(run)).workflow} that is {state}", found)


async def before(mesh: cellmesh.Client, other: cellmesh.Client) -> dict[str, Any]:
    """`other` is another tenant's."""
    for file in sorted(WORKFLOWS.iterdir()):
        await mesh.publish(file)
    await other.publish(WORKFLOWS / "in_step.yaml")
    await mesh.publish_contract("terms", {"clauses": [{"name": "some", "check": "input > 0"}]})
    started = [mesh.start("quick", n, key=f"{MARKER}-{n}", correlation=MARKER) for n in range(FINISHED)]
    finished = [run.id for run in await asyncio.gather(*started, mesh.start("quick", LARGE))]
    for run in finished:
        await mesh.wait(run, PATIENCE)
    await mesh.save_schedule("often", "quick", "*/5 * * * * *", input=MARKER)

    live = {}
    for kind, (workflow, given, state, _) in LIVE.items():
        live[kind] = (await mesh.start(workflow, given, label=MARKER, initiator="cat")).id
        await step(mesh, live[kind], state, {"saga": "compensate", "fan_out": "[7]"}.get(workflow, ""))
    for agent, message in (("desk", {"text": LARGE}), ("desk", {"text": MARKER}), ("till", 4)):
        await mesh.send(agent, message)
    await mesh.pause(live["paused"])
    await mesh.signal(live["paused"], MARKER)
    await step(mesh, live["paused"], "paused")
    child = (await step(mesh, live["with a child"], "child")).child or ""
    tenant = (await other.start("in_step", MARKER)).id
    await step(other, tenant, "running", "second")
    await until("a scheduled run", lambda: scheduled(mesh))
    handle = (await step(mesh, child, "message")).handle
    return {"finished": finished, "live": live, "tenant": tenant, "handle": handle}


async def after(mesh: cellmesh.Client, made: dict[str, Any]) -> None:
    """Give each live run what it waits for, but for the second vote."""
    live = made["live"]
    for agent, message in (("desk", {"text": "go"}), ("till", 7), ("vault", MARKER)):
        await mesh.send(agent, message)
    await mesh.resume_step(made["handle"], MARKER)
    await mesh.signal(live["between service calls"], None)
    await mesh.resume(live["paused"])
    for kind in ("held", "in a step that must not be repeated"):
        await step(mesh, live[kind], "held")
        await mesh.resolve(live[kind], "retry")


async def scheduled(mesh: cellmesh.Client) -> list[cellmesh.Run]:
    return [run for run in (await mesh.runs(label="schedule:often")).runs if run.status == "completed"]


async def _main(url: str, callers: list[dict[str, Any]]) -> None:
    async with cellmesh.connect(url, **callers[0]) as mesh, cellmesh.connect(url, **callers[1]) as other:
        print(json.dumps(await before(mesh, other)))


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1], json.loads(sys.argv[2])))
