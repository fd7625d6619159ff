"""Drop the cells that fail a hard rung, then rank the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct, structs

from cellmesh.dsl.code import Code, satisfies
from cellmesh.placement.access import Access, permits

DEFAULT_LEVELS = ("public", "internal", "confidential", "secret")


class Rung(StrEnum):
    """From the weightiest down. The first five exclude a cell; the others only order the survivors."""

    OFFER = "offer"
    CODE = "code"
    TOPOLOGY = "topology"
    CLEARANCE = "clearance"
    ALLOW = "allow"
    GPU = "gpu"
    MODEL = "model"
    DATA = "data"
    SLOTS = "slots"
    COST = "cost"


HARD_RUNGS = (Rung.OFFER, Rung.CODE, Rung.TOPOLOGY, Rung.CLEARANCE, Rung.ALLOW)
PREFERENCES = (Rung.GPU, Rung.MODEL, Rung.DATA, Rung.SLOTS, Rung.COST)

Preference: TypeAlias = tuple[tuple[float, ...], bool, str]
"""One number for each of `PREFERENCES`, and what breaks a tie."""


class Requirements(Struct, frozen=True, cache_hash=True):
    offer: str | None = None
    """`skill:NAME`, `tool:SERVER.NAME`, `model:NAME` or `service:NAME`. None for coordinating."""
    topology: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each label with the values that are accepted. A label with none fits nowhere."""
    clearance: str | None = None
    gpu: bool = False
    model: str | None = None
    data: tuple[str, ...] = ()
    tenant: str | None = None
    """None leaves the cells' `allow` rules out of account."""
    workflow: str | None = None
    code: tuple[str, ...] = ()
    """If there are any, the skill must have one of these digests, versions or releases."""

    def asked_by(self, tenant: str | None, workflow: str | None = None) -> Requirements:
        return structs.replace(self, tenant=tenant, workflow=workflow)

    def allowed_by(self, access: Access) -> bool:
        if self.offer is None or self.tenant is None:
            return True
        return permits(access, self.offer, self.tenant, self.workflow)


def looser(new: Requirements, old: Requirements, levels: Sequence[str]) -> str | None:
    """In words, a topology or clearance that the old requirements have and the new ones lack."""
    labels = dict(new.topology)
    for label, values in old.topology:
        if label not in labels or not set(labels[label]) <= set(values):
            return f"the topology {label}={' or '.join(values)}"
    ranks = {level: rank for rank, level in enumerate(levels)}
    lower = ranks.get(new.clearance or "", 0) < ranks.get(old.clearance or "", 0)
    return f"the clearance {old.clearance!r}" if lower else None


class Candidate(Struct, frozen=True):
    """A live cell. `topology` and `clearance` must come from its certificate, not from its own word."""

    name: str
    offers: frozenset[str] = frozenset()
    """`tool:SERVER.*` covers every name under it."""
    topology: dict[str, str] = {}
    clearance: str = DEFAULT_LEVELS[0]
    gpu: bool = False
    models: frozenset[str] = frozenset()
    data: frozenset[str] = frozenset()
    cost: float = 1.0
    slots: int = 1
    busy: int = 0
    access: Access = {}
    code: dict[str, Code] = {}
    """Of its skills, by offer."""
    ours: int = 0
    """Of the busy slots, those that the placing cell has filled. On that cell itself, all of them."""

    @property
    def full(self) -> bool:
        return self.busy >= self.slots

    def loaded_cost(self, batch: int = 1) -> float:
        """The placing cell's own steps count in whole batches, so it fills one before it begins the next."""
        load = self.busy - self.ours % batch
        return self.cost * (1 + (load / self.slots if self.slots else 1))

    def has(self, offer: str) -> bool:
        if offer in self.offers:
            return True
        return offer.startswith("tool:") and f"{offer.partition('.')[0]}.*" in self.offers


