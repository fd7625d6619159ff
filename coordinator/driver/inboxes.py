"""Agents' inboxes: durable, in order, each message taken once.

A sender stores its message and then looks for waiters. A waiter signs up and then looks for messages.
So whichever comes second finds the other.
"""

import asyncio
from functools import lru_cache, partial

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.waits import Waiting
from cellmesh.coordinator.driver import clock, keys, mail
from cellmesh.coordinator.driver.desk import Desk
from cellmesh.coordinator.driver.storage import Storage, patiently
from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.values import Json, decode, encode
from cellmesh.executors.machine import Subscription
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.encoding import digest
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Created, Delete, Item, Put, scan

SENT = "sent/"
MAX_FILTER_BYTES = 8 * 1024
CALLS_PER_COMMIT = 50
CLAIM_PAUSE = 0.05


class Reused(Exception):
    """A message id that was used before, for another body."""


class Message(Struct, frozen=True, omit_defaults=True):
    id: str
    body: msgspec.Raw = msgspec.Raw(b"null")
    blob: str | None = None
    """Where the body is instead, if it is large."""
    cause: dict[str, str] = {}
    """Who sent it: a caller, or a run and step."""


class Sent(Struct, frozen=True):
    time: int
    body: str


class Waiter(Struct, frozen=True, omit_defaults=True):
    """Enough of a `match` for a sender to tell, without waking the run, that a message is not for it."""

    run: str
    match: str | None = None
    names: dict[str, Json] = {}


async def send(
    storage: Storage, tenant: str, agent: str, message_id: str, body: Json, cause: dict[str, str]
) -> bool:
    """False if the message was sent before. Safe to repeat."""
    store, box = storage.store, keys.tag(tenant, agent)
    name, data = keys.tag(box, message_id), encode(body)
    sent = Sent(clock.now(), keys.tag(name, msgspec.json.encode(body, order="sorted")))
    message = Message(message_id, msgspec.Raw(data), cause=cause)
    if len(data) > SPILL_SIZE:
        message = Message(message_id, blob=f"messages/{name}-{digest(data).hex()}", cause=cause)
        await storage.blobs.put(message.blob or "", data)
    # The revision orders the inbox: it is higher than that of every send acknowledged before this one began.
    revision = (await store.range(SENT + name, limit=1)).revision
    writes = [
        Put(f"inbox/{box}/{revision:020d}-{name}", msgspec.json.encode(message)),
        Put(SENT + name, msgspec.json.encode(sent)),
    ]
    fresh = await store.commit(writes, [Created(SENT + name, 0)]) is not None
    earlier = None if fresh else await store.get(SENT + name)
    if earlier is not None and msgspec.json.decode(earlier.value, type=Sent).body != sent.body:
        raise Reused(f"the message id {message_id!r} was already used for another message to {agent!r}")
    waiters = [msgspec.json.decode(item.value, type=Waiter) async for item in scan(store, f"waiter/{box}/")]
    runs = list({waiter.run: None for waiter in waiters if _may_want(waiter, body)})
    for first in range(0, len(runs), CALLS_PER_COMMIT):
        await store.commit([mail.call(run) for run in runs[first : first + CALLS_PER_COMMIT]])
    return fresh


_parsed = lru_cache(256)(Expression)


def _may_want(waiter: Waiter, body: Json) -> bool:
    try:
        return waiter.match is None or _parsed(waiter.match).test({**waiter.names, "message": body})
    except ExpressionError:
        return True


def _waiter(run: str, subscription: Subscription) -> bytes:
    """A `match` that reads too much to be stored is left out, and every message wakes its run."""
    if (match := subscription.match) is not None:
        read = {each.name for each in match.reads}
        names = {name: value for name, value in subscription.names.items() if name in read - {"now"}}
        data = msgspec.json.encode(Waiter(run, match.source, names))
        if len(data) <= MAX_FILTER_BYTES:
            return data
    return msgspec.json.encode(Waiter(run))


class Inboxes:
    """The waits of one run."""

    def __init__(self, desk: Desk, lease: int) -> None:
        self._desk, self._lease = desk, lease
        self._open: dict[Waiting, Subscription] = {}
        self._looking = False
        self._again = False

    def notice(self, waiting: Waiting) -> None:
        desk, subscription = self._desk, waiting.wait.subscription
        if subscription is None:
            return
        key = f"waiter/{self._box(subscription)}/{desk.summary.id}/{keys.tag(waiting.path)}"
        if desk.run.state.is_open(waiting):
            self._open[waiting] = subscription
            desk.appender.also([Put(key, _waiter(desk.summary.id, subscription))])
            desk.durably(self.look)
        elif self._open.pop(waiting, None) is not None:
            desk.appender.also([Delete(key)])

    def look(self) -> None:
        self._again = True
        if self._open and not self._looking:
            self._looking = True
            self._desk.spawn(self._look())

    def _box(self, subscription: Subscription) -> str:
        return keys.tag(self._desk.summary.tenant, subscription.agent)

    async def _look(self) -> None:
        while self._again:
            self._again = False
            for box in {self._box(subscription) for subscription in self._open.values()}:
                await patiently(partial(self._search, box))
        self._looking = False

    async def _search(self, box: str) -> None:
        desk = self._desk
        waits = [waiting for waiting, subscription in self._open.items() if self._box(subscription) == box]
        async for item in scan(desk.storage.store, f"inbox/{box}/"):
            waits = [waiting for waiting in waits if desk.run.state.is_open(waiting)]
            if not waits:
                return
            message = msgspec.json.decode(item.value, type=Message)
            payload = await desk.storage.blobs.get(message.blob) if message.blob else bytes(message.body)
            body = decode(payload or b"null")
            for waiting in waits:
                if (fits := self._fits(waiting, body)) is not False:
                    detail = {"id": message.id, **message.cause}
                    record = Record(
                        Kind.MESSAGE, 0, waiting.path, waiting.attempt, None, None, detail, payload
                    )
                    if await self._take(item, record, keep=fits is None):
                        break

    def _fits(self, waiting: Waiting, body: Json) -> bool | None:
        """None if `match` fails on the message, which ends the wait as an error and leaves the message."""
        subscription = self._open.get(waiting)
        try:
            return subscription is not None and subscription.wants(body)
        except ExpressionError:
            return None

    async def _take(self, item: Item, record: Record, keep: bool) -> bool:
        """True once the message is gone. Other runs may want it too, so it is claimed first."""
        desk, claim = self._desk, f"claim/{item.key}"
        if not keep and not await self._claim(item, claim):
            return True
        applied: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        def apply() -> None:
            writes = () if keep else (Delete(item.key), Delete(claim))
            accepted = desk.apply(msgspec.structs.replace(record, time=desk.now()), writes)
            if not accepted and not keep:
                desk.appender.also([Delete(claim)])
            desk.durably(partial(applied.set_result, accepted))

        desk.soon(apply)
        return await asyncio.shield(applied) and not keep

    async def _claim(self, item: Item, claim: str) -> bool:
        """Another's claim soon ends, with the message or without it, so it is waited out."""
        store, mine = self._desk.storage.store, self._desk.summary.id.encode()
        conditions = [Created(item.key, item.created), Created(claim, 0)]
        while await store.commit([Put(claim, mine, self._lease)], conditions) is None:
            if await store.get(item.key) is None:
                return False
            if (held := await store.get(claim)) is not None:
                if held.value == mine:
                    return True
                left_behind = [Created(claim, held.created), Created(keys.owner(held.value.decode()), 0)]
                await store.commit([Delete(claim)], left_behind)
            await asyncio.sleep(CLAIM_PAUSE)
        return True
