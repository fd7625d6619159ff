"""What format 1 kept unsigned and unrecorded. The root signs for each thing that it finds."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from cellmesh.cell.service import adoption
from cellmesh.cell.service.identity import credentials
from cellmesh.cell.service.identity.credentials import Credential
from cellmesh.cell.service.identity.directory import Account, Listed
from cellmesh.cell.service.remotes import records as remotes
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.ledger import changes
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import Item, Put, StoreError, Write, scan

Conversion = Callable[[Item], Awaitable[list[Write]]]

_TENANTS: dict[str, Callable[[bytes], str]] = {
    keys.CALLERS: lambda value: msgspec.json.decode(value, type=Account).caller.tenant,
    keys.REMOTES: lambda value: msgspec.json.decode(value, type=remotes.Kept).tenant,
    credentials.CREDENTIALS: lambda value: msgspec.json.decode(value, type=Credential).tenant,
    keys.RUNS: lambda value: summaries.decode(value).tenant,
}


class Format1Grants:
    """The storage's signer must be the root."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tenants: dict[str, str] = {}
        self._finding_tenants = asyncio.Lock()

    def conversions(self) -> dict[str, Conversion]:
        return {
            keys.PEOPLE: self._person,
            keys.CALLERS: self._caller,
            keys.REMOTES: self._remote,
            keys.REMOTE_MARKS: self._mark,
            credentials.CREDENTIALS: self._credential,
        }

    async def adopted(
        self,
        key: str,
        content: bytes,
        name: str,
        detail: object,
        level: str | None = None,
        tenant: str | None = None,
    ) -> list[Write]:
        """The admin record by which an item counts."""
        tenant = tenant or await self._tenant_named(key.split("/")[1][: len(keys.tag())])
        change, _ = await changes.change(self._storage, key, content)
        return adoption.writes(self._storage, change, tenant, name, msgspec.to_builtins(detail), level)

    async def _caller(self, item: Item) -> list[Write]:
        caller = msgspec.json.decode(item.value, type=Account).caller
        return await self._kept(item, caller.name, caller)

    async def _person(self, item: Item) -> list[Write]:
        person = msgspec.json.decode(item.value, type=Listed).person
        return await self._kept(item, person.name, person)

    async def _remote(self, item: Item) -> list[Write]:
        remote = msgspec.json.decode(item.value, type=remotes.Kept).remote
        return await self._kept(item, remote.name, remote)

    async def _mark(self, item: Item) -> list[Write]:
        value = msgspec.json.encode(name := item.value.decode())
        return [Put(item.key, value), *await self.adopted(item.key, value, name, {"default": True})]

    async def _credential(self, item: Item) -> list[Write]:
        old = msgspec.json.decode(item.value, type=Credential)
        return [Put(item.key, msgspec.json.encode(credentials.signed(self._storage, item.key, old)))]

    async def _kept(self, item: Item, name: str, view: object) -> list[Write]:
        """It is written again as it is, which marks it as converted."""
        return [Put(item.key, item.value), *await self.adopted(item.key, item.value, name, view)]

    async def _tenant_named(self, tag: str) -> str:
        """People and workflows were stored with the tag alone, and most else with the name."""
        if tag == keys.tag(DEFAULT_TENANT):
            return DEFAULT_TENANT
        async with self._finding_tenants:
            if not self._tenants:
                names = {DEFAULT_TENANT}
                for prefix, tenant_in in _TENANTS.items():
                    async for item in scan(self._storage.store, prefix):
                        with suppress(ValueError, StoreError):
                            names.add(tenant_in(item.value))
                self._tenants = {keys.tag(name): name for name in names}
        return self._tenants.get(tag, tag)
