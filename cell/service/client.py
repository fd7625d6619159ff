"""The client contract, straight on the store."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Protocol, TypeAlias

import msgspec

from cellmesh.cell.service import answers as people
from cellmesh.cell.service import views
from cellmesh.cell.service.definitions import Definition, Definitions
from cellmesh.cell.service.errors import Conflict, Invalid, NotFound
from cellmesh.cell.service.views import Entry, Run
from cellmesh.cell.worker import members
from cellmesh.coordinator.core.ids import RUN_ID, run_id
from cellmesh.coordinator.core.origin import DEFAULT_TENANT, Origin, Status
from cellmesh.coordinator.core.run import MovedOn
from cellmesh.coordinator.driver import clock, inboxes, keys, mail, posting, starts, summaries
from cellmesh.coordinator.driver.coordinator import Charge
from cellmesh.coordinator.driver.loading import Damaged
from cellmesh.coordinator.driver.starts import NewRun
from cellmesh.coordinator.driver.storage import Storage, patiently
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json, NotJson, plain
from cellmesh.journal import entries
from cellmesh.journal.bundles import Journal, write_bundle
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Modified, Unavailable

MAX_KEY = 128
MAX_TAG = 255
MAX_PAGE = 1000
START_SECONDS = 15.0

Document: TypeAlias = os.PathLike[str] | str | Mapping[str, Json] | Workflow
"""A path, the name of a published workflow, or a document's data."""


class Embedded(Protocol):
    """A cell in this process."""

    async def begin(self, new: NewRun) -> bool: ...

    def want(self, run: str) -> None: ...

    def charge(self, run: str) -> Charge | None: ...


class Page(msgspec.Struct, frozen=True):
    runs: list[Run]
    cursor: str | None
    """Gives the next page. None on the last."""


