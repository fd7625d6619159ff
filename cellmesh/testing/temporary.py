"""A mesh of one cell that lasts for one test."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from cellmesh.blocking import Session
from cellmesh.cell.config import Config, configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.runtime.skill_hosts import started
from cellmesh.cell.runtime.timekeeper import Timekeeper
from cellmesh.cell.service.schedules.scheduler import Scheduler
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.runs.clock import MovedClock, now
from cellmesh.executors.functions.loading import Source, listed
from cellmesh.executors.machine import EffectKind
from cellmesh.journal.certificates import Identity, Purpose, certify
from cellmesh.testing.client import BlockingMesh, Mesh, instant


def mesh(
    *,
    skills: Iterable[Source] | Source = (),
    start: datetime | str | None = None,
    config: str | os.PathLike[str] | None = None,
    topology: Mapping[str, str] | None = None,
    levels: Sequence[str] | None = None,
    tenant: str = DEFAULT_TENANT,
) -> Session[Mesh, BlockingMesh]:
    """Make a mesh for as long as the `with` or `async with` block lasts, and give its client.

    Its clock stands at `start`, by default the present second. `levels` are its clearance levels. `skills`,
    `config`, `topology` and `tenant` are as in `cellmesh.open`, but the store is always a temporary one.
    Raises `Invalid` for a wrong `start`, and on entering what `open` raises.
    """
    clock = MovedClock(now() // 1000 * 1000 if start is None else instant(start, "start"))

    @asynccontextmanager
    async def opening() -> AsyncIterator[Mesh]:
        settings = configure(config, topology=topology and dict(topology))
        with TemporaryDirectory(prefix="cellmesh-") as folder:
            home = Home(folder).create(levels)
            settings = replace(settings, store=home.store_address, blobs=home.blobs_address)
            async with started(settings, listed(skills)) as hosted, connected(home, settings) as storage:
                storage.clock, storage.unmocked = clock, tuple(EffectKind)
                cell = Cell(home, settings, storage, _timeless(home, settings), hosted, tenant=tenant)
                async with cell.running():
                    yield Mesh(cell, tenant, Timekeeper(cell, clock, Scheduler(storage)))

    return Session(opening(), BlockingMesh)


def _timeless(home: Home, settings: Config) -> Identity:
    """The cell, certified for any time that the clock may show."""
    identity, trust = embedded_identity(home, settings), home.trust()
    data = certify(
        home.root_key("certify the cell"),
        mesh=trust.mesh,
        levels=trust.levels,
        purpose=Purpose.CELL,
        name=identity.name,
        public=identity.key.public,
        topology=identity.certificate.topology,
        clearance=identity.certificate.clearance,
    )
    return Identity.of(identity.key, data)
