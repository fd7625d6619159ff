"""What cells say to each other, how each knows who said it, and that only the other can read it."""

from functools import lru_cache
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from nacl.exceptions import CryptoError
from nacl.public import Box

from cellmesh.cell.sharing.fair_queue import Party
from cellmesh.cell.sharing.peer_demand import Demand
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock
from cellmesh.dsl.values import MAX_COMPUTED_BYTES
from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted, parse
from cellmesh.journal.encoding import Hash, digest
from cellmesh.journal.keys import Key, Label, for_boxes, signed_by

PATH = "/peer/1"
FRESH_SECONDS = 60
"""How far a message's time may be from the reader's clock."""
HOLD_SECONDS = 2.0
"""How long a request waits for a receipt before it is answered without one."""
CACHED_PEERS = 1024
MAX_ORDERS = 256
MAX_RELEASES = 4096
BATCH_BYTES = 4 * 1024 * 1024
"""A message takes no further job or receipt once it is this large."""
MAX_MESSAGE = BATCH_BYTES + MAX_COMPUTED_BYTES + 4 * 1024 * 1024


class Refused(Exception):
    """A message that is not believed. Nothing in it was acted on."""


class Order(Struct, frozen=True):
    job: Job
    stopping: bool = False


class Request(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    sender: int
    receiver: int
    """Leases, so that a request means nothing to a cell that has joined again."""
    orders: Annotated[tuple[Order, ...], Meta(max_length=MAX_ORDERS)] = ()
    releases: Annotated[tuple[Hash, ...], Meta(max_length=MAX_RELEASES)] = ()
    seen: int | None = None
    """The number of the last receipt that arrived. None asks for no receipts, and is answered at once."""
    demand: Demand = Demand()


class Receipt(Struct, frozen=True):
    number: int
    intent: Hash
    record: bytes
    seconds: float
    """How much work the call was. It is no part of the signed record, and only guides placement."""


class Reply(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    request: Hash
    others: int
    """Slots that are busy with the jobs of other coordinators, or set aside for them."""
    held: tuple[tuple[Party, int], ...] = ()
    """How many of those belong to the runs that the request listed, and to their tenants."""
    receipts: tuple[Receipt, ...] = ()
    deferred: tuple[Hash, ...] = ()
    """Orders that were not taken this time: there is no room, or the store did not confirm the sender."""
    unfit: tuple[tuple[Hash, str], ...] = ()
    """Orders that this cell will never take, each with the rung that it fails."""


class Envelope(Struct, frozen=True):
    v: Literal[2]
    name: str
    certificate: bytes
    time: int
    body: bytes
    signature: bytes


M = TypeVar("M", Request, Reply)


def _statement(name: str, certificate: bytes, time: int, body: bytes) -> bytes:
    return msgspec.msgpack.encode((name, digest(certificate), time, digest(body)))


@lru_cache(CACHED_PEERS)
def _box(key: Key, peer: bytes) -> Box:
    return Box(key.for_boxes(), for_boxes(parse(peer).public))


def seal(identity: Identity, reader: bytes, message: Request | Reply, time: int) -> bytes:
    """For the holder of the certificate `reader`. Whoever carries it cannot read it."""
    name, certificate = identity.name, identity.certificate_bytes
    body = bytes(_box(identity.key, reader).encrypt(msgspec.msgpack.encode(message)))
    signature = identity.key.sign(Label.REQUEST, _statement(name, certificate, time, body))
    return msgspec.msgpack.encode(Envelope(2, name, certificate, time, body, signature))


def unseal(trust: Trust, identity: Identity, data: bytes, kind: type[M]) -> tuple[Envelope, M]:
    """Raises `Refused` unless a cell that the root certified signed it a moment ago."""
    try:
        envelope = msgspec.msgpack.decode(data, type=Envelope)
        certificate = trust.check(envelope.certificate)
        if objection := certificate.objection(Purpose.CELL, envelope.name, clock.now()):
            raise Refused(objection)
        signed = _statement(envelope.name, envelope.certificate, envelope.time, envelope.body)
        if not signed_by(certificate.public, Label.REQUEST, signed, envelope.signature):
            raise Refused("the message was not signed by the key in its certificate")
        check_fresh(envelope)
        body = _box(identity.key, envelope.certificate).decrypt(envelope.body)
        return envelope, msgspec.msgpack.decode(body, type=kind)
    except Untrusted as error:
        raise Refused(str(error)) from None
    except (ValueError, RecursionError, CryptoError):
        raise Refused(
            "the message is damaged, for another cell, or from another version of cellmesh"
        ) from None


def check_fresh(envelope: Envelope) -> None:
    if (seconds := abs(clock.now() - envelope.time) / 1000) > FRESH_SECONDS:
        raise Refused(
            f"the time in the message is {seconds:.0f} s off: "
            f"keep the clocks of all cells within {FRESH_SECONDS} s of each other"
        )
