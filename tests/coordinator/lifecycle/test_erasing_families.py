"""Random families of runs, whose customers are erased one after the other, some after a redaction."""

import json
import os
import random
from itertools import pairwise

import pytest

import cellmesh
from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.encoding import SALT_SIZE
from tests.coordinator.lifecycle.test_erasing_copies import redact
from tests.support.runs import until
from tests.support.skills import COMMON
from tests.support.upkeep import upkept

SEEDS = range(int(os.environ.get("ERASURE_SEEDS", "10")))


def canary(key):
    return f"Canary{key.removeprefix('customer')}-"


def document(name, nodes, **metadata):
    return {"cellmesh": 1, "metadata": {"name": name, **metadata}, **in_turn(nodes)}


def in_turn(nodes):
    return {"nodes": nodes, "edges": [{"from": first, "to": then} for first, then in pairwise(nodes)]}


def step(skill, value):
    return {"type": "skill", "skill": skill, "input": {"value": value}}


def child(name, input, **more):
    return {"type": "subgraph", "workflow": f"{name}.yaml", "input": input, **more}


class Family:
    """A batch, perhaps under another run, with a child for each customer, and a desk that hears from them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.customers = [f"customer-{number}" for number in range(self.random.randint(2, 3))]
        self.people = [
            {"id": key, "name": canary(key) + "name", "size": canary(key) + "size"} for key in self.customers
        ]
        self.fails_at = set()
        self.sends, self.nested, self.live = self.maybe(0.4), self.maybe(), self.maybe(0.3)

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def some(self, **nodes):
        return {name: node for name, node in nodes.items() if self.maybe()}

    def skills(self):
        @cellmesh.skill
        def look_up(value):
            return canary(value) + "address"

        @cellmesh.skill
        def check(value):
            if failing := [each for each in self.fails_at if each in json.dumps(value)]:
                raise cellmesh.Rejected(f"{failing[0]} is wrong in {value}")  # Its traceback is a log.

        return [*COMMON, look_up, check]

    def documents(self):
        shared = self.some(month="January")
        self.has_month = bool(shared)
        given = {"id": "${{ item.id }}", **self.some(name="${{ item.name }}"), **shared}
        send = {"agent": "desk", "message": {"address": "${{ nodes.look }}", **shared}}
        own = {
            "look": step("look_up", "${{ input.id }}"),
            **self.some(deeper=child("helper", {"value": "${{ nodes.look }}"})),
            "check": step("check", ["inside ${{ input.id }}", "${{ nodes.look }}"]),
        }
        if self.sends:
            own["tell"] = {"type": "service_call", "service": "messaging", "op": "send", "input": send}
        item = {
            **self.some(before=step("check", ["before ${{ item.id }}", "${{ item.name }}"])),
            **self.some(greet=step("echo", ["${{ item.name }}", *self.some(January=0)])),
            **self.some(dated=step("echo", ["January", "${{ item.id }}"])),
            **self.some(rated=step("echo", ["a rate that no run is given", "${{ item.name }}"])),
            **self.some(sized=step("echo", "${{ item.size }}")),
            "bill": child("customer", given, correlation="${{ item.id }}"),
            **self.some(
                after=step("echo", "${{ nodes.bill }}"),
                post=child("helper", {"value": "${{ item.name }}"}, **self.some(label="${{ item.name }}")),
            ),
        }
        each = {"type": "parallel", "over": "input.people", "body": in_turn(item), **self.some(tolerate=1)}
        # A value that the customer's item never used cannot be told from anyone else's.
        is_named = "name" in given or bool(item.keys() & {"before", "greet", "rated"})
        self.name_in_all = None
        if is_named and self.maybe(0.3):
            self.name_in_all = None if "name" in given else self.people[0]["name"]
            item["led"] = step("echo", ["${{ input.people[0].name }}", "${{ item.id }}"])
            each["body"] = in_turn(item)
        self.label = self.some(label=f"from {self.people[-1]['name']}") if is_named else {}
        batch = {
            "open": step("check", "opening"),
            "each": each,
            "total": step("echo", "12345.67 in all"),
            **(self.some(last=step("echo", "${{ input.people[1].name }}")) if is_named else {}),
        }
        top = {"group": child("batch", "${{ input }}")} if self.nested else batch
        hears = {
            "hear": {"type": "inbox", "agent": "desk"},
            "note": step("echo", "${{ nodes.hear.address }}"),
        }
        passes = {"type": "parallel", "over": "input.turns", "body": in_turn(hears)}
        desk = {"each": passes} if self.maybe() else hears
        return [
            document("helper", {"say": step("echo", "${{ input.value }}")}),
            document("customer", own, output=self.random.choice(["billed", "${{ nodes.look }}"])),
            document("batch", batch),
            document("top", {**top, **({"gate": {"type": "inbox", "link": True}} if self.live else {})}),
            document("desk", desk),
            document("office", {"desk": child("desk", "${{ input }}")}),
        ]

    def break_something(self):
        places = [f"{place} {key}" for place in ("before", "inside") for key in self.customers]
        self.fails_at = {self.random.choice([*places, "opening", "opening"])} if self.maybe() else set()


async def settled(mesh, run):
    """Whether it has ended, and does not wait at its gate."""

    async def state():
        found = await mesh.client.get(run)
        return found if found.status.final or any(each.node == "gate" for each in found.steps) else None

    return (await until(state)).status.final


async def play(mesh, family):
    """Gives the run that is left live, if any."""
    client = mesh.client
    for each in family.documents():
        (mesh.folder / f"{each['metadata']['name']}.yaml").write_text(json.dumps(each))
    family.break_something()
    run = (await client.start(mesh.folder / "top.yaml", {"people": family.people}, **family.label)).id
    for _ in range(family.random.randint(0, 2)):
        if not await settled(mesh, run):
            await client.cancel(run)
        await client.wait(run)
        family.break_something()
        node = family.random.choice([None, "group" if family.nested else "open"])
        run = (await client.rerun(run, node=node)).id
    live = None if await settled(mesh, run) else run
    if sent := len(await mesh.keys("inbox/")):
        path, turns = family.random.choice(["desk.yaml", "office.yaml"]), family.random.randint(1, sent)
        desk = await mesh.finish((await client.start(mesh.folder / path, {"turns": [0] * turns})).id)
        if family.maybe():
            await mesh.finish((await client.rerun(desk.id)).id)
    return live


async def shown(mesh):
    """By run, all that a user can read of it."""
    views = {}
    for run in (await mesh.client.runs(limit=500)).runs:
        payloads = [payload async for piece in mesh.storage.pieces(run.id) for _, payload in piece.bodies()]
        logs = [line.text async for line in mesh.client.logs(run.id) if line.run == run.id]
        views[run.id] = run, repr([run, await mesh.client.get(run.id), payloads, logs])
    return views


async def payloads(mesh):
    """By run and entry, each with the node of its step."""
    return {
        (run.id, body.seq): (body.path[-1][0] if body.path else None, repr(payload[SALT_SIZE:]))
        for run in (await mesh.client.runs(limit=500)).runs
        async for piece in mesh.storage.pieces(run.id)
        for body, payload in piece.bodies()
        if payload
    }


def must_stay(family, node, text, staying):
    """The total, and what another customer's item has of their own and of what their run has too."""
    named = {key for key in family.customers if key in text or canary(key) in text}
    if node in ("total", "open"):
        return not named and "Rejected" not in text  # An error in their item has the same type.
    if family.name_in_all and family.name_in_all in text:  # The erased item had it, and no run does.
        return False
    dated = ("dated", "greet") if family.has_month else ()
    return node in ("bill", "sized", "hear", "note", *dated) and bool(named) and named <= staying


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_complete_erasure_leaves_no_canary_and_spares_the_other_customers(seed, tmp_path):
    family = Family(seed)
    async with upkept(tmp_path, skills=family.skills()) as mesh:
        client, live = mesh.client, await play(mesh, family)
        if family.maybe():
            await mesh.archive()
        before, had = await shown(mesh), await payloads(mesh)
        owners = {run.id: run.correlation for run, _ in before.values() if run.correlation}
        owners |= {run.id: owners[run.parent] for run, _ in before.values() if run.parent in owners}
        helpers = {run.id: text for run, text in before.values() if run.workflow == "helper"}
        # No key leads to a customer for whom no run was started.
        order = family.random.sample(keys := sorted(set(owners.values())), len(keys))
        owners |= {
            run: key for run, text in helpers.items() for key in family.customers if canary(key) in text
        }
        erased = set()
        if live:
            for key in order[: family.random.randint(0, len(order))]:
                assert not (await client.erase(correlation=key)).complete
                erased.add(key)
            await client.cancel(live)
            await client.wait(live)
            family.random.shuffle(order)
        moves = [("erase", key) for key in order]
        for key in (key for key in order if family.maybe()):
            moves.insert(family.random.randint(0, moves.index(("erase", key))), ("redact", key))
        for move, key in moves:
            if move == "erase":
                assert (await client.erase(correlation=key)).complete
            else:
                theirs = sorted(run.id for run, _ in before.values() if run.correlation == key)
                await redact(mesh, family.random.choice(theirs))
            # A redaction does not follow a message that was taken. And once an incomplete erasure has
            # taken the child's key, nothing tells it that a label in their item is no other customer's.
            heard = {"desk", "office"} if move == "redact" else set()
            spares_labelled = move == "redact" and key in erased
            erased.add(key)
            after = await shown(mesh)
            left = [run for run, text in after.values() if canary(key) in text and run.workflow not in heard]
            spared = [run for run in left if spares_labelled and run.workflow == "helper" and run.label]
            assert left == spared, (move, key)
            assert all(after[run] == before[run] for run, owner in owners.items() if owner not in erased)
            lost = [had[entry] for entry in had.keys() - (await payloads(mesh)).keys()]
            assert [each for each in lost if must_stay(family, *each, set(order) - erased)] == [], (move, key)
            for run in (run for run, _ in after.values() if run.parent is None):
                bundle = await client.export(run.id, wait=False)
                if run.workflow not in heard and not spared:
                    assert canary(key) not in repr([each.objects for each in read_bundle(bundle)])
                assert verify(bundle, mesh.home.trust()).verdict in (Verdict.COMPLETE, Verdict.REDACTED)
