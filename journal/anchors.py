"""The proof that a run is in the ledger."""

from collections.abc import Sequence
from typing import Annotated, Self

from msgspec import Meta, Struct, structs

from cellmesh.journal.attestations import MAX_STATEMENTS, Statement
from cellmesh.journal.certificates import Trust
from cellmesh.journal.checkpoints import Checkpoint, note, open_checkpoint, origin
from cellmesh.journal.encoding import Count, Hash, Malformed, Signature, decode, encode
from cellmesh.journal.ledger import is_included

ANCHOR_VERSION = 1
MAX_ANCHOR_SIZE = 512 * 1024


class Anchor(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Places a run's seal, or its start if it has no seal, in a checkpoint of the ledger."""

    certificate: bytes
    size: Count
    root: Hash
    signature: Signature
    index: Count
    proof: tuple[Hash, ...]
    v: int
    after: bytes | None = None
    """The attestation that the seal names."""
    before: (
        Annotated[tuple[tuple[Statement, tuple[Hash, ...]], ...], Meta(max_length=MAX_STATEMENTS)] | None
    ) = None
    """Each party's first statement on a checkpoint that has the seal, with the inclusion proof."""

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

    def encode(self) -> bytes:
        return encode(structs.asdict(self))

    @staticmethod
    def decode(data: bytes) -> "Anchor | None":
        """None for no bytes. Raises `Malformed`."""
        return decode(data, Anchor, version=ANCHOR_VERSION, limit=MAX_ANCHOR_SIZE) if data else None
