"""Telling of a role that an approval asks for and nobody has. It is never refused: it may yet be given."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client.views import Step, StepState
from cellmesh.cell.service.identity import directory
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.faults import quoted, suggestion
from cellmesh.dsl.values import Json
from cellmesh.executors.human_approval import ROLE
from cellmesh.journal.store.contract import Store, scan


def named(approvers: Iterable[Json]) -> set[str]:
    return {each.removeprefix(ROLE) for each in approvers if isinstance(each, str) and each.startswith(ROLE)}


def unheld(roles: set[str], known: Collection[str]) -> Iterator[str]:
    """A remark on each. There is none while the mesh knows of no role at all."""
    for role in sorted(roles.difference(known)) if known else ():
        hint = suggestion(role, known)
        yield f"nobody is known to have the role {quoted(role)}" + (f" ({hint})" if hint else "")


async def with_unheld_roles(storage: Storage, tenant: str, steps: Sequence[Step]) -> Sequence[Step]:
    asked = [named(step.shown["approvers"] if step.state is StepState.APPROVAL else ()) for step in steps]
    if not any(asked):
        return steps
    wanted = set[str]().union(*asked)
    if not (known := await in_directory(storage.store, tenant, wanted)) >= wanted:
        known.update(*storage.enrolled().values())
    remarks = {role: f"; {remark}" for role in wanted for remark in unheld({role}, known)}
    return [
        replace(step, why=step.why + "".join(remarks.get(role, "") for role in sorted(roles)))
        for step, roles in zip(steps, asked, strict=True)
    ]


async def in_directory(store: Store, tenant: str, wanted: set[str]) -> set[str]:
    """It stops once it has those that are wanted. They decide nothing, so no admin record is checked."""
    known = set[str]()
    async for item in scan(store, directory.people(tenant)):
        with suppress(ValueError):
            known.update(msgspec.json.decode(item.value, type=directory.Listed).person.roles)
        if known >= wanted:
            break
    return known
