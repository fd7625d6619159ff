"""How long a mesh keeps what it no longer needs for a live run: one policy, which its root signs."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE
from cellmesh.journal.keys import Key, Label, signed_by
from cellmesh.journal.store.contract import Modified, Put

POLICY = "retention"
DAY = 24 * 60 * 60 * 1000
MAX_DAYS = 36_500
SWEEPS_PER_WINDOW = 7
SET_AGAIN = "nothing is deleted until an admin gives all three windows to `cellmesh retention set`"

Days = Annotated[float, Meta(gt=0, le=MAX_DAYS)]


class Retention(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    start_key_days: Days = 7
    """From the end of the run."""
    message_id_days: Days = 7
    """From the send, and until the message is taken."""
    finished_run_days: Days | None = None
    """From the end of the run. None keeps runs for ever."""

    @property
    def sweep_every(self) -> float:
        """In milliseconds. Seldom, since a sweep reads a key of every run that waits for a message."""
        shortest = min(self.start_key_days, self.message_id_days, self.finished_run_days or float("inf"))
        return min(shortest / SWEEPS_PER_WINDOW, 1) * DAY


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    mesh: str
    time: int = 0
    """When it was signed. 0 for the defaults."""
    windows: Retention = Retention()


async def read(storage: Storage) -> tuple[Policy, Modified]:
    """With a condition that holds until the policy changes. Raises `Untrusted`."""
    trust = storage.trust
    if (item := await storage.store.get(POLICY)) is None:
        return Policy(trust.mesh), Modified(POLICY, 0)
    body, signature = item.value[:-SIGNATURE_SIZE], item.value[-SIGNATURE_SIZE:]
    roots = [root.public for root in trust.roots if not trust.is_revoked(root.public)]
    if any(signed_by(root, Label.RETENTION, body, signature) for root in roots):
        with suppress(ValueError):
            if (policy := msgspec.json.decode(body, type=Policy)).mesh == trust.mesh:
                return policy, Modified(POLICY, item.modified)
    raise Untrusted(
        f"the retention policy is not signed by a root that stands in this root.pub, or is from a newer "
        f"cellmesh: if both are current, {SET_AGAIN}"
    )


async def publish(storage: Storage, root_key: Key, windows: Retention, after: int = 0) -> Policy:
    """`after` is the time of the policy that it replaces."""
    policy = Policy(storage.trust.mesh, max(clock.now(), after + 1), windows)
    body = msgspec.json.encode(policy)
    await storage.store.commit([Put(POLICY, body + root_key.sign(Label.RETENTION, body))])
    return policy
