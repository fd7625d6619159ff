"""Replacing and withdrawing the keys of a home's mesh."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cellmesh.cell.home.folder import DAY, RETIRED, Home
from cellmesh.cell.home.key_files import HomeError, certificates_in_text, key_at, read_file, write_file
from cellmesh.cell.worker import members
from cellmesh.coordinator.ledger.sequencer import SEQUENCERS
from cellmesh.coordinator.lifecycle.revocations import key_of
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import entries, revocations
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import (
    MAX_ROOTS,
    Certificate,
    Purpose,
    Trust,
    Untrusted,
    parse,
    root_text,
)
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed
from cellmesh.journal.keys import (
    Form,
    Key,
    Label,
    all_from_text,
    public_to_text,
    to_text,
)
from cellmesh.journal.records import Signed
from cellmesh.journal.revocations import Revocation
from cellmesh.journal.store.contract import scan

MAX_NAMED = 20


def rotate(home: Home, purpose: Purpose, name: str, public: bytes | None = None) -> Certificate:
    """Certify a new key for all that the old one had, and for as long. `public` is one made elsewhere."""
    home.root_key(f"rotate the key of {name!r}")
    held = _held(home.file(purpose, name, ".cert"))
    if not held:
        raise HomeError(f"{home.path} has no certificate of the {purpose} {name!r}: enrol it first")
    old, key_file = parse(held[0]), home.file(purpose, name, ".key")
    if public is None and not key_file.exists():
        raise HomeError(
            f"the key of {name!r} is kept elsewhere: make a new one there, and give its .pub file"
        )
    if public == old.public:
        raise HomeError(f"that is the key which {name!r} already has: make a new one")
    if public is None:
        key = Key.generate()
        write_file(key_file, key.to_text(), replace=True, mode=0o600)
        write_file(home.file(purpose, name, ".pub"), public_to_text(public := key.public), replace=True)
    days = max(1, (old.not_after - old.not_before) // DAY - 1)
    return parse(
        home.enroll(
            purpose,
            name,
            public=public,
            topology=old.topology,
            clearance=old.clearance,
            roles=old.roles,
            pool=old.pool,
            days=days,
            act=Act.ROTATE_KEY,
        )
    )


def rotate_root(home: Home) -> list[Path]:
    """Replace the root key, keep the old ones after it, and sign the home's certificates anew.

    Returns those certificates. If it is cut short, calling it again finishes the work.
    """
    trust, pending = home.trust(), home.path / "root.key.next"
    if not pending.exists():
        home.root_key("rotate the root")
        if len(trust.roots) >= MAX_ROOTS:
            raise HomeError(f"a mesh can have had at most {MAX_ROOTS} root keys")
    level_keys, key = home.all_level_keys(), key_at(pending)
    if key.public != trust.root.public:
        detail = {"purpose": Purpose.ROOT, "key": key.public.hex()}
        home.record(Act.ROTATE_KEY, "root", detail, home.root_key("rotate the root"))
        earlier = read_file(home.root_public_file, partial(all_from_text, Form.ROOT)) or []
        text = root_text(key, trust.levels, trust.mesh) + "".join(
            to_text(Form.ROOT, data) for data in earlier
        )
        write_file(home.root_public_file, text, replace=True)
    home.write_root_keys([key, *home.root_keys()])
    home.write_level_keys(level_keys.signed_anew(home.trust(), key))
    renewed = [file for file in sorted(home.path.glob("*/*.cert")) if _sign_anew(home, file, trust, key)]
    pending.unlink()
    return renewed


def _sign_anew(home: Home, file: Path, trust: Trust, root_key: Key) -> bool:
    """Only what a root that still stands has signed: a file in the home is no proof by itself."""
    data = _held(file)[0]
    try:
        trust.check(data)
    except Untrusted:
        return False
    body = data[:-SIGNATURE_SIZE]
    home.write_certificate(file, body + root_key.sign(Label.CERTIFICATE, body))
    return True


def revocable(home: Home, purpose: Purpose, name: str, *, retired_only: bool) -> list[Certificate]:
    """The certificates, one for each key, that the name has had. Of the root, the earlier ones."""
    trust = home.trust()
    if purpose is Purpose.ROOT:
        found = list(trust.roots[1:])
    else:
        suffixes = (RETIRED,) if retired_only else (RETIRED, ".cert")
        found = [parse(data) for suffix in suffixes for data in _held(home.file(purpose, name, suffix))]
    if not found and (retired_only or purpose is Purpose.ROOT):
        raise HomeError(
            f"{name!r} has no earlier key in {home.path}: `cellmesh rotate` replaces its key first"
        )
    if not found:
        raise HomeError(
            f"{home.path} has no certificate of the {purpose} {name!r}: give it with --certificate"
        )
    return list({certificate.public: certificate for certificate in found}.values())


async def require_unused(storage: Storage, withdrawn: Iterable[Certificate]) -> None:
    """Refuse to revoke keys with which a live cell signs, or which an unfinished run relies on."""
    trust, publics = storage.trust, {each.public for each in withdrawn}

    def is_lost(certificate: bytes) -> bool:
        issuer = trust.roots[-trust.roots_needed(certificate)]
        return not publics.isdisjoint((parse(certificate).public, issuer.public))

    async def relies(run: str) -> bool:
        found = set[bytes]()
        with suppress(Malformed, Untrusted):  # It cannot verify as it is.
            async for piece in storage.pieces(run):
                for body in (entries.decode(data) for data, _ in piece.entries):
                    for address in (body.key, *(body.objects if body.proof else ())):
                        # An earlier piece may have had it, or it may be no certificate.
                        with suppress(KeyError, Malformed):
                            parse(data := piece.objects[address])
                            found.add(data)
            return all(map(trust.check, found)) and any(map(is_lost, found))
        return False

    async def signs_checkpoints(lease: int) -> bool:
        listing = await storage.store.get(f"{SEQUENCERS}{lease}")
        with suppress(Malformed, Untrusted):  # Its root is revoked already, or not known here.
            return listing is not None and is_lost(listing.value)
        return False

    live = [member for member, _ in await members.live(storage.store, trust)]
    if cells := sorted({member.name for member in live if is_lost(member.certificate)}):
        cause = f"these cells still sign with it: {', '.join(cells)}. Give them their new files"
    elif cells := sorted({member.name for member in live if await signs_checkpoints(member.lease)}):
        cause = (
            f"these cells still sign checkpoints with it: {', '.join(cells)}. "
            "Give them the files of `cellmesh enroll --ledger`"
        )
    else:
        stored = (summaries.decode(item.value) async for item in scan(storage.store.hot, keys.RUNS))
        if not (runs := [run.id async for run in stored if not run.status.final and await relies(run.id)]):
            return
        more = f" and {len(runs) - MAX_NAMED:,} more" * (len(runs) > MAX_NAMED)
        cause = (
            f"these unfinished runs rely on it, and could never verify: {', '.join(runs[:MAX_NAMED])}{more}. "
            "Let them end or cancel them"
        )
    raise HomeError(
        f"the key is not revoked, since {cause}, and repeat this. If it may be in other hands, give --stolen"
    )


def certificates_in(file: Path) -> list[Certificate]:
    if not (held := _held(file)):
        raise HomeError(f"there is no file {file}: give the certificate of the key to revoke")
    return list(map(parse, held))


def revoke(home: Home, certificate: Certificate, place: int) -> tuple[Signed, Path]:
    """Withdraw a key from the runs that are not among the first `place` leaves, and keep that in the home."""
    trust, root_key = home.trust(), home.root_key(f"revoke the key of {certificate.name!r}")
    if certificate.mesh != trust.mesh:
        raise HomeError(f"the certificate of {certificate.name!r} is of another mesh, {certificate.mesh}")
    if certificate.public == root_key.public:
        raise HomeError("the current root cannot revoke itself: run `cellmesh rotate root` first")
    revocation = Revocation(
        v=revocations.VERSION,
        mesh=trust.mesh,
        public=certificate.public,
        name=certificate.name,
        place=place,
        time=time.time_ns() // 1_000_000,
    )
    trust.revoke(revocation.signed(root_key))
    # Revoking again must not move an earlier place forward.
    signed = next(
        each for each in trust.revocations if revocations.parse(each[0]).public == certificate.public
    )
    return signed, keep_revocation(home, signed)


async def revoked_already(
    home: Home, storage: Storage, withdrawn: Iterable[Certificate], since: int | None
) -> list[Revocation]:
    """Empty unless the home and the store have a revocation of each, from no later than `since`."""
    known = {revocations.parse(each[0]).public: each for each in home.trust().revocations}
    found = []
    for certificate in withdrawn:
        if (signed := known.get(certificate.public)) is None or not await storage.store.get(key_of(signed)):
            return []
        found.append(revocations.parse(signed[0]))
    return found if since is None or all(each.place <= since for each in found) else []


def revocation_file(home: Home, public: bytes) -> Path:
    return home.revocations_folder / f"{public.hex()[:32]}.revocation"


def keep_revocation(home: Home, signed: Signed) -> Path:
    file = revocation_file(home, revocations.parse(signed[0]).public)
    write_file(file, to_text(Form.REVOCATION, b"".join(signed)), replace=True)
    return file


def _held(file: Path) -> list[bytes]:
    return read_file(file, certificates_in_text) or []
