"""How long a mesh keeps what it no longer needs for a live run: one policy, which its root signs."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.holds import Hold
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.runs import clock, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal import admin
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE
from cellmesh.journal.keys import Key, Label, signed_by
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Modified, Put, Store, StoreError

POLICY = "retention"
DAY = 24 * 60 * 60 * 1000
MAX_DAYS = 36_500
MAX_HOLDS = 100
MAX_HELD_RUNS = 10_000
"""That the holds of a mesh name, together."""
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


class LegalHold(Hold, frozen=True, kw_only=True):
    placed: int
    tenant: str | None = None
    """Of the runs that it names."""


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    mesh: str
    time: int = 0
    """When it was signed. 0 for the defaults."""
    windows: Retention = Retention()
    holds: dict[str, LegalHold] = {}
    record: str | None = None
    """The id of the admin record of its last change."""

    async def hold_on(self, store: Store, run: Summary) -> str | None:
        """The name of a hold that covers the run, or one above it."""
        above: Summary | None = run
        while self.holds and above is not None:
            for name, hold in self.holds.items():
                if hold.covers(above.id):
                    return name
            found = await summaries.read(store, above.parent) if above.parent else None
            above = found[0] if found else None
        return None


def held(run: str, hold: str) -> str:
    return f"the run {run} is under the legal hold {hold!r}: `cellmesh retention lift` ends that"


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


async def stored(storage: Storage) -> tuple[Policy, Modified]:
    """Whoever signed it. A hold only keeps runs, so it counts even once its root has been revoked."""
    if (item := await storage.store.get(POLICY)) is not None:
        with suppress(ValueError):
            return msgspec.json.decode(item.value[:-SIGNATURE_SIZE], type=Policy), Modified(
                POLICY, item.modified
            )
    return Policy(storage.trust.mesh), Modified(POLICY, item.modified if item else 0)


async def publish(storage: Storage, root_key: Key, windows: Retention) -> Policy:
    old, unchanged = await stored(storage)
    try:
        await read(storage)
    except Untrusted:  # Its time is anybody's word.
        old = replace(old, time=0)
    new = replace(old, windows=windows)
    return await _replace(storage, root_key, new, unchanged, Act.SET_RETENTION, POLICY, windows)


async def place_hold(storage: Storage, root_key: Key, name: str, hold: LegalHold) -> None:
    """Raises `ValueError` if the name is in use, or past a limit."""
    old, unchanged = await read(storage)
    holds = old.holds | {name: hold}
    if name in old.holds:
        raise ValueError(f"there is a hold {name!r} already: give a further one another name")
    if len(holds) > MAX_HOLDS or sum(len(each.runs) for each in holds.values()) > MAX_HELD_RUNS:
        raise ValueError(
            f"a mesh has at most {MAX_HOLDS} holds, which name {MAX_HELD_RUNS:,} runs in all: lift one, or "
            "hold a period"
        )
    detail = {"runs": sorted(hold.runs), "since": hold.since, "until": hold.until}
    new = replace(old, holds=holds)
    await _replace(storage, root_key, new, unchanged, Act.PLACE_HOLD, name, detail, hold.tenant)


async def lift_hold(storage: Storage, root_key: Key, name: str) -> None:
    """Raises `ValueError` if there is no such hold."""
    old, unchanged = await read(storage)
    if (hold := old.holds.get(name)) is None:
        raise ValueError(f"there is no hold {name!r}: `cellmesh retention show` lists them")
    new = replace(old, holds={key: each for key, each in old.holds.items() if key != name})
    await _replace(storage, root_key, new, unchanged, Act.LIFT_HOLD, name, None, hold.tenant)


async def _replace(
    storage: Storage,
    root_key: Key,
    policy: Policy,
    unchanged: Modified,
    act: Act,
    subject: str,
    detail: object,
    tenant: str | None = None,
) -> Policy:
    await storage.marks.require_recovered()
    policy = replace(policy, mesh=storage.trust.mesh, time=max(clock.now(), policy.time + 1))
    root = Signer.of_root(storage.trust, root_key)
    record = admin_log.signed(root, act, subject, detail, tenant=tenant, at=policy.time)
    body = msgspec.json.encode(policy := replace(policy, record=admin.parse(record).id))
    writes = [Put(POLICY, body + root_key.sign(Label.RETENTION, body)), *admin_log.writes(storage, record)]
    if await storage.store.commit(writes, [unchanged]) is None:
        raise StoreError("someone else changed the retention policy meanwhile: look at it, and repeat this")
    return policy
