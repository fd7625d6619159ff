"""The index record of a run: what is needed to list it and to choose its coordinator. No payloads."""

from enum import StrEnum
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.origin import DEFAULT_TENANT, Status
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs import admission_queues, keys
from cellmesh.coordinator.runs.admission_queues import Queue
from cellmesh.dsl.formats import Format
from cellmesh.executors.human_approval import initiators
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.store.contract import Delete, DeletePrefix, Put, Store, StoreError, Write
from cellmesh.placement.ladder import Requirements

INDEXES = "ix/"
HELD = "held/"
"""The runs of every tenant that need an operator."""
UNPLACED = "unplaced/"
"""The runs of every tenant whose coordinators have a step that no cell fits."""
ANYWHERE = Requirements()
"""A `need` that is this very object is not stored."""
_DIGITS = "0123456789abcdefghijklmnopqrstuv"
_BACKWARDS = str.maketrans(_DIGITS, _DIGITS[::-1])


class Told(Struct, frozen=True, array_like=True):
    """The last change that a run's caller asked to hear of."""

    sequence: int
    status: Status | None
    values: str | None
    """A keyed hash of the chosen variables."""


class Summary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Format
    id: str
    workflow: str
    status: Status
    started: int
    ended: int | None = None
    tenant: str = DEFAULT_TENANT
    caller: str | None = None
    initiator: str | None = None
    rerun_by: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    """Those that it is in by its labels, which are stored with its data key."""
    attributes: tuple[str, ...] | None = None
    """Those that it is in by its attributes. None unless attributes are stored."""
    notify_status: bool = False
    notify_variables: tuple[str, ...] = ()
    """What its caller asked to be told of."""
    told: Told | None = None
    hops: int = 0
    """The meshes that its chain of parents has crossed."""
    start_key: str | None = None
    """The store key that makes its start idempotent."""
    key_index: str | None = None
    """Of the key as it was given. A run of format 1 lacks it, as does one that was recovered."""
    parent: str | None = None
    root: str | None = None
    """The topmost run above a child."""
    mock: bool = False
    rerun_of: str | None = None
    first_run: str | None = None
    """For a rerun of a rerun, the first of its family, which links it to the rest when some are deleted."""
    migrations: int = 0
    need: Requirements = ANYWHERE
    """Of its coordinator, and of any cell that serves its payloads."""
    offers: tuple[str, ...] = ()
    """What its steps may ask for. Dropped at the seal."""
    asks: tuple[str, ...] = ()
    """Tags of the approvers whose votes it waits for."""
    due: int | None = None
    """The next deadline, while it is parked."""
    hold: str | None = None
    """Why no cell takes the run until an operator resumes it."""
    throttled: bool = False
    """It is held until the store has room."""
    unplaced: bool = False
    """It has a step that no live cell fits."""
    ending: Status | None = None
    """How it will end, from when that is known until its seal."""
    queues: tuple[Queue, ...] = msgspec.field(default=(), name="lines")
    """It needs a slot of each, in this order, before it begins."""
    place: str | None = None
    """Its key in the queue that it waits in."""
    traceparent: str | None = None
    """What the start of its root run came with."""

    @property
    def level(self) -> str | None:
        """What its data is encrypted to. None is the lowest."""
        return self.need.clearance

    @property
    def keyed_indexes(self) -> tuple[str, ...]:
        by_key = () if self.start_key is None else (self.key_index or unknown_keys(self.tenant),)
        return self.indexes + (self.attributes or ()) + by_key

    @property
    def earlier_first_run(self) -> str | None:
        """The `first_run` of its reruns."""
        return self.first_run or self.rerun_of

    @property
    def initiators(self) -> tuple[str, ...]:
        return initiators(self.initiator, self.rerun_by)

    @property
    def status_when_free(self) -> Status:
        """Once its hold is lifted."""
        return Status.RUNNING if self.place is None else Status.WAITING


class By(StrEnum):
    """The indexes. Each has a key `ix/VALUE/CALLER/RUN`, with no value, for each run that has the field."""

    TENANT = "tenant"
    STATUS = "status"
    WORKFLOW = "workflow"
    LABEL = "label"
    CORRELATION = "correlation"
    ATTRIBUTE = "attribute"
    KEY = "key"
    INITIATOR = "initiator"


@lru_cache(1024)
def index(tenant: str, by: By, value: str) -> str:
    """Hashes are cut short to keep a run small, so a reader checks what it finds against the summary."""
    return f"{INDEXES}{keys.tag(tenant, by, value)[:16]}/"


def keyed_index(keyring: Keyring, level: str | None, tenant: str, by: By, value: str) -> str:
    """For a value that is users' data."""
    return f"{INDEXES}{keyring.tag(keys.tag(tenant, by, value), level)[:16]}/"


def key_index(keyring: Keyring, tenant: str, key: str) -> str:
    return keyed_index(keyring, None, tenant, By.KEY, key)


