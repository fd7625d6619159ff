"""Both ends of the link between a parent run and its children."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import msgspec

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import ChildNews
from cellmesh.coordinator.core.origin import Origin, Parent
from cellmesh.coordinator.core.requests import ChildRequest
from cellmesh.coordinator.core.substitutes import table_record
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.runs import keys, mail, starts
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.dsl.values import Json
from cellmesh.journal.encoding import SALT_SIZE, digest
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Delete, Put, Write

TOLD = "told/"
"""By child, the hash of the variables that its parent was last sent."""


class Children:
    def __init__(self, context: RunContext, begin: Callable[[NewRun], Awaitable[bool]]) -> None:
        self._context, self._begin = context, begin
        self._seen: Mapping[str, Json] | None = None
        self._told: bytes | None = None
        self.sending = 0
        """Starts and orders that have not reached the store."""

    def see_to(self, child: ChildRequest) -> None:
        """A start, pause or cancel is safe to repeat, so each coordinator of the parent sends it."""
        agenda = self._context.agenda
        self.sending += 1

        async def send() -> None:
            await retrying(partial(self._send, child.id, child.detail.run))
            self.sending -= 1

        agenda.durably(lambda: agenda.spawn(send()))

    async def _send(self, id: int, run: str) -> None:
        context, storage = self._context, self._context.storage
        exists = await storage.store.get(keys.summary(run)) is not None
        if not isinstance(child := context.run.request(id), ChildRequest):
            return
        if (order := context.run.order_for(child, context.now())) is None:
            if not exists:
                await self._begin(self._new(child))
        # A child that is not yet made is made with its cancel or pause, so a late start finds it taken.
        elif exists or not await starts.submit(storage, self._new(child), order):
            await storage.store.commit([await mail.delivery(storage, run, order)])

    def _new(self, child: ChildRequest) -> NewRun:
        context, detail, workflow = self._context, child.detail, child.workflow
        ours = child.plan.of_run(context.run.origin)
        origin = Origin(
            workflow=workflow.name,
            digest=workflow.digest,
            format=ours.format,
            tenant=ours.tenant,
            caller=ours.caller,
            initiator=detail.initiator,
            rerun_by=tuple(detail.rerun_by),
            published=ours.published,
            parent=Parent(context.summary.id, child.path, child.attempt, tuple(detail.live_variables)),
            key_scope=child.key_scope,
            inherited=child.plan.needs.for_child(child.node),
            budget=detail.budget,
            label=detail.label,
            correlation=detail.correlation,
            mock=ours.mock,
            rerun=ours.rerun,
            moved_clock=ours.moved_clock,
        )
        plan = context.storage.plans.of(origin, workflow)
        root = context.summary.root or context.summary.id
        table, now = context.run.substitutes(child.path), context.now()
        return starts.prepare(
            context.storage,
            detail.run,
            plan,
            origin,
            child.input,
            now,
            root=root,
            traceparent=context.summary.traceparent,
            hops=context.summary.hops,
            substitutes=None if table is None else table_record(table, now),
        )

    async def news(self) -> list[Write]:
        """Mail for the parent, if variables that it follows have changed."""
        run = self._context.run
        parent, key = run.origin.parent, TOLD + run.id
        if parent is None or not parent.live_variables or run.variables is self._seen:
            return []
        self._seen = run.variables
        values = {name: run.variables[name] for name in parent.live_variables if name in run.variables}
        if not values:
            return []
        if self._told is None:
            # A new coordinator must not send old values again: the parent may have newer ones by now.
            stored = await retrying(lambda: self._context.storage.store.get(key))
            self._told = b"" if stored is None else stored.value
        payload = msgspec.json.encode(values)
        if (mark := run.digest("told", digest(payload).hex())) == self._told:
            return []
        self._told = mark
        name = f"{run.id}-1-{os.urandom(4).hex()}"  # Before the ending, should both share a commit.
        return [await self._tell(parent, Kind.VARIABLE, None, None, payload, name), Put(key, mark)]

    async def ending_mail(self, seal: Record, seal_hash: bytes) -> list[Write]:
        """Mail that tells the parent of the ending, for the commit of the seal."""
        run = self._context.run
        if (parent := run.origin.parent) is None:
            return []
        ended = await self._tell(
            parent, Kind.CHILD_ENDED, seal.outcome, seal_hash, seal.payload, f"{run.id}-2"
        )
        if not parent.live_variables:
            return [ended]
        return [*(await self.news())[:1], ended, Delete(TOLD + run.id)]

    async def _tell(
        self,
        parent: Parent,
        kind: Kind,
        outcome: str | None,
        seal: bytes | None,
        payload: bytes | None,
        name: str,
    ) -> Write:
        context = self._context
        told = details.written(ChildNews(run=context.run.id, seal=seal))
        record = Record(
            kind,
            context.now(),
            parent.path,
            parent.attempt,
            outcome,
            None,
            told,
            payload,
            os.urandom(SALT_SIZE),
        )
        return await retrying(lambda: mail.delivery(context.storage, parent.run, record, name))
