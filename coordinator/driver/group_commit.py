"""Signing the commits of the runs that are ready together, and storing the plain ones as one."""

import asyncio
from functools import partial

from cellmesh.coordinator.driver.lockstep import Lockstep, Place
from cellmesh.coordinator.runs import owners
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.spills import SMALL_BYTES
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import signatures
from cellmesh.journal.chain import Draft
from cellmesh.journal.encryption import DataKey
from cellmesh.journal.records import Record, Signed
from cellmesh.journal.segments import pack
from cellmesh.journal.signatures import MAX_GROUP
from cellmesh.journal.store.contract import Condition, Created, Modified, Put, StoreError, Write

SEGMENT_BYTES = 256 * 1024
SEGMENT_SPILLED_BYTES = 4 * 1024 * 1024
"""Of its objects in the blob store, but for the start's. A reader has all of one commit in memory."""
SEGMENT_WRITES = 32
"""Writes that ride along with a segment, besides those of its last entry."""

_CUT_SHORT = "the commit was cut short"


class Commit(Draft, kw_only=True):
    """The entries of one segment, the writes that land with them, and how far their group has taken them."""

    run: str
    name: str
    """Of the segment."""
    key: DataKey
    place: Place
    """Is woken once the group has done what it can."""
    writes: dict[str, Write] = {}
    written: int = 0
    """The bytes of those writes."""
    spill_limit: int = SEGMENT_SPILLED_BYTES
    observed: list[Record] = []
    owner: Modified | None = None
    """The condition on its owner key, if its group is to store it."""
    entries: list[Signed] = []
    """Empty until it is signed."""
    segment: Put | None = None
    """As it was sent."""
    outcome: int | StoreError | None = None

    def is_full(self) -> bool:
        return (
            self.size + self.written >= SEGMENT_BYTES
            or self.spilled >= self.spill_limit
            or len(self.writes) >= SEGMENT_WRITES
        )

    def is_plain(self) -> bool:
        """Small, and with no writes. Such a commit never makes a run, so it has no further conditions."""
        return self.size <= SMALL_BYTES and not (self.writes or self.spilled)


class GroupCommit:
    """It only saves work. A commit that it has not stored, for whatever reason, is sent again by itself."""

    def __init__(self, storage: Storage, session: CellSession, lockstep: Lockstep) -> None:
        self.lockstep, self._storage, self._key = lockstep, storage, session.identity.key
        self.lease_holds = owners.lease_holds(session)
        self._forming: list[Commit] = []

    def add(self, commit: Commit) -> None:
        if not 0 < len(self._forming) < MAX_GROUP:
            self._forming = []
            self.lockstep.add(partial(self._take, self._forming))
        self._forming.append(commit)

    def sign(self, group: list[Commit]) -> None:
        signed = signatures.sign(self._key, [commit.bodies for commit in group])
        for commit, entries in zip(group, signed, strict=True):
            commit.entries = entries

    def _take(self, group: list[Commit]) -> None:
        if group is self._forming:
            self._forming = []
        try:
            self.sign(group)
            plain = []
            for commit in group:
                if commit.owner is None:
                    commit.place.wake()
                else:
                    data = pack(commit.entries, commit.objects)
                    commit.segment = Put(commit.name, commit.key.encrypt(commit.name, data))
                    plain.append(commit)
            if plain:
                self._send(plain)
        except BaseException as error:
            self._settle(group, StoreError(_CUT_SHORT))
            if not isinstance(error, Exception):  # Any other is raised again in the run that has caused it.
                raise

    def _send(self, group: list[Commit]) -> None:
        """No key of a live run is a cold record, so they go straight to the hot store."""
        writes: list[Write] = []
        conditions: list[Condition] = [self.lease_holds, *self._storage.marks.guard]
        for commit in group:
            if commit.segment is not None and commit.owner is not None:
                writes.append(commit.segment)
                conditions += commit.owner, Created(commit.name, 0)
        try:
            sent = asyncio.ensure_future(self._storage.store.hot.commit(writes, conditions))
        except StoreError as error:
            self._settle(group, error)
            return
        if sent.done():
            self._answered(group, sent)
        else:
            sent.add_done_callback(lambda _: self.lockstep.run(partial(self._answered, group, sent)))

    def _answered(self, group: list[Commit], sent: "asyncio.Future[int | None]") -> None:
        try:
            revision = sent.result()
        except StoreError as error:
            self._settle(group, error)
        except (Exception, asyncio.CancelledError):
            self._settle(group, StoreError(_CUT_SHORT))
        else:
            self._settle(group, revision)

    def _settle(self, group: list[Commit], outcome: int | StoreError | None) -> None:
        if isinstance(outcome, int):
            self._storage.marks.reached(group[0].run, group[0].name, outcome)
        elif outcome is not None:  # Its frames hold the commits, and the collector would not see that cycle.
            outcome.__traceback__ = None
        for commit in group:
            commit.outcome = outcome
            commit.place.wake()
