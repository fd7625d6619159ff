"""A mesh whose archive, ledger and retention a test works by hand."""

import io
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected, ledger_identity
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger import export, sequencer
from cellmesh.coordinator.lifecycle.archive import Archiver
from cellmesh.coordinator.runs import volumes
from cellmesh.journal.certificates import Identity
from cellmesh.journal.store.contract import Unavailable
from tests.support.runs import Bench, opened, write
from tests.support.skills import COMMON
from tests.support.stores import keys_under

ECHO = """
nodes:
  say: {type: skill, skill: echo, input: {value: "${{ input.value }}"}}
"""
WAITS = """
nodes:
  hear: {type: inbox, agent: desk}
"""
LARGE = "secret " * 10_000


@cellmesh.skill
def text(size):
    return "x" * size


def failing(write, left, landed=True):
    """It is cut off once the counter `left` is at 0. That write may have `landed`, but no later one."""

    async def call(*arguments):
        if (count := next(left)) > 0 or (count == 0 and landed):
            result = await write(*arguments)
        if count <= 0:
            raise Unavailable("cut off")
        return result

    return call


@dataclass
class FakeSession:
    """What a background job needs of a cell's lease session, on a real lease."""

    identity: Identity
    lease: int
    cleared: bool = True

    def fits(self, run):
        return self.cleared

    def leads(self, job):
        return True


class Upkeep(Bench):
    def __init__(self, bench, storage):
        super().__init__(bench.folder, bench.client)
        self.storage, self.store = storage, storage.store

    async def session(self, **options):
        return FakeSession(self.home.cell_identity("keeper"), (await self.store.grant(3600)).id, **options)

    async def echo(self, value="hello", **options):
        return (await self.run(ECHO, {"value": value}, **options)).id

    async def family(self, rest=""):
        """Starts a parent whose child ends at once. `rest` adds nodes to the parent."""
        write(self.folder, ECHO, "child")
        head = "nodes:\n  ask: {type: subgraph, workflow: child.yaml, input: {value: 1}}\n"
        return await self.start(head + rest)

    async def archive(self):
        await Archiver(self.storage, await self.session()).round()

    async def keys(self, prefix):
        return await keys_under(self.store, prefix)

    async def checkpoint(self):
        return (await sequencer.checkpoint(self.storage, ledger_identity(self.home))).note

    async def exported(self):
        file = io.BytesIO()
        await export.export_all(self.storage, file, ledger_identity(self.home))
        return file.getvalue()

    async def audit(self, since=None, **options):
        return audit(io.BytesIO(await self.exported()), self.home.trust(), since, **options)

    def blobs(self):
        """The home's blobs, by name, but for the probe, the marks, admin records and empty volumes."""
        root = self.home.path / "blobs"
        files = {str(file.relative_to(root)): file for file in root.rglob("*") if file.is_file()}
        return {
            name: file
            for name, file in files.items()
            if not name.startswith(("probe/", "marks/", "admin/"))
            and not (volumes.id_in(name) and file.read_bytes() == b"\x80")
        }


@asynccontextmanager
async def upkept(folder, store=None, skills=(*COMMON, text), blobs="home/blobs", **options):
    """`blobs` is the blob store that it names, if any."""
    config = folder / "upkept.json"
    config.write_text(json.dumps({"store": store, "blobs": blobs}))
    async with (
        opened(folder, skills, config=config, **options) as bench,
        connected(bench.home, configure(config)) as storage,
    ):
        yield Upkeep(bench, storage)
