"""Freeing what a coordinator that has gone left in a limit's record."""

from msgspec import Struct, field
from msgspec.structs import replace

from cellmesh.cell.sharing.usage import NO_LEASE, Calls, Holder, Usage, attempt_id, encode, key, read
from cellmesh.coordinator.core.requests import EffectRequest, Placed
from cellmesh.coordinator.runs import clock, owners, posting, summaries
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import Modified, Put


class Findings(Struct):
    """Each stays true, so they can be applied to a later record than the one that was inspected."""

    ended_leases: set[int] = field(default_factory=set)
    over: set[Holder] = field(default_factory=set)
    """Orphans whose steps have ended, or were lost with their cells."""
    unplaced: set[Holder] = field(default_factory=set)
    """Orphans whose steps never started."""

    def apply(self, usage: Usage) -> None:
        ended = self.ended_leases
        usage.waiters = [waiter for waiter in usage.waiters if waiter.lease not in ended]
        usage.calls = [replace(each, lease=NO_LEASE) if each.lease in ended else each for each in usage.calls]
        holders = [replace(each, orphan=True) if each.lease in ended else each for each in usage.holders]
        adopted = {holder.attempt for holder in holders if holder.started and not holder.orphan}
        usage.holders, uncounted = [], 0
        for holder in holders:
            if holder in self.over or (holder.orphan and holder.attempt in adopted):
                uncounted += not holder.started  # It may have started without a record of that.
            elif holder not in self.unplaced:
                usage.holders.append(holder)
        if uncounted:
            usage.calls.append(Calls(clock.now(), uncounted, NO_LEASE))


async def inspect(storage: Storage, usage: Usage, own_lease: int) -> Findings:
    """An orphan keeps its permit for as long as its journal has it running on a live cell.

    One whose journal this cell is not cleared to read is left to a cell that is.
    """
    store, findings = storage.store, Findings()
    leases = {each.lease for part in (usage.holders, usage.calls, usage.waiters) for each in part}
    for lease in sorted(leases - {own_lease, NO_LEASE}):
        if not await owners.is_member(store, lease):
            findings.ended_leases.add(lease)
    attempts: dict[str, dict[str, Placed | None] | None] = {}
    for holder in usage.holders:
        if not holder.orphan and holder.lease not in findings.ended_leases:
            continue
        if holder.run not in attempts:
            attempts[holder.run] = await _open_attempts(storage, holder.run)
        orphan, still_open = replace(holder, orphan=True), attempts[holder.run]
        if still_open is None:
            continue
        if holder.attempt not in still_open:
            findings.over.add(orphan)
        elif (placed := still_open[holder.attempt]) is None:
            findings.unplaced.add(orphan)
        elif placed.lease in findings.ended_leases or not await owners.is_member(store, placed.lease):
            findings.over.add(orphan)
    return findings


async def free_for_others(storage: Storage, name: str, own_lease: int) -> None:
    """For the cells that wait under a limit, and may not be cleared to judge its orphans."""
    record, revision = await read(storage.store, name)
    if record.waiters and any(holder.orphan for holder in record.holders):
        before = encode(record)
        (await inspect(storage, record, own_lease)).apply(record)
        if (after := encode(record)) != before:
            await storage.store.commit([Put(key(name), after)], [Modified(key(name), revision)])


async def _open_attempts(storage: Storage, run: str) -> dict[str, Placed | None] | None:
    found = await summaries.read(storage.store, run)
    if found is None or found[0].status.final:
        return {}
    if not storage.keyring.holds(found[0].level):
        return None
    try:
        loaded = await posting.load_state(storage, run)
    except (Damaged, Malformed):
        return {}
    return {
        attempt_id(run, request.path, request.attempt): request.placed
        for request in loaded.run.requests()
        if isinstance(request, EffectRequest)
    }
