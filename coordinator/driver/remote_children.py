"""Starting children on other meshes, and keeping each one's link in step with the journal."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core.remote_children import Parting
from cellmesh.coordinator.core.requests import RemoteChildRequest
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.runs import keys, remote_links, trace_ids
from cellmesh.coordinator.runs.remote_links import (
    MAX_HOPS,
    Launch,
    Link,
    Refusal,
    Remotes,
    Silent,
    Standing,
    Want,
)
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.executors.details import ChildStatus
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import Modified, Write


class RemoteChildren:
    """All of it is safe to repeat, so each coordinator of the parent does it."""

    def __init__(self, context: RunContext, remotes: Remotes) -> None:
        self._context, self._remotes = context, remotes
        self._wants: dict[int, tuple[Want, RemoteChildRequest]] = {}
        """For each request that has a task, what the durable journal asks for."""
        self._uncalled: set[str] = set()
        """The links that this coordinator made, until it first calls for them."""

    def see_to(self, step: RemoteChildRequest) -> None:
        self._context.agenda.durably(self._want, step.id)

    def _want(self, id: int) -> None:
        if not isinstance(step := self._context.run.request(id), RemoteChildRequest):
            return
        if step.held:
            want = Want.HOLD
        elif step.stopping:
            want = Want.CANCEL
        else:
            want = Want.START if step.remote_run is None else Want.FOLLOW
        if id not in self._wants:
            self._context.agenda.spawn(self._follow(id))
        self._wants[id] = want, step

    async def _follow(self, id: int) -> None:
        """The link gets the remote's run even if the want stays: the step declines news that lacks it."""
        done = None
        while True:
            want, step = self._wants[id]
            if done == (want, step.remote_run):
                break
            done = want, step.remote_run
            link = await retrying(partial(self._linked, step, want))
            if link is not None and want is Want.START:
                await self._start(step, link)
        del self._wants[id]

    async def _linked(self, step: RemoteChildRequest, want: Want) -> Link | None:
        """The link is stored before the first call, so a repeat goes to the same remote."""
        context = self._context
        while True:
            found = await remote_links.read(context.storage.store, step.detail.run)
            old, revision = found or (self._new(step), 0)
            link = replace(old, remote_run=step.remote_run or old.remote_run)
            if found is None and step.remote is None:
                # A sweep drops a link in the commit that mails the child's ending, which is then on its way.
                if (await context.storage.store.range(keys.mailbox(link.parent) + link.id, limit=1)).items:
                    return None
                try:
                    link = replace(link, remote=await self._choose(link, want))
                except Refusal as refusal:
                    self._tell(link.parted(context.now(), Parting.UNSTARTED, str(refusal)))
                    return None
            if link.want is not want:
                link = remote_links.wanting(link, want, context.now())
            if found is not None and link == old:
                return link
            if await context.appender.commit(
                remote_links.keep(link), Modified(remote_links.key(link.id), revision)
            ):
                if found is None:
                    self._uncalled.add(link.id)
                return link
            await context.appender.check()

    async def _choose(self, link: Link, want: Want) -> str:
        if want is not Want.START:
            raise Refusal("it was stopped before the remote was called")
        if self._context.summary.hops >= MAX_HOPS:
            raise Refusal(f"its parents have crossed {MAX_HOPS} meshes: do the workflows start each other?")
        return await self._remotes.choose(link.tenant, link.remote)

    def _new(self, step: RemoteChildRequest) -> Link:
        context, detail = self._context, step.detail
        return Link(
            format=1,
            id=step.detail.run,
            parent=context.summary.id,
            path=step.path,
            attempt=step.attempt,
            tenant=context.summary.tenant,
            remote=step.remote or detail.remote or "",
            workflow=detail.workflow or "",
            key=detail.key or "",
            want=Want.START,
            since=context.now(),
            variables=tuple(detail.live_variables),
            sequence=step.heard,
            level=context.summary.level,
        )

    async def _start(self, step: RemoteChildRequest, link: Link) -> None:
        context, detail, silences = self._context, step.detail, 0
        launch = Launch(
            input=step.input,
            need=context.plan.needs.step(step.node, None),
            label=detail.label,
            correlation=detail.correlation,
            initiator=detail.initiator,
            rerun_by=tuple(detail.rerun_by),
            notify_status=detail.child_status is not ChildStatus.IGNORE,
            hops=context.summary.hops + 1,
            traceparent=trace_ids.traceparent(context.summary, step.path, step.attempt),
        )
        while self._wants[step.id][0] is Want.START:
            try:
                self._started(link, await retrying(partial(self._call, link, launch)))
                return
            except Refusal as refusal:
                # Before a restore, this step may have made the child all the same.
                orphan = remote_links.keep(remote_links.wanting(link, Want.ORPHAN, context.now()))
                self._tell(link.parted(context.now(), Parting.UNSTARTED, str(refusal)), orphan)
                return
            except Silent as silence:
                silences += 1
                if silences >= self._remotes.silences:
                    self._tell(link.silent(context.now(), str(silence)))
                    return
            await asyncio.sleep(self._remotes.poll_seconds)

    async def _call(self, link: Link, launch: Launch) -> Standing:
        """Only the first call's refusal shows that there is no child, since an answer may be lost."""
        is_first = link.id in self._uncalled
        self._uncalled.discard(link.id)
        try:
            return await self._remotes.start(link, launch)
        except Refusal as refusal:
            if is_first:
                raise
            raise Silent(f"an earlier call may have started it, but now: {refusal}") from None

    def _started(self, link: Link, standing: Standing) -> None:
        now = self._context.now()
        link, variables = link.hearing(self._context.storage.keyring, now, standing)
        if standing.seal is None:
            self._tell(link.attached(now))
            return
        for record in variables:
            self._tell(record)
        self._tell(link.ended(now, standing), remote_links.drop(link))

    def _tell(self, record: Record, writes: Sequence[Write] = ()) -> None:
        self._context.agenda.soon(self._context.apply, record, writes)
