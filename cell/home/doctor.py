"""Checking what a cell depends on. It makes no mesh, enrols nothing, and deletes what it writes."""

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import cast
from urllib.parse import urlsplit

import aiohttp
from msgspec import Struct

from cellmesh.cell.config import Config, ConfigError
from cellmesh.cell.home import store_copies
from cellmesh.cell.home.connect import (
    LEDGER,
    OUTDATED,
    blobs_address,
    existing_store,
    ledger_identity,
    store_address,
)
from cellmesh.cell.home.folder import DAY, RENEW_DAYS, Home, HomeError
from cellmesh.cell.home.level_keys import KeyFollower
from cellmesh.cell.home.level_rotation import exposed_to
from cellmesh.cell.peers.messages import FRESH_SECONDS
from cellmesh.cell.runtime.listening import server_tls
from cellmesh.cell.worker import members
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import clock, keys, marker, room, summaries
from cellmesh.coordinator.runs.blobs import DIVIDED, FOREIGN, STRANGERS, UNNAMED, MeshBlobs
from cellmesh.coordinator.runs.cold import history
from cellmesh.coordinator.runs.cold.tier import ColdTier
from cellmesh.journal.certificates import Purpose, Untrusted, parse
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.levels import Levels, keys_of
from cellmesh.journal.store.addresses import open_blobs
from cellmesh.journal.store.contract import Delete, Put, Store, StoreError

SLOW_COMMIT_SHARE = 0.1
"""Of the lease. A renewal is a commit, so a store this slow soon costs cells their leases."""
FILLING_SHARE = 0.55
DRIFT_SECONDS = 2
"""An HTTP date has whole seconds, so less than this cannot be told."""
PEER_SECONDS = 5
PEERS_AT_ONCE = 32
HANDSHAKE_ROUNDS = 4

_SYNCHRONISE = "synchronise every host by NTP"


class Health(StrEnum):
    OK = "ok"
    WARNING = "warning"
    BAD = "bad"


class Part(StrEnum):
    STORE = "store"
    BLOBS = "blob store"
    CERTIFICATES = "certificates"
    LEVEL_KEYS = "level keys"
    PEERS = "peers"
    CLOCK = "clock"


class Finding(Struct, frozen=True):
    part: Part
    health: Health
    text: str
    """Unless all is well, the cause and the next step."""


async def examine(home: Home, config: Config) -> list[Finding]:
    """In the order of `Part`. A part that fails does not keep the others from being checked."""
    found: list[Finding] = []
    cells: list[Member] = []
    async with AsyncExitStack() as stack:
        store, newest = None, 0
        try:
            opened = await stack.enter_async_context(existing_store(home, config))
            found.append(await _store(opened, home, config))
            if store_address(home, config).startswith(("etcd://", "etcds://")):
                found += [await _quota(opened), *await _etcd_versions(opened)]
            if home.exists:
                cells = [member for member, _ in await members.live(opened, home.trust()) if member.url]
            store, newest = opened, await _future_start(opened)
        except (StoreError, HomeError) as error:
            found = [Finding(Part.STORE, Health.BAD, str(error))]
        found.append(await _blobs(store, home, config))
        found += _certificates(home, config, cells)
        if store is not None and home.exists:
            found += await _level_keys(store, home, config)
    peers, offsets = await _peers(config, cells)
    return [*found, *peers, _clock(offsets, newest)]


async def _future_start(store: Store) -> int:
    """Of a run from this clock's future, or 0. To find the very newest, etcd would read every run."""
    ahead = keys.summary(first_id_at(clock.now() + int(FRESH_SECONDS * 1000)))
    later = (await store.range(keys.RUNS, after=ahead, limit=1000)).items
    runs = (summaries.decode(item.value) for item in later)
    return next((run.started for run in runs if not run.mock), 0)  # A test may have moved its clock.


async def _store(store: Store, home: Home, config: Config) -> Finding:
    if used := await store.get(marker.MARKER) is not None:
        found, _ = await marker.read(store, home.root_public_file, home.trust().mesh)
        found.require_unmoved()
        if not found.is_current:
            raise StoreError(OUTDATED)
    key, began = f"doctor/{os.urandom(8).hex()}", time.monotonic()
    await store.commit([Put(key, b"")])
    seconds = time.monotonic() - began
    await store.commit([Delete(key)])
    said = f"a commit took {seconds * 1000:.0f} ms"
    if not used:
        advice = "if the mesh is not new, check the address and its namespace"
        return Finding(Part.STORE, Health.WARNING, f"{said}, but no mesh has used this store: {advice}")
    if seconds > config.lease_ttl * SLOW_COMMIT_SHARE:
        advice = "give the store a faster disk or link, or raise `lease_ttl`"
        return Finding(Part.STORE, Health.WARNING, f"{said}, which endangers leases: {advice}")
    return Finding(Part.STORE, Health.OK, said)


