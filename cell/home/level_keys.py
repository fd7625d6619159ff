"""The root and level keys that a process works with, from its home and from the store."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from cellmesh.cell.home import handovers, replaced_files
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import HomeError
from cellmesh.cell.worker import members
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.background import until_next_poll
from cellmesh.journal.certificates import Identity, Trust, Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.levels import Grant, LevelKey, Levels, handed_over, keys_of
from cellmesh.journal.store.contract import Blobs, Modified, Put, ReadOnly, Store, StoreError, Unavailable

FOLLOW_SECONDS = 1.0

log = logging.getLogger("cellmesh")


class KeyFollower:
    """Makes a keyring, and keeps it and the trust up to date through rotations."""

    def __init__(
        self, home: Home, trust: Trust, store: Store, clearance: str | None = None, blobs: Blobs | None = None
    ) -> None:
        """With a `clearance`, the keys of higher levels are left unused even if the home has them."""
        self._home, self._trust, self._store = home, trust, store
        self._blobs = blobs
        self._copied: list[bytes] | None = None
        """The signed levels that the blob store has, if any. None until it has answered."""
        self._rank = trust.levels.index(clearance or trust.levels[-1])
        self._stamp: object = home.grants_stamp()
        self._grants, self._holders = home.grants(), home.holder_keys()
        self._received: list[LevelKey] = []
        self._received_from: object = None
        self._handed_over: object = None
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

    async def complete_file(self, keyring: Keyring) -> None:
        """A `levels.key` from a backup gets the keys that have been made since."""

        def is_behind(grant: Grant) -> bool:
            own = Levels.checked(self._trust.for_run_sealed_at(-1), grant.newest)
            return own.series == keyring.levels.series and own.generation < keyring.levels.generation

        home, has_all = self._home, len(keyring.held) == len(keyring.names)
        if self._received and has_all and home.level_keys_file.exists() and is_behind(self._grants[0]):
            with suppress(HomeError):  # The home may be read-only.
                async with home.locked():
                    if is_behind(grant := home.all_level_keys()):
                        signed = keyring.levels.signed(home.root_key("complete levels.key"))
                        every = dict.fromkeys([*grant.keys, *self._received])
                        home.write_level_keys(Grant(signed, tuple(every)))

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
        sent = [await handovers.sent_to(self._store, each) for each in holders]
        if (sent, grants) != self._received_from:
            self._received_from = sent, grants
            self._received = [
                key
                for each, holder in zip(sent, holders, strict=True)
                for key in handed_over(each, holder, keys_of(grants))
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
        """The store gets the newest if it has none, or if a restore has brought back earlier ones."""
        store, trust = self._store, self._trust
        while True:
            item, (own, signed) = await store.get(keys.LEVELS), await self._newest()
            if item is not None:
                stored = Levels.checked(trust.for_run_sealed_at(-1), item.value)
                if own is None or own.series != stored.series or own.generation < stored.generation:
                    return Levels.checked(trust, item.value)
                with suppress(Untrusted):  # The root that signed it has been revoked.
                    Levels.checked(trust, item.value)
                    if own.generation == stored.generation:
                        return stored
                    # Copied ones were in use before a restore, and the old keys may be a thief's.
                    if signed not in (self._copied or ()) and await unready(store, trust, own):
                        if self._handed_over != (signed, item.modified):
                            with suppress(ReadOnly, Unavailable):
                                await self._hand_over(own, signed)
                                self._handed_over = signed, item.modified
                        return stored
            if own is None:
                raise HomeError(
                    f"neither {self._home.path} nor the store has this mesh's level keys: start a cell "
                    "first, or use a home that is enrolled"
                )
            try:
                await self._hand_over(own, signed)
                await store.commit(
                    [Put(keys.LEVELS, signed)], [Modified(keys.LEVELS, item.modified if item else 0)]
                )
            except ReadOnly:
                return own if item is None else stored

    async def _hand_over(self, levels: Levels, signed: bytes) -> None:
        """The copies come first: they leave out a revoked key even if the restore has lost its revocation."""
        if levels.generation:
            if self._blobs is not None and signed in (self._copied or ()):
                await handovers.bring_back(self._blobs, self._store, levels)
            elif self._copied is None:
                raise Unavailable("the store's level keys are old, and the blob store does not answer")
            else:
                await handovers.give(self._home, self._store, self._trust)

    async def _newest(self) -> tuple[Levels | None, bytes]:
        """Of the home's and the blob store's."""
        self._read_home()
        if self._copied is None and self._grants:
            with suppress(StoreError, Untrusted):  # Much can be done without the blob store.
                own = Levels.checked(self._trust.for_run_sealed_at(-1), self._grants[0].levels)
                copied = None if self._blobs is None else await handovers.copied_levels(self._blobs, own)
                self._copied = [copied] if copied else []
        found = []
        for signed in dict.fromkeys([*(self._copied or ()), *(grant.levels for grant in self._grants)]):
            with suppress(Untrusted):
                found.append((Levels.checked(self._trust, signed), signed))
        return max(found, key=lambda each: each[0].generation) if found else (None, b"")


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
