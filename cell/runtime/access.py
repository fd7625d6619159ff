"""The `allow` rules of cells: a cell's own, as it publishes them, and those of cells that may be away."""

from collections.abc import Collection, Iterable
from contextlib import aclosing
from fnmatch import fnmatchcase

import msgspec

from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.members import Member, believed
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.effects.config import EffectsConfig, Rule, only
from cellmesh.journal.store.contract import Item, Put, scan
from cellmesh.placement.access import Access, Grant

KNOWN = "known/"
"""Each cell as it last joined. A step waits for one that allows it, even if a live one would refuse it."""


def published(config: EffectsConfig, skills: Collection[str], tenant: str) -> Access:
    """A skill that no rule names serves `tenant`."""
    access = {offer: _grants(entry.allow or ()) for offer, entry in config.governed().items()}
    access["skill"] = _grants(only(tenant))
    for name in skills:
        rules = [r for r in config.skill_policy.allow if any(fnmatchcase(name, each) for each in r.skills)]
        if rules:
            access[f"skill:{name}"] = tuple(Grant(rule.tenants, rule.workflows) for rule in rules)
    return access


def _grants(rules: Iterable[Rule]) -> tuple[Grant, ...]:
    return tuple(Grant(rule.tenants, rule.workflows, rule.tools) for rule in rules)


def record(member: Member, tenant: str) -> Put:
    """The embedded cells of different tenants share a name."""
    return Put(KNOWN + keys.tag(member.name, tenant), msgspec.json.encode(member))


async def load(storage: Storage, dispatcher: Dispatcher) -> None:
    _tell(dispatcher, [item async for item in scan(storage.store, KNOWN)], storage)


async def follow(storage: Storage, dispatcher: Dispatcher) -> None:
    items: dict[str, Item | None] = {}
    async with aclosing(storage.store.watch(KNOWN)) as watch:
        async for changes in watch:
            items = changes.items if changes.whole else items | changes.items
            _tell(dispatcher, filter(None, items.values()), storage)


def _tell(dispatcher: Dispatcher, items: Iterable[Item], storage: Storage) -> None:
    known = [cell for item in items for _, cell in believed([item], storage.trust).values()]
    dispatcher.rankings.known = known
    dispatcher.serve()