async def _quota(store: Store) -> Finding:
    if (space := await store.space()) is None:
        return Finding(
            Part.STORE,
            Health.WARNING,
            "etcd does not tell its size and quota, so nothing keeps runs from filling it: "
            "let it serve /metrics at its client address, or set CELLMESH_STORE_QUOTA",
        )
    said = f"etcd uses {room.described(space)}"
    if space.share >= room.TIGHT_SHARE:
        return Finding(Part.STORE, Health.BAD, f"{said}, so starts are refused: {room.ADVICE}")
    if space.share > FILLING_SHARE:
        text = f"{said}, and starts are refused once it reaches {room.TIGHT_SHARE:.0%}: {room.ADVICE}"
        return Finding(Part.STORE, Health.WARNING, text)
    return Finding(Part.STORE, Health.OK, said)


async def _etcd_versions(store: Store) -> list[Finding]:
    # Imported here, so that gRPC is not loaded for SQLite.
    from cellmesh.journal.store.etcd.store import EtcdStore
    from cellmesh.journal.store.etcd.versions import ADVICE, is_recent

    found = []
    for member, version in (await cast(EtcdStore, store).versions()).items():
        if version is None:
            text = f"etcd at {member} does not tell its version: start it if it is down, or {ADVICE}"
            found.append(Finding(Part.STORE, Health.WARNING, text))
        elif not is_recent(version):
            text = f"etcd at {member} is {version}, which has faults that affect a mesh: {ADVICE}"
            found.append(Finding(Part.STORE, Health.WARNING, text))
        else:
            found.append(Finding(Part.STORE, Health.OK, f"etcd at {member} is {version}"))
    return found


async def _blobs(store: Store | None, home: Home, config: Config) -> Finding:
    if store is None:
        return Finding(
            Part.BLOBS, Health.WARNING, "not checked, since the store names it: mend the store first"
        )
    try:
        address, named = blobs_address(home, config)
        blobs = open_blobs(address, home.path)
        if await MeshBlobs(store, blobs).is_foreign():
            raise StoreError(FOREIGN)
        if not named:
            return Finding(Part.BLOBS, Health.WARNING, UNNAMED)
        await store_copies.require_own_blobs(store, blobs)
        this = await store_copies.locate(store)
        if this.marker and not (this.marker.moved or this.marker.arriving):
            await store_copies.require_original(this, blobs, address)
        name, data = f"doctor-{os.urandom(8).hex()}", os.urandom(32)
        await blobs.put(name, data)
        read = await blobs.get(name)
        await blobs.delete(name)
        if read != data:
            raise StoreError(
                "a blob did not read back as it was written: use a store without a cache before it"
            )
        if (await store.range(STRANGERS, limit=1)).items:
            raise StoreError(DIVIDED)
        cold = ColdTier(store, MeshBlobs(store, blobs))
        if fault := await history.fault(cold):
            raise StoreError(fault)
    except StoreError as error:
        return Finding(Part.BLOBS, Health.BAD, str(error))
    return Finding(Part.BLOBS, Health.OK, "a blob was written, read back and deleted")


async def _level_keys(store: Store, home: Home, config: Config) -> list[Finding]:
    try:
        trust, is_root = home.trust(), home.root_key_file.exists()
        await revocations.load(store, trust)
        grants = [home.all_level_keys()] if is_root else home.grants()
        if (item := await store.get(keys.LEVELS)) is None and not grants:
            raise HomeError(f"{home.path} has none: put its latest .cert file from the root's home into it")
        levels = Levels.checked(trust.for_run_sealed_at(-1), grants[0].levels if item is None else item.value)
        keyring = Keyring(trust.levels, levels, await KeyFollower(home, trust, store).private_keys())
        if is_root:
            keyring.require_up_to(trust.levels[-1])
        else:
            level = trust.levels[max((key.rank for key in keys_of(grants)), default=0)]
            with suppress(HomeError):  # The check of its certificate says so.
                level = home.cell_identity(config.name or socket.gethostname()).certificate.clearance
            keyring.require_up_to(level)
        rotating = is_root and bool(grants[0].following)
    except (StoreError, HomeError, Malformed, Untrusted) as error:
        return [Finding(Part.LEVEL_KEYS, Health.BAD, str(error))]
    current = {level.id.hex(): name for name, level in zip(trust.levels, levels.levels, strict=True)}
    held = ", ".join(f"{name} ({id})" for id, name in current.items() if id in keyring.key_ids)
    text = f"this home reads {held}"
    if others := sorted(keyring.key_ids - current.keys()):
        text += f", and has keys that the store does not encrypt to: {', '.join(others)}"
    found = [Finding(Part.LEVEL_KEYS, Health.OK, text)]
    if rotating:
        text = "a rotation is not finished: repeat `cellmesh rotate level`"
        found.append(Finding(Part.LEVEL_KEYS, Health.WARNING, text))
    elif revoked := exposed_to(trust, levels):
        text = f"{', '.join(revoked)} had level keys when revoked: run `cellmesh rotate level`"
        found.append(Finding(Part.LEVEL_KEYS, Health.WARNING, text))
    return found


