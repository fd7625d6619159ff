"""`catalog`: what the mesh has, as a tenant may see it."""

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import EffectsConfig
from cellmesh.executors.effects.policy import open_to
from cellmesh.executors.effects.services.calls import Arguments, Call
from cellmesh.executors.ports import CatalogKind, Host, Rejected


class _List(Arguments, frozen=True, kw_only=True):
    kind: str


class _Get(_List, frozen=True, kw_only=True):
    name: str


async def look_up(call: Call, config: EffectsConfig, host: Host) -> Json:
    asked = call.read(_Get if call.op == "get" else _List)
    if asked.kind not in list(CatalogKind):
        raise Rejected(f"the catalog has no kind {asked.kind!r}: use one of {', '.join(CatalogKind)}")
    kind, tenant = CatalogKind(asked.kind), call.context.tenant
    items = [item for item in await host.catalog(tenant, kind) if _shown(kind, item["name"], tenant, config)]
    if isinstance(asked, _Get):
        return next((item for item in items if item["name"] == asked.name), None)
    return sorted(items, key=lambda item: item["name"])


def _shown(kind: CatalogKind, name: str, tenant: str, config: EffectsConfig) -> bool:
    """A cell knows no policy but its own, so it hides the tools and models that only others declare."""
    if kind is CatalogKind.MODELS:
        return name in config.models and open_to(config.models[name], tenant)
    if kind is CatalogKind.TOOLS:
        server, _, tool = name.partition(".")
        return server in config.tools and open_to(config.tools[server], tenant, None if tool == "*" else tool)
    return True
