"""The folder that holds a mesh's root, a machine's keys and the default store."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from cellmesh.cell.home import records
from cellmesh.cell.home.key_files import (
    DRAFT,
    REVOKED,
    HomeError,
    certificates_in_text,
    explained,
    key_at,
    read_file,
    read_trust,
    write_file,
)
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import (
    DEFAULT_LEVELS,
    FOREVER,
    Certificate,
    Identity,
    Purpose,
    Trust,
    Untrusted,
    certify,
    check_name,
    parse,
    root_text,
)
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.keys import Form, Key, from_text, public_to_text, split_text, to_text
from cellmesh.journal.levels import Grant, Levels
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.renewable import versions

__all__ = ["Home", "HomeError"]

DAY = 24 * 60 * 60 * 1000
NAMES_SHOWN = 3
ENROLLED_DAYS = 365
SELF_ENROLLED_DAYS = 3650
"""Long, since a running cell does not enrol itself, and the root's key lies beside this one anyway."""
RENEW_DAYS = 30
BACKDATED_DAYS = 1
"""So that a machine whose clock is behind can use a new certificate."""
MAX_STEM_LENGTH = 240
LOCK_POLL_SECONDS = 0.05
RETIRED = ".retired"
"""Beside a certificate, those that it replaced, so that their keys can be revoked later."""

