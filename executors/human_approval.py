"""`human_approval`: wait until enough of the right people say yes."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct

from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import OneOrMany, Outcomes
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.forms import filled_in
from cellmesh.executors.machine import Declined, Executor, Machine, Names, Result, Turn, Wait, failure
from cellmesh.journal.records import Kind, Record

APPROVED = "approved"
REJECTED = "rejected"
ROLE = "role:"
MAX_APPROVERS = 500
MAX_NAME = 255
MAX_REMARKS = 256 * 1024
"""Bytes of one vote's comment and answers."""


class Scheme(StrEnum):
    """How a voter was proven to be that person, weakest first."""

    ASSERTED = "asserted"
    PRESENCE = "presence"
    SIGNATURE = "signature"


class Voter(Struct, frozen=True):
    """The detail of a `vote` entry."""

    voter: str
    scheme: Scheme
    shown: bytes
    roles: tuple[str, ...] = ()


class Remarks(Struct, frozen=True):
    """The payload of a `vote` entry."""

    comment: str = ""
    answers: Json = None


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
    quorum: Annotated[int, Meta(ge=1, le=1000)] = 1
    two_person: bool = False
    proof: Annotated[Scheme, Meta(description="The weakest proof of identity accepted.")] = Scheme.ASSERTED
    title: Template | None = None
    description: Template | None = None
    show: Template | None = None
    form: Schema | None = None

    @property
    def needed(self) -> int:
        return max(self.quorum, 2 if self.two_person else 1)

    @property
    def weakest(self) -> Scheme:
        return Scheme.PRESENCE if self.two_person and self.proof is Scheme.ASSERTED else self.proof

    def faults(self) -> Iterator[tuple[str, str]]:
        if all(each.constant for each in self.approvers) and (problem := self._unworkable(self._named({}))):
            yield "approvers", problem

    def outcomes(self) -> Outcomes:
        return Outcomes(good=(APPROVED,), bad=(REJECTED,))

    def arguments(self, given: Json, names: Names) -> Json:
        approvers = self._named(names)
        if problem := self._unworkable(approvers):
            raise ExpressionError(problem)
        texts = {"title": self.title, "description": self.description, "show": self.show}
        shown = {key: template and template.render(names) for key, template in texts.items()}
        return {"approvers": approvers, **shown, "form": self.form and self.form.source}

    def run(self, turn: Turn) -> Machine:
        ballot = _Ballot(self, turn)
        others = [each for each in ballot.approvers if each not in ballot.initiators or each.startswith(ROLE)]
        if self.two_person and (problem := self._unworkable(others)):
            return failure(f"{problem} besides {' and '.join(ballot.initiators)}, who started the run")
        detail = {
            "for": Kind.VOTE.value,
            "approvers": ballot.approvers,
            "quorum": self.needed,
            "proof": self.weakest.value,
            "shown": ballot.shown,
        }
        result: Result = yield Wait(detail, ballot.take, turn.arguments, admit=ballot.admit)
        return result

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


class _Ballot:
    """The votes of one wait."""

    def __init__(self, approval: HumanApproval, turn: Turn) -> None:
        self.approval = approval
        self.approvers: list[str] = turn.arguments["approvers"]
        self.initiators = initiators(turn.initiator, turn.rerun_by)
        self.shown = turn.digest(turn.arguments)
        self.votes: dict[str, Json] = {}

    def take(self, record: Record) -> Result | None:
        if record.kind is not Kind.VOTE or record.outcome not in (APPROVED, REJECTED):
            raise Declined("an approval takes only a person's vote")
        if len(record.payload or b"") > MAX_REMARKS:
            raise Declined(f"a vote's comment and answers may take up to {MAX_REMARKS:,} bytes")
        try:
            who = msgspec.convert(record.detail, Voter)
            remarks = msgspec.convert(decode(record.payload or b"{}"), Remarks)
        except ValueError as error:
            raise Declined(f"the vote is malformed: {error}") from None
        self.admit(who)
        if record.outcome == APPROVED and (form := self.approval.form):
            remarks = Remarks(
                remarks.comment, filled_in(form, {} if remarks.answers is None else remarks.answers)
            )
        self.votes[who.voter] = {
            "voter": who.voter,
            "vote": record.outcome,
            **msgspec.structs.asdict(remarks),
        }
        output = {"votes": list(self.votes.values())}
        if record.outcome == REJECTED:
            return failure(f"rejected by {who.voter}", REJECTED, output)
        return Result(output, APPROVED) if len(self.votes) >= self.approval.needed else None

    def admit(self, who: Voter) -> None:
        listed = who.voter in self.approvers and not who.voter.startswith(ROLE)
        if not (listed or any(ROLE + role in self.approvers for role in who.roles)):
            raise Declined(f"{who.voter} is not among the approvers: {', '.join(self.approvers)}")
        strengths = list(Scheme)
        if strengths.index(who.scheme) < strengths.index(self.approval.weakest):
            raise Declined(f"this approval needs the proof `{self.approval.weakest}` or a stronger one")
        if self.approval.two_person and who.voter in self.initiators:
            raise Declined(f"{who.voter} started this run, and so cannot be one of its two people")
        if who.voter in self.votes:
            raise Declined(f"{who.voter} has already voted")
        if who.shown != self.shown:
            raise Declined("the vote is for something other than what this approval shows")
