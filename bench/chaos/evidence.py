"""All that the judge is given. Times are milliseconds since 1970, by the clock that all processes share."""

from collections.abc import Sequence

from msgspec import Struct

from cellmesh.coordinator.audit.period import Audit
from cellmesh.dsl.values import Json


class Effect(Struct, frozen=True, gc=False):
    """A skill's own note that it began."""

    key: str
    attempt: int
    cell: str
    time: int


class Attempt(Struct, gc=False):
    """What a journal says of an attempt at an effect."""

    node: str
    cell: str
    placed: int
    completed: int | None = None
    """The time in the entry, which is before the entry was durable."""


class Order(Struct):
    """A start that a cell acknowledged."""

    key: str
    run: str
    expected: Json
    status: str | None = None
    output: Json = None
    verdict: str | None = None
    """Of its bundle. All three are None until the run is seen to have ended."""


class Fault(Struct, frozen=True):
    kind: str
    hosts: Sequence[str]
    began: int
    ended: int


class Sample(Struct, frozen=True):
    """Of the cell that is never killed, and of the fullest etcd member."""

    seconds: float
    megabytes: float
    tasks: int
    sockets: int
    etcd_megabytes: float


class Evidence(Struct):
    seconds: float
    """For how long the faults were planned."""
    zones: dict[str, str]
    """By cell."""
    orders: list[Order] = []
    effects: list[Effect] = []
    attempts: dict[str, dict[int, Attempt]] = {}
    """By effect key and number."""
    journals: dict[str, list[bytes]] = {}
    """By run, the hashes of the entries in its bundle."""
    sighted: set[tuple[str, int, bytes]] = set()
    """The run, number and hash of each entry that a watch on the store showed."""
    takeovers: int = 0
    audit: Audit | None = None
    leaves: set[tuple[str, bytes]] = set()
    """The run and entry of each start and seal in the ledger."""
    faults: list[Fault] = []
    samples: list[Sample] = []
    mishaps: list[str] = []
    """What a process did that it never should, whatever the fault."""
