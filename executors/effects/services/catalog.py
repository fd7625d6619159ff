"""`catalog`: what the mesh has, as a tenant may see it."""

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.services.calls import Arguments, Call
from cellmesh.executors.ports import CatalogKind, Host, Rejected


class _List(Arguments, frozen=True, kw_only=True):
    kind: str


class _Get(_List, frozen=True, kw_only=True):
    name: str


async def look_up(call: Call, host: Host) -> Json:
    asked = call.read(_Get if call.op == "get" else _List)
    if asked.kind not in list(CatalogKind):
        raise Rejected(f"the catalog has no kind {asked.kind!r}: use one of {', '.join(CatalogKind)}")
    items = await host.catalog(call.context, CatalogKind(asked.kind))
    if isinstance(asked, _Get):
        return next((item for item in items if item["name"] == asked.name), None)
    return sorted(items, key=lambda item: item["name"])
