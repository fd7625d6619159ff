"""What a mesh's root key says about other keys, and who believes it."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Self

from msgspec import Meta, Struct

from cellmesh.journal.encoding import (
    MAX_INTEGER,
    SIGNATURE_SIZE,
    Count,
    Malformed,
    decode,
    digest,
    encode,
)
from cellmesh.journal.keys import KEY_SIZE, Form, Key, Label, from_text, signed_by, to_text

VERSION = 1
DEFAULT_LEVELS = ("public", "internal", "confidential", "secret")
FOREVER = MAX_INTEGER
MAX_CERTIFICATE_SIZE = 64 * 1024
MAX_NAME_LENGTH = 128
CACHED_CERTIFICATES = 4096


class Untrusted(Exception):
    """A key that the given root did not certify. Not a sign of tampering: the root may be the wrong one."""

    def __init__(self, message: str, seq: int | None = None) -> None:
        super().__init__(message)
        self.seq = seq
        """The entry that uses the key, where that is known."""


class Purpose(StrEnum):
    CELL = "cell"
    PERSON = "person"
    LEDGER = "ledger"
    ROOT = "root"


class Certificate(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    v: int
    mesh: str
    purpose: Purpose
    name: str
    public: Annotated[bytes, Meta(min_length=KEY_SIZE, max_length=KEY_SIZE)]
    not_before: Count
    not_after: Count
    """Milliseconds since 1970. Both ends are included."""
    topology: dict[str, str]
    clearance: str
    levels: tuple[str, ...]
    """The mesh's clearance levels, lowest first."""
    roles: tuple[str, ...]
    pool: bool

    def covers(self, name: str) -> bool:
        """A pool's certificate is for every `NAME-anything`, and any other for its own name alone."""
        if self.pool:
            return name.startswith(self.name + "-") and len(name) > len(self.name) + 1
        return name == self.name

    def valid_at(self, time: int) -> bool:
        return self.not_before <= time <= self.not_after

    def objection(self, purpose: Purpose, name: str, time: int) -> str | None:
        """Why the key may not sign as `name` at `time`, if it may not."""
        if self.purpose is not purpose:
            return f"the certificate of {self.name!r} is for a {self.purpose}, not a {purpose}"
        if not self.covers(name):
            return f"the certificate of {self.name!r} does not cover the name {name!r}"
        if not self.valid_at(time):
            state = "was not yet valid" if time < self.not_before else "had expired"
            return f"the certificate of {self.name!r} {state} at time {time}"
        return None


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or name != name.strip():
        raise Malformed(
            f"{name[:MAX_NAME_LENGTH]!r} cannot be a name: "
            f"use 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end"
        )


def parse(data: bytes) -> Certificate:
    """Read a certificate without asking who signed it."""
    certificate = decode(data[:-SIGNATURE_SIZE], Certificate, version=VERSION, limit=MAX_CERTIFICATE_SIZE)
    for name in (certificate.mesh, certificate.name, *certificate.levels, *certificate.roles):
        check_name(name)
    if len(set(certificate.levels)) != len(certificate.levels):
        raise Malformed("a clearance level is listed twice")
    if certificate.clearance not in certificate.levels:
        raise Malformed(
            f"{certificate.clearance!r} is not a clearance level of this mesh: "
            f"use one of {', '.join(certificate.levels)}"
        )
    if certificate.pool and certificate.purpose is not Purpose.CELL:
        raise Malformed("only cells form a pool")
    return certificate


def mesh_of(root_public: bytes) -> str:
    """The name that a mesh takes from its first root key."""
    return digest(root_public)[:10].hex()


def certify(
    root_key: Key,
    *,
    purpose: Purpose,
    name: str,
    public: bytes,
    mesh: str | None = None,
    not_before: int = 0,
    not_after: int = FOREVER,
    topology: Mapping[str, str] | None = None,
    clearance: str | None = None,
    levels: Sequence[str] = DEFAULT_LEVELS,
    roles: Sequence[str] = (),
    pool: bool = False,
) -> bytes:
    """A certificate's bytes: its body, then the root's signature. The default clearance is the lowest."""
    if not levels:
        raise Malformed("a mesh needs at least one clearance level")
    body = encode(
        {
            "v": VERSION,
            "mesh": mesh or mesh_of(root_key.public),
            "purpose": purpose.value,
            "name": name,
            "public": public,
            "not_before": not_before,
            "not_after": not_after,
            "topology": dict(topology or {}),
            "clearance": levels[0] if clearance is None else clearance,
            "levels": list(levels),
            "roles": sorted(set(roles)),
            "pool": pool,
        }
    )
    data = body + root_key.sign(Label.CERTIFICATE, body)
    parse(data)  # Never hand out a certificate that readers will refuse.
    return data


def root_text(root_key: Key, levels: Sequence[str] = DEFAULT_LEVELS) -> str:
    """A root's public file: a certificate that it signs for itself."""
    data = certify(root_key, purpose=Purpose.ROOT, name="root", public=root_key.public, levels=levels)
    return to_text(Form.ROOT, data)


class Trust:
    """Belief in one root, from the content of its public file. Raises `Malformed` for any other file."""

    def __init__(self, public_file: str | bytes) -> None:
        data = from_text(Form.ROOT, public_file)
        self.root = parse(data)
        if self.root.purpose is not Purpose.ROOT or not self._signed(data):
            raise Malformed("it is not a root's certificate signed by that root")
        self.mesh: str = self.root.mesh
        self.levels: tuple[str, ...] = self.root.levels
        self._cached = lru_cache(CACHED_CERTIFICATES)(self._check)

    def check(self, certificate_bytes: bytes) -> Certificate:
        """The certificate, if this root issued it. Its purpose and validity are the caller's to judge."""
        return self._cached(certificate_bytes)

    def _signed(self, data: bytes) -> bool:
        return signed_by(self.root.public, Label.CERTIFICATE, data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:])

    def _check(self, data: bytes) -> Certificate:
        try:
            certificate = parse(data)
        except Malformed as error:
            raise Untrusted(f"a certificate cannot be read: {error}") from None
        if certificate.mesh != self.mesh or not self._signed(data):
            raise Untrusted(
                f"the certificate of {certificate.name!r} in mesh {certificate.mesh} "
                f"was not issued by the root of mesh {self.mesh}"
            )
        if certificate.levels != self.levels:
            raise Untrusted(f"the certificate of {certificate.name!r} has other levels than its root")
        return certificate


class Identity(Struct, frozen=True):
    """A private key with its certificate, under one name that the certificate covers."""

    key: Key
    certificate: Certificate
    certificate_bytes: bytes
    id: bytes
    """The key id: the hash of the certificate."""
    name: str

    @classmethod
    def of(cls, key: Key, certificate_bytes: bytes, name: str | None = None) -> Self:
        certificate = parse(certificate_bytes)
        name = certificate.name if name is None else name
        check_name(name)
        if certificate.public != key.public:
            raise Malformed(f"the certificate of {certificate.name!r} is for another key")
        if not certificate.covers(name):
            covered = certificate.name + "-anything" if certificate.pool else certificate.name
            raise Malformed(f"the certificate is for {covered!r}, not {name!r}")
        return cls(key, certificate, certificate_bytes, digest(certificate_bytes), name)

    @property
    def mesh(self) -> str:
        return self.certificate.mesh
