"""What people tell a run that waits for them: votes, and what to do about incidents."""

from collections.abc import Callable
from typing import TypeVar

from cellmesh.cell.service.errors import Conflict, Invalid
from cellmesh.coordinator.core.state import Opening
from cellmesh.coordinator.core.waits import Incident, Waiting
from cellmesh.coordinator.driver import clock, posting
from cellmesh.coordinator.driver.posting import Outlook
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.dsl.values import Json, NotJson, encode, plain
from cellmesh.executors.human_approval import APPROVED, REJECTED, Scheme
from cellmesh.executors.machine import Declined
from cellmesh.journal.certificates import Identity
from cellmesh.journal.proofs import sign_vote
from cellmesh.journal.records import Kind, Record, path_text

T = TypeVar("T", bound=Opening)


async def vote(
    storage: Storage, run: str, person: Identity, approve: bool, node: str | None, comment: str, answers: Json
) -> None:
    """Signed with the person's own key."""
    outlook = await posting.foresee(storage, run)
    step = _step(outlook, node, "an approval", Waiting, lambda each: each.wait.detail["for"] == Kind.VOTE)
    intent = outlook.head.intents.get(step.path)
    if intent is None or intent.attempt != step.attempt:
        raise Conflict(f"no cell has taken the run {run} as far as {path_text(step.path)!r} yet: resume it")
    detail = {
        "voter": person.name,
        "roles": list(person.certificate.roles),
        "scheme": Scheme.SIGNATURE.value,
        "shown": step.wait.detail["shown"],
    }
    remarks = _payload({"comment": comment, "answers": answers})
    outcome = APPROVED if approve else REJECTED
    record = Record(Kind.VOTE, clock.now(), step.path, step.attempt, outcome, None, detail, remarks)
    await _post(storage, outlook, sign_vote(person, run, intent.hash, record))


async def resolve(
    storage: Storage, run: str, action: str, node: str | None, output: Json, operator: str | None
) -> None:
    outlook = await posting.foresee(storage, run)
    step = _step(outlook, node, "an incident", Incident, lambda _: True)
    detail = None if operator is None else {"by": operator}
    record = Record(
        Kind.OPERATOR, clock.now(), step.path, step.attempt, action, None, detail, _payload(output)
    )
    await _post(storage, outlook, record)


def _step(outlook: Outlook, node: str | None, what: str, kind: type[T], fits: Callable[[T], bool]) -> T:
    state = outlook.run.state
    steps = [each for each in state.openings.values() if isinstance(each, kind) and fits(each)]
    named = [each for each in steps if node in (None, path_text(each.path), each.path[-1][0])]
    if len(named) == 1:
        return named[0]
    choices = ", ".join(path_text(each.path) for each in steps[:20])
    if named:
        raise Invalid(
            f"the run {state.run} has more than one step that could be meant: name one of {choices}"
        )
    where = "" if node is None else f" at {node!r}" + (f", but at {choices}" if steps else "")
    raise Conflict(f"the run {state.run} does not wait for {what}{where}")


def _payload(value: Json) -> bytes:
    try:
        return encode(plain(value))
    except NotJson as error:
        raise Invalid(str(error)) from None


async def _post(storage: Storage, outlook: Outlook, record: Record) -> None:
    try:
        await posting.post(storage, outlook, record)
    except Declined as refusal:
        raise Conflict(str(refusal)) from None
