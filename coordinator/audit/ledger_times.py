"""An export's ledger against the auditor's witnesses and timestamp authorities."""

from bisect import bisect_right
from datetime import datetime
from itertools import accumulate

from cellmesh.journal import entries
from cellmesh.journal.attestations import Statement, statements_of
from cellmesh.journal.attesters import AUTHORITY, Attesters, ProvenTimes
from cellmesh.journal.checkpoints import Checkpoint, split_note
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.ledger import Frontier
from cellmesh.journal.records import Kind


class LedgerTimes:
    """Give it the attestations, then the growing tree, then `close`. All three raise `Malformed`."""

    def __init__(self, attesters: Attesters, mesh: str, witnessed_since: datetime | None) -> None:
        self._attesters, self._mesh, self._since = attesters, mesh, witnessed_since
        self._made: dict[bytes, datetime] = {}
        """By the hash of an attestation, a time before which it did not exist."""
        self._roots: dict[int, bytes] = {}
        self._existed: dict[int, datetime] = {}
        """Both by the size of a checkpoint."""
        self._stamped = -1
        self._sizes: list[int] = []
        self._before: list[datetime] = []
        self.witnessed: datetime | None = None
        """Every witness held the export's checkpoint to be the latest at this time, or later."""

    def take(self, attestation: bytes) -> None:
        made = []
        for statement in statements_of(attestation):
            if proof := self._attesters.proof(self._mesh, statement):
                size = statement.size
                if self._roots.setdefault(size, statement.root) != statement.root:
                    raise Malformed(f"two ledgers of {size:,} leaves were attested: it was rewritten")
                self._existed[size] = min(proof.latest, self._existed.get(size, proof.latest))
                self._stamped = max(self._stamped, size if proof.by == AUTHORITY else -1)
                made.append(proof.earliest)
        if made:
            self._made[digest(attestation)] = max(made)

    def grown(self, tree: Frontier) -> None:
        if (root := self._roots.get(tree.size)) is not None and root != tree.root:
            raise Malformed(
                f"the ledger's first {tree.size:,} leaves are not those that were attested: "
                "it was rewritten, or the store was rolled back"
            )

    def close(self, note: str, checkpoint: Checkpoint) -> None:
        if (largest := max(self._roots, default=0)) > checkpoint.size:
            raise Malformed(
                f"the ledger has {checkpoint.size:,} leaves, but {largest:,} were attested: "
                "it was rolled back"
            )
        self.witnessed = min(self._cosigned(note, checkpoint), default=None)
        if self.witnessed is not None and self._since is not None and self.witnessed < self._since:
            raise Malformed(
                f"the export's checkpoint was cosigned on {self.witnessed:%Y-%m-%d at %H:%M} UTC, and a "
                "ledger that was rolled back to then would look the same: ask for a new export, or accept an "
                "older one with --witnessed-since"
            )
        if AUTHORITY in self._attesters.required and self._stamped < checkpoint.size:
            raise Malformed(f"the export's checkpoint has no timestamp from {AUTHORITY}")
        self._sizes = sorted(self._existed)
        self._before = list(accumulate((self._existed[size] for size in reversed(self._sizes)), min))[::-1]

    def of(self, last: bytes, place: int | None) -> ProvenTimes | None:
        """From a run's last entry, and its place in the ledger if it is there."""
        if (seal := entries.decode(last)).kind is not Kind.SEAL:
            return None
        first = len(self._sizes) if place is None else bisect_right(self._sizes, place)
        before = self._before[first] if first < len(self._sizes) else None
        return ProvenTimes.of(seal, self._made.get(seal.after or b""), before)

    def _cosigned(self, note: str, checkpoint: Checkpoint) -> list[datetime]:
        times = []
        for witness in self._attesters.witnesses:
            data = witness.find(split_note(note)[1]) or b""
            statement = Statement("cosignature", "", checkpoint.size, checkpoint.root, data)
            if (proof := self._attesters.proof(self._mesh, statement)) is None:
                raise Malformed(
                    f"the witness {witness.name} has not cosigned the export's checkpoint: the ledger was "
                    "rolled back or rewritten, or the witness was not asked or could not be reached"
                )
            times.append(proof.earliest)
        return times
