"""`human_approval`: wait until enough of the right people say yes."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.dsl.convert import computed, is_computed
from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import Computable, OneOrMany, Outcomes
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import ApprovalWait, Scheme, VoteDetail
from cellmesh.executors.forms import filled_in
from cellmesh.executors.machine import (
    Declined,
    Executor,
    MachineState,
    Names,
    Next,
    Result,
    Turn,
    Wait,
    failure,
)
from cellmesh.journal.records import Kind, Record

APPROVED = "approved"
REJECTED = "rejected"
ROLE = "role:"
MAX_APPROVERS = 500
MAX_NAME = 255
MAX_REMARKS = 256 * 1024
"""Bytes of one vote's comment and answers."""


class Remarks(Struct, frozen=True):
    """The payload of a `vote` entry."""

    comment: str = ""
    answers: Json = None


class ApprovalState(MachineState, frozen=True):
    shown: bytes
    needed: int
    votes: dict[str, Json] = {}


def initiators(initiator: str | None, rerun_by: tuple[str, ...]) -> tuple[str, ...]:
    """Everyone who started or reran a run, and so cannot be one of its two people."""
    return tuple(dict.fromkeys(name for name in (initiator, *rerun_by) if name is not None))


class HumanApproval(Executor, frozen=True, kw_only=True):
    """Ask people. One rejection rejects, and silence never approves."""

    overridable: ClassVar[bool] = False
    waits: ClassVar[bool] = True

    approvers: Annotated[
        tuple[Template, ...],
        OneOrMany(),
        Meta(min_length=1, description="Names, or `role:NAME`. An expression may give a list of them."),
    ]
    quorum: Annotated[int, Meta(ge=1, le=1000), Computable()] = 1
    two_person: bool = False
    proof: Annotated[Scheme, Meta(description="The weakest proof of identity accepted.")] = Scheme.ASSERTED
    title: Template | None = None
    description: Template | None = None
    show: Template | None = None
    form: Schema | None = None

    @property
    def needed(self) -> int:
        """The fewest approvals that can do, as long as `quorum` is still to be computed."""
        return max(1 if is_computed(self.quorum) else self.quorum, 2 if self.two_person else 1)

    @property
    def weakest(self) -> Scheme:
        return Scheme.PRESENCE if self.two_person and self.proof is Scheme.ASSERTED else self.proof

    def faults(self) -> Iterator[tuple[str, str]]:
        if all(each.constant for each in self.approvers) and (problem := self._unworkable(self._named({}))):
            yield "approvers", problem

    def outcomes(self) -> Outcomes:
        return Outcomes(good=(APPROVED,), bad=(REJECTED,))

    def pauses(self) -> bool:
        return True

    def arguments(self, given: Json, names: Names) -> Json:
        approvers = self._named(names)
        if problem := computed(self, lambda: names)._unworkable(approvers):
            raise ExpressionError(problem)
        texts = {"title": self.title, "description": self.description, "show": self.show}
        shown = {key: template and template.render(names) for key, template in texts.items()}
        return {"approvers": approvers, **shown, "form": self.form and self.form.source}

    def start(self, turn: Turn) -> Result | Next:
        approvers, started = turn.arguments["approvers"], initiators(turn.initiator, turn.rerun_by)
        others = [each for each in approvers if each not in started or each.startswith(ROLE)]
        settings = computed(self, lambda: turn.names)
        if self.two_person and (problem := settings._unworkable(others)):
            return failure(f"{problem} besides {' and '.join(started)}, who started the run")
        shown, needed = turn.digest(turn.arguments), settings.needed
        return Next(ApprovalState(shown, needed), Wait(ApprovalWait(needed, self.weakest, shown, approvers)))

    def take(self, turn: Turn, state: ApprovalState, record: Record) -> Result | ApprovalState:
        if record.kind is not Kind.VOTE or record.outcome not in (APPROVED, REJECTED):
            raise Declined("an approval takes only a person's vote")
        if len(record.payload or b"") > MAX_REMARKS:
            raise Declined(f"a vote's comment and answers may take up to {MAX_REMARKS:,} bytes")
        try:
            who = msgspec.convert(record.detail, VoteDetail)
            remarks = msgspec.convert(decode(record.payload or b"{}"), Remarks)
        except ValueError as error:
            raise Declined(f"the vote is malformed: {error}") from None
        self.admit(turn, state, who)
        answers = remarks.answers
        if record.outcome == APPROVED and self.form:
            answers = filled_in(self.form, {} if answers is None else answers)
        vote = {"voter": who.voter, "vote": record.outcome, "comment": remarks.comment, "answers": answers}
        votes = {**state.votes, who.voter: vote}
        output = {"votes": list(votes.values())}
        if record.outcome == REJECTED:
            return failure(f"rejected by {who.voter}", REJECTED, output)
        return Result(output, APPROVED) if len(votes) >= state.needed else replace(state, votes=votes)

    def admit(self, turn: Turn, state: ApprovalState, voter: VoteDetail) -> None:
        name, approvers = voter.voter, turn.arguments["approvers"]
        listed = name in approvers and not name.startswith(ROLE)
        if not (listed or any(ROLE + role in approvers for role in voter.roles)):
            raise Declined(f"{name} is not among the approvers: {', '.join(approvers)}")
        strengths = list(Scheme)
        if strengths.index(voter.scheme) < strengths.index(self.weakest):
            raise Declined(f"this approval needs the proof `{self.weakest}` or a stronger one")
        if self.two_person and name in initiators(turn.initiator, turn.rerun_by):
            raise Declined(f"{name} started this run, and so cannot be one of its two people")
        if name in state.votes:
            raise Declined(f"{name} has already voted")
        if voter.shown != state.shown:
            raise Declined("the vote is for something other than what this approval shows")

    def votes(self, state: ApprovalState) -> list[Json]:
        return list(state.votes.values())

    def _named(self, names: Names) -> list[Json]:
        rendered = (approver.render(names) for approver in self.approvers)
        return [each for value in rendered for each in (value if isinstance(value, list) else [value])]

    def _unworkable(self, approvers: list[Json]) -> str | None:
        if len(approvers) > MAX_APPROVERS:
            return f"an approval names at most {MAX_APPROVERS} approvers: give them a role instead"
        if not all(
            isinstance(each, str) and 0 < len(each.removeprefix(ROLE)) <= MAX_NAME for each in approvers
        ):
            return "each approver must be a name or `role:NAME`"
        if len(set(approvers)) < self.needed and not any(each.startswith(ROLE) for each in approvers):
            return f"this approval needs {self.needed} different people and names {len(set(approvers))}"
        return None
