"""A running cell: it joins the mesh, and joins again whenever its lease is lost."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

from cellmesh.cell.config import Config
from cellmesh.cell.connect import store_address
from cellmesh.cell.home import Home
from cellmesh.cell.host import CellHost
from cellmesh.cell.tenure import Term
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.membership import Membership
from cellmesh.coordinator.driver import starts
from cellmesh.coordinator.driver.coordinator import Charge
from cellmesh.coordinator.driver.starts import NewRun
from cellmesh.coordinator.driver.storage import Storage, patiently
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.executors.effects.config import load_secrets
from cellmesh.executors.effects.providers import providers
from cellmesh.executors.effects.skills import Skills
from cellmesh.executors.machine import EffectKind
from cellmesh.journal.certificates import Identity

HAND_OVER_SECONDS = 5.0
EMBEDDED = "local"

log = logging.getLogger("cellmesh")


def embedded_identity(home: Home, config: Config) -> Identity:
    """A process that holds the root key can read and certify anything, so it clears itself for everything."""
    if not home.root_key_file.exists():
        return home.cell_identity(config.name or EMBEDDED, config.topology, config.clearance)
    clearance = config.clearance or home.trust().levels[-1]
    return home.cell_identity(config.name or EMBEDDED, config.topology or {}, clearance)


class Cell:
    def __init__(
        self,
        home: Home,
        config: Config,
        storage: Storage,
        identity: Identity,
        skills: Mapping[str, Callable[..., Any]],
        *,
        adopt: bool = True,
    ) -> None:
        """Without `adopt` the cell takes no run but those that it is told to `want`, and their children."""
        self.config, self.storage, self.identity = config, storage, identity
        self._adopt = adopt
        self._wanted: set[str] = set()
        address = store_address(home, config)
        store_file = None if "://" in address else Path(address.removeprefix("sqlite:")).expanduser()
        self._host = CellHost(storage, identity, home.path, store_file, load_secrets(config))
        self._providers = {EffectKind.SKILL: Skills(skills), **providers(config, self._host)}
        self.member = Member(
            name=identity.name,
            certificate=identity.certificate_bytes,
            offers=frozenset(
                f"{kind}:{name}" for kind, each in self._providers.items() for name in each.offers()
            ),
            gpu=config.gpu,
            models=frozenset(config.model),
            data=frozenset(config.data),
            cost=config.cost,
            slots=config.slots,
        )
        self.term: Term | None = None
        """None while the cell has no lease."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """On the way out, runs that have not ended are left for any cell to resume."""
        await self.storage.store.commit([self._host.introduction()])
        staying = asyncio.create_task(self._stay(await self._join()))
        await asyncio.sleep(0)
        try:
            yield self
        finally:
            try:
                if self.term is not None:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.term.coordinator.hand_over(), HAND_OVER_SECONDS)
            finally:
                staying.cancel()
                await asyncio.wait([staying])
                for provider in self._providers.values():
                    await provider.close()
            if not staying.cancelled():
                staying.result()

    async def begin(self, new: NewRun) -> bool:
        """Make a run. False if it exists already."""
        if not self._adopt:
            self._wanted.add(new.summary.id)
        if self.term is None:
            return await starts.submit(self.storage, new)
        return await self.term.coordinator.begin(new)

    def want(self, run: str) -> None:
        """Take this run and its children whenever they have no coordinator."""
        if not self._adopt:
            self._wanted.add(run)
        if self.term is not None:
            self.term.coordinator.consider(run)
            if not self._adopt:
                self.term.lookout.stir()

    def charge(self, run: str) -> Charge | None:
        return None if self.term is None else self.term.coordinator.charges.get(run)

    def _wants(self, run: Summary) -> bool | None:
        """None leaves it to the line of eligible cells."""
        if run.id in self._wanted or run.root in self._wanted:
            return True
        return None if self._adopt else False

    async def _join(self) -> Term:
        membership = await Membership.join(self.storage.store, self.member, self.config.lease_ttl)
        self.term = Term(
            self.storage, self.identity, membership, self._providers, self._host.secrets, self._wants
        )
        return self.term

    async def _stay(self, term: Term) -> None:
        while True:
            try:
                await term.serve()
            finally:
                self.term = None
            log.warning("cell %s lost its lease, dropped its runs and is joining again", self.identity.name)
            term = await patiently(self._join)
