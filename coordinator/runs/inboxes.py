"""Sending to agents' inboxes: durable, in order, each message taken once. `subscriptions` takes them.

A sender stores its message and then looks for waiters. A waiter signs up and then looks for messages.
So whichever comes second finds the other.
"""

from functools import lru_cache

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import envelopes, keys, mail, queue_limit
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.ports import Transient
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Keyring, Locked
from cellmesh.journal.store.contract import Created, Item, Put, scan

CALLS_PER_COMMIT = 50
FOLDER = "messages"


class Reused(Exception):
    """A message id that was used before, for another body."""


class InboxFull(Transient):
    """The inbox takes no more until some of its messages are taken."""


class Message(Struct, frozen=True, omit_defaults=True):
    """It is stored in an envelope, at the level of its sender."""

    id: str
    time: int
    body: msgspec.Raw
    cause: dict[str, str] = {}
    """Who sent it: a caller, or a run and step."""


class Sent(Struct, frozen=True, omit_defaults=True):
    time: int
    body: str
    """A fingerprint."""
    blob: str | None = None
    """For retention, in case whoever took the message died before deleting it."""
    run: str | None = None
    """The run that sent it, which may send it again for as long as it lives."""


class Waiter(Struct, frozen=True, omit_defaults=True):
    """Enough of a `match` for a sender to tell, without waking the run, that a message is not for it.

    It is stored in an envelope at the run's level. A run with an empty value is woken by every message.
    """

    match: str
    names: dict[str, Json]


async def send(
    storage: Storage,
    tenant: str,
    agent: str,
    message_id: str,
    body: Json,
    cause: dict[str, str],
    level: str | None = None,
) -> bool:
    """False if the message was sent before. Safe to repeat."""
    store, keyring, data = storage.store, storage.keyring, encode(body)
    box, name = keys.box(keyring, tenant, agent), keys.message(keyring, tenant, agent, message_id)
    hashed = keys.tag(
        keys.tag(keys.tag(tenant, agent), message_id), msgspec.json.encode(body, order="sorted")
    )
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
        message = Message(message_id, storage.clock.now(), msgspec.Raw(data), cause=cause)
        key = f"{keys.inbox(box)}{before.revision:020d}-{name}"
        value = await envelopes.write(storage, level, key, msgspec.json.encode(message), FOLDER)
        blob = envelopes.blob_of(key, value)
        sent = Sent(message.time, keyring.fingerprint(hashed, level), blob, cause.get("run"))
        writes = [
            Put(key, value),
            Put(keys.SENT + name, msgspec.json.encode(sent)),
            # In the same commit, so that they hear of it even if this sender dies right afterwards.
            *map(mail.call, runs[:CALLS_PER_COMMIT]),
        ]
        fresh = await store.commit(writes, [Created(keys.SENT + name, 0)]) is not None
        if not fresh and blob is not None:
            await storage.blobs.delete(blob)
    if fresh:
        del runs[:CALLS_PER_COMMIT]
    elif (earlier := await store.get(keys.SENT + name)) and not keyring.may_match(
        msgspec.json.decode(earlier.value, type=Sent).body, hashed
    ):
        raise Reused(
            f"the message id {message_id!r} was already used for another message to {agent!r}: use a new id"
        )
    runs += await _wanting(storage, box, body, since=before.revision)
    for first in range(0, len(runs), CALLS_PER_COMMIT):
        await store.commit([mail.call(run) for run in runs[first : first + CALLS_PER_COMMIT]])
    return fresh


async def read(storage: Storage, item: Item) -> Message | None:
    """None if another run has taken it since it was listed. Raises `Locked` or `Malformed`."""
    if (data := await envelopes.read(storage, item.key, item.value)) is not None:
        return msgspec.json.decode(data, type=Message)
    if await storage.store.get(item.key) is None:
        return None
    blob = envelopes.blob_of(item.key, item.value)
    raise Malformed(f"{blob} is not in the blob store: do all cells and clients share one?")


async def _wanting(storage: Storage, box: str, body: Json, since: int = 0) -> list[str]:
    """The runs that may take this message, of those that signed up after a revision."""
    items = [item async for item in scan(storage.store, keys.waiters(box)) if item.modified > since]
    return list({item.key.split("/")[2]: None for item in items if _may_want(storage.keyring, item, body)})


_parsed = lru_cache(256)(Expression)


def _may_want(keyring: Keyring, item: Item, body: Json) -> bool:
    """A sender that cannot read the waiter's `match` wakes its run."""
    if not item.value:
        return True
    try:
        waiter = msgspec.json.decode(keyring.decrypt(item.key, item.value), type=Waiter)
        return _parsed(waiter.match).test({**waiter.names, "message": body})
    except (ExpressionError, Locked, Malformed):
        return True
