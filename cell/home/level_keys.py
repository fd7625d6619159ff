"""The root and level keys that a process works with, from its home and from the store."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from cellmesh.cell.home import replaced_files
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import HomeError
from cellmesh.cell.worker import members
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.background import until_next_poll
from cellmesh.journal.certificates import Identity, Trust, Untrusted, parse
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.levels import LevelKey, Levels, handed_over, keys_of
from cellmesh.journal.store.contract import Modified, Put, ReadOnly, Store, StoreError, Unavailable

FOLLOW_SECONDS = 1.0

log = logging.getLogger("cellmesh")


class KeyFollower:
    """Makes a keyring, and keeps it and the trust up to date through rotations."""

    def __init__(self, home: Home, trust: Trust, store: Store, clearance: str | None = None) -> None:
        """With a `clearance`, the keys of higher levels are left unused even if the home has them."""
        self._home, self._trust, self._store = home, trust, store
        self._rank = trust.levels.index(clearance or trust.levels[-1])
        self._stamp: object = home.grants_stamp()
        self._grants, self._holders = home.grants(), home.holder_keys()
        self._received: list[LevelKey] = []
        self._received_from: object = None
        self._roots = trust.roots
        self._unusable: str | None = None
        """Why the home's level keys are not the ones in use."""

    async def keyring(self) -> Keyring:
        home, trust = self._home, self._trust
        is_first = not self._grants and home.root_key_file.exists() and not home.has_granted()
        if is_first and await self._store.get(keys.LEVELS) is None:  # A home of format 1.
            home.make_level_keys(trust, home.root_key("make the level keys"))
            home.renew_grants(trust)
        keyring = Keyring(trust.levels, await self._levels(), await self.private_keys())

        keyring.look_again = lambda: keyring.update(keyring.levels, self._keys())
        return keyring

    async def follow(self, keyring: Keyring) -> None:
        """Until cancelled."""
        home, take = self._home, partial(self._take_roots, keyring)
        async with asyncio.TaskGroup() as group:
            group.create_task(replaced_files.follow("root.pub", [home.root_public_file], home.trust, take))
            group.create_task(self._follow_levels(keyring))

    async def _take_roots(self, keyring: Keyring, found: Trust) -> None:
        if found.roots != self._roots:
            self._trust.learn_roots(found)
            await revocations.load(self._store, self._trust)  # Those by the new root were passed over.
            self._roots = found.roots
            keyring.notify()
            log.info("the new root.pub is in use")

    async def _follow_levels(self, keyring: Keyring) -> None:
        told = None
        while True:
            await until_next_poll(FOLLOW_SECONDS)
            try:
                keyring.update(await self._levels(), await self.private_keys())
                cause = self._unusable
            except Unavailable:
                continue
            except (StoreError, HomeError, Malformed, Untrusted) as error:
                cause = str(error)
            if cause not in (None, told):
                log.warning("the level keys stay as they were: %s", cause)
            told = cause

    async def private_keys(self) -> list[LevelKey]:
        """The home's, and those that rotations have handed over through the store."""
        self._read_home()
        holders, grants = self._holders, self._grants
        items = [await self._store.get(keys.HANDOVERS + each.public.hex()) for each in holders]
        if (items, grants) != self._received_from:
            self._received_from = items, grants
            self._received = [
                key
                for item, holder in zip(items, holders, strict=True)
                if item is not None
                for key in handed_over(item.value, holder, keys_of(grants))
            ]
        return self._keys()

    def _keys(self) -> list[LevelKey]:
        self._read_home()
        return [key for key in (*keys_of(self._grants), *self._received) if key.rank <= self._rank]

    def _read_home(self) -> None:
        """Files that are half replaced must not cost the process its retired keys, or its next ones."""
        if (stamp := self._home.grants_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                grants = self._home.grants()
                if self._grants and not grants:
                    raise HomeError(f"{self._home.path} has none any more: put its .cert file back")
                self._grants, self._holders, self._unusable = grants, self._home.holder_keys(), None
            except HomeError as error:
                self._stamp, self._unusable = None, str(error)

    async def _levels(self) -> Levels:
        """The store gets the home's if it has none, or if a restore has brought back earlier ones."""
        store, trust = self._store, self._trust
        while True:
            item, (own, signed) = await store.get(keys.LEVELS), self._newest()
            if item is not None:
                stored = Levels.checked(trust.for_run_sealed_at(-1), item.value)
                if own is None or own.series != stored.series or own.generation < stored.generation:
                    return Levels.checked(trust, item.value)
                with suppress(Untrusted):  # The root that signed it has been revoked.
                    Levels.checked(trust, item.value)
                    if own.generation == stored.generation or await unready(store, trust, own):
                        return stored
            if own is None:
                raise HomeError(
                    f"neither {self._home.path} nor the store has this mesh's level keys: start a cell "
                    "first, or use a home that is enrolled"
                )
            try:
                if own.generation:
                    await hand_over(self._home, store, trust)
                await store.commit(
                    [Put(keys.LEVELS, signed)], [Modified(keys.LEVELS, item.modified if item else 0)]
                )
            except ReadOnly:
                return own if item is None else stored

    def _newest(self) -> tuple[Levels | None, bytes]:
        self._read_home()
        found = []
        for signed in {grant.levels for grant in self._grants}:
            with suppress(Untrusted):
                found.append((Levels.checked(self._trust, signed), signed))
        return max(found, key=lambda each: each[0].generation) if found else (None, b"")


async def hand_over(home: Home, store: Store, trust: Trust) -> None:
    """In the root's home, give its cells and people their new level keys, wherever they are."""
    if (grant := home.level_keys()) is not None:
        for holder in map(parse, home.standing(trust).values()):
            handover = grant.up_to(trust.levels.index(holder.clearance)).handover(holder.public)
            await store.commit([Put(keys.HANDOVERS + holder.public.hex(), handover)])


async def root_obstacle(store: Store, trust: Trust, identity: Identity) -> str | None:
    """Why it cannot sign yet: a cell that lacks its root would hold every run that it took over."""
    if (needed := trust.roots_needed(identity.certificate_bytes)) == 1:
        return None
    behind = sorted({member.name for member, _ in await members.live(store, trust) if member.roots < needed})
    text = f"it is from a root that these cells do not know yet: {', '.join(behind)}"
    return f"{text}. Give them the new root.pub" if behind else None


async def unready(store: Store, trust: Trust, levels: Levels, *, in_use: bool = False) -> list[str]:
    """The live cells that lack one of these keys, or with `in_use` do not encrypt to them yet."""
    ids = [level.id.hex() for level in levels.levels]
    return sorted(
        {
            member.name
            for member, cell in await members.live(store, trust)
            if not member.level_keys.issuperset(ids[: trust.levels.index(cell.clearance) + 1])
            or (in_use and member.level_generation < levels.generation)
        }
    )
