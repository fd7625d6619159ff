"""`contract`: go on only if every clause holds."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.model import Include, Outcomes
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Executor, Names, Result, Turn, failure

BREACHED = "breached"
SCHEMA_CLAUSE = "schema"


class Clause(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=255)]
    check: Expression


class Contract(Executor, frozen=True, kw_only=True):
    """Check clauses and a JSON Schema, written here or published to the mesh."""

    overridable: ClassVar[bool] = False

    clauses: tuple[Clause, ...] = ()
    schema: Schema | None = None
    value: Annotated[Template | None, Meta(description="What `schema` is checked against.")] = None
    contract: Annotated[str | None, Meta(description="The name of a published contract.")] = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.contract is not None:
            if self.clauses or self.schema or self.value:
                yield (
                    "contract",
                    "a published contract is used as it is, without `clauses`, `schema` or `value`",
                )
        elif (self.schema is None) != (self.value is None):
            yield "value" if self.schema is None else "schema", "`schema` and `value` go together"
        elif not self.clauses and self.schema is None:
            yield "clauses", "a contract needs `clauses`, `schema` with `value`, or `contract: NAME`"
        for name, count in Counter(clause.name for clause in self.clauses).items():
            if count > 1:
                yield "clauses", f"{count} clauses are named {name!r}"

    def slips(self) -> Iterator[tuple[str, str]]:
        if self.value is not None and self.value.constant:
            yield "value", "`value` reads no data, so every run gets the same verdict: put ${{ }} around it"

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(BREACHED,))

    def includes(self) -> tuple[Include, ...]:
        return () if self.contract is None else (Include("contract", self.contract, contract=True),)

    def start(self, turn: Turn) -> Result:
        terms = turn.workflow.contracts.get(self.contract or "")
        reports = list((terms if isinstance(terms, Contract) else self)._reports(turn.names))
        broken = [report["name"] for report in reports if not report["satisfied"]]
        output = {"satisfied": not broken, "clauses": reports}
        if errors := [
            f"clause {report['name']!r}: {report['error']}" for report in reports if "error" in report
        ]:
            return failure("; ".join(errors), output=output)
        if broken:
            return failure(f"the contract is breached: {', '.join(broken)}", BREACHED, output)
        return Result(output)

    def _reports(self, names: Names) -> Iterator[Json]:
        for clause in self.clauses:
            try:
                yield {"name": clause.name, "satisfied": clause.check.test(names)}
            except ExpressionError as error:
                yield {"name": clause.name, "satisfied": False, "error": str(error)}
        if self.schema is not None and self.value is not None:
            faults = self.schema.faults(self.value.render(names))
            yield {"name": SCHEMA_CLAUSE, "satisfied": not faults, "faults": faults}
