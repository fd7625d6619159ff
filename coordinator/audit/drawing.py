"""A run's top graph as SVG, with the path that it took."""

from collections import defaultdict
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import TypeAlias

from markupsafe import Markup, escape

from cellmesh.coordinator.audit.timeline import AuditedRun, Undoing
from cellmesh.coordinator.core.requests import Action
from cellmesh.dsl.model import DEFAULT, FINALLY, OK, Edge, Graph
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind

MAX_NODES = 120
MAX_EDGES = 400
WIDTH, HEIGHT, GAP_X, GAP_Y, LANE, MARGIN = 176, 52, 28, 46, 24, 8
MAX_LABEL = 21

_Spot: TypeAlias = str | tuple[Edge, int]
"""A node, or the place where a long edge crosses a row."""


def step_state(entry: Entry | None) -> tuple[str, str]:
    """A class for the style sheet, and words for the reader."""
    if entry is None:
        return "idle", "not reached"
    if entry.kind is Kind.SKIPPED:
        return "idle", "skipped"
    if entry.kind is Kind.COMPLETED:
        words = {OK: "done", "true": "yes", "false": "no"}
        return "good", words.get(entry.outcome or OK, entry.outcome or "")
    if entry.kind in (Kind.FAILED, Kind.FAULTED):
        return "bad", {"error": "failed", "timeout": "timed out"}.get(
            entry.outcome or "", entry.outcome or ""
        )
    if entry.kind is Kind.OPERATOR:
        return "warn", f"operator: {entry.outcome}"
    return "warn", "held" if entry.kind is Kind.HELD else "not finished"


def _node_state(entry: Entry | None, undoing: set[tuple[Kind, str | None]]) -> tuple[str, str]:
    """A step that failed says so, whatever was undone after it."""
    tone, words = step_state(entry)
    if tone == "bad" or not undoing:
        return tone, words
    by_hand = Kind.OPERATOR, Action.SUPPLY
    left = {each for each in undoing if each[0] is not Kind.COMPLETED and each != by_hand}
    if not left:
        return "warn", "undone by an operator" if by_hand in undoing else "done, then undone"
    if all(kind is Kind.INTENT or outcome == Action.RETRY for kind, outcome in left):
        return "warn", "done, being undone"
    return "bad", "done, undoing failed"


def drawing(timeline: AuditedRun, undoing: Undoing) -> Markup | None:
    """None for a graph that is too large to take in as a picture."""
    graph = timeline.workflow.whole()
    edges = [edge for leaving in graph.outgoing.values() for edge in leaving]
    if not 0 < len(graph.nodes) <= MAX_NODES or len(edges) > MAX_EDGES:
        return None
    places, routes, width, height = _layout(graph, edges)
    parts = [_edge(edge, [places[spot] for spot in routes[edge]], _use(timeline, edge)) for edge in edges]
    for name, node in graph.nodes.items():
        x, y = places[name]
        tone, words = _node_state(timeline.latest.get(name), undoing.get(name, set()))
        parts.append(
            f'<g class="{tone}" transform="translate({x:.0f} {y})">'
            f"<title>{escape(name)} ({node.type})</title>"
            f'<rect x="{-WIDTH // 2}" width="{WIDTH}" height="{HEIGHT}" rx="8"/>'
            f'<text y="22" class="name">{_label(name)}</text><text y="40">{_label(words)}</text></g>'
        )
    return Markup(
        f'<svg role="img" aria-label="The steps of the workflow and the path taken" width="{width}" '
        f'height="{height}" viewBox="{-width / 2} {-MARGIN} {width} {height}">{"".join(parts)}</svg>'
    )


