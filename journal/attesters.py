"""The outside parties that an auditor trusts, and the times that their statements prove.

A run ended before a statement on a checkpoint that has its seal. It ended after the statements whose hash
its seal holds. That a checkpoint lacks the seal would prove nothing, since a leaf can be held back.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec import Struct

from cellmesh.journal import entries
from cellmesh.journal.attestations import Statement, statements_of
from cellmesh.journal.bundles import Heading
from cellmesh.journal.checkpoints import Checkpoint, origin
from cellmesh.journal.cosignatures import WitnessKey
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.ledger import is_included, leaf
from cellmesh.journal.records import Kind

AUTHORITY = "a timestamp authority that you trust"
CLOCK_TOLERANCE = 60
"""Seconds by which a seal's own time may lie outside its proven times."""
_LAST_SECOND = 253_402_300_000


class Proof(NamedTuple):
    """A statement that holds: who made it, and between which times."""

    by: str
    earliest: datetime
    latest: datetime


class ProvenTimes(Struct, frozen=True, gc=False):
    """Between which a run's seal was signed. Either is None if nothing proves it."""

    after: datetime | None
    before: datetime | None
    disputed: bool
    """The time that the seal itself gives lies outside them."""

    @classmethod
    def of(cls, seal: entries.Body, after: datetime | None, before: datetime | None) -> Self:
        early = after is not None and seal.time / 1000 < after.timestamp() - CLOCK_TOLERANCE
        late = before is not None and seal.time / 1000 > before.timestamp() + CLOCK_TOLERANCE
        return cls(after, before, early or late)

    def __str__(self) -> str:
        after, before = (each and f"{each:%Y-%m-%d %H:%M:%S}" for each in (self.after, self.before))
        if after and before:
            text = f"between {after} and {before} UTC"
        else:
            text = (
                f"before {before} UTC" if before else f"after {after} UTC" if after else "at no proven time"
            )
        return text + ", which its own clock contradicts" * self.disputed


class Attesters:
    """The witnesses and timestamp authorities that an auditor trusts.

    `witnesses` are verifier keys, as `NAME+ID+KEY`. `authorities` are the contents of files with the root
    certificates of timestamp authorities, in PEM or DER. Raises `ValueError` for one that cannot be read.
    """

    def __init__(self, *, witnesses: Iterable[str] = (), authorities: Iterable[bytes] = ()) -> None:
        self.witnesses = tuple(dict.fromkeys(map(WitnessKey.from_text, witnesses)))
        self._authorities = None
        if roots := list(authorities):
            from cellmesh.journal.timestamps import Authorities

            self._authorities = Authorities(roots)
        self.required = (*map(_title, self.witnesses), *[AUTHORITY] * bool(roots))
        self.proof = lru_cache(256)(self._proof)

    def _proof(self, mesh: str, statement: Statement) -> Proof | None:
        """None if it is from nobody who is trusted. Raises `Malformed` for a forged cosignature."""
        text = Checkpoint(origin(mesh), statement.size, statement.root).text
        if statement.kind == "timestamp":
            span = self._authorities and self._authorities.span(statement.data, text.encode())
            return Proof(AUTHORITY, *span) if span else None
        for witness in self.witnesses:
            if witness.made(statement.data):
                time = datetime.fromtimestamp(min(witness.time_of(statement.data, text), _LAST_SECOND), UTC)
                return Proof(_title(witness), time, time + timedelta(seconds=1))
        return None


def anchored_times(attesters: Attesters, mesh: str, heading: Heading) -> tuple[ProvenTimes | None, list[str]]:
    """Of a run that has ended, from its anchor, and who has not attested it. Raises `Malformed`."""
    if (seal := entries.decode(heading.last)).kind is not Kind.SEAL:
        return None, []
    earlier: list[Proof | None] = []
    later: list[Proof | None] = []
    if (anchor := heading.anchor) is not None:
        if anchor.after is not None:
            if digest(anchor.after) != seal.after:
                raise Malformed("the attestation in its anchor is not the one that its seal names")
            earlier = [attesters.proof(mesh, each) for each in statements_of(anchor.after)]
        sealed = leaf(heading.run, Kind.SEAL, digest(heading.last))
        for statement, path in anchor.before or ():
            if not is_included(sealed, anchor.index, statement.size, statement.root, path):
                raise Malformed("a checkpoint that was attested does not have its seal")
            later.append(attesters.proof(mesh, statement))
    after = max((each.earliest for each in earlier if each), default=None)
    before = min((each.latest for each in later if each), default=None)
    attested = {each.by for each in later if each}
    return ProvenTimes.of(seal, after, before), [each for each in attesters.required if each not in attested]


def _title(witness: WitnessKey) -> str:
    return f"the witness {witness.name} ({witness.id.hex()})"