_FOLDERS = {Purpose.CELL: "cells", Purpose.PERSON: "people", Purpose.LEDGER: "ledger"}
_PRIVATE = (
    "root.key",
    "root.key.next",
    "levels.key*",
    "cells/",
    "people/",
    "ledger/",
    "store.db*",
    "moved",
    "blobs/",
    "marks/",
    "records/",
    "scratch/",
    "services/",
)


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, so that a skill which changes directory does not move the store.
        self.path = Path(os.path.expanduser(path)).absolute()
        self.root_key_file = self.path / "root.key"
        self.root_public_file = self.path / "root.pub"
        self.level_keys_file = self.path / "levels.key"
        self.revocations_folder = self.path / REVOKED
        self.records_folder = self.path / "records"
        self.moved_file = self.path / "moved"
        """Has the address to which the home's own store was moved."""

    @classmethod
    def default(cls) -> Self:
        return cls(os.environ.get("CELLMESH_HOME") or ".cellmesh")

    @property
    def exists(self) -> bool:
        return os.path.exists(self.root_public_file)

    @property
    def store_address(self) -> str:
        return str(self.path / "store.db")

    @property
    def blobs_address(self) -> str:
        return str(self.path / "blobs")

    def create(self, levels: Sequence[str] | None = None) -> Self:
        """Make a new mesh here unless there is one. Of several processes, all end with the same root."""
        if not self.exists:
            wanted = DEFAULT_LEVELS if levels is None else levels
            with explained("cannot use these clearance levels"):
                root_text(Key.generate(), wanted)
            self._hide_from_git()
            # The keys come first, so `root.pub` alone always means that they are kept elsewhere.
            root_key = key_at(self.root_key_file)
            self.make_level_keys(Trust(public := root_text(root_key, wanted)), root_key)
            write_file(self.root_public_file, public, replace=False)
        if levels is not None and (found := self.trust().levels) != tuple(levels):
            raise HomeError(
                f"the mesh in {self.path} already has the clearance levels {', '.join(found)}, "
                "and they cannot change: use another home for a new mesh"
            )
        return self

    def _hide_from_git(self) -> None:
        """A folder with other things in it may be a project, whose files git must go on seeing."""
        file = self.path / ".gitignore"
        with explained(f"cannot use {self.path} as a home"):
            if not self.path.is_dir() or all(each.name.startswith(DRAFT) for each in self.path.iterdir()):
                write_file(file, "*\n", replace=False)
                return
            lines = file.read_text(errors="replace").splitlines() if file.exists() else []
            if "*" not in lines and (missing := [name for name in _PRIVATE if f"/{name}" not in lines]):
                with file.open("a") as end:
                    end.write("\n" * bool(lines) + "".join(f"/{name}\n" for name in missing))

    def trust(self) -> Trust:
        with explained(f"cannot use {self.root_public_file}"):
            if not self.root_public_file.exists():
                raise HomeError(
                    f"{self.path} holds no mesh: run `cellmesh init`, or copy your mesh's root.pub into it"
                )
        return read_trust(self.root_public_file)

    def root_key(self, wanted_for: str) -> Key:
        if not (found := self.root_keys()):
            raise HomeError(f"{self.path} has no root.key: {wanted_for} in the home that has it")
        if found[0].public != self.trust().root.public:
            raise HomeError(
                f"root.key and root.pub in {self.path} are of different meshes: restore the right one"
            )
        return found[0]

    def root_keys(self) -> list[Key]:
        """The newest first. The retired ones sign nothing, but open the level keys that were sent to them."""
        return read_file(self.root_key_file, Key.all_from_text) or []

    def write_root_keys(self, keys: Sequence[Key]) -> None:
        text = "".join(dict.fromkeys(key.to_text() for key in keys))
        write_file(self.root_key_file, text, replace=True, mode=0o600)

    def signer(self) -> Signer:
        """For acts of administration: the root's key, or else that of the most highly cleared cell here."""
        trust = self.trust()
        if os.path.exists(self.root_key_file):
            return Signer.of_root(trust, self.root_key("administer the mesh"))
        cells = []
        for file in sorted((self.path / _FOLDERS[Purpose.CELL]).glob("*.cert")):
            with suppress(HomeError):
                found = self._certificate(Purpose.CELL, holder := unquote(file.stem))
                if found is not None and found[0].valid_at(_now()):
                    cells.append(self._identity(Purpose.CELL, holder, holder + "-admin" * found[0].pool))
        best = max(
            filter(None, cells), key=lambda c: trust.levels.index(c.certificate.clearance), default=None
        )
        if best is None:
            raise HomeError(
                f"an act of administration is signed, and {self.path} has neither root.key nor a "
                "cell's key: use a home that has one, or go through a cell with --url"
            )
        return Signer.of_cell(best)

    def record(self, act: Act, subject: str, detail: object, root_key: Key) -> None:
        """Before an act that needs no store. The record reaches the ledger when the home next opens one."""
        records.keep(self.records_folder, Signer.of_root(self.trust(), root_key), act, subject, detail)

    def make_level_keys(self, trust: Trust, root_key: Key) -> None:
        """Unless the home has them."""
        self.write_level_keys(Grant.generate(trust, root_key, _now()), replace=False)

    def write_level_keys(self, keys: Grant, *, replace: bool = True) -> None:
        write_file(self.level_keys_file, to_text(Form.LEVEL_KEYS, keys.encode()), replace=replace, mode=0o600)

    def level_keys(self) -> Grant | None:
        """The private keys of all levels, which the root's home has."""
        return read_file(self.level_keys_file, lambda text: Grant.decode(from_text(Form.LEVEL_KEYS, text)))

    def grants(self) -> list[Grant]:
        """All level keys that this home can open: the root's, or else those that came with certificates."""
        if (everything := self.level_keys()) is not None:
            return [everything]
        found = []
        for file in self._certificate_files():
            if (sealed := _sealed_keys(file)) and (key := read_file(file.with_suffix(".key"), Key.from_text)):
                with explained(f"cannot use {file}"):
                    found.append(Grant.unsealed(sealed, key))
        return found

    def all_level_keys(self) -> Grant:
        if (keys := self.level_keys()) is None:
            raise HomeError(
                f"{self.level_keys_file} is missing: restore it from the backup of the root's home, or "
                "run `cellmesh upgrade` if an earlier release made this mesh"
            )
        with explained(f"cannot use {self.level_keys_file}"):
            Levels.checked(self.trust().for_run_sealed_at(-1), keys.levels)
        return keys

    def grants_stamp(self) -> list[tuple[int, int, int]]:
        """Changes when `grants` may have."""
        files = [self.level_keys_file, self.root_key_file]
        if not self.level_keys_file.exists():
            files = [each for file in self._certificate_files() for each in (file, file.with_suffix(".key"))]
        return versions(files)

    def has_granted(self) -> bool:
        """Whether a certificate here carries level keys. If not, the home may be of format 1."""
        return any(map(_sealed_keys, self._certificate_files()))

    def holder_keys(self) -> list[Key]:
        """Those to which new level keys are sent: the root's, or else those of its cells and people."""
        if self.level_keys_file.exists():
            return self.root_keys()
        files = (file.with_suffix(".key") for file in self._certificate_files())
        return [key for file in files if (key := read_file(file, Key.from_text))]

    def holders(self, trust: Trust) -> dict[bytes, int]:
        """By public key, the rank of each who gets new level keys. A replaced key may still be in use."""
        found = {trust.root.public: len(trust.levels) - 1}
        for file, current in self.standing(trust).items():
            rank = trust.levels.index(parse(current).clearance)
            for data in (*_retired(file), current):
                if holder := _standing(trust, data):
                    found[holder.public] = min(rank, trust.levels.index(holder.clearance))
        return found

    def standing(self, trust: Trust) -> dict[Path, bytes]:
        """By file, the certificates of cells and people here that are neither revoked nor expired."""
        found = {file: _first_certificate(file) for file in self._certificate_files()}
        return {file: data for file, data in found.items() if _standing(trust, data)}

    def renew_grants(self, trust: Trust) -> list[Path]:
        """Give the certificates here the level keys as they are now. Revoked and expired ones lose theirs."""
        standing = self.standing(trust)
        for file in self._certificate_files():
            if file in standing:
                self.write_certificate(file, standing[file])
            elif _sealed_keys(file):
                write_file(file, to_text(Form.CERTIFICATE, _first_certificate(file)), replace=True)
        return list(standing)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Keeps other processes from changing the mesh's level keys meanwhile."""
        import fcntl  # Here, since an auditor's system may lack it.

        folder = os.open(self.path, os.O_RDONLY)
        try:
            while True:
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await asyncio.sleep(LOCK_POLL_SECONDS)
            yield
        finally:
            os.close(folder)

    def _certificate_files(self) -> list[Path]:
        folders = (self.path / _FOLDERS[purpose] for purpose in (Purpose.CELL, Purpose.PERSON))
        return [file for folder in folders for file in sorted(folder.glob("*.cert"))]

    def write_certificate(self, file: Path, data: bytes, *, stays_here: bool = False) -> None:
        """With the keys of its level and those below, which only its own key can open.

        One that `stays_here` can do without, as it must in a home that has yet to be upgraded.
        """
        certificate, text = parse(data), to_text(Form.CERTIFICATE, data)
        bare = stays_here and not self.level_keys_file.exists() and _sealed_keys(file) is None
        if certificate.purpose is not Purpose.LEDGER and not bare:
            keys = self.all_level_keys()
            grant = keys.up_to(certificate.levels.index(certificate.clearance))
            with explained(f"cannot enrol {certificate.name!r}"):
                text += to_text(Form.SEALED_LEVEL_KEYS, grant.sealed_to(certificate.public))
        write_file(file, text, replace=True)

    def file(self, purpose: Purpose, name: str, suffix: str) -> Path:
        """Where the `.key`, `.pub` or `.cert` of a name is kept."""
        with explained(f"cannot name a {purpose}"):
            check_name(name)
        stem = quote(name, safe="@+")
        if len(stem) > MAX_STEM_LENGTH:
            raise HomeError(f"the name {name!r} is too long for a file: choose a shorter one")
        return self.path / _FOLDERS[purpose] / (stem + suffix)

    def people(self) -> dict[str, tuple[str, ...]]:
        """Those whose certificates are here, with the roles that these claim."""
        found: dict[str, tuple[str, ...]] = {}
        for file in sorted((self.path / _FOLDERS[Purpose.PERSON]).glob("*.cert")):
            roles = None
            with suppress(HomeError):
                roles = read_file(file, lambda text: parse(certificates_in_text(text)[0]).roles)
            found[unquote(file.stem)] = roles or ()
        return found

    def make_key(self, purpose: Purpose, name: str) -> Path:
        """Make a private key here unless there is one. Returns the public file to take to the root."""
        public_file = self.file(purpose, name, ".pub")
        write_file(public_file, public_to_text(key_at(self.file(purpose, name, ".key")).public), replace=True)
        return public_file

    def is_key_elsewhere(self, purpose: Purpose, name: str) -> bool:
        """Whether the name's certificate is for a key made elsewhere. A key that it replaced may be here."""
        file = self.file(purpose, name, ".cert")
        if (key := read_file(file.with_suffix(".key"), Key.from_text)) is None:
            return file.exists()
        return any(parse(data).public == key.public for data in _retired(file))

    def enroll(
        self,
        purpose: Purpose,
        name: str,
        *,
        public: bytes | None = None,
        topology: Mapping[str, str] | None = None,
        clearance: str | None = None,
        roles: Sequence[str] = (),
        pool: bool = False,
        days: int = ENROLLED_DAYS,
        stays_here: bool = False,
        act: Act | None = None,
    ) -> bytes:
        """Certify `public`, or else a key kept in this home. Writes the `.cert` and returns its bytes.

        Without an `act` to record, the root's home is only certifying a process of its own.
        """
        trust = self.trust()
        root_key = self.root_key(f"enrol {name!r}")
        if days < 1:
            raise HomeError(f"cannot enrol {name!r} for {days} days: give at least 1")
        public = key_at(self.file(purpose, name, ".key")).public if public is None else public
        if trust.is_revoked(public):
            raise HomeError(f"the key of {name!r} has been revoked: make another with `cellmesh rotate`")
        now = _now()
        with explained(f"cannot enrol {name!r}"):
            data = certify(
                root_key,
                mesh=trust.mesh,
                levels=trust.levels,
                purpose=purpose,
                name=name,
                public=public,
                not_before=now - BACKDATED_DAYS * DAY,
                not_after=min(now + days * DAY, FOREVER),
                topology=topology,
                clearance=clearance,
                roles=roles,
                pool=pool,
            )
        if act is not None:
            self.record(act, name, records.facts(parse(data)), root_key)
        _retire(file := self.file(purpose, name, ".cert"), public)
        self.write_certificate(file, data, stays_here=stays_here)
        return data

    def cell_files(self, name: str) -> list[Path]:
        """Those that `cell_identity` may read."""
        holders = [name, *_pools(name)]
        return [self.file(Purpose.CELL, each, suffix) for each in holders for suffix in (".cert", ".key")]

    def cell_identity(
        self,
        name: str,
        topology: Mapping[str, str] | None = None,
        clearance: str | None = None,
        *,
        may_enroll: bool = True,
    ) -> Identity:
        """The cell's own key or its pool's. A topology or clearance that is not given stays as certified."""
        identity = self._identity(Purpose.CELL, name, name) or self._pool_identity(name)
        can_enroll = may_enroll and os.path.exists(self.root_key_file)
        if identity is None:
            problem: str | None = "has no certificate"
        else:
            old = identity.certificate
            problem = _unfit(old, topology, clearance)
            if problem is None and not (can_enroll and old.not_after < _now() + RENEW_DAYS * DAY):
                return identity
            topology = old.topology if topology is None else topology
            clearance = old.clearance if clearance is None else clearance
        if not can_enroll:
            advice = self._how_to_enroll(Purpose.CELL, name)
            if identity is None and (names := " or ".join(self._cell_names()[:NAMES_SHOWN])):
                advice = f"name it {names}, which this home is enrolled for, or {advice}"
            raise HomeError(f"cell {name!r} {problem}: {advice}")
        data = self.enroll(
            Purpose.CELL,
            name,
            topology=topology,
            clearance=clearance,
            days=SELF_ENROLLED_DAYS,
            stays_here=True,
        )
        return Identity.of(key_at(self.file(Purpose.CELL, name, ".key")), data)

    def person_identity(self, name: str) -> Identity:
        """People never enrol themselves: their roles are the root's to give."""
        identity = self._identity(Purpose.PERSON, name, name)
        problem = "has no certificate" if identity is None else _unfit(identity.certificate, None, None)
        if identity is None or problem:
            raise HomeError(f"person {name!r} {problem}: {self._how_to_enroll(Purpose.PERSON, name)}")
        return identity

    def _cell_names(self) -> list[str]:
        """Those that the keys here can sign as."""
        names = []
        for key_file in sorted((self.path / _FOLDERS[Purpose.CELL]).glob("*.key")):
            with suppress(HomeError, Malformed):
                if found := _standing(self.trust(), _first_certificate(key_file.with_suffix(".cert"))):
                    names.append(f"{found.name}-anything" if found.pool else found.name)
        return names

    def _how_to_enroll(self, purpose: Purpose, name: str) -> str:
        return (
            "run `cellmesh enroll` in the home that has the mesh's root.key, and put the certificate "
            f"at {self.file(purpose, name, '.cert')}, beside its private key"
        )

    def _certificate(self, purpose: Purpose, holder: str) -> tuple[Certificate, bytes] | None:
        trust = self.trust()

        def checked(text: bytes) -> tuple[Certificate, bytes]:
            data = certificates_in_text(text)[0]
            if trust.is_revoked(parse(data).public):
                raise Untrusted("its key has been revoked: make another with `cellmesh rotate`")
            certificate = trust.check(data)
            if certificate.purpose is not purpose:
                raise Malformed(f"it is the certificate of a {certificate.purpose}, not of a {purpose}")
            return certificate, data

        return read_file(self.file(purpose, holder, ".cert"), checked)

    def _identity(self, purpose: Purpose, holder: str, name: str) -> Identity | None:
        found = self._certificate(purpose, holder)
        if found is None:
            return None
        key_file = self.file(purpose, holder, ".key")
        key = read_file(key_file, Key.from_text)
        if key is None:
            raise HomeError(
                f"{holder!r} is enrolled, but its private key is not at {key_file}: "
                "work where that key is, or choose another name"
            )
        with explained(f"cannot use {self.file(purpose, holder, '.cert')}"):
            return Identity.of(key, found[1], name)

    def _pool_identity(self, name: str) -> Identity | None:
        """From the pool with the longest name that covers this one."""
        for pool in _pools(name):
            found = self._certificate(Purpose.CELL, pool)
            if found is not None and found[0].covers(name):
                return self._identity(Purpose.CELL, pool, name)
        return None


