"""The root and level keys that a process works with, from its home and from the store."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from cellmesh.cell.home import handovers, level_recovery, replaced_files
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import HomeError
from cellmesh.cell.home.level_recovery import LevelRecovery
from cellmesh.cell.worker import members
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.background import SCAN_SECONDS, repeatedly, until_next_poll
from cellmesh.journal.certificates import Identity, Trust, Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.levels import Grant, LevelKey, Levels, handed_over, keys_of
from cellmesh.journal.store.contract import Blobs, ReadOnly, Store, StoreError, Unavailable

FOLLOW_SECONDS = 1.0

log = logging.getLogger("cellmesh")


class KeyFollower:
    """Makes a keyring, and keeps it and the trust up to date through rotations."""

    def __init__(
        self, home: Home, trust: Trust, store: Store, clearance: str | None = None, blobs: Blobs | None = None
    ) -> None:
        """With a `clearance`, the keys of higher levels are left unused even if the home has them."""
        self._home, self._trust, self._store = home, trust, store
        self._recovery = LevelRecovery(home, trust, store, blobs)
        self._rank = trust.levels.index(clearance or trust.levels[-1])
        self._stamp: object = home.grants_stamp()
        self._grants, self._holders = home.grants(), home.holder_keys()
        self._received: list[LevelKey] = []
        self._received_from: object = None
        self._changes = 0
        self._roots = trust.roots
        self._unusable: str | None = None
        """Why the home's level keys are not the ones in use."""

    async def keyring(self) -> Keyring:
        home, trust = self._home, self._trust
        is_first = not self._grants and home.root_key_file.exists() and not home.has_granted()
        if is_first and await self._store.get(keys.LEVELS) is None:  # A home of format 1.
            home.make_level_keys(trust, home.root_key("make the level keys"))
            home.renew_grants(trust)
        self._read_home()
        await self._recover()
        keyring = Keyring(trust.levels, await self._levels(), await self.private_keys())
        keyring.look_again = lambda: keyring.update(keyring.levels, self._keys())
        return keyring

    async def complete_file(self, keyring: Keyring) -> None:
        """A `levels.key` from a backup gets the keys that have been made since."""

        def is_behind(grant: Grant) -> bool:
            own = Levels.checked(self._trust.for_run_sealed_at(-1), grant.newest)
            return keyring.levels.is_later_than(own)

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
            group.create_task(repeatedly("watching the level keys", FOLLOW_SECONDS, self._watch))
            group.create_task(self._keep_up(partial(self._take_levels, keyring)))
            group.create_task(self._keep_up(self._recover))  # Apart, since the blob store may hang.

    async def _take_roots(self, keyring: Keyring, found: Trust) -> None:
        if found.roots != self._roots:
            self._trust.learn_roots(found)
            await revocations.load(self._store, self._trust)  # Those by the new root were passed over.
            self._roots = found.roots
            keyring.notify()
            log.info("the new root.pub is in use")

    async def _watch(self) -> None:
        await until_next_poll(FOLLOW_SECONDS)  # Most commands end sooner.
        async with aclosing(self._store.watch(keys.LEVELS)) as watch:
            async for _ in watch:
                self._changes += 1

    async def _keep_up(self, step: Callable[[], Awaitable[bool]]) -> None:
        """Repeat it until it succeeds, after each change in the home or the store, and now and then."""
        done = told = None
        while True:
            await until_next_poll(FOLLOW_SECONDS)
            self._read_home()
            period = asyncio.get_running_loop().time() // SCAN_SECONDS
            state = self._changes, self._roots, self._grants, self._holders, self._unusable, period
            try:
                if state != done and await step():
                    done, told = state, None
            except Unavailable:
                continue
            except (StoreError, HomeError, Malformed, Untrusted) as error:
                if str(error) != told:
                    log.warning("the level keys stay as they were: %s", told := str(error))

    async def _take_levels(self, keyring: Keyring) -> bool:
        keyring.update(await self._levels(), await self.private_keys())
        if self._unusable:
            raise HomeError(self._unusable)
        return True

    async def _recover(self) -> bool:
        with suppress(ReadOnly, Untrusted, Malformed):  # `_levels` tells of what is wrong with the store's.
            return await self._recovery.run(self._grants)
        return True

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
        """The store's, or the home's if it has none that count, as a read-only one may not."""
        own, _ = level_recovery.newest(self._trust, (grant.levels for grant in self._grants))
        if levels := level_recovery.stored(self._trust, await self._store.get(keys.LEVELS), own) or own:
            return levels
        raise HomeError(
            f"neither {self._home.path} nor the store has this mesh's level keys: start a cell "
            "first, or use a home that is enrolled"
        )


async def root_obstacle(store: Store, trust: Trust, identity: Identity) -> str | None:
    """Why it cannot sign yet: a cell that lacks its root would hold every run that it took over."""
    if (needed := trust.roots_needed(identity.certificate_bytes)) == 1:
        return None
    behind = sorted({member.name for member, _ in await members.live(store, trust) if member.roots < needed})
    text = f"it is from a root that these cells do not know yet: {', '.join(behind)}"
    return f"{text}. Give them the new root.pub" if behind else None
