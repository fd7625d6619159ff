"""Who starts a document with a `two_person` approval. A missing or misspelt name would let them vote."""

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.service.calls import Call
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.runs.requirements import refuse_two_person, two_person_approvals
from cellmesh.dsl.faults import quoted, suggestion
from cellmesh.dsl.model import Workflow
from cellmesh.executors.human_approval import ROLE


async def check_initiator(call: Call, workflow: Workflow, *, anonymous: bool) -> None:
    """A caller's person is in the directory. A process that holds the store could give any name."""
    if call.person is None and not anonymous:
        refuse_two_person(workflow)
    if call.person is None or call.caller is not None or not (approvals := two_person_approvals(workflow)):
        return
    name, storage = call.person.name, call.storage
    named = (each.source for approval in approvals for each in approval.approvers if each.constant)
    known = {each for each in named if isinstance(each, str) and not each.startswith(ROLE)}
    known.update(call.storage.enrolled())
    if name in known or await directory.listed(storage, call.tenant, name):
        return
    known.update(person.name for person in await directory.all_people(storage, call.tenant))
    hint = suggestion(name, sorted(known))
    raise Invalid(
        f"{workflow.name} has a `two_person` approval, and the mesh knows nobody named {quoted(name)}: "
        + (f"{hint} If not, add" if hint else "add")
        + " them with `cellmesh enroll --person` or `cellmesh admin people add`",
        "initiator",
    )
