"""Admin records in the store. The commit of an act also stores its record and queues the record's leaf."""

import getpass
import os
import time
from collections.abc import Iterable, Mapping

from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, Actor, Change
from cellmesh.journal.ledger import admin_leaf
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Put, Write

RUNS_PER_RECORD = 1000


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
    return admin.sign(signer, id, at, act, tenant, subject, detail, actor or this_user(), change)


def writes(
    storage: Storage, record: bytes, level: str | None = None, folder: str | None = None
) -> list[Write]:
    """For the commit of the act. `level` is that of its subject."""
    read = admin.parse(record)
    key = (folder or keys.admin_records(read.tenant)) + read.id
    found: list[Write] = [
        Put(key, storage.keyring.encrypt(level, key, record)),
        Put(keys.admin_leaf(read.id), admin_leaf(admin.hash_of(record))),
    ]
    if change := read.change:
        found += [Put(keys.change(change.key, change.serial), key.encode()), Put(keys.stamp(change.key), b"")]
    return found


def record(
    storage: Storage, act: Act, subject: str, detail: object = None, *, tenant: str | None = None
) -> list[Write]:
    """Of an act of this process's own user."""
    return writes(storage, signed(storage.signer(), act, subject, detail, tenant=tenant))


def in_parts(runs: Iterable[str], more: Mapping[str, object] | None = None) -> list[dict[str, object]]:
    """The details of as many records as it takes to name these runs. There is at least one."""
    ids = sorted(runs)
    starts = range(0, len(ids) or 1, RUNS_PER_RECORD)
    return [{"runs": ids[first : first + RUNS_PER_RECORD], **(more or {})} for first in starts]
