"""What an expression may read where it stands, and the record of what it does read."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from cellmesh.dsl.convert import BAD, Context
from cellmesh.dsl.expr import Expression, ExpressionError, Read, Template
from cellmesh.dsl.expr.constants import doomed
from cellmesh.dsl.faults import MAX_FAULTS, Finding, Findings, Place, choices, quoted, suggestion
from cellmesh.dsl.formats import Format
from cellmesh.dsl.keys import MAX_ID
from cellmesh.dsl.layout import Layout
from cellmesh.dsl.model import AfterNode, Concurrent, OfType, Sees
from cellmesh.dsl.shapes import Kind
from cellmesh.dsl.values import Json

if TYPE_CHECKING:
    from cellmesh.dsl.build import Builder

BASE_NAMES = frozenset({"input", "nodes", "vars", "run", "now", "errors", "handles"})
ENDING_KEYS = ("status", "error", "cause")
"""Of `run`, in `metadata.finally`."""
MAX_WHOLE_READS = 2_000_000
"""Over a document: the nodes upstream of each expression that reads `nodes` whole or by a computed key."""

_BARE_READ = re.compile(r"(?P<read>(?P<name>input|nodes|vars|errors|item|state)(?:\.\w++|\[\d++\])++)")
_FOREIGN_READ = re.compile(
    r"(?:\$\{|(?<!\$)\{\{) ?(?P<read>(?:\w++\()?(?P<name>\w++)(?:[.\[ )][^{}|]{0,200}?)??) ?\}\}?"
)
"""As a shell or Argo would have it."""
_MEANT_AS_TEXT = re.compile(r"\$\{\{ ?'[^']*+' ?\}\}")
_FILE_NAME = re.compile(r"\w+\.(?:csv|tsv|jsonl?|txt|xml|ya?ml|parquet|pdf|zip)(?:\.gz)?")
_HYPHENATED = re.compile(r"\b(nodes|errors|handles)\.(\??)(\w++(?:-\w++)++)")


@dataclass(slots=True)
class Uses:
    """Of one node with all that is inside it, or of one graph's output."""

    nodes: set[str] = field(default_factory=set)
    handles: set[str] = field(default_factory=set)
    sets: dict[str, Place] = field(default_factory=dict)


