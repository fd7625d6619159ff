"""Erasing one customer: finding all that is theirs, and saying what could not be reached."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from cellmesh.cell.client.erasure import Erase, Erased
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.service.calls import Call, handles
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.ledger.admin_log import NO_EFFECTS, Effects
from cellmesh.coordinator.lifecycle import counterparts, erasure, retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import Policy
from cellmesh.coordinator.lifecycle.tracing import Copies, Trace
from cellmesh.coordinator.runs import inboxes, keys, summaries, unrecovered
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.dsl.values import encode
from cellmesh.journal import entries, private_details
from cellmesh.journal.admin import Act
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Envelope
from cellmesh.journal.records import Kind
from cellmesh.journal.redaction import MIN_COPY_LENGTH, Choice, Selection, select
from cellmesh.journal.store.contract import Item, StoreError, Unavailable, scan

RUNS_AT_ONCE = 8
NOT_SEARCHED = (
    "This covers only what the {by} leads to. Other runs were not searched, so a batch that read the "
    "customer's data and started no run for them still has it. Use `cellmesh redact RUN --text TEXT` there."
)


@handles
async def erase(call: Call, request: Erase) -> Erased:
    await call.storage.require_all_runs()
    policy, _ = await retention_policy.stored(call.storage)
    erasing = partial(_Erasure, call, request, policy, Families(call.storage.store))
    if request.correlation is not None and request.label is None:
        return await erasing(By.CORRELATION, request.correlation).perform()
    if request.label is not None and request.correlation is None:
        return await erasing(By.LABEL, request.label).perform()
    raise Invalid("give either `correlation` or `label`", "correlation")


@dataclass(slots=True)
class _Erasure:
    """A run's index entry is how a repeat finds it. So they stay while they lead to anything that is left."""

    call: Call
    request: Erase
    policy: Policy
    families: Families
    by: By
    customer: str
    reached: set[str] = field(default_factory=set)
    theirs: dict[str, Summary] = field(default_factory=dict)
    """The customer's runs that can be erased now."""
    agents: set[str] = field(default_factory=set)
    """The inboxes that those read."""
    live: dict[str, str] = field(default_factory=dict)
    """Each with the topmost run above it, or itself."""
    failed: dict[str, str] = field(default_factory=dict)
    """By run, the cause."""
    gaps: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    copies: set[str] = field(default_factory=set)

    async def perform(self) -> Erased:
        storage, dry_run = self.call.storage, self.request.dry_run
        await self._find(listed := await self._indexed())
        messages, doomed = 0, await self._messages()
        if self.theirs or doomed:
            unlists = not self.failed and listed.issuperset(self.live.values())
            await self._record(self.theirs, {"messages": len(doomed)}, doomed, Effects(unlists=unlists))
        # Before the payloads, which name the inboxes, and before the takers of messages are sought.
        for message in doomed:
            messages += dry_run or await erasure.drop_message(storage, message)
        await self._trace_copies()
        if not dry_run:
            await erasure.forget_messages(storage, self.theirs)
            await erasure.drop_waiters(storage, self.theirs)
            await self._each(self.theirs, self._erase_run)
            self.gaps.update(f"the run {run} began meanwhile" for run in await self._indexed() - self.reached)
            for some in (self.theirs.keys() - listed, self.theirs.keys() & listed):
                if not self.failed and listed.issuperset(self.live.values()):
                    await self._each(some, partial(erasure.unlist, storage))
            if not await storage.store.forget_history():
                self.notes.add(erasure.HISTORY_STAYS)
        left = sorted({*self.failed.values(), *self.gaps})
        return Erased(
            complete=not (self.live or left),
            dry_run=dry_run,
            runs=sorted(self.theirs.keys() - self.failed),
            copies=sorted(self.copies - self.failed.keys()),
            messages=messages,
            live=sorted(self.live),
            left=left,
            notes=[*sorted(self.notes), NOT_SEARCHED.format(by="label" if self.by is By.LABEL else "key")],
        )

    async def _record(
        self,
        runs: Iterable[str],
        more: dict[str, object],
        messages: Iterable[Item] = (),
        whole: Effects = NO_EFFECTS,
    ) -> None:
        """Before anything goes, since that takes many commits. It names the runs, and never the customer."""
        parts = admin_log.in_parts(runs, more, messages, whole)
        for detail, effects in () if self.request.dry_run else parts:
            await self.call.storage.store.commit(
                self.call.record(Act.ERASE, f"by {self.by.name.lower()}", detail, effects=effects)
            )

    async def _indexed(self) -> set[str]:
        keyring, tenant = self.call.storage.keyring, self.call.tenant
        indexes = (
            summaries.keyed_index(keyring, level, tenant, self.by, self.customer) for level in keyring.held
        )
        return {run for index in indexes async for run in self._listed(index)}

    async def _find(self, listed: set[str]) -> None:
        call, keyring, seen = self.call, self.call.storage.keyring, set[str]()
        self.reached.update(listed)
        while new := self.reached - seen:
            seen |= new
            await self._each(new, self._follow)
        if len(keyring.held) < len(keyring.names):
            if (await call.storage.store.range(unrecovered.NOTES, limit=1)).items:
                self.gaps.add("higher runs are yet to come back after a restore: start a cleared cell")
            async for run in self._listed(summaries.index(call.tenant, By.TENANT, call.tenant)):
                found = await summaries.read(call.storage.store, run)
                if found and found[0].indexes and run not in seen and not keyring.holds(found[0].level):
                    self.gaps.add(
                        f"runs at the level {found[0].level!r} may be theirs too, and this key cannot "
                        "read their labels: use a cell or a home that is cleared for every level"
                    )
                    break

    async def _listed(self, index: str) -> AsyncIterator[str]:
        async for item in scan(self.call.storage.store, index):
            yield summaries.backwards(item.key.rpartition("/")[2])

    async def _follow(self, run: str) -> None:
        """To its children and reruns."""
        if (summary := await self._open(run)) is None:
            return
        related = await self._reruns(run)
        async for body, detail in self._entries(run, Kind.CHILD, Kind.WAITING):
            if body.kind is Kind.WAITING:
                if "agent" in detail and summary.status.final:
                    self.agents.add(detail["agent"])
            elif "remote" in detail:
                self.notes.add(
                    f"The run {run} started a child on the remote {detail['remote']!r}: erase it there too."
                )
            else:
                related.append(detail["run"])
        self.reached.update(related)
        if summary.status.final:
            self.theirs[run] = summary
            if summary.format == 1:
                self.notes.add(
                    "Some of the runs began under format 1, whose signed entries keep their label, "
                    "correlation key and inbox names. Those go only when retention deletes the runs."
                )

    async def _open(self, run: str) -> Summary | None:
        """None if it is gone, or not for this call to read. A live run is noted."""
        if (found := await summaries.read(self.call.storage.store, run)) is None:
            return None
        if not self.call.owns(summary := found[0]):
            self.failed[run] = "some runs are another caller's: erase as that caller, or on the store itself"
        elif reason := self.call.withheld(summary):
            self.failed[run] = reason
        elif hold := await self.policy.hold_on(self.call.storage.store, summary):
            self.failed[run] = retention_policy.held(run, hold)
        else:
            if not summary.status.final:
                self.live[run] = summary.root or run
            return summary
        return None

    async def _reruns(self, run: str) -> list[str]:
        """The later runs of its family, also beyond those that retention has deleted."""
        if not (listed := await self._under(keys.reruns(run))):
            return []
        return listed + [each.id for each in await self.families.relatives(run) if each.id > run]

    async def _under(self, prefix: str) -> list[str]:
        return [item.key.rpartition("/")[2] async for item in scan(self.call.storage.store, prefix)]

    async def _entries(self, run: str, *kinds: Kind) -> AsyncIterator[tuple[entries.Body, dict[str, str]]]:
        """With as much of each one's detail as is not erased yet."""
        async for piece in self.call.storage.pieces(run):
            for body, salted in piece.bodies():
                if body.kind in kinds:
                    yield body, private_details.split(body.kind, body.detail, salted or b"")[0] or {}

    async def _messages(self) -> list[Item]:
        """Those that their runs sent, and those that name the customer in an inbox that their runs read."""
        call, storage = self.call, self.call.storage
        found = {item.key: item async for item in erasure.sent_by(storage, self.theirs)}
        named, telling = {self.customer, *self.request.inboxes}, len(self.customer) >= MIN_COPY_LENGTH
        for agent in named | self.agents:
            own, kept = agent in named or (telling and self._is_word_of(agent)), 0
            async for item in scan(storage.store, keys.inbox(keys.box(storage.keyring, call.tenant, agent))):
                level = storage.keyring.names[Envelope.decode(item.value, item.key).rank]
                if not storage.keyring.holds(level):
                    self.gaps.add(
                        f"the inbox {agent!r} has messages at the level {level!r}, above this key's"
                    )
                elif own or (telling and await self._names_them(item)):
                    found[item.key] = item
                else:
                    kept += item.key not in found
            if kept:
                self.notes.add(
                    f"The inbox {agent!r} keeps messages that do not name the customer: {kept:,}. If it is "
                    "theirs alone, erase again and name it with --inbox (`inboxes` in a request)."
                )
        return list(found.values())

    def _is_word_of(self, text: str) -> bool:
        return re.search(rf"(?<![^\W_]){re.escape(self.customer)}(?![^\W_])", text) is not None

    async def _names_them(self, item: Item) -> bool:
        message = await inboxes.read(self.call.storage, item)
        return message is not None and encode(self.customer) in bytes(message.body)

    async def _trace_copies(self) -> None:
        """In the other runs that started one of theirs, or took a message from one."""
        storage, sources = self.call.storage, defaultdict[str, dict[str, Summary]](dict)
        for run, summary in self.theirs.items():
            for holder in await erasure.untraced_holders(storage, summary) - self.reached:
                sources[holder][run] = summary
        traces, found, changing = dict[str, Trace](), dict[str, Copies](), set(self.reached)

        async def locate(holder: str) -> None:
            trace = Trace(storage, self.by, self.reached, holder, sources[holder])
            if await trace.locate(self.families, self._is_erasable):
                traces[holder] = trace
            changing.update([holder], trace.runs)

        async def choose(holder: str) -> None:
            found[holder] = await traces[holder].copies(changing)

        async def erase_copies(holder: str) -> None:
            await self._erase_copies(traces[holder], found[holder])

        # All are chosen before any goes, since one holder's copies can be what another's are traced from.
        await self._each(sources, locate)
        unsure = {run for trace in traces.values() for run in trace.unsure} - changing
        self.gaps.update(map(counterparts.UNSURE.format, unsure))
        await self._each(traces, choose)
        for holder in sorted(found):
            await self._each([holder], erase_copies)

    async def _is_erasable(self, run: str) -> bool:
        """If not, the answer says why. One that is gone is in nobody's way."""
        await self._open(run)
        return run not in self.live and run not in self.failed

    async def _erase_copies(self, trace: Trace, found: Copies) -> None:
        storage, selection = self.call.storage, found.selection
        self.copies.update(selection.entries)
        if self.request.dry_run:
            return
        unlisted = await trace.unlisted(found, self._is_word_of)
        if selection.entries or unlisted:
            await self._record(selection.entries, {"copies": True}, whole=Effects(unlisted=unlisted))
        await found.drop_labels(storage, unlisted)
        await erasure.redact(storage, selection, found.attached)
        if rerun := await trace.missed_rerun():
            self.failed[rerun] = f"the rerun {rerun} began meanwhile"
            return
        noted = {
            run: await erasure.note_traced_entries(storage, run, seqs) for run, seqs in found.traced.items()
        }
        if noted:  # Only now is it true, so the first record cannot say so.
            await self._record((), {"copies": True, "traced": True}, whole=Effects(traced=noted))
        for run in trace.sources:
            await erasure.note_traced(storage, run, trace.holder)

    async def _erase_run(self, run: str) -> None:
        selection = await self._select([run], Choice(everything=True))
        await erasure.drop_labels(self.call.storage, run)
        await erasure.redact(self.call.storage, selection)
        await erasure.drop_records(self.call.storage, self.theirs[run])

    async def _select(self, runs: list[str], choice: Choice) -> Selection:
        return await select(partial(self.call.storage.pieces_of, runs), choice)

    async def _each(self, runs: Iterable[str], work: Callable[[str], Awaitable[None]]) -> None:
        """A damaged run does not keep the others from being erased. A store that is away does."""
        pending = iter(sorted(runs))

        async def work_through() -> None:
            for run in pending:
                try:
                    await work(run)
                except Unavailable:
                    raise
                except (StoreError, Malformed) as error:
                    self.failed[run] = f"the run {run}: {error}"

        for outcome in await asyncio.gather(
            *(work_through() for _ in range(RUNS_AT_ONCE)), return_exceptions=True
        ):
            if outcome is not None:
                raise outcome
