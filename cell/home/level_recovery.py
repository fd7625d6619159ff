"""Giving a store the newest level keys: it is new, was restored, or has them from a root that is revoked."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from cellmesh.cell.home import handovers
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.runs import keys
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.levels import Grant, Levels
from cellmesh.journal.store.contract import Blobs, Item, Modified, Put, Store, StoreError, Unavailable


def newest(trust: Trust, candidates: Iterable[bytes]) -> tuple[Levels | None, bytes]:
    """Of the signed levels whose root still stands. Of equal ones, the first."""
    found = []
    for signed in dict.fromkeys(candidates):
        with suppress(Untrusted):
            found.append((Levels.checked(trust, signed), signed))
    return max(found, key=lambda each: each[0].generation) if found else (None, b"")


def stored(trust: Trust, item: Item | None, own: Levels | None) -> Levels | None:
    """None if the store has none, or if their root is revoked and `own` can take their place."""
    if item is None:
        return None
    try:
        return Levels.checked(trust, item.value)
    except Untrusted:
        old = Levels.checked(trust.for_run_sealed_at(-1), item.value)
        if own is None or own.series != old.series or own.generation < old.generation:
            raise
        return None


class LevelRecovery:
    def __init__(self, home: Home, trust: Trust, store: Store, blobs: Blobs | None) -> None:
        self._home, self._trust, self._store, self._blobs = home, trust, store, blobs
        self._handed_over: object = None

    async def run(self, grants: Sequence[Grant]) -> bool:
        """False if it must be repeated, since the blob store does not answer or a live cell lacks keys."""
        try:
            copy, has_answered = await self._copy(grants), True
        except (StoreError, Untrusted):  # Much can be done without the blob store.
            copy, has_answered = None, False
        store, trust = self._store, self._trust
        own, signed = newest(trust, filter(None, [copy, *(grant.levels for grant in grants)]))
        while own is not None:
            old = stored(trust, item := await store.get(keys.LEVELS), own)
            if old is not None and not own.is_later_than(old):
                break
            unchanged = Modified(keys.LEVELS, item.modified if item else 0)
            # Copied ones were in use before a restore, and the old keys may be a thief's.
            if old is not None and signed != copy and await handovers.unready(store, trust, own):
                if has_answered and self._handed_over != (signed, unchanged):
                    with suppress(Unavailable):
                        await handovers.give(self._home, store, trust)
                        self._handed_over = signed, unchanged
                return False
            # The copies come first: they leave out a revoked key even if the restore has lost its revocation.
            if self._blobs is not None and signed == copy:
                await handovers.bring_back(self._blobs, store, own)
            elif own.generation and not has_answered:
                raise Unavailable("the store's level keys are old, and the blob store does not answer")
            elif own.generation:
                await handovers.give(self._home, store, trust)
            await store.commit([Put(keys.LEVELS, signed)], [unchanged])
        return has_answered

    async def _copy(self, grants: Sequence[Grant]) -> bytes | None:
        if self._blobs is None or not grants:
            return None
        own = Levels.checked(self._trust.for_run_sealed_at(-1), grants[0].levels)
        return await handovers.copied_levels(self._blobs, own)
