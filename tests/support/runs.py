"""Running small documents on a real embedded cell."""

import asyncio
import textwrap
import time
from contextlib import asynccontextmanager

import cellmesh
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.audit.replay import Verdict, verify

PATIENCE = 60


def write(folder, text, name="flow"):
    """A document from its `nodes` and `edges`. `metadata` is added unless the text has it."""
    text = textwrap.dedent(text)
    head = "cellmesh: 1\n" + ("" if "metadata:" in text else f"metadata: {{name: {name}}}\n")
    path = folder / f"{name}.yaml"
    # Replaced whole, since a start that is under way may be reading it.
    (draft := path.with_suffix(".draft")).write_text(head + text, encoding="utf-8")
    draft.replace(path)
    return path


async def until(condition):
    """The first true value of a sync or async condition."""
    deadline = time.monotonic() + PATIENCE
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)


class Bench:
    """A client with short cuts. Whatever it waits for must also verify as complete."""

    def __init__(self, folder, client):
        self.folder, self.client = folder, client
        self.home = Home(folder / "home")

    async def start(self, text, input=None, **options):
        return (await self.client.start(write(self.folder, text), input, **options)).id

    async def finish(self, run):
        ended = await self.client.wait(run, PATIENCE)
        assert ended.status.final, ended
        report = verify(await self.client.export(run, wait=False), self.home.trust())
        assert report.verdict is Verdict.COMPLETE, report
        return ended

    async def run(self, text, input=None, **options):
        return await self.finish(await self.start(text, input, **options))

    async def entries(self, run, kind=None):
        return [entry async for entry in self.client.journal(run) if kind in (None, entry.kind)]

    async def nodes(self, run, kind):
        """The paths that have an entry of this kind, in the journal's order."""
        return [entry.node for entry in await self.entries(run, kind)]

    async def step(self, run, state):
        """Wait for a live step in this state."""

        async def found():
            return next((step for step in (await self.client.get(run)).steps if step.state == state), None)

        return await until(found)


@asynccontextmanager
async def opened(folder, skills=(), **options):
    async with cellmesh.open(folder / "home", skills=skills, **options) as client:
        yield Bench(folder, client)


async def run(folder, text, skills=(), input=None, **options):
    """Open a cell, run one document to its end, and close the cell."""
    async with opened(folder, skills, **options) as bench:
        return await bench.run(text, input)
