"""Results that take the place of effects: those of a mock file, or those of the run that is rerun.

A run's origin says which it has. The table is the payload of the entry after the start, and the run begins
only then, so every coordinator and every auditor derives the same results from it.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any, Final, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import AttemptDetail
from cellmesh.coordinator.core.fingerprints import Fingerprints, canonical, hashed
from cellmesh.coordinator.core.origin import Origin
from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import ERROR, OK, TIMEOUT, Node
from cellmesh.dsl.values import MAX_COMPUTED_BYTES, Json, encode
from cellmesh.executors.details import ApprovalWait, ChildDetail, InboxWait
from cellmesh.executors.machine import (
    REFUSED,
    Child,
    Declined,
    Effect,
    EffectKind,
    Fault,
    Result,
    Sleep,
    Wait,
    failure,
)
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.records import Kind, Path, Record


class Trouble(StrEnum):
    TRANSIENT = "transient"
    REJECTED = "rejected"
    UNCERTAIN = "uncertain"
    REFUSED = "refused"
    TIMEOUT = "timeout"


_ENDINGS = {
    Trouble.TRANSIENT: (ERROR, Fault.TRANSIENT, ("Transient", "Exception")),
    Trouble.REJECTED: (ERROR, Fault.REJECTED, ("Rejected", "Exception")),
    Trouble.UNCERTAIN: (ERROR, Fault.UNCERTAIN, ("Uncertain", "Exception")),
    Trouble.REFUSED: (REFUSED, Fault.REJECTED, ("Denied", "Exception")),
    Trouble.TIMEOUT: (TIMEOUT, Fault.UNCERTAIN, (TIMEOUT,)),
}


class Canned(Struct, frozen=True, omit_defaults=True):
    output: Json = None
    """The source of a template."""
    outcome: str | None = None
    error: Trouble | None = None
    message: str = ""
    type: str = ""


_Sequence: TypeAlias = Annotated[tuple[Canned, ...], Meta(min_length=1)]


class MockTable(Struct, frozen=True, omit_defaults=True):
    format: Literal[1, 2]
    """With 1, an inbox that has no mock takes a real message."""
    nodes: dict[str, _Sequence] = {}
    """By the last ids of a step's path, joined with `/`."""
    effects: dict[str, _Sequence] = {}
    """By `effect_name`, or by offer for all the ops of one."""
    under: tuple[str, ...] = ()
    """The ids that lead from the topmost run to this one."""
    real: tuple[EffectKind, ...] = ()
    """What is performed if it has no mock. Messages and other meshes count as services."""


class Kept(Struct, frozen=True, array_like=True):
    path: Path
    """Through children too: the path of the step that starts one, and then the path inside it."""
    request: str
    """A `fingerprint`."""
    output: Json = None
    definition: str = ""
    data: str = ""
    """The `Fingerprints` of what its arguments were made from, if they are known."""
    level: str | None = None
    """The clearance of the step that had this result. None is the lowest."""
    callee: str = ""
    """What it called, in words, if that is known."""


ANY_DATA: Final = "*"
"""As the `data` of a result whose node a migration has changed since."""


class Moment(StrEnum):
    """When a variable from outside is set again: before or after a step evaluates its arguments."""

    BEFORE = "before"
    AFTER = "after"


class Carried(Struct, frozen=True, array_like=True):
    """Variables that were set from outside, and one of the steps or passes that the run then waited at."""

    path: Path
    """Empty for the start of the run."""
    moment: Moment
    number: int
    """A later write has a higher one."""
    values: dict[str, Json]
    remote: bool = False
    """They came from the step's child on another mesh."""


class Unfinished(Struct, frozen=True, array_like=True):
    """A step that was tried, and neither completed nor was compensated."""

    path: Path
    request: str
    """The `fingerprint` of what `key` stands for. Empty if the key cannot be used again."""
    key: str
    unknown: bool
    """It may have taken effect. Otherwise it failed in a way that is retried."""
    data: str = ""
    callee: str = ""
    """Both as in `Kept`."""


GUARDED: Final = 3
"""The format of a reuse table from which other arguments alone do not make a completed step run again."""


