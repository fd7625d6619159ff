"""Opening the store and blob store of a home's mesh, and its ledger key."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from cellmesh.cell.config import Config
from cellmesh.cell.home import records, store_copies
from cellmesh.cell.home.folder import SELF_ENROLLED_DAYS, Home
from cellmesh.cell.home.key_files import explained, read_file
from cellmesh.cell.home.level_keys import KeyFollower
from cellmesh.coordinator.lifecycle import admin_copies, revocations
from cellmesh.coordinator.lifecycle.outsiders import BlobPlace
from cellmesh.coordinator.runs import attestations, clock, keys, marker
from cellmesh.coordinator.runs.blobs import APART
from cellmesh.coordinator.runs.mark_copies import MarkCopies
from cellmesh.coordinator.runs.marker import Marker
from cellmesh.coordinator.runs.marks import Marks
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Identity, Purpose, Untrusted
from cellmesh.journal.keys import Form, Key, from_text
from cellmesh.journal.store.addresses import StoreOptions, open_blobs, open_store, sqlite_file
from cellmesh.journal.store.blobs import NoBlobs
from cellmesh.journal.store.contract import Blobs, ReadOnly, Store, StoreError, Unavailable
from cellmesh.journal.store.shifted import ShiftedStore

LEDGER = "ledger"
"""The name under which the key that signs checkpoints is enrolled."""
OUTDATED = (
    "the store is of format 1, or its upgrade was cut short: stop every cell, run `cellmesh upgrade` in the "
    "home that has root.key, and give each other home its .cert file from there again"
)

log = logging.getLogger("cellmesh")


def store_address(home: Home, config: Config) -> str:
    """A home whose store has moved makes no new one, which would start a second history of the mesh."""
    if named := config.store or os.environ.get("CELLMESH_STORE"):
        return named
    if not os.path.exists(home.store_address) and (address := read_file(home.moved_file, bytes.decode)):
        raise marker.moved_to(address)
    return home.store_address


def store_file(home: Home, config: Config) -> Path | None:
    """None for a store on etcd."""
    return sqlite_file(store_address(home, config))


def blobs_address(home: Home, config: Config) -> tuple[str, bool]:
    """And whether to write there: a folder in the home is no place for a mesh of several hosts."""
    named = _named_blobs(config)
    return named or home.blobs_address, bool(named or store_file(home, config))


def blobs_place(home: Home, config: Config) -> BlobPlace:
    """By which cells tell that they name the same blob store. The cells of a SQLite file have one host."""
    address, named = blobs_address(home, config)
    if "://" in address:
        return BlobPlace(keys.tag(address.rstrip("/")), None)
    folder = os.fsencode(os.path.abspath(os.path.expanduser(address))).hex()
    host = None if store_file(home, config) else keys.tag(socket.gethostname())
    return BlobPlace(keys.tag(folder) if named else None, host)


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
    async with _opened(home, config, clearance) as storage:
        with suppress(ReadOnly):
            await records.deliver(home.records_folder, storage)
        yield storage


def for_repair(
    home: Home, config: Config, *despite: type[marker.Left | store_copies.Copied], take_over: bool = False
) -> AbstractAsyncContextManager[Storage]:
    """The admin records that wait in the home go on waiting. `despite` names refusals that do not apply.

    With `take_over` the blob store may be another store's.
    """
    return _opened(home, config, None, despite, take_over)


@asynccontextmanager
async def _opened(
    home: Home,
    config: Config,
    clearance: str | None,
    despite: tuple[type[StoreError], ...] = (),
    take_over: bool = False,
) -> AsyncIterator[Storage]:
    trust, file = home.trust(), store_file(home, config)
    blobs_at, named = blobs_address(home, config)
    blobs = open_blobs(blobs_at, home.path)
    if not take_over:
        await store_copies.require_no_new_file(file, blobs)
    store = plain = await open_store(store_address(home, config), StoreOptions.from_environment())
    try:
        if named and not take_over:
            await store_copies.require_own_blobs(store, blobs)
        elif not named and await store_copies.has_anothers_blobs(store, blobs):
            blobs = NoBlobs()  # The home's folder is that of its SQLite store.
        found, _ = await marker.read(store, home.root_public_file, trust.mesh)
        if found.base:
            store = ShiftedStore(store, found.base)
        if not found.is_current:
            await _upgrade(home, store, blobs, named)
            found, _ = await marker.read(store, home.root_public_file, trust.mesh)
        this = store_copies.Located(plain, found, await plain.place())

        async def require_still_original() -> None:  # The address may lead to another cluster by then.
            await store_copies.require_original(await store_copies.locate(plain), blobs, blobs_at)

        with suppress(*despite):
            found.require_unmoved()
            if named:
                await store_copies.require_original(this, blobs, blobs_at)
        branch = await store_copies.branch(this, Path(home.store_address))
        await revocations.load(store, trust)
        follower = KeyFollower(home, trust, store, clearance, blobs)
        storage = Storage(store, blobs, trust, await follower.keyring(), named=named)
        await follower.complete_file(storage.keyring)
        _add_marks(home, config, storage, found, branch)
        if named and file is None:
            storage.require_original = require_still_original
        storage.enrolled = home.people
        storage.signer, storage.ledger_key = home.signer, partial(ledger_identity, home)
        await attestations.load(storage)
        with suppress(Unavailable):  # Much can be done without the blob store.
            if await storage.blobs.is_foreign():
                log.warning("%s", APART)
        following = asyncio.create_task(follower.follow(storage.keyring))
        try:
            yield storage
        finally:
            following.cancel()
            await asyncio.wait([following])
            if storage.uncopied:
                await admin_copies.copy_own(storage)
            await storage.marks.close()
    finally:
        await store.close()


@asynccontextmanager
async def existing_store(home: Home, config: Config) -> AsyncIterator[Store]:
    """The store alone, in whatever format. A file that is not there is not made."""
    address = store_address(home, config)
    if (file := sqlite_file(address)) and not file.exists():
        raise StoreError(f"there is no store at {address}: check CELLMESH_STORE, or run `cellmesh init`")
    store = await open_store(address, StoreOptions.from_environment())
    try:
        yield store
    finally:
        await store.close()


async def _upgrade(home: Home, store: Store, blobs: Blobs, named: bool) -> None:
    if not home.root_key_file.exists():
        raise StoreError(OUTDATED)
    from cellmesh.cell.upgrade.upgrade import upgrade

    def waiting(cells: list[str]) -> None:
        log.warning("the store is of format 1, and is upgraded once these have left: %s", ", ".join(cells))

    if (await upgrade(home, store, blobs, waiting, named=named)).upgraded:
        log.warning(
            "the mesh was upgraded from format 1. Back up %s, and give every other home its .cert file again",
            home.level_keys_file,
        )


def _add_marks(home: Home, config: Config, storage: Storage, found: Marker, branch: str) -> None:
    folders = [home.path / "marks"]
    if (file := store_file(home, config)) is None:
        place = store_address(home, config).partition("://")[2].partition("/")[2]
    else:
        place = str(file := file.resolve())
        if file.parent != home.path.resolve():  # Its processes may have other homes, or read-only ones.
            folders.append(file.with_name(f"{file.name}-marks"))
    blobs = storage.blobs if _named_blobs(config) else None
    # An earlier release gave a store no id. To write one now would leave it out of the earlier backups.
    storage.id = found.id or keys.tag(place)
    storage.marks = Marks(storage.store, MarkCopies(blobs, storage.id, folders, branch))
    storage.last_changes = storage.marks.copies.noted_changes()


def _named_blobs(config: Config) -> str | None:
    return config.blobs or os.environ.get("CELLMESH_BLOBS")
