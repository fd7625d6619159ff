"""A cell inside the caller's process."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

from cellmesh.blocking import BlockingClient, Session
from cellmesh.cell.client.client import Client
from cellmesh.cell.config import Config, configure
from cellmesh.cell.home.connect import connected, store_file
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.runtime.skill_hosts import started
from cellmesh.cell.runtime.upkeep import kept_up
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.schedules.scheduler import keep_scheduling
from cellmesh.cell.telemetry.tracing import traced
from cellmesh.cell.worker.skills import Skills
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.embedded_client import EmbeddedClient
from cellmesh.executors.functions.loading import SkillError, Source, listed


def open(
    home: str | os.PathLike[str] | None = None,
    *,
    skills: Iterable[Source] | Source = (),
    workers: int | None = None,
    release: str | None = None,
    slots: int | None = None,
    store: str | None = None,
    topology: Mapping[str, str] | None = None,
    config: str | os.PathLike[str] | None = None,
    tenant: str = DEFAULT_TENANT,
) -> Session[Client, BlockingClient]:
    """Run a cell for as long as the `with` or `async with` block lasts, and give a client of its mesh.

    `home` is the folder of its keys and store, made on first use. `skills` are functions, objects or modules,
    which run in this process, and names of files or modules, which run in worker processes. They serve
    `tenant` alone unless the config has rules for them. `config` is a cell's config file, and `workers`,
    `release`, `slots`, `store` and `topology` override its keys. The cell resumes every run whose skills it
    has, starts those of schedules, and between runs archives and applies retention. Entering raises
    `DocumentError` or `ConfigError` for a wrong config, `SkillError`, `HomeError` or `StoreError`.
    """

    @asynccontextmanager
    async def opening() -> AsyncIterator[Client]:
        settings = configure(
            config,
            workers=workers,
            release=release,
            slots=slots,
            store=store,
            topology=topology and dict(topology),
        )
        place = (Home.default() if home is None else Home(home)).create()
        identity = embedded_identity(place, settings)
        # On etcd the cell that has what a step needs may simply not have been deployed yet.
        alone = store_file(place, settings) is not None
        async with (
            _hosted(settings, listed(skills)) as hosted,
            connected(place, settings) as storage,
            traced(storage, identity.name),
            Cell(
                place, settings, storage, identity, hosted, background_tasks=[keep_scheduling], tenant=tenant
            ).running() as cell,
            kept_up(cell, place),
        ):
            yield EmbeddedClient(cell, tenant) if alone else LocalClient(storage, cell, tenant)

    return Session(opening(), BlockingClient)


@asynccontextmanager
async def _hosted(settings: Config, sources: list[Source]) -> AsyncIterator[Skills]:
    async with started(settings, sources) as hosted:
        for each in hosted.own.descriptions():
            if each.process:
                raise SkillError(
                    f"the skill {each.name!r} in {each.origin} has process=True, but was handed over as an "
                    "object, which no other process can load: name its file or module instead, as in "
                    'skills=["steps.py"], or remove process=True'
                )
        yield hosted
