"""Starting children on other meshes, and keeping each one's link in step with the journal."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core.remote import Abroad, Parting
from cellmesh.coordinator.driver import links, trace_ids
from cellmesh.coordinator.driver.desk import Desk
from cellmesh.coordinator.driver.links import MAX_HOPS, Launch, Link, Refusal, Silent, Standing, Want
from cellmesh.coordinator.driver.ports import Tenure
from cellmesh.coordinator.driver.storage import patiently
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import Modified, Write


class RemoteChildren:
    """All of it is safe to repeat, so each coordinator of the parent does it."""

    def __init__(self, desk: Desk, tenure: Tenure) -> None:
        self._desk, self._remotes = desk, tenure.remotes
        self._wants: dict[Abroad, Want] = {}
        """For each step that has an errand, what the durable journal asks for."""

    def notice(self, step: Abroad) -> None:
        self._desk.durably(partial(self._want, step))

    def _want(self, step: Abroad) -> None:
        if step.incident is not None:
            want = Want.HOLD
        elif not self._desk.run.state.is_open(step):
            return
        elif step.stopping:
            want = Want.CANCEL
        else:
            want = Want.START if step.remote_run is None else Want.FOLLOW
        if step not in self._wants:
            self._desk.spawn(self._see_to(step))
        self._wants[step] = want

    async def _see_to(self, step: Abroad) -> None:
        want = None
        while want is not self._wants[step]:
            want = self._wants[step]
            link = await patiently(partial(self._linked, step, want))
            if link is not None and want is Want.START:
                await self._start(step, link)
        del self._wants[step]

    async def _linked(self, step: Abroad, want: Want) -> Link | None:
        """The link is stored before the first call, so a repeat goes to the same remote."""
        desk = self._desk
        while True:
            found = await links.read(desk.storage.store, step.run)
            old, revision = found or (self._new(step), 0)
            link = replace(old, remote_run=step.remote_run or old.remote_run)
            if found is None and step.remote is None:
                try:
                    link = replace(link, remote=await self._choose(link, want))
                except Refusal as refusal:
                    self._tell(link.parted(desk.now(), Parting.UNSTARTED, str(refusal)))
                    return None
            if link.want is not want:
                link = links.wanting(link, want, desk.now())
            if found is not None and link == old:
                return link
            if await desk.appender.commit(links.keep(link), Modified(links.key(link.id), revision)):
                return link
            await desk.appender.check()

    async def _choose(self, link: Link, want: Want) -> str:
        if want is not Want.START:
            raise Refusal("it was stopped before the remote was called")
        if self._desk.summary.hops >= MAX_HOPS:
            raise Refusal(f"its parents have crossed {MAX_HOPS} meshes: do the workflows start each other?")
        return await self._remotes.choose(link.tenant, link.remote)

    def _new(self, step: Abroad) -> Link:
        desk, detail = self._desk, step.child.detail
        return Link(
            format=1,
            id=step.run,
            parent=desk.summary.id,
            path=step.path,
            attempt=step.attempt,
            tenant=desk.summary.tenant,
            remote=step.remote or detail["remote"],
            workflow=detail["workflow"],
            key=step.key,
            want=Want.START,
            since=desk.now(),
            variables=tuple(detail.get("live_variables", ())),
            sequence=step.heard,
        )

    async def _start(self, step: Abroad, link: Link) -> None:
        desk, detail, silences = self._desk, step.child.detail, 0
        launch = Launch(
            input=step.child.input,
            need=desk.plan.needs.step(step.node, None),
            label=detail.get("label"),
            correlation=detail.get("correlation"),
            initiator=detail.get("initiator"),
            rerun_by=tuple(detail.get("rerun_by", ())),
            notify_status=detail.get("child_status", "ignore") != "ignore",
            hops=desk.summary.hops + 1,
            traceparent=trace_ids.traceparent(desk.summary, step.path, step.attempt),
        )
        while self._wants[step] is Want.START:
            try:
                self._started(link, await patiently(partial(self._remotes.start, link, launch)))
                return
            except Refusal as refusal:
                # An earlier call, whose answer was lost, may have made the child all the same.
                orphan = links.keep(links.wanting(link, Want.ORPHAN, desk.now()))
                self._tell(link.parted(desk.now(), Parting.UNSTARTED, str(refusal)), orphan)
                return
            except Silent as silence:
                silences += 1
                if silences >= self._remotes.silences:
                    self._tell(link.silent(desk.now(), str(silence)))
                    return
            await asyncio.sleep(self._remotes.poll_seconds)

    def _started(self, link: Link, standing: Standing) -> None:
        now = self._desk.now()
        link, variables = link.hearing(now, standing)
        if standing.seal is None:
            self._tell(link.attached(now))
            return
        for record in variables:
            self._tell(record)
        self._tell(link.ended(now, standing), links.drop(link))

    def _tell(self, record: Record, writes: Sequence[Write] = ()) -> None:
        self._desk.soon(partial(self._desk.apply, record, writes))
