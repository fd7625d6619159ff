"""Admin records in the store. The commit of an act also stores its record and queues the record's leaf."""

import getpass
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.batches import chunks
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, Actor, Change
from cellmesh.journal.encryption import stable_hash
from cellmesh.journal.ledger import admin_leaf
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Item, Put, Write

RUNS_PER_RECORD = 1000
MESSAGES_PER_RECORD = 10_000


class Effects(Struct, frozen=True, omit_defaults=True):
    """What it takes to do an act again after a restore, beyond its record and the item that this names."""

    keys: list[str] = []
    """Further keys that its commit wrote."""
    messages: list[bytes] = []
    """Of each message that it erased, the hash of the ciphertext, which tells nothing once that is gone."""
    unlists: bool = False
    """It took the erased runs out of the indexes of labels."""
    unlisted: list[str] = []
    """The shared runs that it took out of the index of a label that they lost."""
    traced: dict[str, bytes] = {}
    """By run, what it left under `keys.traced`."""


NO_EFFECTS = Effects()


def this_user() -> Actor:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        name = str(os.getuid())
    return Actor(user=name.encode(errors="replace").decode()[:255])


def signed(
    signer: Signer,
    act: Act,
    subject: str,
    detail: object = None,
    *,
    tenant: str | None = None,
    actor: Actor | None = None,
    change: Change | None = None,
    at: int | None = None,
) -> bytes:
    """`detail` is kept for ever, so it must hold no secret and nothing of a run's data."""
    now, nanoseconds = divmod(time.time_ns(), 1_000_000)
    at = now if at is None else at
    # Ids sort by `AdminRecord.order`. But an adoption has the serial of a record that may be years old.
    order = at if change is None or act is Act.ADOPT else change.serial
    within = nanoseconds if order >= now else 1_000_000  # In order within a millisecond too.
    id = run_id(order, within.to_bytes(3) + os.urandom(7))
    return admin.sign(signer, id, min(at, order), act, tenant, subject, detail, actor or this_user(), change)


def writes(
    storage: Storage,
    record: bytes,
    level: str | None = None,
    folder: str | None = None,
    *,
    effects: Effects | None = NO_EFFECTS,
) -> list[Write]:
    """For the commit of the act. `level` is that of its subject.

    The record is queued to be copied to the blob store with its `effects`. With None it comes from there.
    """
    read = admin.parse(record)
    key = (folder or keys.admin_records(read.tenant)) + read.id
    found: list[Write] = [
        Put(key, storage.keyring.encrypt(level, key, record)),
        Put(keys.admin_leaf(read.id), admin_leaf(admin.hash_of(record))),
    ]
    if change := read.change:
        found.append(Put(keys.change(change.key, change.serial), key.encode()))
    if effects is not None:
        found.append(Put(keys.UNCOPIED + key, msgspec.msgpack.encode(effects)))
        storage.uncopied.add(key)
    return found


def record(
    storage: Storage,
    act: Act,
    subject: str,
    detail: object = None,
    *,
    tenant: str | None = None,
    effects: Effects = NO_EFFECTS,
) -> list[Write]:
    """Of an act of this process's own user."""
    return writes(storage, signed(storage.signer(), act, subject, detail, tenant=tenant), effects=effects)


def in_parts(
    runs: Iterable[str],
    more: Mapping[str, object],
    messages: Iterable[Item] = (),
    effects: Effects = NO_EFFECTS,
) -> Iterator[tuple[dict[str, object], Effects]]:
    """The details and effects of as many records as an erasure takes. There is at least one."""
    hashes = chunks([stable_hash(message.value) for message in messages], MESSAGES_PER_RECORD)
    named = sorted({*runs, *effects.unlisted, *effects.traced})
    for ids, some in zip_longest(chunks(named, RUNS_PER_RECORD) or [[]], hashes, fillvalue=()):
        unlisted = [run for run in effects.unlisted if run in ids]
        traced = {run: effects.traced[run] for run in ids if run in effects.traced}
        yield {"runs": list(ids), **more}, Effects([], list(some), effects.unlists, unlisted, traced)
