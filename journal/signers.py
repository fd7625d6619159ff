"""The keys that may administer a mesh, the root's and the cells', and the statements that they sign."""

from typing import Self, TypeVar

from msgspec import Struct, structs

from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Count, decode, encode
from cellmesh.journal.keys import Key, Label, signed_by

VERSION = 1


class Statement(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields of a body that say who signed it."""

    v: int = VERSION
    mesh: str
    time: Count
    clearance: str
    """How high it reaches: the signer's level, or a lower one."""
    cell: str | None = None
    certificate: bytes | None = None
    """Both are absent if the root signed it."""


S = TypeVar("S", bound=Statement)


class Signer(Struct, frozen=True):
    key: Key
    mesh: str
    clearance: str
    cell: str | None = None
    certificate: bytes | None = None

    @classmethod
    def of_root(cls, trust: Trust, key: Key) -> Self:
        return cls(key, trust.mesh, trust.levels[-1])

    @classmethod
    def of_cell(cls, cell: Identity) -> Self:
        return cls(cell.key, cell.mesh, cell.certificate.clearance, cell.name, cell.certificate_bytes)

    def sign(self, label: Label, time: int, **fields: object) -> bytes:
        """The body of a statement with these further fields, then its signature."""
        own = Statement(
            mesh=self.mesh, time=time, clearance=self.clearance, cell=self.cell, certificate=self.certificate
        )
        body = encode(structs.asdict(own) | fields)
        return body + self.key.sign(label, body)


def parse(signed: bytes, shape: type[S]) -> S:
    """Read a statement without asking who signed it. Raises `Malformed`."""
    return decode(signed[:-SIGNATURE_SIZE], shape, version=VERSION)


def candidates(trust: Trust, statement: Statement) -> list[bytes]:
    """The public keys whose signature would make a statement count. Raises `Untrusted`."""
    levels = trust.levels
    if statement.mesh != trust.mesh or statement.clearance not in levels:
        raise Untrusted("it is of another mesh")
    if statement.certificate is None and statement.cell is None:
        return [root.public for root in trust.roots if not trust.is_revoked(root.public)]
    certificate = trust.check(statement.certificate or b"")
    if objection := certificate.objection(Purpose.CELL, statement.cell or "", statement.time):
        raise Untrusted(objection)
    if levels.index(statement.clearance) > levels.index(certificate.clearance):
        raise Untrusted(f"it reaches {statement.clearance!r}, above the clearance of {statement.cell!r}")
    return [certificate.public]


def check(trust: Trust, label: Label, signed: bytes, statement: Statement) -> bytes:
    """Give the public key that signed a parsed statement. Raises `Untrusted`."""
    for public in candidates(trust, statement):
        if signed_by(public, label, signed[:-SIGNATURE_SIZE], signed[-SIGNATURE_SIZE:]):
            return public
    raise Untrusted("its signature is not that of a certified key that stands")