def unknown_keys(tenant: str) -> str:
    """The index of the runs that have a start key but no `key_index`."""
    return index(tenant, By.KEY, "")


@lru_cache(1024)
def partition(caller: str | None) -> str:
    """The part of an index that holds one caller's runs."""
    return "-/" if caller is None else f"{keys.tag(caller)[:10]}/"


def asked(tenant: str, tag: str) -> str:
    """The index of the runs that wait for one approver."""
    return f"ask/{keys.tag(tenant)[:16]}/{tag}/"


def backwards(run: str) -> str:
    """Its own inverse. It puts the newest run first, since etcd reads a whole range to reverse it."""
    return run.translate(_BACKWARDS)


def decode(data: bytes) -> Summary:
    try:
        return msgspec.json.decode(data, type=Summary)
    except ValueError as error:
        raise StoreError(f"the record of a run is damaged, or from a newer cellmesh: {error}") from None


async def read(store: Store, run: str) -> tuple[Summary, int] | None:
    """With the revision of its last change."""
    item = await store.get(keys.summary(run))
    return None if item is None else (decode(item.value), item.modified)


def writes(old: Summary | None, new: Summary) -> list[Write]:
    """Every change to a summary goes through here, so that its indexes change in the same commit."""
    changes: list[Write] = [Put(keys.summary(new.id), msgspec.json.encode(new))]
    if old is None:
        changes += [Put(key, b"") for key in index_keys(new)]
        if new.rerun_of is not None and new.parent is None:
            changes.append(Put(keys.reruns(new.rerun_of) + new.id, b""))
    elif (left := _indexes(old)) != (joined := _indexes(new)):
        entry = _entry(new)
        changes += [Delete(each + entry) for each in left if each not in joined]
        changes += [Put(each + entry, b"") for each in joined if each not in left]
    if (old is not None and old.status is Status.HELD) != (new.status is Status.HELD):
        changes.append(_marked(HELD + new.id, new.status is Status.HELD))
    if (old is not None and old.unplaced) != new.unplaced:
        changes.append(_marked(UNPLACED + new.id, new.unplaced))
    if new.queues:
        changes += admission_queues.moves(
            new.id, new.queues, old.place if old else None, new.place, new.status.final
        )
    if new.asks != (old.asks if old else ()):
        was, now = _approvers(old) if old else set(), _approvers(new)
        changes += [*map(Delete, sorted(was - now)), *(Put(key, b"") for key in sorted(now - was))]
    if (before := None if old is None else old.due) != new.due:
        times = (before, False), (new.due, True)
        changes += [_marked(keys.due(due, new.id), stands) for due, stands in times if due is not None]
    return changes


def _marked(key: str, present: bool) -> Write:
    return Put(key, b"") if present else Delete(key)


def migrated(run: Summary, plan: Plan) -> Summary:
    """Once more. A migration never changes its level."""
    need = replace(run.need, topology=plan.needs.coordinator.topology)
    return replace(
        run,
        workflow=plan.workflow.name,
        migrations=run.migrations + 1,
        need=ANYWHERE if need == ANYWHERE else need,
        offers=() if run.mock else plan.offers,
    )


def erase(summary: Summary) -> list[Write]:
    """Deletes a summary, as it is stored now, with its indexes. Its `start_key` is left."""
    remark = [] if summary.told is None else [keys.undelivered(summary.id)]
    due = [] if summary.due is None else [keys.due(summary.due, summary.id)]
    own = (
        keys.summary(summary.id),
        keys.data_key(summary.id),
        keys.attributes(summary.id),
        keys.traced(summary.id),
        *index_keys(summary),
        *remark,
        *_approvers(summary),
        *due,
    )
    return [*map(Delete, own), DeletePrefix(keys.reruns(summary.id)), DeletePrefix(keys.takers(summary.id))]


def _approvers(summary: Summary) -> set[str]:
    return {asked(summary.tenant, tag) + backwards(summary.id) for tag in summary.asks}


def index_keys(summary: Summary) -> list[str]:
    entry = _entry(summary)
    return [each + entry for each in _indexes(summary)]


def _indexes(run: Summary) -> tuple[str, ...]:
    return _in_clear(run.tenant, run.status, run.workflow, run.initiator, run.rerun_by) + run.keyed_indexes


@lru_cache(1024)
def _in_clear(
    tenant: str, status: Status, workflow: str, initiator: str | None, rerun_by: tuple[str, ...]
) -> tuple[str, ...]:
    people = dict.fromkeys(name for name in (initiator, *rerun_by) if name is not None)
    own = (By.TENANT, tenant), (By.STATUS, status), (By.WORKFLOW, workflow)
    return tuple(index(tenant, *each) for each in (*own, *((By.INITIATOR, name) for name in people)))


def _entry(summary: Summary) -> str:
    """What follows an index in the run's key there."""
    return partition(summary.caller) + backwards(summary.id)