class ReuseTable(Struct, frozen=True, omit_defaults=True):
    format: Literal[1, 2, 3]
    """With 1, every timer is waited out again."""
    results: tuple[Kept, ...] = ()
    standing: tuple[Kept, ...] = ()
    """Steps with a compensation, of a run that completed. A rerun must not undo what it did not do."""
    delays: tuple[Kept, ...] = ()
    """Steps that are not one effect, whose delay has passed and is followed by a reused step."""
    timeouts: tuple[Kept, ...] = ()
    """Waits for a message that timed out and are followed by a reused step. The output is the error."""
    items: tuple[Kept, ...] = ()
    """The lists of `parallel` steps that have results inside. The output is the length."""
    variables: tuple[Carried, ...] = ()
    passed_over: tuple[Kept, ...] = ()
    """Steps that a migration brought after the run had been where they are."""
    unfinished: tuple[Unfinished, ...] = ()

    def without_keys(self) -> "ReuseTable":
        """For when another run has had them, and may have undone what they stand for."""
        return replace(self, unfinished=tuple(Unfinished(each.path, "", "", True) for each in self.unknown()))

    def unknown(self) -> Iterator[Unfinished]:
        return (each for each in self.unfinished if each.unknown)


Table: TypeAlias = MockTable | ReuseTable


def table_record(table: Table, time: int) -> Record:
    """Raises `NotJson` for a table past the limit of a payload."""
    return Record(
        Kind.SUBSTITUTES, time, payload=encode(table, MAX_COMPUTED_BYTES), salt=os.urandom(SALT_SIZE)
    )


def effect_name(effect: Effect) -> str:
    return f"{effect.offer} {effect.op}" if effect.op else effect.offer


def callee(asked: Effect | ChildDetail) -> str:
    """In words, the part of a `fingerprint` that is not the arguments."""
    if isinstance(asked, ChildDetail):
        return f"the workflow {asked.workflow!r} on the remote {asked.remote!r}"
    return f"the {asked.kind} {asked.name!r}" + (f" with the op {asked.op}" if asked.op else "")


def fingerprint(asked: Effect | Wait | ChildDetail | None, arguments: Json) -> str:
    what: Json = None
    if isinstance(asked, Effect):
        what = effect_name(asked)
    elif isinstance(asked, Wait):
        what = [asked.detail.agent if isinstance(asked.detail, InboxWait) else None]
    elif isinstance(asked, ChildDetail):
        what = {"remote": asked.remote, "workflow": asked.workflow}
    return hashed([what, arguments])


def enclosing(path: Path) -> list[Path]:
    """The paths of a step and of each step around it."""
    return [(*path[:depth], (name, None)) for depth, (name, _) in enumerate(path)]


def around(path: Path) -> list[Path]:
    """The paths of a step and of each step and pass around it."""
    return [*enclosing(path), *(path[:depth] for depth in range(1, len(path)))]


def can_be_mocked(node: Node) -> bool:
    """The nodes that only decide are what a mocked run is meant to test."""
    settings: Any = node.settings
    return bool(settings.waits or settings.needs())


Take: TypeAlias = Callable[[Record], object]
"""Offers a record to a step that waits. It gives the step's `Result`, if that ends the wait."""


