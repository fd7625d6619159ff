"""A document's data to graphs and nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from msgspec import UNSET, structs
from msgspec.structs import asdict, force_setattr

from cellmesh.dsl.convert import BAD, Context, convert, convert_struct, refuse_key
from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.faults import MAX_FAULTS, Finding, Findings, Place, choices, described, quoted, suggestion
from cellmesh.dsl.flow import Flow
from cellmesh.dsl.formats import Format
from cellmesh.dsl.keys import (
    MAX_ID,
    NOT_INLINE,
    VERSION,
    Defaults,
    EdgeKeys,
    FinallyKeys,
    Metadata,
    NodeTypes,
)
from cellmesh.dsl.layout import Layout
from cellmesh.dsl.model import (
    FINALLY,
    MAX_CASE,
    AfterNode,
    Edge,
    Graph,
    Include,
    Node,
    NodeKeys,
    OnCrash,
    Placement,
    Repeats,
    Retry,
    Settings,
    case_text,
)
from cellmesh.dsl.scope import BASE_NAMES, Scope, Uses
from cellmesh.dsl.shapes import Kind, Shape, fields_of, shape_of
from cellmesh.dsl.values import Json

MAX_NODES = 50_000
MAX_EDGES = 250_000
_MAX_CYCLE_SHOWN = 12

_ATTRIBUTE_NAME = re.compile(r"[\w.-]{1,64}")
_RUN_DATA = frozenset({"input", "vars", "nodes", "errors"})
_TOP_KEYS = ("cellmesh", "metadata", "nodes", "edges", "$schema")
_BODY_KEYS = ("nodes", "edges", "output")
_NODE_KEYS = fields_of(NodeKeys)
_COMMON_KEYS = dict.fromkeys(("type", *_NODE_KEYS))
_MAP = shape_of(dict[str, Any])
_LIST = shape_of(list[Any] | None)
_TEXT = Shape(Kind.TEXT)
_NO_DEFAULTS = Defaults()
_TUNING = frozenset({"jitter", "only", "except"})
_ENDS = Shape(Kind.STRUCT, EdgeKeys)


class Builder:
    """Builds one document. What it returns is whole only if `findings` stays empty."""

    def __init__(
        self, types: NodeTypes, findings: Findings, contract: Callable[[Include, Place], Json], format: Format
    ) -> None:
        self.types = types
        self.findings = findings
        self.fetch_contract = contract
        self.context = Context(findings, format)
        self.warnings: list[Finding] = []
        self.placement = Placement()
        self.defaults = Defaults()
        self.final: Node | None = None
        self.attributes: dict[str, Template] = {}
        self.by_address: dict[tuple[str, ...], Node] = {}
        self.graphs: dict[tuple[str, ...], Graph] = {}
        self.contracts: dict[str, Settings] = {}
        self.workflows: list[tuple[Include, Place]] = []
        self.handle_reads: list[tuple[Layout, str, Place]] = []
        self.whole_handle_reads: list[tuple[Scope, Place]] = []
        self.whole_reads = 0
        self._uses: list[tuple[Node, Uses]] = []
        self._top: Scope | None = None
        self._node_count = 0
        self._edge_count = 0

    def document(self, data: Json) -> tuple[Metadata, Graph]:
        refuse = self.context.refuse
        if not isinstance(data, dict):
            return refuse((), "not a workflow", "write a map with 'cellmesh: 1', 'metadata' and 'nodes'"), BAD
        if "cellmesh" not in data:
            refuse((), "the format's version is missing", f"add 'cellmesh: {VERSION}' at the top")
        elif isinstance(data["cellmesh"], bool) or data["cellmesh"] != VERSION:
            hint = f"this release reads 'cellmesh: {VERSION}'"
            return refuse(("cellmesh",), f"the format's version is {described(data['cellmesh'])}", hint), BAD
        self._known_keys(data, _TOP_KEYS, ())
        written = data.get("metadata")
        if written is None:
            refuse(("metadata",), "the workflow needs a name", "add 'metadata: {name: NAME}'")
        given = (
            {} if written is None or convert(_MAP, written, ("metadata",), self.context) is BAD else written
        )
        fixed = {key: value for key, value in given.items() if key != "output"}
        metadata = convert_struct(Metadata, fixed, ("metadata",), self.context) if given is written else BAD
        if metadata is not BAD:
            self.placement, self.defaults = metadata.placement, metadata.defaults
            self._over(
                self.defaults.timeout, ("metadata", "defaults", "timeout"), "input", "vars", "now", "run"
            )
            if not metadata.name.isprintable():
                refuse(("metadata", "name"), "the name must be printable text on one line")
            if metadata.concurrency is not None and metadata.concurrency.key is not None:
                self._over(metadata.concurrency.key, ("metadata", "concurrency", "key"), "input")
            self._over(metadata.timeout, ("metadata", "timeout"), "input", "now", "run")
        graph = self._graph(data, (), None, given.get("output"), ("metadata", "output"))
        if FINALLY in given and self._top is not None:
            self._finally(given[FINALLY], ("metadata", FINALLY), self._top)
        if metadata is not BAD and self._top is not None:
            self._attributes(metadata.attributes, replace(self._top, uses=(Uses(),), names=_RUN_DATA))
        self._settle_handles()
        return metadata, graph

    def _attributes(self, written: dict[str, str], scope: Scope) -> None:
        for name, text in written.items():
            place = ("metadata", "attributes", name)
            if not _ATTRIBUTE_NAME.fullmatch(name):
                hint = "use up to 64 letters, digits, '_', '-' and '.'"
                scope.refuse(place, f"{quoted(name)} cannot name an attribute", hint, at_key=True)
            elif text.partition(".")[0] in _RUN_DATA and "." in text and "${{" not in text:
                scope.refuse(place, "this is plain text, and reads no data", f"write ${{{{ {text} }}}}")
            else:
                self.attributes[name] = scope.formula(Template, text, place)

    def _finally(self, data: Json, place: Place, top: Scope) -> None:
        if FINALLY in top.layout.position:
            message = "a document with metadata.finally cannot also have a node 'finally'"
            top.refuse(("nodes", FINALLY), message, "rename the node", at_key=True)
        if convert(_MAP, data, place, top) is BAD:
            return
        scope = replace(top, uses=(uses := Uses(),), final=True)
        keys = convert_struct(FinallyKeys, data, place, scope, ("nodes", "edges"))
        body = self._graph(data, place, scope, None, place)
        if keys is not BAD and body is not BAD:
            own = {"id": FINALLY, "type": FINALLY, "address": body.address, "timeout": keys.timeout}
            self.final = self._finish({**own, "settings": self.types.final(body=body)}, uses)

    def _over(self, setting: object, place: Place, *names: str) -> None:
        """Check a setting of `metadata` that may be computed from these names."""
        if not isinstance(setting, Expression | Template):
            return
        hint = f"the names are {', '.join(names)}" if names[1:] else f"the only name is {names[0]}"
        for name in sorted({read.name for read in setting.reads}.difference(names)):
            self.context.refuse(place, f"{quoted(name)} is not a name here", hint)
        for call in setting.unknown_functions:
            self.context.refuse(place, f"unknown function {quoted(call.name)}")

    def body(self, data: dict[str, Json], place: Place, outer: Scope) -> Any:
        self._known_keys(data, _BODY_KEYS, place)
        return self._graph(data, place, outer, data.get("output"), (*place, "output"))

    def inline(self, data: dict[str, Json], place: Place, holder: Scope) -> Any:
        scope = replace(holder, uses=(*holder.uses, Uses()), of_type=None)
        for key in NOT_INLINE:
            if key in data:
                hint = "move it to a node of the graph"
                scope.refuse((*place, key), f"an inline node cannot have {key!r}", hint, at_key=True)
        data = {key: value for key, value in data.items() if key not in NOT_INLINE}
        fixed = holder.of_type
        if fixed is not None and data.setdefault("type", fixed.name) != fixed.name:
            return scope.refuse(
                (*place, "type"), f"this node is always of type {fixed.name!r}", "remove 'type'"
            )
        kind = (fixed and fixed.settings) or self._type(data, place)
        if kind is not BAD and fixed is None and not kind.inline:
            allowed = ", ".join(name for name, other in self.types.types.items() if other.inline)
            scope.refuse(
                (*place, "type"), f"type {data['type']!r} cannot be used inline", f"use one of: {allowed}"
            )
        for key in _holders(kind) if kind is not BAD and fixed is None and kind.inline else ():
            if key in data:
                message = f"a compensation or a reminder cannot have {key!r}"
                scope.refuse((*place, key), message, "move this work to a node of the graph", at_key=True)
        return self._finish(self._node(kind, data, place, scope), scope.uses[-1])

    def _graph(self, data: Json, place: Place, outer: Scope | None, output: Json, output_place: Place) -> Any:
        written = self._written_nodes(data, place)
        if written is BAD:
            return BAD
        named = self._links(data.get("edges"), (*place, "edges"), written)
        links = [link for link in named if link[0].source in written and link[0].target in written]
        layout = Layout(written, ((keys.source, keys.target) for keys, _, _ in links))
        for keys, _, _ in named:
            if keys.source not in written or keys.target not in written:
                layout.note_loose(keys.source, keys.target)
        if not layout.acyclic:
            self._name_cycles(layout, {(keys.source, keys.target): at for keys, _, at in links})
        names, concurrent = (outer.names, outer.concurrent) if outer else (BASE_NAMES, False)
        scopes = {
            name: Scope(
                self.findings, self.context.format, self, layout, name, (Uses(),), outer, names, concurrent
            )
            for name in (*written, None)
        }
        self._top = self._top or scopes[None]
        places = {self._edge(keys, when, at, scopes[keys.source]): at for keys, when, at in links}
        nodes = {}
        for name, item in written.items():
            at, scope = (*place, "nodes", name), scopes[name]
            if isinstance(item, dict) or convert(Shape(Kind.NODE), item, at, scope) is not BAD:
                nodes[name] = self._finish(self._node(self._type(item, at), item, at, scope), scope.uses[0])
            if nodes.get(name, BAD) is BAD or nodes[name].settings.has_handle():
                layout.with_handle.add(name)
        outgoing: dict[str, list[Edge]] = {name: [] for name in written}
        incoming: dict[str, list[Edge]] = {name: [] for name in written}
        for edge in places:
            outgoing[edge.source].append(edge)
            incoming[edge.target].append(edge)
        graph = Graph(
            address=tuple(map(str, place)),
            nodes={name: node for name, node in nodes.items() if node is not BAD},
            outgoing={name: tuple(edges) for name, edges in outgoing.items()},
            incoming={name: tuple(edges) for name, edges in incoming.items()},
            output=None if output is None else scopes[None].formula(Template, output, output_place),
        )
        flow = Flow(graph, layout, places, place, self.findings)
        flow.check({name: scopes[name].uses[0].sets for name in written})
        doubts = chain(flow.skippable_handlers(), flow.blocked_merges())
        self.warnings += islice(doubts, MAX_FAULTS - len(self.warnings))
        reads = tuple(sorted(scopes[None].uses[0].nodes))
        graph = replace(graph, reads=reads, racers=flow.racers())
        self.graphs[graph.address] = graph
        return graph

    def _written_nodes(self, data: Json, place: Place) -> Any:
        at, written = (*place, "nodes"), data.get("nodes")
        if not isinstance(written, dict) or not written:
            return self.context.refuse(
                at, "'nodes' must be a map of at least one node", "write ID: {type: ...}"
            )
        self._node_count += len(written)
        if self._node_count > MAX_NODES:
            return self.context.refuse(at, f"more than {MAX_NODES:,} nodes", "move some to a subgraph")
        for name in written:
            if not 0 < len(name) <= MAX_ID or not name.isprintable():
                message = f"the id {quoted(name)} must be 1 to {MAX_ID} printable characters"
                self.context.refuse((*at, name), message, at_key=True)
        return written

    def _links(self, data: Json, place: Place, ids: Collection[str]) -> list[tuple[EdgeKeys, Json, Place]]:
        """Each well-formed edge, and its `when` as written, which is checked once the order is known."""
        items = convert(_LIST, data, place, self.context)
        if items is None or items is BAD:
            return []
        self._edge_count += len(items)
        if self._edge_count > MAX_EDGES:
            self.context.refuse(place, f"more than {MAX_EDGES:,} edges", "move some nodes to a subgraph")
            return []
        links = []
        for index, item in enumerate(items):
            at, when = (*place, index), UNSET
            if isinstance(item, dict) and "when" in item:
                item = dict(item)
                when = item.pop("when")
            keys = convert(_ENDS, item, at, self.context)
            if keys is BAD:
                continue
            links.append((keys, when, at))
            for key in ("from", "to"):
                if item[key] not in ids:
                    hint = suggestion(item[key], ids) if self.findings.wants_hints() else ""
                    self.context.refuse((*at, key), f"unknown node {quoted(item[key])}", hint)
        return links

    def _edge(self, keys: EdgeKeys, when: Json, place: Place, source: Scope) -> Edge:
        case = None if keys.case is UNSET else case_text(keys.case)
        if case is not None and len(case) > MAX_CASE and self.context.format > 1:
            message = f"the case has {len(case):,} characters, past the limit of {MAX_CASE}"
            self.context.refuse((*place, "case"), message, "compare so long a value with 'if' or 'when'")
        if case is not None and "${{" in case and self.findings.strict:
            self.context.refuse((*place, "case"), "a case is fixed, and takes no expression", "use 'when'")
        if when is UNSET:
            return Edge(keys.source, keys.target, case)
        condition = convert(
            fields_of(EdgeKeys)["when"].shape, when, (*place, "when"), source.marked((AfterNode(),))
        )
        return Edge(keys.source, keys.target, case, condition)

    def _name_cycles(self, layout: Layout, places: dict[tuple[str, str], Place]) -> None:
        for cycle in layout.cycles():
            shown = [*map(quoted, cycle[:_MAX_CYCLE_SHOWN]), *(["..."] if cycle[_MAX_CYCLE_SHOWN:] else [])]
            message = f"the edges form a cycle: {' -> '.join([*shown, shown[0]])}"
            self.context.refuse(
                places[cycle[-1], cycle[0]], message, "remove one; to repeat work, use a body"
            )

    def _type(self, data: dict[str, Json], place: Place) -> Any:
        types, name, at = self.types.types, data.get("type"), (*place, "type")
        if isinstance(name, str) and name in types:
            return types[name]
        if name is None:
            return self.context.refuse(place, "the node needs a 'type'", choices("", types), at_key=True)
        if convert(_TEXT, name, at, self.context) is BAD:
            return BAD
        if name in self.types.retired:
            return self.context.refuse(at, f"there is no node type {name!r}", self.types.retired[name])
        return self.context.refuse(at, f"unknown node type {quoted(name)}", choices(name, types))

    def _node(self, kind: Any, data: dict[str, Json], place: Place, scope: Scope) -> Any:
        """The fields of a node, except for what it reads."""
        if kind is BAD:
            return BAD
        own = fields_of(kind)
        settings = self._settings(kind, data, place, scope, _COMMON_KEYS)
        common = {
            key: value
            for key, value in data.items()
            if key in _NODE_KEYS and (key not in own or _is_description(key, value))
        }
        keys = convert_struct(NodeKeys, common, place, scope)
        self._check_common(kind, common, place, scope)
        if settings is BAD:
            return BAD
        for include in settings.includes():
            if include.contract:
                self._contract(kind, include, (*place, include.key), scope)
            else:
                self.workflows.append((include, (*place, include.key)))
        if keys is BAD:
            return BAD
        if "placement" in common:
            self._check_placement(keys.placement, common["placement"], (*place, "placement"))
        if kind.inline and self.defaults != _NO_DEFAULTS:
            keys = self._with_defaults(keys, common)
        repeats = Repeats.SAFE if "on_crash" in common or self.context.format == 1 else settings.repeats()
        if repeats is Repeats.UNSAFE:
            keys = structs.replace(keys, on_crash=OnCrash.HOLD)
        if keys.retry.attempts == 1 and not _TUNING.isdisjoint(common.get("retry", ())):
            scope.refuse(
                (*place, "retry"), "this 'retry' allows no second attempt", "add 'attempts'", at_key=True
            )
        address = tuple(map(str, place))
        fields = dict(asdict(keys), id=address[-1], type=data["type"], settings=settings, address=address)
        return dict(fields, holds_unless_built_in=repeats is Repeats.BUILT_IN)

    def _with_defaults(self, keys: Any, written: dict[str, Json]) -> Any:
        """What the node writes comes first, and in `retry` key by key."""
        given = {key: value for key, value in asdict(self.defaults).items() if key not in written}
        if "retry" in written:
            own = [fields_of(Retry)[key].name for key in written["retry"]]
            retry = asdict(self.defaults.retry) | {name: getattr(keys.retry, name) for name in own}
            if "only" in own or "but" in own:  # The two lists make one rule.
                retry |= {"only": keys.retry.only, "but": keys.retry.but}
            given["retry"] = Retry(**retry)
        return structs.replace(keys, **given)

    def _finish(self, fields: Any, uses: Uses) -> Any:
        if fields is BAD:
            return BAD
        node = Node(**fields, reads=tuple(sorted(uses.nodes)), handles=tuple(sorted(uses.handles)))
        self.by_address[node.address] = node
        self._uses.append((node, uses))
        return node

    def _settings(
        self, kind: Any, data: Json, place: Place, scope: Scope, others: Collection[str] = ()
    ) -> Any:
        settings = convert_struct(kind, data, place, scope, others)
        if settings is BAD:
            return BAD
        faults = [*settings.faults(), *(settings.slips() if self.findings.strict else ())]
        for key, message in faults:
            scope.refuse((*place, key) if key in data else place, message, at_key=True)
        return BAD if faults else settings

    def _contract(self, kind: Any, include: Include, place: Place, scope: Scope) -> None:
        data = self.fetch_contract(include, place)
        if data is BAD:
            return
        before = len(self.findings)
        if not isinstance(data, dict):
            scope.refuse(place, "it must be a map of settings")
        elif (settings := self._settings(kind, data, place, scope)) is not BAD:
            self.contracts[include.name] = settings
            if settings.includes():
                scope.refuse(place, "a contract cannot name another")
        self.findings[before:] = [
            replace(found, place=place, at_key=False, message=f"in {quoted(include.name)}: {found.message}")
            for found in self.findings[before:]
        ]

    def _check_common(
        self, kind: type[Settings], common: dict[str, Json], place: Place, scope: Scope
    ) -> None:
        if "input" in common and not kind.takes_input:
            scope.refuse((*place, "input"), "this type of node takes no 'input'", "remove it", at_key=True)
        if "remind" in common and not kind.waits:
            scope.refuse(
                (*place, "remind"), "'remind' is only for a node that waits", "remove it", at_key=True
            )
        if "heartbeat" in common and not kind.heartbeats:
            scope.refuse((*place, "heartbeat"), "only a skill sends heartbeats", "use 'timeout'", at_key=True)
        for key, why in (("end", "the run has ended already"), ("compensate", "nothing is undone after it")):
            if key in common and scope.is_in_finally():
                scope.refuse(
                    (*place, key), f"a node in 'finally' cannot have {key!r}: {why}", "remove it", at_key=True
                )
        if not isinstance(common.get("set"), dict):
            return
        if scope.concurrent:
            message = "'set' is not allowed in a body whose passes run at the same time"
            scope.refuse((*place, "set"), message, "set it from the output of the body's node", at_key=True)
            return
        for variable in common["set"]:
            for around in scope.outward():
                around.uses[0].sets.setdefault(variable, (*place, "set", variable))

    def _check_placement(self, own: Placement, written: dict[str, Json], place: Place) -> None:
        bound = self.placement
        clashes: list[Place] = [
            ("topology", label)
            for label, values in own.topology.items()
            if label in bound.topology and set(values).isdisjoint(bound.topology[label])
        ]
        if own.model and bound.model and own.model != bound.model:
            clashes.append(("model",))
        if bound.gpu and written.get("gpu") is False:
            clashes.append(("gpu",))
        for clash in clashes:
            message = f"{quoted(str(clash[-1]))} contradicts the document's placement"
            self.context.refuse(place + clash, message, "a node can only narrow metadata.placement")

    def _settle_handles(self) -> None:
        """A handle may be read before its node is built, so these wait for the end."""
        for layout, name, place in self.handle_reads:
            if name not in layout.with_handle:
                self.context.refuse(
                    place, f"node {quoted(name)} has no handle", "only a node that waits on a link has"
                )
        for scope, place in self.whole_handle_reads:
            scope.note_all(True, place)
        for node, uses in self._uses if self.whole_handle_reads else ():
            force_setattr(node, "handles", tuple(sorted(uses.handles)))

    def _known_keys(self, data: dict[str, Json], known: Collection[str], place: Place) -> None:
        for key in data:
            if key not in known:
                refuse_key(key, known, place, self.context)


def _holders(kind: type[Settings]) -> list[str]:
    """The keys of a type that hold nodes."""
    shapes = {key: (field.shape, *field.shape.parts) for key, field in fields_of(kind).items()}
    return [key for key, parts in shapes.items() if any(part.kind is Kind.NODE for part in parts)]


def _is_description(key: str, value: Json) -> bool:
    """A type may give `description` a use of its own, and it still describes the node."""
    return key == "description" and isinstance(value, str)
