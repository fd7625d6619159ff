"""A tenant's remotes, as the store keeps them."""

from collections.abc import Collection
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.remotes import Remote, Terms
from cellmesh.cell.client.views import Definition
from cellmesh.cell.service import grants
from cellmesh.coordinator.ledger import changes
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.keys import REMOTES
from cellmesh.coordinator.runs.remote_links import Refusal
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.subgraph import DEFAULT_REMOTE
from cellmesh.journal.store.contract import Modified

_MARK = "mark one with `cellmesh admin remotes save NAME --default`"


class Kept(Struct, frozen=True):
    format: Literal[1]
    tenant: str
    remote: Remote
    notice_secret: str | None = None
    """It comes and goes with `remote.partner`, and no operation gives it out."""


class RemoteGateway(Protocol):
    """What managing remotes needs from a cell's config and from the network."""

    @property
    def plain_hosts(self) -> Collection[str]: ...

    async def handshake(self, tenant: str, remote: Remote) -> Terms:
        """Raises `Refusal` or `Silent`."""

    async def workflows(self, tenant: str, remote: Remote) -> list[Definition]:
        """Raises `Refusal` or `Silent`."""


def inlet(tenant: str, name: str) -> str:
    """The last part of the address to which this remote posts its notices."""
    return keys.tag(tenant) + keys.tag(name)


def key(tenant: str, name: str) -> str:
    return REMOTES + inlet(tenant, name)


def mark_key(tenant: str) -> str:
    return keys.REMOTE_MARKS + keys.tag(tenant)


async def at(storage: Storage, inlet: str) -> Kept | None:
    return (await read(storage, REMOTES + inlet))[0]


async def read(storage: Storage, key: str) -> tuple[Kept | None, Modified]:
    found, unchanged = await grants.read(storage, key, Kept)
    return None if found is None else capped(storage, found.value, found.clearance), unchanged


def capped(storage: Storage, kept: Kept, level: str) -> Kept:
    own = kept.remote.clearance
    return replace(kept, remote=replace(kept.remote, clearance=own and grants.lowest(storage, own, level)))


async def marked(storage: Storage, tenant: str) -> tuple[str | None, Modified]:
    """The default's name, or an empty one if the mark was taken away. None if no mark counts."""
    found, unchanged = await grants.read(storage, mark_key(tenant), str)
    return None if found is None else found.value, unchanged


async def listed(storage: Storage, tenant: str) -> list[Remote]:
    mark, _ = await marked(storage, tenant)
    granted = await grants.under(storage, REMOTES + keys.tag(tenant), Kept)
    found = [capped(storage, each.value, each.clearance).remote for each in granted]
    return [replace(each, default=each.name == mark) for each in sorted(found, key=lambda each: each.name)]


async def resolve(storage: Storage, tenant: str, asked: str) -> str:
    """Being disabled makes no difference: data must not go elsewhere because its remote is switched off."""
    if asked != DEFAULT_REMOTE:
        return asked
    if mark := (await marked(storage, tenant))[0]:
        return mark
    if mark is None and await changes.has_any(storage, mark_key(tenant)):
        raise Refusal(f"the mark of the default remote is not as an admin left it: {_MARK}")
    names = [remote.name for remote in await listed(storage, tenant)]
    if not names:
        raise Refusal("the tenant has no remote: add one with `cellmesh admin remotes save`")
    if len(names) > 1:
        raise Refusal(f"none of the remotes {', '.join(names)} is the default: {_MARK}")
    return names[0]


async def usable(storage: Storage, tenant: str, name: str) -> Remote:
    if (found := await at(storage, inlet(tenant, name))) is None:
        raise Refusal(f"there is no remote {name!r}: add it with `cellmesh admin remotes save`")
    if found.remote.disabled:
        raise Refusal(f"the remote {name!r} is disabled: `cellmesh admin remotes save {name} --enable`")
    return found.remote