def _layout(
    graph: Graph, edges: list[Edge]
) -> tuple[dict[_Spot, tuple[float, int]], dict[Edge, list[_Spot]], int, int]:
    """Each node goes a row below its lowest source, and as near as it can to the middle of its sources."""
    sources = {name: [edge.source for edge in arriving] for name, arriving in graph.incoming.items()}
    depth: dict[str, int] = {}
    for name in TopologicalSorter(sources).static_order():
        depth[name] = max((depth[source] + 1 for source in sources[name]), default=0)
    if FINALLY in graph.nodes and graph.nodes[FINALLY].type == FINALLY:
        depth[FINALLY] = max(depth.values()) + 1
    rows: list[list[_Spot]] = [[] for _ in range(max(depth.values()) + 1)]
    for name in graph.nodes:
        rows[depth[name]].append(name)
    routes: dict[Edge, list[_Spot]] = {}
    above: dict[_Spot, list[_Spot]] = defaultdict(list)
    for edge in edges:
        crossings = [(edge, row) for row in range(depth[edge.source] + 1, depth[edge.target])]
        routes[edge] = [edge.source, *crossings, edge.target]
        for crossing in crossings:
            rows[crossing[1]].append(crossing)
        for upper, lower in pairwise(routes[edge]):
            above[lower].append(upper)
    places: dict[_Spot, tuple[float, int]] = {}
    widest = 0
    for number, row in enumerate(rows):
        row.sort(key=lambda spot: fmean([places[upper][0] for upper in above[spot]] or [0]))
        sizes = [(WIDTH if isinstance(spot, str) else LANE) + GAP_X for spot in row]
        widest, left = max(widest, sum(sizes)), -sum(sizes) / 2
        for spot, size in zip(row, sizes, strict=True):
            places[spot] = left + size / 2, number * (HEIGHT + GAP_Y)
            left += size
    return places, routes, widest + 2 * MARGIN, len(rows) * (HEIGHT + GAP_Y) - GAP_Y + 2 * MARGIN


def _use(timeline: AuditedRun, edge: Edge) -> str:
    """Entries show which nodes ran. Of several conditional edges into one merge, they do not show which."""
    graph, target = timeline.workflow.graph, timeline.latest.get(edge.target)
    if target is None or target.kind is Kind.SKIPPED:
        return "shut"
    if graph.nodes[edge.target].settings.merge() is None:
        return "taken"
    fitting = [each for each in graph.incoming[edge.target] if _fits(timeline, each)]
    if edge not in fitting:
        return "shut"
    return "taken" if edge.when is None or len(fitting) == 1 else "maybe"


def _fits(timeline: AuditedRun, edge: Edge) -> bool:
    if (ended := timeline.latest.get(edge.source)) is None:
        return False
    if ended.kind is Kind.OPERATOR:
        return ended.outcome in (Action.SUPPLY, Action.SKIP) and edge.case is None
    if ended.kind is not Kind.COMPLETED:
        return ended.kind in (Kind.FAILED, Kind.FAULTED) and edge.case == ended.outcome
    named = any(each.case == ended.outcome for each in timeline.workflow.graph.outgoing[edge.source])
    return edge.case in (None, ended.outcome if named else DEFAULT)


def _edge(edge: Edge, points: list[tuple[float, int]], use: str) -> str:
    (x, y), (end_x, end_y) = points[0], points[-1]
    y += HEIGHT
    label = {"true": "yes", "false": "no"}.get(edge.case or "", edge.case) or ("if…" if edge.when else "")
    caption = ""
    if label:
        caption = f'<text x="{(x + points[1][0]) / 2:.0f}" y="{y + GAP_Y // 2}">{_label(label)}</text>'
    line = f"M{x:.0f} {y}"
    for next_x, top in points[1:]:
        middle, last = y + GAP_Y // 2 - 3, top == end_y
        line += f"C{x:.0f} {middle} {next_x:.0f} {middle} {next_x:.0f} {top - 7}"
        x, y = next_x, top + HEIGHT
        line += "" if last else f"V{y}"
    head = f'<path class="head" d="M{end_x:.0f} {end_y}l-5-8h10z"/>'
    return f'<g class="{use}"><path class="line" d="{line}"/>{head}{caption}</g>'


def _label(text: str) -> str:
    text = "".join(char if char.isprintable() else "\ufffd" for char in text[: MAX_LABEL + 1])
    return escape(text if len(text) <= MAX_LABEL else text[: MAX_LABEL - 1] + "…")
