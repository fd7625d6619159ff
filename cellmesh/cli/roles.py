"""Warning of the roles that a document's approvals ask for and nobody has."""

from pathlib import Path

from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.config import ConfigError
from cellmesh.cell.home.connect import existing_store
from cellmesh.cell.service.identity import roles
from cellmesh.cli import workflows
from cellmesh.cli.client import Target
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.dsl.data import parse_file
from cellmesh.dsl.faults import Fault, Finding
from cellmesh.dsl.model import Workflow
from cellmesh.executors.human_approval import HumanApproval
from cellmesh.journal.store.contract import StoreError


async def warnings(target: Target, file: Path, workflow: Workflow) -> list[Fault]:
    """None if the directory cannot be read, as by a caller that is no admin."""
    asked = [
        (member, node, named)
        for member in workflow.family().values()
        for node in member.by_address.values()
        if isinstance(node.settings, HumanApproval)
        and (named := roles.named(each.source for each in node.settings.approvers if each.constant))
    ]
    if not (asked and target.exists):
        return []
    try:
        known = await _in_directory(target, set[str]().union(*(named for _, _, named in asked)))
    except (ClientError, ConfigError, StoreError):
        return []
    known.update(*target.home.people().values())
    found = [
        workflows.placed(workflow, member, node, Finding(("approvers",), remark))
        for member, node, named in asked
        for remark in roles.unheld(named, known)
    ]
    return parse_file(file).all_faults(found) if found else []


async def _in_directory(target: Target, wanted: set[str]) -> set[str]:
    if target.address is not None:
        async with target.client() as mesh:
            return {role for person in await mesh.people() for role in person.roles}
    # The store alone, since to open the mesh would upgrade one of an earlier format.
    async with existing_store(target.home, target.settings()) as store:
        return await roles.in_directory(store, target.tenant or DEFAULT_TENANT, wanted)
