"""All that the judge is given. Times are milliseconds since 1970 by the machine's clock, never a cell's."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct, field

from cellmesh.coordinator.audit.period import Audit
from cellmesh.dsl.values import Json

# In the folder that a run leaves, beside `root.pub` and each host's log.
OBSERVED = "observed.json"
EFFECTS = "effects.jsonl"
SIGNED = "signed.txt"
BUNDLES = "bundles"
EXPORT = "all.export"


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
    """Both are when the entry was signed, which is before it was durable."""


class Order(Struct):
    """A start that a cell acknowledged."""

    key: str
    run: str
    expected: Json
    status: str | None = None
    output: Json = None
    verdict: str | None = None
    """Of its bundle. All three are None for a run that was not seen to end."""


class Fault(Struct, frozen=True):
    kind: str
    hosts: Sequence[str]
    began: int
    ended: int


class Sample(Struct, frozen=True):
    """Of the cell that is never killed, while it has a lease, and of the fullest etcd member."""

    seconds: float
    megabytes: float
    tasks: int
    sockets: int
    etcd_megabytes: float


class Trace(StrEnum):
    """What the faults leave in the journals and the cells' logs, if they reach the runs."""

    TAKEOVER = "takeovers and wakings"
    LOST = "attempts lost"
    CRASHED = "attempts whose worker died"
    FULL = "attempts that met a full disk"
    AHEAD = "entries dated over a second ahead"
    NO_BLOBS = "log lines of a blob store that is away"
    COLD = "runs up to the last whose record moved to the blob store"


class Observed(Struct):
    """What the run itself saw, which it saves as it ends."""

    seconds: float
    """For how long the faults were planned."""
    zones: dict[str, str]
    """By cell."""
    orders: list[Order] = []
    sighted: set[tuple[str, int, bytes]] = set()
    """The run, number and hash of each entry that a watch on the store showed."""
    checkpoint: str | None = None
    """The ledger's, from halfway."""
    horizon: str = ""
    """The latest run whose record has moved to the blob store."""
    faults: list[Fault] = []
    samples: list[Sample] = []
    mishaps: list[str] = []
    """What a process did that it never should, whatever the fault."""


class Evidence(Observed):
    """With what is read from the other files."""

    effects: list[Effect] = []
    attempts: dict[str, dict[int, Attempt]] = {}
    """By effect key and number."""
    journals: dict[str, list[bytes]] = {}
    """By run, the hashes of the entries in its bundle."""
    traces: Counter[Trace] = field(default_factory=Counter)
    audit: Audit | None = None
    leaves: set[tuple[str, bytes]] = set()
    """The run and entry of each start and seal in the ledger."""
