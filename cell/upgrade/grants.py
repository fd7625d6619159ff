"""What format 1 kept unsigned and unrecorded. The root signs each grant, and records what it found."""

from typing import Any

import msgspec

from cellmesh.cell.service import adoption
from cellmesh.cell.service.identity import credentials, directory
from cellmesh.cell.service.identity.credentials import Credential
from cellmesh.cell.service.identity.directory import Account, Listed
from cellmesh.cell.service.remotes import records as remotes
from cellmesh.cell.upgrade.format1 import Conversion
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import Item, Put, Write, scan


class Format1Grants:
    """The storage's signer must be the root."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tenants: dict[str, str] | None = None

    def conversions(self) -> dict[str, Conversion]:
        return {
            directory.PEOPLE: self._person,
            directory.CALLERS: self._caller,
            remotes.REMOTES: self._remote,
            credentials.CREDENTIALS: self._credential,
        }

    async def _caller(self, item: Item) -> list[Write]:
        caller = msgspec.json.decode(item.value, type=Account).caller
        return self._adopted(item, caller.tenant, caller.name, caller)

    async def _person(self, item: Item) -> list[Write]:
        person, tag = msgspec.json.decode(item.value, type=Listed).person, item.key.split("/")[1]
        return self._adopted(item, (await self._tenant_names()).get(tag, tag), person.name, person)

    async def _remote(self, item: Item) -> list[Write]:
        kept = msgspec.json.decode(item.value, type=remotes.Kept)
        return self._adopted(item, kept.tenant, kept.remote.name, kept.remote)

    async def _credential(self, item: Item) -> list[Write]:
        old = msgspec.json.decode(item.value, type=Credential)
        return [Put(item.key, msgspec.json.encode(credentials.signed(self._storage, item.key, old)))]

    def _adopted(self, item: Item, tenant: str, name: str, view: object) -> list[Write]:
        return adoption.writes(self._storage, item, item.value, tenant, name, msgspec.to_builtins(view))

    async def _tenant_names(self) -> dict[str, str]:
        """By tag. A person was stored with the tag alone, and most else with the name."""
        if self._tenants is None:
            names = {DEFAULT_TENANT}
            for prefix in (directory.CALLERS, remotes.REMOTES, credentials.CREDENTIALS, keys.RUNS):
                names.update([_tenant_in(item.value) async for item in scan(self._storage.store, prefix)])
            self._tenants = {keys.tag(name): name for name in names}
        return self._tenants


def _tenant_in(value: bytes) -> str:
    try:
        fields: Any = msgspec.json.decode(value)
        return str(fields.get("caller")["tenant"] if "token_key" in fields else fields["tenant"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return DEFAULT_TENANT
