"""Once the runs have been checked, a second storm breaks over the sweep that deletes them.

It comes last because a window of seconds, unlike a real one, is shorter than a late write can be late.
"""

import asyncio
import io
from contextlib import suppress

import msgspec

from cellmesh import Conflict
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.coordinator.lifecycle import retention, retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import DAY, POLICY, LegalHold
from cellmesh.coordinator.runs import keys, summaries, volumes
from cellmesh.coordinator.runs.cold import history
from cellmesh.journal.encoding import SIGNATURE_SIZE
from cellmesh.journal.ledger import LeafKind
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import Put, StoreError, scan
from tests.simulation import aftermath
from tests.simulation.loop import EPOCH
from tests.simulation.scenario import Scenario


class Retention(Scenario):
    def __init__(self, world):
        super().__init__(world)
        self._window = self.random.uniform(0.5, 5)
        self._policy = {"windows": {}, "holds": {}}
        self._deleted, self._skews = set(), 0
        self._wanted = asyncio.Event()

    def replacements(self):
        return {
            "cellmesh.coordinator.lifecycle.retention.ROUND_SECONDS": 0.7,
            "cellmesh.coordinator.ledger.export_pins.RENEW_SECONDS": 2,
            "cellmesh.coordinator.ledger.export_pins.LAPSE_MINUTES": 0.1,
        }

    def background_tasks(self):
        return [] if "upkeep" in self.world.features else [self._sweep]

    async def _sweep(self, storage, session):
        await self._wanted.wait()
        await retention.keep_sweeping(storage, session)

    async def afterwards(self):
        world, mesh = self.world, self.mesh
        self._skews, old = world.counts["skew"], list(mesh.referee.tops())
        alive = await self._start_a_long_run()
        self._wanted.set()
        world.act(self._administer(self.random.choice(old) if self.random.random() < 0.5 else None))
        world.act(self._export())
        await world.weather_out(lambda: self._outstays(old), lambda: self._outstays(old))
        with suppress(Conflict):  # It can be deleted before the call has read that the cancel counted.
            await mesh.people.client.cancel(alive)
        await world.until_no(lambda: self._outstays([alive]) or aftermath.unfinished(mesh))
        for process in world.processes:  # The note of a volume's writer that crashed goes an hour later.
            process.skew = 2 * volumes.NOTE_MILLISECONDS / 1000
        await world.until_no(lambda: mesh.database.under(volumes.NOTES) + mesh.database.under(volumes.COPIES))
        await self._check_nothing_is_left()
        await export_all(mesh.storage, export := io.BytesIO(), None)
        found = audit(io.BytesIO(export.getvalue()), mesh.trust, None)
        if found.verdict != "complete" or {each.run for each in found.removed} != self._deleted:
            world.fail(f"retention: it deleted {self._deleted}, and the audit gives {found!r:.2000}")

    async def _export(self):
        """While the sweep is at work."""
        await self.mesh.people.dawdle(8)
        try:
            await export_all(self.mesh.storage, export := io.BytesIO(), None)
        except StoreError as error:
            self.world.note(f"the export failed: {error}")
            return
        found = audit(io.BytesIO(export.getvalue()), self.mesh.trust, None)
        if found.missing or found.invalid:
            self.world.fail(f"retention: an export during the sweep gives {found!r:.2000}")

    async def _start_a_long_run(self):
        """Its child ends at once, and must outlast its window."""
        author, referee = self.world.author, self.mesh.referee
        child = author.plain("brief", {"gate9000": {"type": "gate", "effects": {"customers": 0.5}}})
        nodes = {"subgraph9001": {"type": "subgraph", "workflow": child.name}}
        nodes["gate9002"] = {"type": "gate", "effects": {"customers": 0.5}, "delay": "1h"}
        run = (await self.mesh.people.client.start(author.plain("long", nodes))).id
        await self.world.until_no(
            lambda: all(body.kind is not Kind.CHILD_ENDED for body in referee.journals.get(run, ()))
        )
        return run

    async def _administer(self, held):
        """The hold may come too late, but once it is stored it counts."""
        storage, root = self.mesh.storage, self.mesh.root
        windows = retention_policy.Retention(finished_run_days=self._window * 1000 / DAY)
        hold = LegalHold(runs=frozenset([held]), placed=0)
        acts = {"windows": lambda: retention_policy.publish(storage, root, windows)}
        if held is not None:
            acts["holds"] = lambda: retention_policy.place_hold(storage, root, "case", hold)
        for part in self.random.sample(list(acts), len(acts)):
            while not (self._policy["holds"] if part == "holds" else self._in_force()):
                await self.mesh.people.dawdle(3)
                try:
                    await acts[part]()
                except (StoreError, ValueError) as error:
                    self.world.note(f"the policy may not have changed: {error}")

    def _in_force(self):
        return self._policy["windows"].get("finished_run_days")

    def commit(self, writer, writes):
        for write in writes:
            if isinstance(write, Put) and write.key == POLICY:
                self._policy = msgspec.json.decode(write.value[:-SIGNATURE_SIZE])
            elif isinstance(write, Put) and write.key.startswith(keys.LEAVES):
                run = write.key.split("/")[1]
                if write.key == keys.leaf(run, LeafKind.REMOVAL):
                    self._judge(run)

    def _judge(self, run):
        world, referee = self.world, self.mesh.referee
        age = EPOCH + world.loop.now - referee.journals[run][-1].time / 1000
        if not referee.has_ended(run) or referee.parent(run) not in (None, *self._deleted):
            world.fail(f"retention: {run} is deleted while it or its parent is still there")
        if not self._in_force() or (age < self._window - 0.01 and world.counts["skew"] == self._skews):
            world.fail(f"retention: {run} is deleted {age:.2f} s after its end, before it is due")
        if self._is_held(run):
            world.fail(f"retention: {run} is deleted under a legal hold")
        self._deleted.add(run)
        world.counts["deleted run"] += 1

    def _is_held(self, run):
        return any(run in hold["runs"] for hold in self._policy["holds"].values())

    def _outstays(self, tops):
        referee = self.mesh.referee
        for run in referee.journals:
            top = run
            while parent := referee.parent(top):
                top = parent
            if top in tops and run not in self._deleted and (top in self._deleted or not self._is_held(top)):
                return f"retention: {run} is still kept"
        return None

    async def _check_nothing_is_left(self):
        """But a kept run lists its reruns and takers, a cold one leaves a note, and bulk jobs stay longer."""
        stored = [item.key async for item in scan(self.mesh.storage.store, "")]
        names = [
            name.rpartition("/")[0] if name.startswith("taker/") else name
            for name in (*stored, *self.mesh.files)
            if not name.startswith(("rerun/", history.REMOVED, keys.JOBS))
        ]
        shared = {name: data for name, data in self.mesh.files.items() if name.startswith(volumes.FOLDER)}
        for run in self._deleted:
            left = [name for name in names if run in name or summaries.backwards(run) in name]
            if left := left + [name for name, data in shared.items() if run.encode() in data]:
                self.world.fail(f"retention: {run} is deleted, and {left[0]} is left")
