"""Which limit a step comes under, by what the cells publish."""

from collections.abc import Iterable, Mapping

from cellmesh.executors.effects.config import Limit
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.executors.tool import DESCRIBE


def name_of(effect: Effect) -> str | None:
    """A server's tools share one limit. Reading the description of a tool or a skill is no call of it."""
    if effect.op == DESCRIBE:
        return None
    return effect.offer.partition(".")[0] if effect.kind is EffectKind.TOOL else effect.offer


def strictest(cells: Iterable[Mapping[str, Limit]]) -> dict[str, Limit]:
    """By name. Cells may disagree, as they do while a new config is rolled out."""
    limits: dict[str, Limit] = {}
    for cell in cells:
        for name, limit in cell.items():
            both = limit, limits.get(name, limit)
            rates = [each.rate for each in both if each.rate is not None]
            limits[name] = Limit(
                rate=min(rates, key=lambda rate: (rate.calls / rate.seconds, rate.calls), default=None),
                concurrency=min((each.concurrency for each in both if each.concurrency), default=None),
            )
    return limits
