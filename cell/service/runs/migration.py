"""Moving a live run to another document."""

import getpass
import os
import socket
from functools import partial

from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cell.client.migration import Migrate, Migration, MigrationOutcome
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import arguments, driving, inspection
from cellmesh.coordinator.core.migration.report import Forbidden
from cellmesh.coordinator.core.run import MovedOn
from cellmesh.coordinator.runs import posting
from cellmesh.dsl.model import Workflow

TRIES = 3
"""A run may move on between the look at it and its coordinator's."""
_ANY_INPUT = ""
"""It is no map, so only the arguments that the document spells out are checked."""


@handles
async def migrate(call: Call, request: Migrate) -> Migration:
    call.may_serve(await call.summary(request.run))
    workflow = await driving.workflow_of(call, request)
    answer = partial(Migration, request.run, workflow.name, workflow.digest.hex())
    for _ in range(TRIES):
        try:
            if (changes := await _move(call, request, workflow)) is None:
                return answer(MigrationOutcome.UNCHANGED)
            return answer(
                MigrationOutcome.POSSIBLE if request.dry_run else MigrationOutcome.MIGRATED, changes
            )
        except Forbidden as refusal:
            reasons = refusal.reasons
            break
        except MovedOn as refusal:
            reasons = (str(refusal),)
    if request.dry_run:
        return answer(MigrationOutcome.REFUSED, refusals=reasons)
    raise Conflict("\n".join((f"run {request.run} stays on its document:", *reasons)), "workflow")


async def _move(call: Call, request: Migrate, workflow: Workflow) -> tuple[str, ...] | None:
    """None if the run is on this document, or is sure to be once its mail is read."""
    summary, storage = await call.summary(request.run), call.storage
    if summary.status.final:
        if (await inspection.plan_of(call, summary.id)).workflow.digest == workflow.digest:
            return None
        raise Forbidden((f"it has ended as {summary.status}: rerun it with --document instead",))
    projected = await posting.load_state(storage, summary.id)
    run, by = projected.run, driving.by(call) or {"by": _account()}
    if run.workflow.digest == workflow.digest:
        return None
    if not summary.mock:
        try:
            await arguments.check(call, workflow, _ANY_INPUT)
        except Invalid as error:
            raise Forbidden(tuple(str(error).splitlines())) from None
    record = run.migration(workflow, call.now(), by, published=request.workflow is not None)
    await (posting.offer if request.dry_run else posting.post)(storage, projected, record)
    return run.migration_changes


def _account() -> str:
    """Who acts, in a process that holds the store and names no person."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = f"uid {os.getuid()}"
    return f"{name}@{socket.gethostname()}"
