"""One file with a run and its local children, for an auditor."""

from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct, structs

from cellmesh.journal import entries
from cellmesh.journal.certificates import Trust
from cellmesh.journal.checkpoints import Checkpoint, note, open_checkpoint, origin
from cellmesh.journal.encoding import Count, Hash, Malformed, Signature, decode, encode
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.ledger import is_included
from cellmesh.journal.records import Signed
from cellmesh.journal.revocations import MAX_REVOCATIONS

MAGIC = b"cellmesh bundle 1\n"
ANCHOR_VERSION = 1
MAX_BUNDLE_SIZE = 2**31
MAX_RUNS = 1_000_000
MAX_RUN_ID_SIZE = 1024
MAX_ANCHOR_SIZE = 128 * 1024


class Anchor(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Places a run's seal, or its start if it has no seal, in a checkpoint of the ledger.

    It holds the checkpoint's parts and not its text, where a cosignature would be bytes that nothing checks.
    """

    certificate: bytes
    size: Count
    root: Hash
    signature: Signature
    index: Count
    proof: tuple[Hash, ...]
    v: int

    @classmethod
    def of(cls, trust: Trust, certificate: bytes, signed: str, index: int, proof: Sequence[bytes]) -> Self:
        """From a signed checkpoint and the certificate of the ledger key that signed it."""
        checkpoint, signature = open_checkpoint(signed, trust.check(certificate))
        return cls(
            certificate=certificate,
            size=checkpoint.size,
            root=checkpoint.root,
            signature=signature,
            index=index,
            proof=tuple(proof),
            v=ANCHOR_VERSION,
        )

    def check(self, trust: Trust, leaf: bytes) -> Checkpoint:
        """Raises `Malformed` or `Untrusted`."""
        certificate = trust.check(self.certificate)
        name = origin(trust.mesh)
        text = Checkpoint(name, self.size, self.root).text
        checkpoint, _ = open_checkpoint(note(text, name, certificate.public, self.signature), certificate)
        if not is_included(leaf, self.index, self.size, self.root, self.proof):
            raise Malformed("the inclusion proof does not place this run in the checkpoint")
        return checkpoint


class Journal(Struct, frozen=True):
    run: str
    entries: list[Signed]
    objects: dict[bytes, bytes]
    """By hash, all that the entries name and nothing else."""
    redacted: frozenset[bytes] = frozenset()
    """The hashes of the payloads that were left out."""
    anchor: Anchor | None = None

    def redacting(self, seqs: Iterable[int]) -> "Journal":
        """Without the payloads of these entries, salt and all."""
        hashes = {entries.decode(self.entries[seq][0]).payload_hash for seq in seqs}
        gone = self.redacted.union(address for address in hashes if address is not None)
        kept = {address: data for address, data in self.objects.items() if address not in gone}
        return structs.replace(self, objects=kept, redacted=gone)


class Bundle(Struct, frozen=True):
    journals: list[Journal]
    revocations: list[Signed]


def write_bundle(journals: Sequence[Journal], revocations: Iterable[Signed] = ()) -> bytes:
    """The run first, and each child after its parent. Raises `Malformed` past a limit."""
    _check_count(len(journals))
    frames = FrameWriter(MAGIC)
    frames.number(len(journals))
    for journal in journals:
        frames.sized(journal.run.encode())
        frames.signed(journal.entries)
        frames.objects(journal.objects)
        frames.hashes(journal.redacted)
        frames.sized(b"" if journal.anchor is None else encode(structs.asdict(journal.anchor)))
    frames.signed(sorted(set(revocations)))
    data = frames.finish()
    _check_size(data)
    return data


def read_bundle(data: bytes) -> list[Journal]:
    """The journals of `open_bundle`."""
    return open_bundle(data).journals


def open_bundle(data: bytes) -> Bundle:
    """The structure only: `verify` says whether to believe it. Raises `Malformed`."""
    _check_size(data)
    frames = FrameReader(data, MAGIC)
    count = frames.number()
    _check_count(count)
    journals: dict[str, Journal] = {}
    for _ in range(count):
        journal = _read_journal(frames)
        if journals.setdefault(journal.run, journal) is not journal:
            raise Malformed(f"run {journal.run!r} is in the bundle twice")
    revocations = frames.signed()
    if len(revocations) > MAX_REVOCATIONS:
        raise Malformed(f"a bundle holds at most {MAX_REVOCATIONS:,} revocations")
    frames.finish()
    return Bundle(list(journals.values()), revocations)


def _read_journal(frames: FrameReader) -> Journal:
    name = frames.sized()
    if len(name) > MAX_RUN_ID_SIZE:
        raise Malformed(f"a run id is over the limit of {MAX_RUN_ID_SIZE:,} bytes")
    try:
        run = name.decode()
    except UnicodeDecodeError:
        raise Malformed("a run id is not UTF-8") from None
    signed, objects, redacted, anchor = frames.signed(), frames.objects(), frames.hashes(), frames.sized()
    if not signed:
        raise Malformed(f"run {run!r} has no entries")
    return Journal(
        run,
        signed,
        objects,
        frozenset(redacted),
        decode(anchor, Anchor, version=ANCHOR_VERSION, limit=MAX_ANCHOR_SIZE) if anchor else None,
    )


def _check_count(runs: int) -> None:
    if not 0 < runs <= MAX_RUNS:
        raise Malformed(f"a bundle holds 1 to {MAX_RUNS:,} runs, not {runs:,}")


def _check_size(data: bytes) -> None:
    if len(data) > MAX_BUNDLE_SIZE:
        raise Malformed(f"a bundle of {len(data):,} bytes is over the limit of {MAX_BUNDLE_SIZE:,}")
