"""Having checkpoints timestamped and cosigned. Neither a step nor the sequencer ever waits for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from typing import Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.ledger.settings import LedgerSettings
from cellmesh.coordinator.ledger.tiles import Latest, Tree, read_head
from cellmesh.coordinator.runs import attestations, clock, keys
from cellmesh.coordinator.runs.background import repeatedly, turn, turn_key
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.attestations import Statement, attestation, statements_of
from cellmesh.journal.certificates import Identity
from cellmesh.journal.checkpoints import signature_line
from cellmesh.journal.cosignatures import WitnessKey
from cellmesh.journal.store.contract import Modified, Put, Store, Unavailable

ROUND = "ledger/round"
ASKED = "ledger/asked"
"""Written by a process that wants a round from the cell that has the turn."""
TURN = "attesting"
TURN_SECONDS = 5.0
POLL_SECONDS = 0.5
IDLE_SECONDS = 3600
"""How often a ledger that does not grow is attested, which bounds how early a run can seem to have ended."""
WAIT_SECONDS = 60.0
TRIES = 3

_NOBODY = (
    "this ledger has been attested before, but no cell that has the `ledger` section answered: "
    "give that config with --config"
)

log = logging.getLogger("cellmesh")


class Round(Struct, frozen=True):
    """One asking of every outside party."""

    latest: Latest
    """Its note has the cosignatures of this round, and never an earlier one."""
    faults: tuple[str, ...] = ()
    """Why each party that made no statement did not."""
    began: int = 0
    """The store's revision."""
    time: int = 0


async def keep_attesting(storage: Storage, session: CellSession, settings: LedgerSettings) -> None:
    """The job of every serving cell whose config names outside parties. One of them keeps the turn."""

    async def round_() -> None:
        told: tuple[str, ...] = ()
        async with turn(storage.store, TURN, session.lease) as ours:
            while ours is not None:
                if await _is_due(storage.store, settings):
                    faults = (await attest(storage, storage.ledger_key(), settings)).faults
                    for fault in (each for each in faults if each not in told):
                        log.warning("the ledger is not attested: %s", fault)
                    told = faults
                await asyncio.sleep(POLL_SECONDS)

    await repeatedly("attesting the ledger", TURN_SECONDS, round_)


async def checkpoint(storage: Storage, identity: Identity | None, settings: LedgerSettings | None) -> Round:
    """A checkpoint over all that was queued before the call, attested now if the mesh does that."""
    if settings:
        return await attest(storage, identity, settings)
    if await storage.store.get(turn_key(TURN)) is not None and (done := await _ask_cell(storage.store)):
        return done
    faults = () if await storage.store.get(ROUND) is None else (_NOBODY,)
    return Round(await sequencer.checkpoint(storage, identity), faults)


async def attest(storage: Storage, identity: Identity | None, settings: LedgerSettings) -> Round:
    """A party that fails keeps its earlier statement in the attestation."""
    store = storage.store
    for _ in range(TRIES):
        _, revision = await _last_round(store)
        began = (await store.range(ASKED, limit=1)).revision
        tree = Tree(storage, await sequencer.checkpoint(storage, identity))
        known = await store.get(attestations.LATEST)
        data = known and await attestations.get(storage, known.value)
        parties = _Parties(tree, {each.source: each for each in statements_of(data)} if data else {})
        await parties.ask(settings)
        done = Round(
            replace(tree.latest, note=parties.note), tuple(sorted(parties.faults)), began, clock.now()
        )
        writes = [Put(ROUND, msgspec.json.encode(done))]
        if parties.statements and (new := attestation(sorted(parties.statements))) != data:
            writes += await attestations.put(storage, new, tree.latest.size, began)
        # Another round may have shown the witnesses a later checkpoint, for which they refused this one.
        if await store.commit(writes, [Modified(ROUND, revision)]) is not None:
            return done
    raise Unavailable("other processes keep attesting the ledger at the same time: try again")


class _Parties:
    """What they say of one checkpoint."""

    def __init__(self, tree: Tree, earlier: dict[str, Statement]) -> None:
        self._tree, self._earlier = tree, earlier
        self.note = tree.latest.note
        self.statements: list[Statement] = []
        self.faults: list[str] = []

    async def ask(self, settings: LedgerSettings) -> None:
        from cellmesh.coordinator.ledger import outside_calls

        witnesses = {WitnessKey.from_text(each.key): each.url for each in settings.witnesses}
        async with outside_calls.session() as http:
            calls = []
            for url in dict.fromkeys(settings.timestamps):
                host, path = urlsplit(url).netloc.rpartition("@")[2], urlsplit(url).path
                call = outside_calls.timestamp(http, url, self._tree)
                calls.append(self._hear("timestamp", keys.tag(host, path), f"the authority {host}", call))
            for key, url in witnesses.items():
                source = f"{key.name}+{key.id.hex()}"
                old = self._earlier[source].size if source in self._earlier else 0
                call = outside_calls.cosignature(http, url, key, self._tree, old)
                calls.append(self._hear("cosignature", source, f"the witness {key.name}", call))
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def _hear(
        self, kind: Literal["timestamp", "cosignature"], source: str, title: str, call: Awaitable[bytes]
    ) -> None:
        from cellmesh.coordinator.ledger.outside_calls import Refused

        try:
            data = await call
        except Refused as refusal:
            self.faults.append(f"{title} gave no {kind}: {refusal}")
            self.statements += [self._earlier[source]] if source in self._earlier else []
            return
        self.statements.append(
            Statement(kind, source, self._tree.checkpoint.size, self._tree.checkpoint.root, data)
        )
        if kind == "cosignature":
            self.note += signature_line(source.partition("+")[0], data)


async def _last_round(store: Store) -> tuple[Round | None, int]:
    """With the revision of its key. A damaged one is replaced by the next."""
    if (item := await store.get(ROUND)) is None:
        return None, 0
    try:
        return msgspec.json.decode(item.value, type=Round), item.modified
    except ValueError:
        return None, item.modified


async def _is_due(store: Store, settings: LedgerSettings) -> bool:
    (last, _), asked = await _last_round(store), await store.get(ASKED)
    if last is None or (asked is not None and asked.modified > last.began):
        return True
    if (seconds := abs(clock.now() - last.time) / 1000) < settings.attest_seconds:
        return False
    has_grown = (await read_head(store))[0].frontier.size != last.latest.size
    return has_grown or bool(last.faults) or seconds >= IDLE_SECONDS


async def _ask_cell(store: Store) -> Round | None:
    asked, deadline = await store.commit([Put(ASKED, b"")]) or 0, time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline and await store.get(turn_key(TURN)) is not None:
        if (last := (await _last_round(store))[0]) is not None and last.began >= asked:
            return last
        await asyncio.sleep(sequencer.POLL_SECONDS)
    return None
