"""From a stored journal to the state of its run, with every signature and decision checked."""

import asyncio
from dataclasses import dataclass

import msgspec

from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.replay import Divergence, Replay
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.driver import keys, mail
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.load import DocumentError
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.entries import Head
from cellmesh.journal.reader import Invalid, Reader

ENTRIES_AT_ONCE = 200


class Damaged(Exception):
    """A run that cannot be loaded. The message holds no payload."""


@dataclass(frozen=True, slots=True)
class Loaded:
    run: Run
    plan: Plan
    head: Head
    coordinator: str
    """The cell that wrote last."""
    delivered: set[bytes | None]
    """The salts of the records that came by mail, by which a sender finds its own."""


async def load(storage: Storage, run: str) -> Loaded | None:
    """None if the journal has no entry yet."""
    objects: dict[bytes, bytes] = {}
    reader = Reader(storage.trust, run, objects)
    begun: tuple[Replay, Plan] | None = None
    delivered = set()
    try:
        async for piece in storage.pieces(run):
            if piece.missing:
                raise Damaged(str(storage.blobs.lacks(keys.blob(run, piece.missing[0]))))
            if piece.redacted:
                raise Damaged("it has ended and been redacted, so its state cannot be built again")
            objects.update(piece.objects)
            for signed in piece.entries:
                entry = reader.read(signed)
                if begun is None:
                    plan = storage.plans.of(Origin.of(entry.record), entry.record)
                    begun = Replay(run, plan.workflow, entry.record), plan
                else:
                    begun[0].feed(entry.record)
                if entry.kind in mail.KINDS:
                    delivered.add(entry.record.salt)
                if entry.seq % ENTRIES_AT_ONCE == ENTRIES_AT_ONCE - 1:
                    await asyncio.sleep(0)
            objects.clear()
    except Divergence as error:
        raise Damaged(f"entry {entry.seq} is invalid (replay): {error}") from None
    except (Invalid, Untrusted, Malformed, DocumentError, msgspec.ValidationError) as error:
        raise Damaged(str(error)) from None
    return begun and Loaded(begun[0].resume(), begun[1], reader.head, entry.coordinator, delivered)
