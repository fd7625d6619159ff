"""What a document itself asks of a start, which can be checked with no mesh at hand."""

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.operations import PERSON_HEADER
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.human_approval import HumanApproval
from cellmesh.executors.subgraph import Subgraph


def checked_input(workflow: Workflow, given: Json) -> Json:
    """With the schema's defaults applied."""
    given = {} if given is None else given
    if workflow.inputs is not None:
        try:
            given = workflow.inputs.with_defaults(given)
        except ValueError as error:
            raise Invalid(f"the input does not fit {workflow.name}: {error}", "input") from None
        if faults := workflow.inputs.faults(given):
            message = f"the input does not fit {workflow.name}: {'; '.join(faults)}"
            raise Invalid(message, "input", workflow.inputs.misfits(given))
    if workflow.concurrency is not None:
        try:
            workflow.concurrency.key_of(given)
        except ExpressionError as error:
            raise Invalid(f"the input gives {workflow.name} no concurrency key: {error}", "input") from None
    return given


def refuse_two_person(workflow: Workflow) -> None:
    """For a start that names no person, and does not say that there is none."""
    if two_person_approvals(workflow):
        raise Invalid(
            f"{workflow.name} has a `two_person` approval, on which whoever starts it cannot vote: name the "
            f"person (`initiator` in Python, the header {PERSON_HEADER} over HTTP), or set `anonymous` if no "
            "person is behind it",
            "anonymous",
        )


def two_person_approvals(workflow: Workflow) -> list[HumanApproval]:
    """Those that the initiator is kept from: none under a subgraph with `initiator: none`."""
    found, pending, seen = [], [workflow], {workflow.digest}
    while pending:
        member = pending.pop()
        for node in member.by_address.values():
            if isinstance(node.settings, HumanApproval) and node.settings.two_person:
                found.append(node.settings)
            elif isinstance(node.settings, Subgraph) and node.settings.initiator is None:
                children = [child for child in member.included(node) if child.digest not in seen]
                seen.update(child.digest for child in children)
                pending += children
    return found
