"""The receiving end of `inboxes`: a run signs up as a waiter, looks for messages and claims each one."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import cast

import msgspec

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.requests import Timer, WaitRequest
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.runs import envelopes, inboxes, keys, owners
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.coordinator.runs.inboxes import Message, Waiter
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.machine import Names, Subscription
from cellmesh.journal.encryption import Envelope
from cellmesh.journal.records import Kind, Record, path_text
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    Item,
    Modified,
    Put,
    StoreError,
    Write,
    scan,
)

MAX_FILTER_BYTES = 8 * 1024
FIRST_PAUSE = 0.002
LONGEST_PAUSE = 0.1

log = logging.getLogger("cellmesh")


def _filter(subscription: Subscription) -> bytes | None:
    """A `match` that reads too much to be stored is left out, and every message wakes its run."""
    if (match := subscription.match) is None:
        return None
    data = msgspec.json.encode(Waiter(match.source, _read_by(match, subscription.names)))
    return data if len(data) <= MAX_FILTER_BYTES else None


def _read_by(match: Expression, names: Names) -> dict[str, Json]:
    """`input.order` needs one key, however large the rest. `now` is not JSON, and is left out."""
    reads: dict[str, set[str | None]] = {}
    for read in match.reads:
        if read.name in names and read.name != "now":
            reads.setdefault(read.name, set()).add(read.key)
    return {name: _part(names[name], wanted) for name, wanted in reads.items()}


def _part(whole: object, wanted: set[str | None]) -> Json:
    if isinstance(whole, dict) and None not in wanted:
        return {key: value for key, value in whole.items() if key in wanted}
    return cast(Json, whole)


def _claim_key(item: Item) -> str:
    return owners.CLAIMS + item.key


def _is_late(waiting: WaitRequest, time: int) -> bool:
    return (deadline := waiting.deadline) is not None and time >= deadline


class Subscriptions:
    """The steps of one run that wait for a message."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._open: dict[int, tuple[WaitRequest, Subscription]] = {}
        self._ranks: dict[int, int] = {}
        """Of each step's level. Its output has that level, so it takes no message of a higher one."""
        self._passing_over: set[int] = set()
        self._had_last_look: set[int] = set()
        self._looking = False
        self._again = False
        self._claiming: asyncio.Future[int | None] | None = None
        """The commit of a claim, until the run has accepted its message."""

    def see_to(self, waiting: WaitRequest) -> None:
        context = self._context
        if (subscription := waiting.subscription) is not None:
            self._open[waiting.id] = waiting, subscription
            level = context.plan.inbox_level(context.run.node_of(waiting))
            self._ranks[waiting.id] = context.storage.keyring.rank(level)
            key, data = self._key(waiting, subscription), _filter(subscription)
            value = context.storage.keyring.encrypt(context.summary.level, key, data) if data else b""
            context.appender.also([Put(key, value)])
            context.agenda.durably(self.look)

    def forget(self, id: int) -> None:
        if (found := self._open.pop(id, None)) is not None:
            del self._ranks[id]
            self._passing_over.discard(id)
            self._context.appender.also([Delete(self._key(*found))])

    def look(self) -> None:
        """A new run first looks once it is durable. Until then it has no fence, and no claim would hold."""
        self._again = True
        if self._open and not self._looking and self._context.appender.fence:
            self._looking = True
            self._context.agenda.spawn(self._look())

    def holds_back(self, timer: Timer) -> bool:
        """Whether a timeout that is due must wait for a last look: a message sent in time goes first."""
        if timer.kind is not TimerKind.TIMEOUT or timer.deadline > self._context.now():
            return False
        waiting = self._context.run.request_at(timer.path)
        if waiting is None or waiting.id not in self._open or waiting.id in self._had_last_look:
            return False
        self.look()
        return True

    def _key(self, waiting: WaitRequest, subscription: Subscription) -> str:
        return f"{keys.waiters(self._box(subscription))}{self._context.run.id}/{keys.tag(waiting.path)}"

    def _box(self, subscription: Subscription) -> str:
        return keys.box(self._context.storage.keyring, self._context.summary.tenant, subscription.agent)

    async def _look(self) -> None:
        while self._again:
            self._again = False
            overdue = {
                id for id, (waiting, _) in self._open.items() if _is_late(waiting, self._context.now())
            }
            for box in {self._box(subscription) for _, subscription in self._open.values()}:
                await retrying(partial(self._search, box))
            self._had_last_look = overdue
        self._looking = False

    async def _search(self, box: str) -> None:
        context = self._context
        waits = [waiting for waiting, subscription in self._open.values() if self._box(subscription) == box]
        async for item in scan(context.storage.store, keys.inbox(box)):
            waits = [waiting for waiting in waits if waiting.id in self._open]
            if not waits:
                return
            rank = Envelope.decode(item.value, item.key).rank
            cleared = [waiting for waiting in waits if self._is_cleared(waiting, rank)]
            if not cleared or (message := await inboxes.read(context.storage, item)) is None:
                continue
            body = decode(payload := bytes(message.body))
            for waiting in cleared:
                if not _is_late(waiting, message.time) and (fits := self._fits(waiting, body)) is not False:
                    detail = {"id": message.id, **message.cause}
                    record = Record(
                        Kind.MESSAGE, 0, waiting.path, waiting.attempt, None, None, detail, payload
                    )
                    if await self._take(item, message, waiting, record, keep=fits is None):
                        break

    def _is_cleared(self, waiting: WaitRequest, rank: int) -> bool:
        if rank <= self._ranks[waiting.id]:
            return True
        if waiting.id not in self._passing_over:
            self._passing_over.add(waiting.id)
            log.warning(
                "run %s: %r passes over a message above its level, which stays in the inbox: to take such "
                "messages, give the node a higher `placement.clearance`",
                self._context.run.id,
                path_text(waiting.path),
            )
        return False

    def _fits(self, waiting: WaitRequest, body: Json) -> bool | None:
        """None if `match` fails on the message, which ends the wait as an error and leaves the message."""
        try:
            return waiting.id in self._open and self._open[waiting.id][1].wants(body)
        except ExpressionError:
            return None

    async def _take(
        self, item: Item, message: Message, waiting: WaitRequest, record: Record, keep: bool
    ) -> bool:
        """True once the message is gone. Other runs may want it too, so it is claimed first."""
        self._claiming = None
        try:
            if not keep and not await retrying(partial(self._claim, item)):
                return True
            if sender := message.cause.get("run"):
                await retrying(partial(self._note_taker, sender))
            if await self._offer(item, message, waiting, record, keep):
                return True
            await retrying(partial(self._release, item))
            return False
        except asyncio.CancelledError:
            with suppress(StoreError):
                await retrying(partial(self._release, item))
            raise

    async def _note_taker(self, sender: str) -> None:
        """Before the journal has its copy. The key goes with its sender, so a deleted one gets none."""
        store, taker = self._context.storage.store, keys.takers(sender) + self._context.run.id
        while (summary := await store.get(keys.summary(sender))) is not None:
            if await store.commit([Put(taker, b"")], [Created(summary.key, summary.created)]) is not None:
                return

    async def _offer(
        self, item: Item, message: Message, waiting: WaitRequest, record: Record, keep: bool
    ) -> bool:
        context = self._context
        applied: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        def apply() -> None:
            writes: list[Write] = [] if keep else [Delete(item.key), Delete(_claim_key(item))]
            now = context.now()
            time = message.time if _is_late(waiting, now) else now
            accepted = context.apply(msgspec.structs.replace(record, time=time), writes)
            if accepted:
                self._claiming = None
            context.agenda.durably(applied.set_result, accepted)

        context.agenda.soon(apply)
        try:
            return await asyncio.shield(applied) and not keep
        finally:
            # Also when the same commit sealed the run, which cancels this task. The journal has its own copy.
            blob = envelopes.blob_of(item.key, item.value)
            if applied.done() and applied.result() and not keep and blob is not None:
                with suppress(StoreError):
                    await context.storage.blobs.delete(blob)

    async def _claim(self, item: Item) -> bool:
        """False if the message is gone.

        A claim names a run and its fence, and holds for as long as appends under that fence do. Another's
        soon ends, with the message or without it, so it is waited out: passing it by would break the order.
        """
        store, claim = self._context.storage.store, _claim_key(item)
        mine, pauses = Put(claim, self._claimant()), backoff(FIRST_PAUSE, LONGEST_PAUSE)
        while (now := await store.get(item.key)) is not None and now.created == item.created:
            held = await store.get(claim)
            if held is not None and held.value == mine.value:
                return True
            if held is not None and await owners.is_in_force(store, held):
                await asyncio.sleep(next(pauses))
                continue
            unchanged: list[Condition] = [
                Modified(item.key, now.modified),
                Modified(claim, 0 if held is None else held.modified),
            ]
            self._claiming = asyncio.ensure_future(store.commit([mine], unchanged))
            if await asyncio.shield(self._claiming) is not None:
                return True
        return False

    async def _release(self, item: Item) -> None:
        """The wait has ended or the run has moved. Safe to repeat, since it deletes no claim but its own."""
        if self._claiming is None:
            return
        store, claim = self._context.storage.store, _claim_key(item)
        await asyncio.gather(self._claiming, return_exceptions=True)
        # A try that failed may yet land. Writing the message again rules that out.
        await store.commit([Put(item.key, item.value)], [Created(item.key, item.created)])
        if (held := await store.get(claim)) is not None and held.value == self._claimant():
            await store.commit([Delete(claim)], [Modified(claim, held.modified)])

    def _claimant(self) -> bytes:
        return owners.claimant(self._context.summary.id, self._context.appender.fence)
