"""What a mesh's root key says about other keys, and who believes it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import takewhile
from typing import Self

from msgspec import Struct

from cellmesh.journal import revocations
from cellmesh.journal.encoding import (
    MAX_INTEGER,
    SIGNATURE_SIZE,
    Count,
    Malformed,
    decode,
    digest,
    encode,
)
from cellmesh.journal.keys import Form, Key, Label, Public, all_from_text, signed_by, to_text
from cellmesh.journal.records import Signed
from cellmesh.journal.revocations import MAX_REVOCATIONS, Revocation

VERSION = 1
DEFAULT_LEVELS = ("public", "internal", "confidential", "secret")
FOREVER = MAX_INTEGER
MAX_CERTIFICATE_SIZE = 64 * 1024
MAX_NAME_LENGTH = 128
MAX_ROOTS = 64
CACHED_CERTIFICATES = 4096


class Untrusted(Exception):
    """A key that the given root did not certify, or has revoked. Not in itself a sign of tampering."""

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
    public: Public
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


def root_text(root_key: Key, levels: Sequence[str] = DEFAULT_LEVELS, mesh: str | None = None) -> str:
    """A root's public file: a certificate that it signs for itself."""
    data = certify(
        root_key, purpose=Purpose.ROOT, name="root", public=root_key.public, levels=levels, mesh=mesh
    )
    return to_text(Form.ROOT, data)


class Trust:
    """Belief in a mesh's root, from the content of its `public_file`. Raises `ValueError` for any other.

    After a rotation the file holds every root key that the mesh has had, the newest first.
    """

    def __init__(self, public_file: str | bytes) -> None:
        found = all_from_text(Form.ROOT, public_file)
        if len(found) > MAX_ROOTS:
            raise Malformed(f"it holds more than {MAX_ROOTS} roots")
        self.roots = tuple(map(parse, found))
        self.root = self.roots[0]
        self.mesh: str = self.root.mesh
        self.levels: tuple[str, ...] = self.root.levels
        for root, data in zip(self.roots, found, strict=True):
            if root.purpose is not Purpose.ROOT or not _issued(root, data):
                raise Malformed("it is not a root's certificate signed by that root")
            if (root.mesh, root.levels) != (self.mesh, self.levels):
                raise Malformed("it holds the roots of different meshes: give each in a file of its own")
        self._cached = lru_cache(CACHED_CERTIFICATES)(self._check)
        self._revoked: dict[bytes, tuple[Revocation, Signed]] = {}
        self._sealed_at: int | None = None

    def check(self, certificate_bytes: bytes) -> Certificate:
        """Give the certificate in `certificate_bytes`, of any purpose and dates. Raises `Untrusted`."""
        certificate, issuer = self._cached(certificate_bytes)
        if self._revoked:
            if self.is_revoked(certificate.public):
                raise Untrusted(f"the key of {certificate.name!r} has been revoked")
            if self.is_revoked(issuer.public):
                raise Untrusted(f"the root key that certified {certificate.name!r} has been revoked")
        return certificate

    def roots_needed(self, certificate_bytes: bytes) -> int:
        """Count the roots from the first to the one that signed `certificate_bytes`. Raises `Untrusted`."""
        return len(self.roots) - self.roots.index(self._cached(certificate_bytes)[1])

    def learn_roots(self, newer: "Trust") -> None:
        """Also believe the root keys that a `newer` file has added. Raises `Untrusted` if it lacks any."""
        if newer.roots[-len(self.roots) :] != self.roots:
            raise Untrusted(
                f"it lacks a root key of mesh {self.mesh}: copy all of the latest root.pub of that mesh"
            )
        self.roots, self.root = newer.roots, newer.root

    def is_revoked(self, public: bytes) -> bool:
        """Whether this `public` key has been revoked."""
        known = self._revoked.get(public)
        return known is not None and (self._sealed_at is None or self._sealed_at >= known[0].place)

    @property
    def revocations(self) -> list[Signed]:
        """For each revoked key, the revocation with the earliest place."""
        return [signed for _, signed in self._revoked.values()]

    def revoke(self, signed: Signed) -> Revocation:
        """Accept a `signed` revocation, and give it parsed. Raises `Malformed` or `Untrusted`."""
        revocation = revocations.parse(signed[0])
        known = self._revoked.get(revocation.public)
        if known is not None and known[1] == signed:
            return revocation
        # Only a later root may revoke a root, or a stolen old key could revoke the one that replaced it.
        signers = takewhile(lambda root: root.public != revocation.public, self.roots)
        if revocation.mesh != self.mesh or not any(
            signed_by(root.public, Label.REVOCATION, *signed) for root in signers
        ):
            raise Untrusted(
                f"a revocation was not issued by the root of mesh {self.mesh}: is root.pub current?"
            )
        if known is None and len(self._revoked) >= MAX_REVOCATIONS:
            raise Malformed(f"a mesh has at most {MAX_REVOCATIONS:,} revocations")
        if known is None or revocation.place < known[0].place:
            self._revoked[revocation.public] = revocation, signed
        return revocation

    def knowing(self, more: Iterable[Signed]) -> Self:
        """Give a copy that knows `more` revocations. Raises as `revoke` does."""
        trust = copy.copy(self)
        trust._revoked = dict(self._revoked)
        for signed in more:
            trust.revoke(signed)
        return trust

    def for_run_sealed_at(self, place: int | None) -> Self:
        """Give a view for a run sealed at this `place` of the ledger. With None, every revocation counts."""
        trust = copy.copy(self)
        trust._sealed_at = place
        return trust

    def _check(self, data: bytes) -> tuple[Certificate, Certificate]:
        try:
            certificate = parse(data)
        except Malformed as error:
            raise Untrusted(f"a certificate cannot be read: {error}") from None
        issuer = next((root for root in self.roots if _issued(root, data)), None)
        if certificate.mesh != self.mesh or issuer is None:
            raise Untrusted(
                f"the certificate of {certificate.name!r} in mesh {certificate.mesh} "
                f"was not issued by the root of mesh {self.mesh}"
            )
        if certificate.levels != self.levels:
            raise Untrusted(f"the certificate of {certificate.name!r} has other levels than its root")
        return certificate, issuer


def _issued(root: Certificate, data: bytes) -> bool:
    return signed_by(root.public, Label.CERTIFICATE, data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:])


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
