"""Runs on a clock that jumps. Whatever ends here is replayed, and saved and loaded along the way."""

import textwrap
from datetime import UTC, datetime

import pytest

import cellmesh
from cellmesh import testing
from tests.support.replays import replay_store
from tests.support.runs import write

START = datetime(2030, 1, 31, 8, tzinfo=UTC)


class Moved:
    """The skill `do` logs its calls, and raises what `faults` holds for their names."""

    def __init__(self, folder):
        self.folder, self.mesh = folder, None
        self.calls, self.seen, self.faults = [], {}, {}

    def skills(self):
        async def do(name, value=None):
            self.calls.append(name)
            self.seen[name] = value
            if self.faults.get(name):
                raise self.faults[name].pop(0)
            return name if value is None else value

        return [cellmesh.skill(do)]

    async def start(self, text, input=None, **options):
        run = await self.mesh.start(write(self.folder, textwrap.dedent(text)), input, **options)
        await self.mesh.settle()
        return run.id

    async def run(self, text, input=None, **options):
        return await self.mesh.wait(await self.start(text, input, **options))

    async def outage(self, time):
        await self.mesh.stop_cell()
        await self.mesh.advance(time)
        await self.mesh.start_cell()

    async def seconds(self, run, kind, node):
        """From the start of the clock to each such entry."""
        found = (each async for each in self.mesh.journal(run) if (each.kind, each.node) == (kind, node))
        return [(each.time - START).total_seconds() async for each in found]


def do(name, more="", value="null"):
    return f'{{type: skill, skill: do, input: {{name: {name}, value: "${{{{ {value} }}}}"}}, {more}}}'


@pytest.fixture(name="moved")
async def moved_fixture(tmp_path):
    moved = Moved(tmp_path)
    async with testing.mesh(skills=moved.skills(), start=START) as moved.mesh:
        yield moved
        await replay_store(moved.mesh._cell.storage)
