"""What `show` says of a step that waits for a limit."""

from collections.abc import Iterable, Mapping

from cellmesh.cell.sharing import declared, usage
from cellmesh.cell.sharing.usage import Usage
from cellmesh.coordinator.core.requests import EffectRequest
from cellmesh.coordinator.core.run import Run
from cellmesh.executors.effects.config import Limit
from cellmesh.journal.store.contract import Store
from cellmesh.placement.ladder import describe_offer


async def of_run(store: Store, run: Run, cells: Iterable[Mapping[str, Limit]]) -> dict[int, str]:
    """By the id of its request, the reason of each step that a limit holds back."""
    limits, reasons = declared.strictest(cells), {}
    standing: dict[str, tuple[str, set[str]]] = {}
    for request in run.requests() if limits else ():
        if not isinstance(request, EffectRequest) or request.placed is not None:
            continue
        if (name := declared.name_of(request.effect)) is None or name not in limits:
            continue
        if name not in standing:
            record, _ = await usage.read(store, name)
            standing[name] = _reason(name, limits[name], record), {each.attempt for each in record.holders}
        reason, permitted = standing[name]
        if usage.attempt_id(run.id, request.path, request.attempt) not in permitted:
            reasons[request.id] = reason
    return reasons


def _reason(name: str, limit: Limit, record: Usage) -> str:
    what, rate, most = describe_offer(name), limit.rate, limit.concurrency
    if most is not None and record.running() >= most:
        return f"waits for the concurrency limit of {what}: {most:,} at a time across the mesh"
    if rate is not None and record.called() >= rate.calls:
        return f"waits for the rate limit of {what}: {rate.calls:,} in {rate.seconds:g} s across the mesh"
    return f"waits for its turn under the limit of {what}"