@dataclass(slots=True)
class Scope(Context):
    findings: Findings
    format: Format
    builder: Builder
    layout: Layout
    node: str | None
    """None in the graph's output, which sees all of the graph."""
    uses: tuple[Uses, ...]
    """The node's, then those of the inline nodes that lead here."""
    outer: Scope | None
    """Where this graph stands, if it is a body."""
    names: frozenset[str]
    concurrent: bool
    after: bool = False
    of_type: OfType | None = None
    final: bool = False
    """It is where the body of `metadata.finally` stands."""

    def is_in_finally(self) -> bool:
        return any(scope.final for scope in self.outward())

    def marked(self, marks: tuple[object, ...]) -> Scope:
        scope = replace(self)
        for mark in marks:
            if isinstance(mark, Sees):
                scope.names = scope.names.union(mark.names)
            elif isinstance(mark, AfterNode):
                scope.names, scope.after = scope.names | {"output"}, True
            elif isinstance(mark, Concurrent):
                scope.concurrent = True
            elif isinstance(mark, OfType):
                scope.of_type = mark
        return scope

    def nested(self, kind: Kind, value: dict[str, Json], place: Place) -> Any:
        if kind is Kind.GRAPH:
            return self.builder.body(value, place, self)
        return self.builder.inline(value, place, self)

    def _warn(self, built: Expression | Template, place: Place) -> None:
        """No fault, since runs may follow the document already, and never reach the call."""
        found: Iterator[Finding] = (
            Finding(place, f"this will fail: {why}") for tree in built.trees for why in doomed(tree)
        )
        if isinstance(built, Template) and self.findings.strict:
            found = chain(found, unevaluated(built.source, place, self.names))
        self.builder.warnings += islice(found, MAX_FAULTS - len(self.builder.warnings))

    def formula(self, kind: type[Expression | Template], source: Json, place: Place) -> Any:
        try:
            built = kind(source, self.format)
        except ExpressionError as error:
            built, problems = BAD, [(f"bad expression: {error}", "")]
        else:
            reads = built.reads
            problems = [(f"unknown function {quoted(call.name)}", "") for call in built.unknown_functions]
            problems += self._problems(reads, place)
            if not problems and not self._may_be_cut_at_hyphen(reads):
                self._warn(built, place)
                return built
        before = len(self.findings)
        if isinstance(source, str):
            problems = list(self._hyphens(source)) or problems
        elif isinstance(source, dict | list):
            # Only now is each text built alone, to point at the one that is at fault.
            for inner, text in _texts(source, place, "${{"):
                self.formula(Template, text, inner)
        if len(self.findings) == before:
            for message, hint in dict.fromkeys(problems):
                self.refuse(place, message, hint)
        return built

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer

    def _problems(self, reads: Sequence[Read], place: Place) -> Iterator[tuple[str, str]]:
        for (name, key), hint in {(read.name, read.key): read.hint for read in reads}.items():
            if name not in self.names:
                yield f"{quoted(name)} is not a name here", hint or self._name_hint(name)
            elif name == "run" and key is not None and self.format > 1:
                yield from self._read_of_run(key)
            elif name in ("nodes", "errors", "handles"):
                if key is None:
                    self._read_all(name == "handles", place)
                else:
                    yield from self._read(key, name == "handles", place)

    def _read_of_run(self, key: str) -> Iterator[tuple[str, str]]:
        known = ("id", *(ENDING_KEYS if self.is_in_finally() else ()))
        if key in ENDING_KEYS and key not in known:
            yield f"run.{key} is not known until the run ends", "read it in metadata.finally"
        elif key not in known:
            yield f"'run' has no key {quoted(key)}", choices(key, known)

    def _read(self, key: str, handle: bool, place: Place) -> Iterator[tuple[str, str]]:
        for scope in self.outward():
            for uses in scope.uses:
                (uses.handles if handle else uses.nodes).add(key)
            if key not in scope.layout.position:
                continue
            if handle:
                self.builder.handle_reads.append((scope.layout, key, place))
            elif key == scope.node:
                if not scope.after:
                    yield f"node {quoted(key)} cannot read its own result", "it has none yet at this point"
            elif scope.node is not None and not scope.layout.may_be_upstream(key, scope.node):
                hint = f"add an edge from {quoted(key)} to {quoted(scope.node)}"
                yield f"node {quoted(key)} is not upstream of {quoted(scope.node)}", hint
            return
        yield (
            f"unknown node {quoted(key)}",
            suggestion(key, self._ids()) if self.findings.wants_hints() else "",
        )

    def _read_all(self, handle: bool, place: Place) -> None:
        if handle:
            self.builder.whole_handle_reads.append((self, place))
        else:
            self.note_all(False, place)

    def note_all(self, handle: bool, place: Place) -> None:
        inner: list[Scope] = []
        for scope in self.outward():
            if self.builder.whole_reads > MAX_WHOLE_READS:
                return
            ids = scope.layout.with_handle if handle else scope._visible()
            for hiding in inner:
                ids = {name for name in ids if name not in hiding.layout.position}
            inner.append(scope)
            for uses in (uses for reader in inner for uses in reader.uses):
                (uses.handles if handle else uses.nodes).update(ids)
                self.builder.whole_reads += len(ids)
            if self.builder.whole_reads > MAX_WHOLE_READS:
                message = f"reads by a computed key reach more than {MAX_WHOLE_READS:,} nodes in all"
                self.refuse(place, message, 'name the nodes, as in nodes["ID"]')

    def _visible(self) -> set[str]:
        if self.node is None:
            return set(self.layout.order)
        return {*self.layout.upstream(self.node), *([self.node] if self.after else [])}

    def _ids(self) -> Iterator[str]:
        return (name for scope in self.outward() for name in scope.layout.order)

    def _is_id(self, name: str) -> bool:
        return any(name in scope.layout.position for scope in self.outward())

    def _name_hint(self, name: str) -> str:
        if self._is_id(name):
            return f"did you mean nodes.{name}?"
        return (
            suggestion(name, self.names)
            or f"text needs quotes; the names are {', '.join(sorted(self.names))}"
        )

    def _may_be_cut_at_hyphen(self, reads: Sequence[Read]) -> bool:
        return any(
            read.key in scope.layout.stems for scope in self.outward() if scope.layout.stems for read in reads
        )

    def _hyphens(self, source: str) -> Iterator[tuple[str, str]]:
        for root, optional, written in _HYPHENATED.findall(source):
            name = written[: MAX_ID + 1]
            while "-" in name and not self._is_id(name):
                name = name.rpartition("-")[0]
            if "-" in name:
                fix = f"write {root}[{optional}{json.dumps(name, ensure_ascii=False)}]"
                yield f"{root}.{optional}{name} reads as a subtraction", fix


def unevaluated(source: Json, place: Place, names: Collection[str]) -> Iterator[Finding]:
    """Text in a template that looks like a read of one of its names, but is outside `${{ }}`."""
    for inner, text in _texts(source, place, ""):
        bare = None if _FILE_NAME.fullmatch(text) else _BARE_READ.fullmatch(text)
        matches = [bare] if bare else _FOREIGN_READ.finditer(_MEANT_AS_TEXT.sub("", text))
        if match := next((each for each in matches if each["name"] in names), None):
            message = f"{quoted(match[0])} is plain text, and reads no data"
            yield Finding(inner, message, f"write ${{{{ {match['read']} }}}}")


def _texts(value: Json, place: Place, holding: str) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str) and holding in value:
        yield place, value
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, (*place, step), holding)
