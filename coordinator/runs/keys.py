"""Where everything lives in the store and the blob store.

Run ids have one length and names appear only as hashes, so no key is a prefix of another's. The hash of
users' data is keyed, so the store alone does not confirm a guess.
"""

import hashlib

import msgspec

from cellmesh.journal.encryption import Keyring
from cellmesh.journal.ledger import LeafKind
from cellmesh.journal.store.contract import Item

RUNS = "run/"
RERUNS = "rerun/"
LIVE = "live/"
"""Runs that are neither parked nor sealed. One that has no owner is an orphan."""
OWNERS = "owner/"
MAIL = "mail/"
DUE = "due/"
"""The next deadline of each parked run, in order of time."""
START_KEYS = "key/"
INBOXES = "inbox/"
"""Messages that no step has taken."""
WAITERS = "waiter/"
"""Steps that wait for a message."""
SENT = "sent/"
"""The ids of messages, by which a repeated one is known."""
JOBS = "job/"
"""What each unfinished bulk operation has set out to do to each run."""
SEALED = "sealed/"
"""Sealed runs that are still to be archived, or whose old blobs are still to be deleted."""
SHARES = tuple(f"{SEALED}{share}/" for share in range(4))
"""Each is worked through by one cell at a time."""
REDACTING = "redacting/"
"""Runs whose redaction has begun, and has yet to clear the store's history."""
LEAVES = "leaf/"
"""Leaves that wait for the sequencer."""
TILES = "ledger/tile/"
ADMIN = "admin/"
"""Admin records, by tenant and then in order of time."""
CHANGES = "change/"
"""The keys of the admin records that have changed each item, in order."""
UNCOPIED = "uncopied/"
"""Followed by the key of an admin record that may have no copy in the blob store."""
GRANTS = CALLERS, PEOPLE, REMOTES = "caller/", "person/", "remote/"
REMOTE_MARKS = "remote-mark/"
"""By tenant, the name of its default remote, or an empty one once it has none again."""
LEVELS = "levels"
"""The public keys of the clearance levels."""
HANDOVERS = "handover/"
"""By the public key of the root, a cell or a person, the level keys of rotations, sealed to it."""
LEDGER_HEAD = "ledger/head"
LEDGER_PLACING = "ledger/placing"
"""The queued leaves that the ledger already has."""
LEDGER_SIGNERS = "ledger/signer/"

_LEAF_KINDS = tuple(LeafKind)


def tag(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def effect_key(scope: str, path: object) -> str:
    return f"{scope}-{tag(path)}"


def summary(run: str) -> str:
    return RUNS + run


def data_key(run: str) -> str:
    return f"data-key/{run}"


def family_key(root: str) -> str:
    return f"family-key/{root}"


def attributes(run: str) -> str:
    return f"attributes/{run}"


def live(run: str) -> str:
    return LIVE + run


def owner(run: str) -> str:
    return OWNERS + run


def journal(run: str) -> str:
    return f"journal/{run}/"


def segment(run: str, seq: int) -> str:
    return f"journal/{run}/{seq:010d}"


def trimmed(run: str) -> str:
    """Names the blobs that hold the old segments of a run that is not archived."""
    return f"trimmed/{run}"


def snapshot(run: str) -> str:
    return f"snapshot/{run}"


def snapshot_blob(run: str, slot: int) -> str:
    return f"{blob_folder(run)}/snapshot-{slot}"


def mailbox(run: str) -> str:
    return f"{MAIL}{run}/"


def box(keyring: Keyring, tenant: str, agent: str | None) -> str:
    """Stands for an agent in the keys of its inbox and of its waiters."""
    return keyring.tag(tag(tenant, agent))


def message(keyring: Keyring, tenant: str, agent: str | None, id: str) -> str:
    """Stands for a message in its inbox and under `SENT`."""
    return keyring.tag(tag(tag(tenant, agent), id))


def inbox(box: str) -> str:
    return f"{INBOXES}{box}/"


def waiters(box: str) -> str:
    return f"{WAITERS}{box}/"


def due(deadline: int, run: str) -> str:
    return f"{DUE}{deadline:016d}/{run}"


def start_key(keyring: Keyring, tenant: str, caller: str | None, workflow: str, key: str) -> str:
    return START_KEYS + keyring.tag(tag(tenant, caller, workflow, key))


def reruns(run: str) -> str:
    """Has a key, with no value, for each rerun of the run."""
    return f"{RERUNS}{run}/"


def takers(run: str) -> str:
    """Has a key for each run that claimed a message from this one, and so may have a copy.

    It has no value until an erasure of this run has taken the copies there. Then its parent gets one too.
    """
    return f"taker/{run}/"


def traced(run: str) -> str:
    """A bitmap of the entries whose payloads an erasure took together with their copies."""
    return f"traced/{run}"


def undelivered(run: str) -> str:
    """Why a notice of the run was given up. A sealed journal could not say so."""
    return f"undelivered/{run}"


def blob(run: str, address: bytes) -> str:
    return f"{blob_folder(run)}/{address.hex()}"


def blob_folder(run: str) -> str:
    return f"runs/{run}"


def sealed(run: str) -> str:
    """In one of the `SHARES`, by a random character of its id."""
    return f"{SHARES[ord(run[-2]) % len(SHARES)]}{run}"


def sealed_run(key: str) -> str:
    """The inverse of `sealed`."""
    return key.rpartition("/")[2]


def needs_tidying(sealed: Item) -> bool:
    """A `sealed/` key that is not as the seal left it says that the run's entries are gone."""
    return bool(sealed.value) or sealed.modified != sealed.created


def archived(run: str) -> str:
    """The record that stands for a run's entries once they are in the blob store."""
    return f"archived/{run}"


def archive_folder(run: str) -> str:
    return f"archive/{run[:5]}/{run}"


def leaf(run: str, kind: LeafKind) -> str:
    """The leaves of one run sort in the order in which they arise."""
    return f"{LEAVES}{run}/{_LEAF_KINDS.index(kind)}"


def admin_leaf(record: str) -> str:
    """It sorts after the leaves of runs, and so never gets its place before one that was queued earlier."""
    return leaf(f"~{record}", LeafKind.ADMIN)


def admin_placed(record: str) -> str:
    return placed(f"~{record}")


def admin_records(tenant: str | None) -> str:
    return f"{ADMIN}{tag(tenant)}/"


def changes(key: str) -> str:
    return f"{CHANGES}{key}/"


def change(key: str, serial: int) -> str:
    return f"{changes(key)}{serial:016d}"


def placed(run: str) -> str:
    """Where the latest leaf of a run is in the ledger."""
    return f"placed/{run}"


def tile(height: int, index: int) -> str:
    """Its key, and later its name in the blob store."""
    return f"{TILES}{height}/{index // 1000:06d}/{index % 1000:03d}"