class Mocks(Struct, tag=True, dict=True):
    """It answers for every effect that its table does not call real, so no cell is given an attempt."""

    table: MockTable
    uses: dict[tuple[bool, str], int] = {}

    @cached_property
    def _templates(self) -> dict[int, Template]:
        return {}

    def attempt(self, node: Node | None, path: Path, effect: Effect | None, arguments: Json) -> Result | None:
        """`node` is None for an effect that a node's machine asks for."""
        table = self.table
        ids = [*table.under, *(name for name, _ in path)]
        if node is not None and can_be_mocked(node):
            for name in ("/".join(ids[first:]) for first in range(len(ids))):
                if name in table.nodes:
                    return self._result(self._next(True, name), node, arguments)
        if effect is None:
            return None
        for name in (effect_name(effect), effect.offer):
            if name in table.effects:
                return self._result(self._next(False, name), None, arguments)
        if effect.kind in table.real:
            return None
        return failure(
            f"the mock file has no mock for the {effect.kind} {effect.name!r}: "
            f"add one under `{effect.kind}s`, or one for this node under `nodes`"
        )

    def answer(self, path: Path, command: Wait | Child, take: Take) -> Result | None:
        if EffectKind.SERVICE in self.table.real:
            return None
        if isinstance(command, Child) and command.detail.remote:
            return failure("the mock file has no mock for this run on another mesh: add one under `nodes`")
        if isinstance(command, Wait) and isinstance(command.detail, InboxWait) and self.table.format > 1:
            return failure(
                "the mock file has no mock for this inbox, and a mocked run takes no real message: "
                "add one under `nodes`"
            )
        return None

    def for_child(self, path: Path) -> Table:
        return replace(self.table, under=(*self.table.under, *(name for name, _ in path)))

    def _next(self, of_node: bool, name: str) -> Canned:
        sequence = (self.table.nodes if of_node else self.table.effects)[name]
        self.uses[of_node, name] = self.uses.get((of_node, name), 0) + 1
        return sequence[min(self.uses[of_node, name], len(sequence)) - 1]

    def _result(self, canned: Canned, node: Node | None, arguments: Json) -> Result:
        if canned.error is not None:
            outcome, fault, raised = _ENDINGS[canned.error]
            error, types = canned.message or f"a mocked error: {canned.error}", (canned.type, *raised)
            return Result(None, outcome, fault, error, types=tuple(filter(None, types)))
        try:
            if id(canned) not in self._templates:
                self._templates[id(canned)] = Template(canned.output)
            output = self._templates[id(canned)].render({"arguments": arguments})
        except ExpressionError as error:
            return failure(f"its entry in the mock file failed: {error}")
        if node is None:
            return Result(output)
        outcomes = node.settings.outcomes()
        if canned.outcome is not None and canned.outcome in outcomes.bad:
            return failure(canned.message or f"mocked as {canned.outcome}", canned.outcome, output)
        return Result(output, canned.outcome or (outcomes.good or (OK,))[0])


class _Index:
    """A reuse table, by path."""

    def __init__(self, table: ReuseTable) -> None:
        self.results = {kept.path: kept for kept in table.results}
        self.standing = {kept.path: kept.request for kept in table.standing}
        self.delays = {kept.path for kept in table.delays}
        self.passed_over = {kept.path for kept in table.passed_over}
        self.timeouts = {kept.path: kept for kept in table.timeouts}
        self.holding = {place for kept in table.results for place in around(kept.path)}
        self.items = {kept.path: kept for kept in table.items}
        self.unfinished = {each.path: each for each in table.unfinished}
        self.unknown_inside = {place: each for each in table.unknown() for place in enclosing(each.path)}
        self.variables: dict[tuple[Path, Moment], list[int]] = defaultdict(list)
        for place, carried in enumerate(table.variables):
            self.variables[carried.path, carried.moment].append(place)
        self.inside = {part: _by_child(getattr(table, part)) for part in table.__struct_fields__[1:]}


