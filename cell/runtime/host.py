"""What a cell lends to its tools, models and services."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import store_file
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.service_folder import ServiceFolder
from cellmesh.cell.service.definitions import Definitions
from cellmesh.cell.worker import members
from cellmesh.coordinator.runs import inboxes, outside_records
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.dsl.values import Json
from cellmesh.executors.ports import CatalogKind, Cipher, Context, Rejected
from cellmesh.journal.certificates import Identity, Untrusted
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.store.contract import Put, scan
from cellmesh.placement.access import permits

SIGNERS = "signer/"


def introduction(identity: Identity) -> Put:
    """Keeps a cell's certificate, so that what it signs can be checked after it has gone."""
    return Put(SIGNERS + identity.id.hex(), identity.certificate_bytes)


async def has_had_others(storage: Storage, name: str) -> bool:
    """Whether a cell of any other name has ever joined the mesh."""
    async for item in scan(storage.store, SIGNERS):
        with suppress(Untrusted):
            if storage.trust.check(item.value).name != name:
                return True
    return False


class CellHost:
    def __init__(
        self, storage: Storage, identity: Identity, home: Home, config: Config, secrets: Mapping[str, str]
    ) -> None:
        self._storage, self.identity = storage, identity
        self.folder, self.store_file, self.secrets = home.path, store_file(home, config), secrets
        self.services = ServiceFolder(storage.store, home.path, config.services.folder, self.store_file)
        self.levels = storage.trust.levels

    async def service_folder(self) -> Path:
        return await retrying(self.services.open)

    async def cipher(self, run: str) -> Cipher:
        return await retrying(lambda: outside_records.cipher(self._storage.store, self._storage.keyring, run))

    async def send(self, tenant: str, agent: str, message: Json, message_id: str, context: Context) -> None:
        cause = {"run": context.run, "step": context.effect_key}
        try:
            await inboxes.send(self._storage, tenant, agent, message_id, message, cause, context.clearance)
        except inboxes.Reused as error:
            raise Rejected(str(error)) from None

    async def catalog(self, context: Context, kind: CatalogKind) -> list[Json]:
        storage, tenant = self._storage, context.tenant
        if kind is CatalogKind.WORKFLOWS:
            listed = await Definitions(storage, tenant).listed(context.clearance or self.levels[0])
            return [
                {"name": each.name, "description": each.description, "inputs": each.inputs} for each in listed
            ]
        cells = sorted(
            (cell for _, cell in await members.live(storage.store, storage.trust)), key=lambda cell: cell.name
        )
        if kind is CatalogKind.CELLS:
            return [
                {"name": cell.name, "topology": cell.topology, "clearance": cell.clearance, "gpu": cell.gpu}
                for cell in cells
            ]
        prefix = kind.removesuffix("s") + ":"
        holders: dict[str, list[str]] = {}
        for cell in cells:
            usable = (offer for offer in cell.offers if permits(cell.access, offer, tenant, None))
            offered = (offer.removeprefix(prefix) for offer in usable if offer.startswith(prefix))
            for name in cell.data if kind is CatalogKind.DATA else offered:
                holders.setdefault(name, []).append(cell.name)
        return [{"name": name, "cells": holders[name]} for name in sorted(holders)]

    def sign(self, data: bytes) -> tuple[str, bytes]:
        return self.identity.id.hex(), self.identity.key.sign(Label.DATA, data)

    async def verify(self, key: str, data: bytes, signature: bytes) -> bool:
        item = await self._storage.store.get(SIGNERS + key) if len(key) == 64 else None
        try:
            return item is not None and signed_by(
                self._storage.trust.check(item.value).public, Label.DATA, data, signature
            )
        except Untrusted:
            return False
