"""Opening the store and blob store of a home's mesh, and its ledger key."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from cellmesh.cell.config import Config
from cellmesh.cell.home.folder import SELF_ENROLLED_DAYS, Home
from cellmesh.cell.home.key_files import HomeError, explained, read_file
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.blobs import APART
from cellmesh.coordinator.runs.mark_copies import MarkCopies
from cellmesh.coordinator.runs.marks import Marks
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.keys import Form, Key, from_text
from cellmesh.journal.levels import Levels, keys_of
from cellmesh.journal.store.addresses import StoreOptions, open_blobs, open_store
from cellmesh.journal.store.contract import Created, Put, Store, StoreError, Unavailable

MARKER = "mesh"
LEDGER = "ledger"
"""The name under which the key that signs checkpoints is enrolled."""
LAYOUT = 1
"""The version of the keys and values that cellmesh keeps in a store."""

log = logging.getLogger("cellmesh")


class _Marker(msgspec.Struct):
    layout: int
    mesh: str
    id: str | None = None
    """Tells the stores of one mesh apart, for their high-water marks."""


def store_address(home: Home, config: Config) -> str:
    return config.store or os.environ.get("CELLMESH_STORE") or home.store_address


def blobs_address(home: Home, config: Config) -> tuple[str, bool]:
    """And whether to write there: a folder in the home is no place for a mesh of several hosts."""
    named = _named_blobs(config)
    return named or home.blobs_address, bool(named) or "://" not in store_address(home, config)


def ledger_identity(home: Home) -> Identity | None:
    """The key that signs checkpoints. A home with the root's key enrols it; another may have none."""
    certificate = home.file(Purpose.LEDGER, LEDGER, ".cert")
    if not certificate.exists():
        if not home.root_key_file.exists():
            return None
        home.enroll(Purpose.LEDGER, LEDGER, days=SELF_ENROLLED_DAYS)
    # The home that holds the root also keeps the certificates of keys that were made elsewhere.
    if (key := read_file(home.file(Purpose.LEDGER, LEDGER, ".key"), Key.from_text)) is None:
        return None
    with explained(f"cannot use {certificate}"):
        data = from_text(Form.CERTIFICATE, certificate.read_bytes())
        if objection := home.trust().check(data).objection(Purpose.LEDGER, LEDGER, clock.now()):
            raise Untrusted(f"{objection}: enrol it again")
        return Identity.of(key, data)


@asynccontextmanager
async def connected(home: Home, config: Config, clearance: str | None = None) -> AsyncIterator[Storage]:
    """With a `clearance`, the keys of higher levels are left unused even if the home has them."""
    trust = home.trust()
    address, named = blobs_address(home, config)
    blobs = open_blobs(address, home.path)
    store = await open_store(store_address(home, config), StoreOptions.from_environment())
    try:
        marker = await _marker(store, trust.mesh)
        if marker.layout != LAYOUT:
            raise StoreError(
                f"the store was written by a newer cellmesh (layout {marker.layout}): upgrade this one"
            )
        if marker.mesh != trust.mesh:
            raise StoreError(
                f"the store belongs to mesh {marker.mesh}, but {home.root_public_file} is the root of mesh "
                f"{trust.mesh}: use a home that has that mesh's root.pub, or another store"
            )
        storage = Storage(store, blobs, trust, await _keyring(home, trust, store, clearance), named=named)
        storage.marks = Marks(store, _mark_copies(home, config, storage, marker))
        storage.enrolled = home.people
        await revocations.load(storage)
        with suppress(Unavailable):  # Much can be done without the blob store.
            if await storage.blobs.is_foreign():
                log.warning("%s", APART)
        try:
            yield storage
        finally:
            await storage.marks.close()
    finally:
        await store.close()


async def _keyring(home: Home, trust: Trust, store: Store, clearance: str | None) -> Keyring:
    """The first process that has the mesh's public level keys leaves them in the store, for all others."""
    grants = home.grants()
    while (item := await store.get(keys.LEVELS)) is None:
        if not grants:
            raise HomeError(
                f"neither {home.path} nor the store has the mesh's level keys: start a cell first, or use "
                "a home that is enrolled"
            )
        newest = max(
            (grant.levels for grant in grants), key=lambda each: Levels.checked(trust, each).generation
        )
        await store.commit([Put(keys.LEVELS, newest)], [Created(keys.LEVELS, 0)])
    if clearance is not None:
        grants = [grant.up_to(trust.levels.index(clearance)) for grant in grants]
    return Keyring(trust.levels, Levels.checked(trust, item.value), keys_of(grants))


def _mark_copies(home: Home, config: Config, storage: Storage, marker: _Marker) -> MarkCopies:
    address, folders = store_address(home, config), [home.path / "marks"]
    if "://" in address:
        place = address.partition("://")[2].partition("/")[2]
    else:
        file = Path(address.removeprefix("sqlite:")).expanduser().resolve()
        place = str(file)
        if file.parent != home.path.resolve():  # Its processes may have other homes, or read-only ones.
            folders.append(file.with_name(f"{file.name}-marks"))
    blobs = storage.blobs if _named_blobs(config) else None
    # An earlier release gave a store no id. To write one now would leave it out of the earlier backups.
    return MarkCopies(blobs, marker.id or keys.tag(place), folders)


def _named_blobs(config: Config) -> str | None:
    return config.blobs or os.environ.get("CELLMESH_BLOBS")


async def _marker(store: Store, mesh: str) -> _Marker:
    while (item := await store.get(MARKER)) is None:
        marker = _Marker(LAYOUT, mesh, os.urandom(16).hex())
        await store.commit([Put(MARKER, msgspec.json.encode(marker))], [Created(MARKER, 0)])
    return msgspec.json.decode(item.value, type=_Marker)
