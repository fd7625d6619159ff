"""What each live cell publishes about itself, and how much of it is believed."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from cellmesh.cell.home.service_folder import FolderId
from cellmesh.coordinator.runs import clock, keys, owners
from cellmesh.dsl.code import Code
from cellmesh.executors.effects.config import Limit
from cellmesh.executors.functions.descriptions import Parameters
from cellmesh.journal.certificates import Purpose, Trust, Untrusted
from cellmesh.journal.store.contract import Item, Store, scan
from cellmesh.placement.access import Access
from cellmesh.placement.ladder import Candidate

MEMBERS = owners.MEMBERS
NAMES = "name/"


class Member(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    certificate: bytes
    lease: int = 0
    url: str | None = None
    """None for an embedded cell, which runs only the steps of its own runs."""
    sign_in_url: str | None = None
    """Where browsers reach the mesh, if its config says."""
    offers: frozenset[str] = frozenset()
    parameters: dict[str, Parameters] = {}
    """Of its skills, by name."""
    code: dict[str, Code] = {}
    """Of its skills, by offer."""
    access: Access = {}
    limits: dict[str, Limit] = {}
    gpu: bool = False
    models: frozenset[str] = frozenset()
    data: frozenset[str] = frozenset()
    folders: dict[str, FolderId | None] = {}
    """By offer, the folder from which it would serve the built-in database or bucket, if it has one."""
    cost: float = 1.0
    slots: int = 1
    busy: int = 0
    draining: bool = False
    level_keys: frozenset[str] = frozenset()
    """The ids of those that it has."""
    level_generation: int = 0
    """Of those that it encrypts to."""
    roots: int = 1
    """How many of the mesh's root keys it knows."""

    def candidate(self, trust: Trust) -> Candidate:
        """Topology and clearance come from the certificate alone. Raises `Untrusted`."""
        certified = trust.check(self.certificate)
        if objection := certified.objection(Purpose.CELL, self.name, clock.now()):
            raise Untrusted(objection)
        return Candidate(
            self.name,
            self.offers,
            certified.topology,
            certified.clearance,
            self.gpu,
            self.models,
            self.data,
            self.cost,
            self.slots,
            self.busy,
            self.access,
            self.code,
        )


def key(lease: int) -> str:
    return owners.member_key(lease)


def name_key(name: str) -> str:
    """Holds the lease of the serving cell that has this name. Most of its renewals rewrite it."""
    return f"{NAMES}{keys.tag(name)}"


def believed(items: Iterable[Item], trust: Trust) -> dict[int, tuple[Member, Candidate]]:
    """By lease, the members whose certificates hold."""
    members = {}
    for item in items:
        try:
            member = msgspec.json.decode(item.value, type=Member)
            members[member.lease] = member, member.candidate(trust)
        except (ValueError, Untrusted):
            continue
    return members


async def live(store: Store, trust: Trust) -> list[tuple[Member, Candidate]]:
    return list(believed([item async for item in scan(store, MEMBERS)], trust).values())
