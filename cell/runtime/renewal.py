"""Taking up a serving cell's certificate and key, the ledger's, and its secrets, when their files change."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

from cellmesh.cell.api import hooks
from cellmesh.cell.home import level_keys, records, replaced_files
from cellmesh.cell.home.connect import LEDGER, ledger_identity
from cellmesh.cell.home.folder import Home, HomeError
from cellmesh.cell.runtime.background import background_tasks
from cellmesh.cell.runtime.cell import Cell
from cellmesh.coordinator.runs import clock
from cellmesh.executors.effects.config import load_secrets
from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted

EXPIRY_MARGIN_SECONDS = 10
"""With the drain limit, how long before its certificate expires a cell stops."""

_ROOT_AWAITED = "it waits until the new root.pub is in use"

log = logging.getLogger("cellmesh")


class Renewal:
    def __init__(self, home: Home, cell: Cell) -> None:
        self._home, self._cell, self._ledger = home, cell, ledger_identity(home)
        cell.storage.ledger_key = self._ledger_key

    def seconds_left(self, identity: Identity) -> float:
        """Until a cell with this certificate has to stop."""
        margin = self._cell.config.drain_seconds + EXPIRY_MARGIN_SECONDS
        return (identity.certificate.not_after - clock.now()) / 1000 - margin

    async def follow(self) -> None:
        """Until cancelled."""
        home, cell, follow = self._home, self._cell, replaced_files.follow
        own = home.cell_files(cell.identity.name)
        ledger = [home.file(Purpose.LEDGER, LEDGER, suffix) for suffix in (".cert", ".key")]
        secrets = [Path(each.file).expanduser() for each in cell.config.secrets.values() if each.file]
        joined = [home.records_folder / records.JOINED, home.root_public_file]  # A new root may sign them.
        async with asyncio.TaskGroup() as group:
            group.create_task(follow("the cell's certificate", own, self._read_own, self._take_own))
            group.create_task(follow("the ledger's key", ledger, self._read_ledger, self._take_ledger))
            group.create_task(follow("the secrets", secrets, self._read_secrets, self._take_secrets))
            group.create_task(follow("the admin records", joined, home.trust, self._deliver_records))

    def _read_own(self) -> Identity:
        """Its steps were placed by its topology and clearance, so those stay."""
        name, old = self._cell.identity.name, self._cell.identity.certificate
        new = self._home.cell_identity(name, old.topology, old.clearance, may_enroll=False)
        if not self._home.grants():
            raise HomeError(f"the .cert file of {name!r} has no level keys: copy all of it again")
        if self.seconds_left(new) <= 0:
            raise HomeError(f"the certificate of {name!r} is about to expire: enrol it again")
        return new

    async def _take_own(self, identity: Identity) -> None:
        if identity.id != self._cell.identity.id:
            await self._check_believed(identity)
            self._cell.take_identity(identity)

    def _read_ledger(self) -> Identity | None:
        if (identity := ledger_identity(self._home)) is None and self._ledger is not None:
            raise HomeError(f"ledger.key or ledger.cert is missing in {self._home.path / LEDGER}")
        return identity

    async def _take_ledger(self, identity: Identity | None) -> None:
        if identity is not None and (self._ledger is None or identity.id != self._ledger.id):
            await self._check_believed(identity)
            self._cell.replace_tasks(background_tasks(self._home, self._cell.config))
            self._ledger = identity
            log.info("the ledger's new certificate is in use")

    def _ledger_key(self) -> Identity | None:
        """Once the one in use has expired, the files say what is wrong."""
        if self._ledger is None or self._ledger.certificate.valid_at(clock.now()):
            return self._ledger
        return ledger_identity(self._home)

    def _read_secrets(self) -> Mapping[str, str]:
        secrets = load_secrets(self._cell.config)
        for name, hook in self._cell.config.api.hooks.items():
            hooks.Receiver(name, hook, secrets)  # It refuses a secret of the wrong form.
        return secrets

    async def _take_secrets(self, secrets: Mapping[str, str]) -> None:
        for name in self._cell.take_secrets(secrets):
            log.info("the new value of the secret %r is in use", name)

    async def _deliver_records(self, found: Trust) -> None:
        if len(found.roots) > len(self._cell.storage.trust.roots):
            raise HomeError(_ROOT_AWAITED)
        await records.deliver(self._home.records_folder, self._cell.storage)

    async def _check_believed(self, identity: Identity) -> None:
        store, trust = self._cell.storage.store, self._cell.storage.trust
        try:
            needed = trust.roots_needed(identity.certificate_bytes)
        except Untrusted:  # It was read with the home's root.pub.
            raise HomeError(_ROOT_AWAITED) from None
        trust.check(identity.certificate_bytes)  # The store may have more revocations than the home.
        is_newer = needed > trust.roots_needed(self._cell.identity.certificate_bytes)
        if is_newer and (obstacle := await level_keys.root_obstacle(store, trust, identity)):
            raise HomeError(obstacle)