class Reuse(Struct, tag=True, dict=True):
    """Whatever its table holds, it answers only for effects, messages and other meshes: never a vote."""

    table: ReuseTable
    old: str
    acted: dict[Path, None] = {}
    """The steps and iterations that did something anew, themselves or by a step or a child inside them."""
    rulings: dict[Path, bool | None] = {}
    """Whether a step with other arguments takes the old result. None until an operator has said."""
    carried: dict[int, None] = {}
    """The places in the table of the variables that have been dealt with."""
    newest: dict[str, int] = {}
    """By variable, the number of its latest write from outside."""

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints()

    @cached_property
    def _index(self) -> _Index:
        return _Index(self.table)

    def note_action(self, path: Path) -> None:
        self.acted.update(dict.fromkeys(around(path)))

    def note_write(self, names: Iterable[str]) -> None:
        """What is set in this run outweighs what was set in the old one."""
        self.newest.update(dict.fromkeys(names, sys.maxsize))

    def variables_due(self, path: Path, moment: Moment) -> Iterator[dict[str, Json]]:
        """What was set while the old run waited at this step, or before a pass that it is in."""
        if not self.table.variables:
            return
        for anchor in (path[:depth] for depth in range(len(path) + 1)):
            for place in self._index.variables.get((anchor, moment), ()):
                if place not in self.carried:
                    self.carried[place], write = None, self.table.variables[place]
                    names = [name for name in write.values if self.newest.get(name, 0) <= write.number]
                    self.newest.update(dict.fromkeys(names, write.number))
                    yield {name: write.values[name] for name in names}

    def result(self, path: Path) -> Kept | None:
        return self._index.results.get(path)

    def unfinished(self, path: Path) -> Unfinished | None:
        return self._index.unfinished.get(path)

    def unknown_inside(self, path: Path) -> Unfinished | None:
        return self._index.unknown_inside.get(path)

    def passes_over(self, path: Path) -> bool:
        return path in self._index.passed_over

    def matches(self, kept: Kept | Unfinished, asked: Effect | Wait | ChildDetail, arguments: Json) -> bool:
        """A result that an older table handed on has its numbers as they were spelt."""
        return kept.request == fingerprint(asked, arguments) or (
            self.table.format >= GUARDED and kept.request == fingerprint(asked, canonical(arguments))
        )

    def has_other_items(self, path: Path, items: list[Json]) -> bool:
        """More items at the end move none of the old ones."""
        kept = self._index.items.get(path)
        return kept is not None and kept.request != fingerprint(None, canonical(items[: kept.output]))

    def attempt(self, node: Node | None, path: Path, effect: Effect | None, arguments: Json) -> Result | None:
        return None if effect is None else self._kept(path, effect, arguments)

    def answer(self, path: Path, command: Wait | Child, take: Take) -> Result | None:
        if isinstance(command, Child):
            return self._kept(path, command.detail, command.input) if command.detail.remote else None
        timeout = None if isinstance(command.detail, ApprovalWait) else self._index.timeouts.get(path)
        if timeout is not None and timeout.request == fingerprint(command, None):
            return Result(None, TIMEOUT, Fault.TRANSIENT, str(timeout.output))
        if not isinstance(command.detail, InboxWait) or (kept := self._kept(path, command, None)) is None:
            return None
        try:
            taken = take(Record(Kind.MESSAGE, 0, path, payload=encode(kept.output)))
        except Declined:
            return None
        return taken if isinstance(taken, Result) else None

    def owes(self, path: Path, arguments: Json) -> bool:
        if path in self.acted or path not in self._index.standing:
            return True
        return self.table.format < GUARDED and self._index.standing[path] != fingerprint(None, arguments)

    def skips_delay(self, path: Path, effect: Effect | None, is_reused: Callable[[Effect], bool]) -> bool:
        if effect is None:
            return path in self._index.delays
        return self.table.format > 1 and path in self._index.results and is_reused(effect)

    def skips_sleep(self, path: Path, sleep: Sleep) -> bool:
        """Not after a pass that acted: a loop whose steps get new arguments must keep its pace."""
        if self.table.format == 1 or sleep.after is None:
            return False
        last, following = ((*path[:-1], (path[-1][0], index)) for index in (sleep.after, sleep.after + 1))
        return following in self._index.holding and last not in self.acted

    def for_child(self, path: Path) -> Table:
        parts = {part: tuple(inside.get(path, ())) for part, inside in self._index.inside.items()}
        return ReuseTable(self.table.format, **parts)

    def _kept(self, path: Path, asked: Effect | Wait | ChildDetail, arguments: Json) -> Result | None:
        kept = self._index.results.get(path)
        if kept is not None and (self.rulings.get(path) or self.matches(kept, asked, arguments)):
            return Result(kept.output)
        self.note_action(path)
        return None


def _by_child(table: Iterable[Kept | Carried | Unfinished]) -> dict[Path, list[Any]]:
    """A path goes on past a step, and not past one of its passes, only where the step starts a child."""
    inside = defaultdict(list)
    for kept in table:
        depth = next((depth for depth, (_, index) in enumerate(kept.path[:-1], 1) if index is None), 0)
        if depth:
            inside[kept.path[:depth]].append(replace(kept, path=kept.path[depth:]))
    return inside


def read(origin: Origin, record: Record) -> Mocks | Reuse:
    if record.kind is not Kind.SUBSTITUTES or record.path:
        raise Declined("the run waits for its mocks or reused results")
    try:
        if origin.mock or origin.rerun is None:
            return Mocks(msgspec.json.decode(record.payload or b"", type=MockTable))
        return Reuse(msgspec.json.decode(record.payload or b"", type=ReuseTable), origin.rerun.run)
    except (ValueError, RecursionError) as error:
        raise Declined(
            f"the mocks or reused results are malformed, or from a newer cellmesh: {error}"
        ) from None


def marked(record: Record, by: Mocks | Reuse | None) -> Record:
    """An attempt's record, saying that a substitute answered it."""
    mark = AttemptDetail(reused=by.old) if isinstance(by, Reuse) else AttemptDetail(mock=True)
    return replace(record, detail={**(record.detail or {}), **(details.written(mark) or {})})