class Choice(Struct, frozen=True):
    need: Requirements
    ranked: list[Candidate]
    """Every survivor, best first."""
    excluded: dict[str, Rung]
    """By cell name, the first rung that it failed."""
    decided_by: Rung | None
    """What separated the first from the second. None for a tie, or with fewer than two survivors."""

    def best_equipped(self) -> list[Candidate]:
        """Those level with the first on GPU, model and data. A step waits for one of them, however busy."""
        best = _lacks(self.need, self.ranked[0]) if self.ranked else None
        return [cell for cell in self.ranked if _lacks(self.need, cell) == best]

    def summary(self) -> str:
        """Such as "0 of 5 cells fit: 3 topology, 2 clearance"."""
        total = len(self.ranked) + len(self.excluded)
        counts = Counter(self.excluded.values())
        words = {Rung.OFFER: f"without {describe_offer(self.need.offer or '')}"}
        words[Rung.CODE] = f"without the code {' or '.join(self.need.code)}"
        words[Rung.ALLOW] = f"without an `allow` rule for the tenant {self.need.tenant!r}"
        text = f"{len(self.ranked)} of {total} {'cell fits' if total == 1 else 'cells fit'}"
        if counts:
            text += ": " + ", ".join(f"{counts[r]} {words.get(r, r)}" for r in HARD_RUNGS if counts[r])
        if self.need.offer is not None and counts[Rung.OFFER] == total:
            text += f". {_how_to_supply(self.need.offer)}"
        return text


def cleared(held: str, needed: str | None, levels: Sequence[str]) -> bool:
    """A level that is not in the mesh's list is neither reached nor grants anything."""
    if needed is None:
        return True
    return needed in levels and held in levels and levels.index(held) >= levels.index(needed)


def first_failed(need: Requirements, cell: Candidate, levels: Sequence[str]) -> Rung | None:
    if need.offer is not None and not cell.has(need.offer):
        return Rung.OFFER
    if need.code and not satisfies(cell.code.get(need.offer or ""), need.code):
        return Rung.CODE
    for label, accepted in need.topology:
        if cell.topology.get(label) not in accepted:
            return Rung.TOPOLOGY
    if not cleared(cell.clearance, need.clearance, levels):
        return Rung.CLEARANCE
    return None


def choose(
    need: Requirements, cells: Iterable[Candidate], levels: Sequence[str], home: str | None = None
) -> Choice:
    """Rank the cells that fit. Ties go to `home`, the coordinating cell, and then by name."""
    ranked = []
    excluded = {}
    for cell in cells:
        if rung := first_failed(need, cell, levels):
            excluded[cell.name] = rung
        elif not need.allowed_by(cell.access):
            excluded[cell.name] = Rung.ALLOW
        else:
            ranked.append(cell)
    if len(ranked) < 2:
        return Choice(need, ranked, excluded, None)
    ranked.sort(key=lambda cell: preference(need, cell, home))
    return Choice(need, ranked, excluded, decisive(*(preference(need, cell, home) for cell in ranked[:2])))


def preference(need: Requirements, cell: Candidate, home: str | None, batch: int = 1) -> Preference:
    """Lower is better. Tuple order is what makes the ladder strict."""
    return (*_lacks(need, cell), cell.full, cell.loaded_cost(batch)), cell.name != home, cell.name


def decisive(best: Preference, other: Preference) -> Rung | None:
    """The rung that separates two cells. None for a tie."""
    pairs = zip(PREFERENCES, best[0], other[0], strict=True)
    return next((rung for rung, first, second in pairs if first != second), None)


def _lacks(need: Requirements, cell: Candidate) -> tuple[int, ...]:
    return (
        need.gpu and not cell.gpu,
        need.model is not None and need.model not in cell.models,
        sum(name not in cell.data for name in need.data) if need.data else 0,
    )


def describe_offer(offer: str) -> str:
    kind, _, name = offer.partition(":")
    return f"the {kind} {name!r}"


def _how_to_supply(offer: str) -> str:
    if offer.startswith("skill:"):
        how = "pass its file or module with --skills, or in skills= of cellmesh.open"
        return f"Register {describe_offer(offer)} with @cellmesh.skill and {how}"
    return f"Declare {describe_offer(offer)} in the config file of a cell"