def _certificates(home: Home, config: Config, cells: list[Member]) -> Iterator[Finding]:
    name = config.name or socket.gethostname()
    try:
        yield Finding(Part.CERTIFICATES, Health.OK, f"root.pub is the root of mesh {home.trust().mesh}")
        if home.root_key_file.exists():
            home.root_key("work")
            yield Finding(
                Part.CERTIFICATES, Health.OK, "this home has root.key, so its cells enrol themselves"
            )
        else:
            own = home.cell_identity(name, config.topology, config.clearance).certificate
            yield _expiry(f"the certificate of {name}", own.not_after)
            if home.file(Purpose.LEDGER, LEDGER, ".cert").exists() and (ledger := ledger_identity(home)):
                yield _expiry("the ledger's certificate", ledger.certificate.not_after)
    except HomeError as error:
        yield Finding(Part.CERTIFICATES, Health.BAD, str(error))
    for cell in cells:
        theirs = _expiry(f"the certificate of {cell.name}", parse(cell.certificate).not_after)
        if theirs.health is not Health.OK and cell.name != name:
            yield theirs
    url = config.advertise or next((cell.url for cell in cells if cell.name == name), None)
    try:
        if (server := server_tls(config)) is not None:
            until = _handshake(server, config.tls.ca, urlsplit(url or f"//{config.listen}").hostname)
            yield _expiry("the TLS certificate", until, "its authority")
    except (ConfigError, ValueError, ssl.SSLError) as error:
        cause = getattr(error, "verify_message", None)
        advice = "check `tls.ca`, or issue a current one for the host in `advertise`"
        text = f"peers will refuse the TLS certificate ({cause}): {advice}" if cause else str(error)
        yield Finding(Part.CERTIFICATES, Health.BAD, text)


def _expiry(what: str, until: int, how: str = "`cellmesh enroll`") -> Finding:
    days = (until - clock.now()) // DAY
    if days < RENEW_DAYS:
        text = f"{what} expires in {days} days: renew it with {how}"
        return Finding(Part.CERTIFICATES, Health.WARNING, text)
    return Finding(Part.CERTIFICATES, Health.OK, f"{what} is valid for {days} more days")


def _handshake(server: ssl.SSLContext, authority: str | None, host: str | None) -> int:
    """Meet the cell's certificate in memory, as a peer would. Gives the time at which it expires."""
    client = ssl.create_default_context(cafile=authority)
    client.check_hostname = host not in (None, "0.0.0.0", "::")
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller = client.wrap_bio(back, there, server_hostname=host if client.check_hostname else None)
    for end in (caller, server.wrap_bio(there, back, server_side=True)) * HANDSHAKE_ROUNDS:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ssl.cert_time_to_seconds(str((caller.getpeercert() or {})["notAfter"])) * 1000


async def _peers(config: Config, cells: list[Member]) -> tuple[list[Finding], dict[str, float]]:
    """With the seconds by which this host's clock is surely ahead of each cell's, or behind it."""
    offsets: dict[str, float] = {}
    found: list[Finding] = []
    turns = asyncio.Semaphore(PEERS_AT_ONCE)

    async def ask(session: aiohttp.ClientSession, cell: Member) -> None:
        try:
            async with turns:
                context, sent = ssl.create_default_context(cafile=config.tls.ca), clock.now() / 1000
                async with session.get(f"{cell.url}/healthz", ssl=context, allow_redirects=False) as answer:
                    theirs = parsedate_to_datetime(answer.headers.get("Date", "")).timestamp()
            offsets[cell.name] = max(sent - theirs - 1, 0) + min(clock.now() / 1000 - theirs, 0)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause, advice = str(error) or "no answer", "check its `advertise`, `tls.ca` and the network"
            found.append(
                Finding(
                    Part.PEERS, Health.WARNING, f"cannot reach {cell.name} at {cell.url} ({cause}): {advice}"
                )
            )

    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(PEER_SECONDS), raise_for_status=True
    ) as session:
        await asyncio.gather(*(ask(session, cell) for cell in cells))
    if not cells:
        found.append(
            Finding(Part.PEERS, Health.WARNING, "no serving cell is known: start one with `cellmesh cell`")
        )
    return found or [Finding(Part.PEERS, Health.OK, f"reached {', '.join(sorted(offsets))}")], offsets


def _clock(offsets: dict[str, float], newest_start: int) -> Finding:
    if (early := (newest_start - clock.now()) / 1000) > FRESH_SECONDS:
        offsets = {"the host that started a run": -early, **offsets}
    if not offsets:
        return Finding(
            Part.CLOCK, Health.WARNING, "no cell answered to compare with: repeat this once one runs"
        )
    name, offset = max(offsets.items(), key=lambda pair: abs(pair[1]))
    if abs(offset) <= DRIFT_SECONDS:
        return Finding(Part.CLOCK, Health.OK, f"within {DRIFT_SECONDS + 1} s of every cell that answered")
    said = f"this host is {abs(offset):.0f} s {'ahead of' if offset > 0 else 'behind'} {name}"
    if abs(offset) > FRESH_SECONDS:
        return Finding(
            Part.CLOCK, Health.BAD, f"{said}, so cells refuse each other's requests: {_SYNCHRONISE}"
        )
    return Finding(Part.CLOCK, Health.WARNING, f"{said}, which shifts deadlines: {_SYNCHRONISE}")