def _pools(name: str) -> Iterator[str]:
    while name := name.rpartition("-")[0]:
        if name == name.strip():
            yield name


def _standing(trust: Trust, data: bytes) -> Certificate | None:
    with suppress(Untrusted):  # A file in the home is no proof by itself.
        if (certificate := trust.check(data)).not_after >= _now():
            return certificate
    return None


def _retired(file: Path) -> list[bytes]:
    return read_file(file.with_suffix(RETIRED), certificates_in_text) or []


def _retire(file: Path, public: bytes) -> None:
    """Before a certificate of the key `public` replaces the file, keep those of the name's other keys."""
    earlier, retired = _retired(file), file.with_suffix(RETIRED)
    found = list(earlier)
    with suppress(HomeError, Malformed):  # Enrolling again mends a damaged file.
        parse(current := _first_certificate(file))
        found.append(current)
    if (others := [data for data in dict.fromkeys(found) if parse(data).public != public]) == earlier:
        return
    if others:
        write_file(retired, "".join(to_text(Form.CERTIFICATE, data) for data in others), replace=True)
    else:
        retired.unlink(missing_ok=True)


def _first_certificate(file: Path) -> bytes:
    return (read_file(file, certificates_in_text) or [b""])[0]


def _sealed_keys(file: Path) -> bytes | None:
    return (read_file(file, partial(split_text, Form.SEALED_LEVEL_KEYS)) or (b"", None))[1]


def _now() -> int:
    return time.time_ns() // 1_000_000


def _unfit(certificate: Certificate, topology: Mapping[str, str] | None, clearance: str | None) -> str | None:
    now = _now()
    if now > certificate.not_after:
        return "has a certificate that has expired"
    if now < certificate.not_before:
        return "has a certificate that is not valid yet (is the clock right?)"
    if topology is not None and dict(topology) != certificate.topology:
        return f"is certified for the topology {certificate.topology}, not {dict(topology)}"
    if clearance is not None and clearance != certificate.clearance:
        return f"is certified for the clearance {certificate.clearance!r}, not {clearance!r}"
    return None
