"""Both ends of the link between a parent run and its children."""

import os
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from cellmesh.coordinator.core import pauses
from cellmesh.coordinator.core.origin import Origin, Parent
from cellmesh.coordinator.core.stand_ins import table_record
from cellmesh.coordinator.core.waits import Launched
from cellmesh.coordinator.driver import keys, mail, starts
from cellmesh.coordinator.driver.desk import Desk
from cellmesh.coordinator.driver.starts import NewRun
from cellmesh.coordinator.driver.storage import patiently
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.journal.encoding import SALT_SIZE, digest
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Delete, Put, Write

TOLD = "told/"
"""By child, the hash of the variables that its parent was last sent."""


class Children:
    def __init__(self, desk: Desk, begin: Callable[[NewRun], Awaitable[bool]]) -> None:
        self._desk, self._begin = desk, begin
        self._seen: dict[str, Json] | None = None
        self._told: bytes | None = None

    def notice(self, launched: Launched) -> None:
        """A start, pause or cancel is safe to repeat, so each coordinator of the parent sends it."""
        desk = self._desk
        if desk.run.state.is_open(launched) and (workflow := launched.child.workflow) is not None:
            desk.durably(lambda: desk.spawn(patiently(partial(self._see_to, launched, workflow))))

    async def _see_to(self, launched: Launched, workflow: Workflow) -> None:
        storage = self._desk.storage
        exists = await storage.store.get(keys.summary(launched.run)) is not None
        if not self._desk.run.state.is_open(launched):
            return
        state, now = self._desk.run.state, self._desk.now()
        order = (
            Record(Kind.CANCEL, now) if launched.stopping else pauses.for_child(state, launched.since, now)
        )
        if order is None:
            if not exists:
                await self._begin(self._new(launched, workflow))
            return
        # A child that is not yet made is made with its cancel or pause, so a late start finds it taken.
        if exists or not await starts.submit(storage, self._new(launched, workflow), order):
            await storage.store.commit([await mail.letter(storage, launched.run, order)])

    def _new(self, launched: Launched, workflow: Workflow) -> NewRun:
        desk, detail = self._desk, launched.child.detail
        ours = desk.run.state.origin
        origin = Origin(
            workflow=workflow.name,
            digest=workflow.digest,
            format=ours.format,
            tenant=ours.tenant,
            caller=ours.caller,
            initiator=detail.get("initiator"),
            rerun_by=tuple(detail.get("rerun_by", ())),
            published=ours.published,
            parent=Parent(
                desk.summary.id, launched.path, launched.attempt, tuple(detail.get("live_variables", ()))
            ),
            inherited=desk.plan.needs.for_child(launched.node),
            label=detail.get("label"),
            correlation=detail.get("correlation"),
            mock=ours.mock,
            rerun=ours.rerun,
        )
        plan = desk.storage.plans.of(origin, workflow)
        root = desk.summary.root or desk.summary.id
        stand_ins, now = desk.run.state.stand_ins, desk.now()
        table = None if stand_ins is None else table_record(stand_ins.for_child(launched.path), now)
        return starts.prepare(
            launched.run,
            plan,
            origin,
            launched.child.input,
            now,
            root=root,
            traceparent=desk.summary.traceparent,
            hops=desk.summary.hops,
            stand_ins=table,
        )

    async def news(self) -> list[Write]:
        """Mail for the parent, if variables that it follows have changed."""
        state = self._desk.run.state
        parent, key = state.origin.parent, TOLD + state.run
        if parent is None or not parent.live_variables or state.vars is self._seen:
            return []
        self._seen = state.vars
        values = {name: state.vars[name] for name in parent.live_variables if name in state.vars}
        if not values:
            return []
        if self._told is None:
            # A new coordinator must not send old values again: the parent may have newer ones by now.
            stored = await patiently(lambda: self._desk.storage.store.get(key))
            self._told = b"" if stored is None else stored.value
        payload = msgspec.json.encode(values)
        if (mark := state.digest("told", digest(payload).hex())) == self._told:
            return []
        self._told = mark
        name = f"{state.run}-1-{os.urandom(4).hex()}"  # Before the ending, should both share a commit.
        return [await self._tell(parent, Kind.VARIABLE, None, {}, payload, name), Put(key, mark)]

    async def farewell(self, seal: Record, seal_hash: bytes) -> list[Write]:
        """Mail that tells the parent of the ending, for the commit of the seal."""
        state = self._desk.run.state
        if (parent := state.origin.parent) is None:
            return []
        detail = {"seal": seal_hash}
        ended = await self._tell(
            parent, Kind.CHILD_ENDED, seal.outcome, detail, seal.payload, f"{state.run}-2"
        )
        if not parent.live_variables:
            return [ended]
        return [*(await self.news())[:1], ended, Delete(TOLD + state.run)]

    async def _tell(
        self,
        parent: Parent,
        kind: Kind,
        outcome: str | None,
        detail: dict[str, bytes],
        payload: bytes | None,
        name: str,
    ) -> Write:
        desk = self._desk
        told = {"run": desk.summary.id, **detail}
        record = Record(
            kind, desk.now(), parent.path, parent.attempt, outcome, None, told, payload, os.urandom(SALT_SIZE)
        )
        return await patiently(lambda: mail.letter(desk.storage, parent.run, record, name))