class LocalClient:
    def __init__(self, storage: Storage, cell: Embedded | None = None, tenant: str = DEFAULT_TENANT) -> None:
        self._storage, self._store, self._cell, self._tenant = storage, storage.store, cell, tenant
        self._definitions = Definitions(storage, tenant)

    async def start(
        self,
        workflow: Document,
        input: Json = None,
        *,
        key: str | None = None,
        label: str | None = None,
        correlation: str | None = None,
        initiator: str | None = None,
    ) -> Run:
        """Returns once the run is durable. The same `key` again gives the first run."""
        _check_text("key", key, MAX_KEY)
        for name, text in (("label", label), ("correlation", correlation), ("initiator", initiator)):
            _check_text(name, text, MAX_TAG)
        loaded, published = await self._resolve(workflow)
        origin = Origin(
            workflow=loaded.name,
            digest=loaded.digest,
            tenant=self._tenant,
            initiator=initiator,
            published=published,
            label=label,
            correlation=correlation,
        )
        plan = self._storage.plans.of(origin, loaded)
        if plan.faults:
            raise Invalid("; ".join(plan.faults))
        given, now = checked_input(loaded, input), clock.now()
        try:
            new = starts.prepare(run_id(now, os.urandom(10)), plan, origin, given, now, key=key)
            async with asyncio.timeout(START_SECONDS):
                made = await (
                    starts.submit(self._storage, new) if self._cell is None else self._cell.begin(new)
                )
        except NotJson as error:
            raise Invalid(f"input: {error}") from None
        except TimeoutError:
            raise Unavailable(
                "the store does not answer. The run may yet start: give a key to repeat safely"
            ) from None
        return views.run_view(new.summary) if made else await self._first(new.summary, given)

    async def get(self, run: str) -> Run:
        """With its output or error once it has ended, and until then with its live steps."""
        summary = await self._summary(run)
        if summary.status.final:
            return views.run_view(summary, await self._storage.ending(run))
        try:
            outlook = await posting.foresee(self._storage, run)
        except (Damaged, Malformed) as error:
            return views.run_view(msgspec.structs.replace(summary, hold=summary.hold or str(error)))
        cells = [cell for _, cell in await members.live(self._store, self._storage.trust)]
        return views.run_view(summary, None, views.steps_of(outlook, cells, self._storage.trust.levels))

    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """Until the run has ended. After `timeout` seconds it returns the run as it stands."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if self._cell is not None and (charge := self._cell.charge(run)) is not None:
                    await asyncio.wait([charge.task])
                    if (driver := charge.driver) is not None and driver.sealed:
                        return views.run_view(driver.summary, driver.run.ending)
                await self._until_ended(run)
        return await patiently(lambda: self.get(run))

    async def runs(
        self, *, status: Status | str | None = None, limit: int = 50, cursor: str | None = None
    ) -> Page:
        """Newest first."""
        if not 1 <= limit <= MAX_PAGE:
            raise Invalid(f"limit must be from 1 to {MAX_PAGE}")
        found: list[Run] = []
        after = cursor and keys.summary(cursor)
        while True:
            page = await self._store.range(keys.RUNS, after=after, limit=limit + 1, reverse=True)
            for item in page.items:
                summary = summaries.decode(item.value)
                if summary.tenant == self._tenant and status in (None, summary.status):
                    if len(found) == limit:
                        return Page(found, found[-1].id)
                    found.append(views.run_view(summary))
            if not page.more:
                return Page(found, None)
            after = page.items[-1].key

    async def cancel(self, run: str) -> Run:
        """Cancels its children too. A run that has ended, or is ending, is left as it is."""
        if not (await self._summary(run)).status.final:
            with suppress(MovedOn):
                outlook = await posting.foresee(self._storage, run)
                await posting.post(self._storage, outlook, Record(Kind.CANCEL, clock.now()))
        return await self.get(run)

    async def approve(
        self, run: str, person: Identity, *, node: str | None = None, comment: str = "", answers: Json = None
    ) -> None:
        await self._summary(run)
        await people.vote(self._storage, run, person, True, node, comment, answers)

    async def reject(self, run: str, person: Identity, *, node: str | None = None, comment: str = "") -> None:
        await self._summary(run)
        await people.vote(self._storage, run, person, False, node, comment, None)

    async def resolve(
        self,
        run: str,
        action: str,
        *,
        node: str | None = None,
        output: Json = None,
        operator: str | None = None,
    ) -> None:
        """Tell an incident to `retry`, `supply`, `skip`, `cancel_branch` or `fail`."""
        await self._summary(run)
        await people.resolve(self._storage, run, action, node, output, operator)

    async def send(self, agent: str, message: Json, *, id: str | None = None) -> bool:
        """Add a message to an agent's inbox. False if one with this id was sent before."""
        _check_text("agent", agent, MAX_TAG)
        _check_text("id", id, MAX_TAG)
        try:
            return await inboxes.send(
                self._storage, self._tenant, agent, id or os.urandom(12).hex(), plain(message), {}
            )
        except NotJson as error:
            raise Invalid(f"message: {error}") from None
        except inboxes.Reused as error:
            raise Conflict(str(error)) from None

    async def resume(self, run: str) -> Run:
        """Have the embedded cell take a run, and let cells try again one that was held as damaged."""
        await self._summary(run)
        if (found := await summaries.read(self._store, run)) and found[0].hold:
            freed = msgspec.structs.replace(found[0], status=Status.RUNNING, hold=None)
            writes = [*summaries.writes(found[0], freed), mail.call(run)]
            await self._store.commit(writes, [Modified(keys.summary(run), found[1])])
        if self._cell is not None:
            self._cell.want(run)
        return views.run_view(await self._summary(run))

    async def publish(self, workflow: Document) -> Definition:
        return await self._definitions.publish((await self._resolve(workflow))[0])

    async def publish_contract(self, name: str, terms: Json) -> None:
        _check_text("name", name, MAX_TAG)
        await self._definitions.publish_contract(name, terms)

    async def definitions(self) -> list[Definition]:
        return await self._definitions.listed()

    async def journal(self, run: str) -> AsyncIterator[Entry]:
        """The entries so far. They are shown as stored: `verify` is what checks them."""
        await self._summary(run)
        coordinator = ""
        async for piece in self._storage.pieces(run):
            for data, _ in piece.entries:
                body = entries.decode(data)
                coordinator = body.coordinator or coordinator
                yield views.entry_view(body, coordinator)

    async def export(self, run: str) -> bytes:
        """A bundle of the run and of its children."""
        await self._summary(run)
        journals, pending = [], [run]
        for member in pending:
            journal = Journal(member, [], {})
            async for piece in self._storage.pieces(member):
                journal.entries.extend(piece.entries)
                journal.objects.update(piece.objects)
            if journal.entries:
                journals.append(journal)
            bodies = (entries.decode(data) for data, _ in journal.entries)
            pending += [body.detail["run"] for body in bodies if body.kind is Kind.CHILD and body.detail]
        if not journals:
            raise Conflict(f"the run {run} has no journal yet, since no cell has taken it")
        return write_bundle(journals)

    async def _resolve(self, workflow: Document) -> tuple[Workflow, bool]:
        """With whether it is published."""
        if isinstance(workflow, Workflow):
            return workflow, False
        if isinstance(workflow, Mapping):
            return await self._definitions.from_data(dict(workflow)), False
        if isinstance(workflow, str) and not workflow.lower().endswith((".yaml", ".yml", ".json")):
            return await self._definitions.named(workflow), True
        return await self._definitions.from_file(Path(workflow)), False

    async def _summary(self, run: str) -> Summary:
        found = await summaries.read(self._store, run) if RUN_ID.fullmatch(run) else None
        if found is None or found[0].tenant != self._tenant:
            raise NotFound(f"there is no run {run[:64]!r}: `cellmesh runs` lists them")
        return found[0]

    async def _first(self, repeat: Summary, given: Json) -> Run:
        """The run that an earlier start with this key made, or that this start made after all."""
        item = repeat.start_key and await self._store.get(repeat.start_key)
        if not item:
            return await self.get(repeat.id)
        keyed = msgspec.json.decode(item.value, type=starts.Keyed)
        if keyed.input != starts.fingerprint(keyed.run, given):
            raise Conflict(f"this key already started the run {keyed.run}, with other input: use a new key")
        if self._cell is not None:
            self._cell.want(keyed.run)
        summary = await self._summary(keyed.run)
        return views.run_view(
            summary, await self._storage.ending(summary.id) if summary.status.final else None
        )

    async def _until_ended(self, run: str) -> None:
        if (await patiently(lambda: self._summary(run))).status.final:
            return
        async with aclosing(self._store.watch(keys.summary(run))) as watch:
            async for changes in watch:
                item = changes.items.get(keys.summary(run))
                if item is None or summaries.decode(item.value).status.final:
                    return


def checked_input(workflow: Workflow, given: Json) -> Json:
    """With the schema's defaults applied."""
    try:
        given = {} if given is None else plain(given)
    except NotJson as error:
        raise Invalid(f"input: {error}") from None
    if workflow.inputs is not None:
        given = workflow.inputs.with_defaults(given)
        if faults := workflow.inputs.faults(given):
            raise Invalid(f"the input does not fit {workflow.name}: {'; '.join(faults)}")
    return given


def _check_text(name: str, text: str | None, limit: int) -> None:
    if text is not None and not (isinstance(text, str) and 0 < len(text) <= limit and text.isprintable()):
        raise Invalid(f"{name} must be 1 to {limit} printable characters")
