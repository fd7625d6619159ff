"""Sending to agents' inboxes: durable, in order, each message taken once. `subscriptions` takes them.

A sender stores its message and then looks for waiters. A waiter signs up and then looks for messages.
So whichever comes second finds the other.
"""

import os
from functools import lru_cache

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import clock, keys, mail, queue_limit
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.ports import Transient
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.store.contract import Created, Put, scan

CALLS_PER_COMMIT = 50


class Reused(Exception):
    """A message id that was used before, for another body."""


class InboxFull(Transient):
    """The inbox takes no more until some of its messages are taken."""


class Message(Struct, frozen=True, omit_defaults=True):
    id: str
    time: int
    body: msgspec.Raw = msgspec.Raw(b"null")
    blob: str | None = None
    """Where the body is instead, if it is large."""
    cause: dict[str, str] = {}
    """Who sent it: a caller, or a run and step."""


class Sent(Struct, frozen=True, omit_defaults=True):
    time: int
    body: str
    blob: str | None = None
    """For retention, in case whoever took the message died before deleting it."""
    run: str | None = None
    """The run that sent it, which may send it again for as long as it lives."""


class Waiter(Struct, frozen=True, omit_defaults=True):
    """Enough of a `match` for a sender to tell, without waking the run, that a message is not for it."""

    run: str
    match: str | None = None
    names: dict[str, Json] = {}


async def send(
    storage: Storage, tenant: str, agent: str, message_id: str, body: Json, cause: dict[str, str]
) -> bool:
    """False if the message was sent before. Safe to repeat."""
    store, box = storage.store, keys.box(tenant, agent)
    name, data = keys.tag(box, message_id), encode(body)
    fingerprint = keys.tag(name, msgspec.json.encode(body, order="sorted"))
    # The revision orders the inbox: it is higher than that of every send acknowledged before this one began.
    before = await store.range(keys.SENT + name, limit=1)
    runs = await _wanting(storage, box, body)
    fresh = False
    if not before.items:
        if await queue_limit.is_full(store, keys.inbox(box), name):
            raise InboxFull(
                f"the inbox of {agent!r} holds {queue_limit.MAX_WAITING:,} messages, which is the limit: "
                "send again once runs have taken some",
                retry_after=queue_limit.MARK_SECONDS,
            )
        message = Message(message_id, clock.now(), msgspec.Raw(data), cause=cause)
        if len(data) > SPILL_SIZE:
            blob = f"messages/{name}-{os.urandom(8).hex()}"
            await storage.blobs.put(blob, data)
            message = Message(message_id, clock.now(), blob=blob, cause=cause)
        writes = [
            Put(f"{keys.inbox(box)}{before.revision:020d}-{name}", msgspec.json.encode(message)),
            Put(
                keys.SENT + name,
                msgspec.json.encode(Sent(message.time, fingerprint, message.blob, cause.get("run"))),
            ),
            # In the same commit, so that they hear of it even if this sender dies right afterwards.
            *map(mail.call, runs[:CALLS_PER_COMMIT]),
        ]
        fresh = await store.commit(writes, [Created(keys.SENT + name, 0)]) is not None
        if not fresh and message.blob is not None:
            await storage.blobs.delete(message.blob)
    if fresh:
        del runs[:CALLS_PER_COMMIT]
    elif (earlier := await store.get(keys.SENT + name)) and msgspec.json.decode(
        earlier.value, type=Sent
    ).body != fingerprint:
        raise Reused(
            f"the message id {message_id!r} was already used for another message to {agent!r}: use a new id"
        )
    runs += await _wanting(storage, box, body, since=before.revision)
    for first in range(0, len(runs), CALLS_PER_COMMIT):
        await store.commit([mail.call(run) for run in runs[first : first + CALLS_PER_COMMIT]])
    return fresh


async def _wanting(storage: Storage, box: str, body: Json, since: int = 0) -> list[str]:
    """The runs that may take this message, of those that signed up after a revision."""
    items = [item async for item in scan(storage.store, keys.waiters(box)) if item.modified > since]
    waiters = (msgspec.json.decode(item.value, type=Waiter) for item in items)
    return list({waiter.run: None for waiter in waiters if _may_want(waiter, body)})


_parsed = lru_cache(256)(Expression)


def _may_want(waiter: Waiter, body: Json) -> bool:
    try:
        return waiter.match is None or _parsed(waiter.match).test({**waiter.names, "message": body})
    except ExpressionError:
        return True
