"""The ladder's reasoning about one cell, in words. It is kept off the path of a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from cellmesh.dsl.code import satisfies
from cellmesh.placement.ladder import Candidate, Requirements, Rung, cleared, describe_offer


class Reason(Struct, frozen=True):
    rung: Rung
    met: bool
    text: str


def reasons(need: Requirements, cell: Candidate, levels: Sequence[str]) -> list[Reason]:
    """Everything that `need` asks of the cell, in the ladder's order, past the first failure too."""
    return [*_hard(need, cell, levels), *_preferred(need, cell)]


def _hard(need: Requirements, cell: Candidate, levels: Sequence[str]) -> Iterator[Reason]:
    if need.offer is not None:
        met = cell.has(need.offer)
        yield Reason(Rung.OFFER, met, f"{'has' if met else 'lacks'} {describe_offer(need.offer)}")
    if need.code:
        code = cell.code.get(need.offer or "")
        text = f"has {code or 'no such code'}, needs {' or '.join(need.code)}"
        yield Reason(Rung.CODE, satisfies(code, need.code), text)
    for label, accepted in need.topology:
        value = cell.topology.get(label)
        has = f"has no label {label}" if value is None else f"has {label}={value}"
        wanted = " or ".join(accepted) or "values that contradict each other"
        yield Reason(Rung.TOPOLOGY, value in accepted, f"{has}, needs {wanted}")
    if need.clearance is not None:
        text = f"is cleared for {cell.clearance}, needs {need.clearance}"
        for level in dict.fromkeys((cell.clearance, need.clearance)):
            if level not in levels:
                text += f"; {level} is not a level of this mesh"
        yield Reason(Rung.CLEARANCE, cleared(cell.clearance, need.clearance, levels), text)
    if not need.allowed_by(cell.access):
        yield Reason(Rung.ALLOW, False, f"has no `allow` rule for the tenant {need.tenant!r} here")


def _preferred(need: Requirements, cell: Candidate) -> Iterator[Reason]:
    if need.gpu:
        yield Reason(Rung.GPU, cell.gpu, "has a GPU" if cell.gpu else "has no GPU")
    if need.model is not None:
        met = need.model in cell.models
        yield Reason(Rung.MODEL, met, f"{'serves' if met else 'does not serve'} {need.model}")
    if need.data:
        missing = [name for name in need.data if name not in cell.data]
        text = f"holds {len(need.data) - len(missing)} of {len(need.data)} data sets"
        yield Reason(Rung.DATA, not missing, f"{text}, lacks {', '.join(missing)}" if missing else text)
    yield Reason(Rung.SLOTS, not cell.full, f"{cell.busy} of {cell.slots} slots busy")
    yield Reason(Rung.COST, True, f"costs {cell.cost:g}, or {cell.loaded_cost():g} at its present load")
