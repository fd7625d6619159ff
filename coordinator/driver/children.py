"""Both ends of the link between a parent run and its children."""

import os
from collections.abc import Awaitable, Callable
from functools import partial

from cellmesh.coordinator.core.origin import Origin, Parent
from cellmesh.coordinator.core.waits import Launched
from cellmesh.coordinator.driver import mail, starts
from cellmesh.coordinator.driver.desk import Desk
from cellmesh.coordinator.driver.starts import NewRun
from cellmesh.coordinator.driver.storage import patiently
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json, encode
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Write


class Children:
    def __init__(self, desk: Desk, begin: Callable[[NewRun], Awaitable[bool]]) -> None:
        self._desk, self._begin = desk, begin
        self._told: dict[str, Json] = {}

    def notice(self, launched: Launched) -> None:
        """Starting and cancelling are both safe to repeat, so each coordinator of the parent does them."""
        desk = self._desk
        if desk.run.state.is_open(launched) and (workflow := launched.child.workflow) is not None:
            desk.durably(lambda: desk.spawn(patiently(partial(self._see_to, launched, workflow))))

    async def _see_to(self, launched: Launched, workflow: Workflow) -> None:
        storage, new = self._desk.storage, self._new(launched, workflow)
        if not launched.stopping:
            await self._begin(new)
            return
        # A child that is not yet made is made with its cancel, so a late start finds it taken.
        cancel = Record(Kind.CANCEL, self._desk.now())
        if not await starts.submit(storage, new, cancel):
            await storage.store.commit([await mail.letter(storage, launched.run, cancel)])

    def _new(self, launched: Launched, workflow: Workflow) -> NewRun:
        desk, detail = self._desk, launched.child.detail
        ours = desk.run.state.origin
        origin = Origin(
            workflow=workflow.name,
            digest=workflow.digest,
            tenant=ours.tenant,
            caller=ours.caller,
            initiator=detail.get("initiator"),
            published=ours.published,
            parent=Parent(
                desk.summary.id, launched.path, launched.attempt, tuple(detail.get("live_variables", ()))
            ),
            inherited=desk.plan.needs.for_child(launched.node),
            label=detail.get("label"),
            correlation=detail.get("correlation"),
        )
        plan = desk.storage.plans.of(origin, workflow)
        root = desk.summary.root or desk.summary.id
        return starts.prepare(launched.run, plan, origin, launched.child.input, desk.now(), root=root)

    async def news(self) -> list[Write]:
        """Mail for the parent, if variables that it follows have changed."""
        state = self._desk.run.state
        parent = state.origin.parent
        followed = () if parent is None else parent.live_variables
        values = {name: state.vars[name] for name in followed if name in state.vars}
        if parent is None or values == self._told:
            return []
        self._told = values
        name = f"{state.run}-1-{os.urandom(4).hex()}"  # Before the ending, should both share a commit.
        return [await self._tell(parent, Kind.VARIABLE, None, {}, encode(values), name)]

    async def farewell(self, seal: Record, seal_hash: bytes) -> list[Write]:
        """Mail that tells the parent of the ending, for the commit of the seal."""
        state = self._desk.run.state
        if (parent := state.origin.parent) is None:
            return []
        detail = {"seal": seal_hash}
        ended = await self._tell(
            parent, Kind.CHILD_ENDED, seal.outcome, detail, seal.payload, f"{state.run}-2"
        )
        return [*await self.news(), ended]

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
