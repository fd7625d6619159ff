"""Edited documents to migrate to, and the check that a migration to the same graph changes nothing."""

import copy
from contextlib import suppress

from cellmesh.coordinator.core.origin import Origin, Queued
from cellmesh.coordinator.core.replay import Replay
from cellmesh.coordinator.core.root import Root
from cellmesh.coordinator.core.state import ROOT
from cellmesh.dsl.load import DocumentError
from cellmesh.dsl.values import decode
from cellmesh.journal.reader import Reader
from cellmesh.journal.records import Kind
from tests.simulation.documents import Facts


def revised(workflow, author, random, edits):
    """With nodes added, removed and rewired. A steady document only gains steps that nothing waits for."""
    document = decode(workflow.source)["document"]
    document["metadata"]["description"] = f"revision {random.getrandbits(32)}"
    loaded = None
    for _ in range(edits if "output" in document["metadata"] or not author.steady else 0):
        draft = copy.deepcopy(document)
        _edit(random.choice(list(_graphs(draft))), author, random)
        with suppress(DocumentError):
            loaded, document = author.load(draft), draft
    return loaded or author.load(document)


def _graphs(graph):
    yield graph
    for node in graph["nodes"].values():
        if "body" in node:
            yield from _graphs(node["body"])


def _edit(graph, author, random):
    nodes, edges = graph["nodes"], graph.setdefault("edges", [])
    one, other, new = *random.choices(list(nodes), k=2), f"skill{random.randrange(10**6, 10**7)}"
    edit = (
        "alone"
        if author.steady
        else random.choice(("alone", "before", "after", "gate", "remove", "link", "cut"))
    )
    if edit == "remove":
        del nodes[one]
        edges[:] = [edge for edge in edges if one not in (edge["from"], edge["to"])]
        if isinstance(graph.get("output"), dict):
            graph["output"].pop(one, None)
        graph.get("metadata", {}).pop("output", None)
    elif edit == "link":
        edges.append({"from": one, "to": other})
    elif edit == "cut":
        del edges[: random.randint(0, 1)]
    else:
        author.facts[new] = Facts()
        nodes[new] = {"type": "skill", "skill": "work", "input": {"script": "succeed"}}
        if edit == "gate":
            nodes[new] = {"type": "gate", "effects": {"customers": 0.5}}
        if edit != "alone":
            edges.append({"from": one, "to": new} if edit == "after" else {"from": new, "to": one})


def check_identity(storage, journal, author, random):
    """At some moments of rest a replay migrates to the same graph. The journal must still follow from it."""
    start, *records = (
        each.record for each in Reader(storage.trust, journal.run, journal.objects).entries(journal.entries)
    )
    if any(record.kind is Kind.MIGRATE for record in records):
        return
    replay = Replay(journal.run, storage.plans.of(Origin.of(start), start), start)
    run, moments = replay.run, set(random.sample(range(len(records)), min(len(records), 6)))
    revisions = [revised(run.workflow, author, random, 0), run.workflow]
    for number, record in enumerate(records):
        if (
            number in moments
            and record.kind not in (Kind.ZONE, Kind.SUBSTITUTES)
            and replay.expected() is None
            and not run._state.frame(ROOT, Root).final
            and not (run.is_unbegun or run.origin.queued is Queued.CANCEL)  # The core takes none then.
            and not _repeats_finished_passes(run, records[number:])
        ):
            same = revisions[revisions[0].digest == run.workflow.digest]
            replay.feed(run.migration(same, run.now, {}, published=run.origin.published))
        replay.feed(record)


def _repeats_finished_passes(run, rest):
    """After a migration another attempt takes them whole, and so does not journal their skips again."""
    finished = (path for memory in run._state.memories.values() for path in memory.bodies)
    holders = {(*path[:-1], (path[-1][0], None)) for path in finished}
    return any(record.kind is Kind.INTENT and record.path in holders for record in rest)
