"""Budgets, on a real cell and an endpoint that keeps to the limit that it is sent."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from msgspec import to_builtins
from msgspec.structs import astuple, replace

from cellmesh.coordinator.core.reports import closing
from cellmesh.dsl.values import encode
from cellmesh.executors.machine import OVER_BUDGET, Fault, Result, failure
from cellmesh.executors.usage import Spent, decimal
from cellmesh.journal.records import Kind, Record
from tests.support.agents import ASK, Dialogue
from tests.support.documents import document, graph
from tests.support.effect_runs import written
from tests.support.runs import opened
from tests.support.scripted import asks_for, says, scripted

PRICES = {"input": 1, "output": 10}


class Endpoint:
    """Each reply reads 20 tokens and would write 100."""

    def __init__(self):
        self.tokens = self.cost = self.running = self.most = self.requests = 0
        self.reply = says("Done")

    async def __call__(self, request):
        self.requests, self.running = self.requests + 1, self.running + 1
        self.most = max(self.most, self.running)
        await asyncio.sleep(0.01)
        self.running -= 1
        writes = min(100, (await request.json()).get("max_tokens", 100))
        self.tokens += 20 + writes
        self.cost += (20 + 10 * writes) / 1e6
        reply = self.reply if writes == 100 else says("Do", "length")
        return reply | {"usage": {"prompt_tokens": 20, "completion_tokens": writes}}


@asynccontextmanager
async def shop(folder, prices=PRICES):
    endpoint, found = Endpoint(), []
    async with scripted(*[endpoint] * 200) as model:
        _, config = written(folder, {}, {"models": {"small": {"url": model.url, "prices": prices}}})

        def find():
            found.append(1)

        async with opened(folder, [find], config=config) as bench:
            bench.endpoint, bench.found, bench.server = endpoint, found, model
            yield bench


async def started(bench, flow, **files):
    for name, child in {"flow": flow, **files}.items():
        (bench.folder / f"{name}.json").write_text(json.dumps(child))
    return (await bench.client.start(bench.folder / "flow.json")).id


def fan_out(node, count=6):
    return {"type": "parallel", "over": list(range(count)), "tolerate": count, "body": graph({"ask": node})}


PADDED = ASK | {"prompt": "Help me with my order, which has not come."}
CHILD = {"type": "subgraph", "workflow": "child.json"}


def under(where, budget):
    if where == "climb":
        loop = {
            "type": "climb",
            "until": "false",
            "max_iterations": 9,
            "body": graph({"all": fan_out(PADDED)}),
        }
        return document({"loop": loop | {"budget": budget}})
    if where == "consensus":
        return document(
            {"panel": {"type": "consensus", "agents": dict.fromkeys("abcdef", PADDED), "budget": budget}}
        )
    return document({"all": fan_out(CHILD if where == "children" else PADDED)}, budget=budget)


@pytest.mark.parametrize(
    ("where", "unit", "limit"),
    [
        ("run", "tokens", 500),
        ("run", "cost", 0.004),
        ("climb", "tokens", 500),
        ("climb", "cost", 0.004),
        ("consensus", "tokens", 500),
        ("children", "tokens", 500),
        ("children", "cost", 0.004),
    ],
)
async def test_agents_side_by_side_use_a_budget_up_and_do_not_pass_it(tmp_path, where, unit, limit):
    async with shop(tmp_path) as bench:
        run = await started(bench, under(where, {unit: limit}), child=document({"ask": PADDED}, name="child"))
        await bench.finish(run)
    assert 0.9 * limit < round(getattr(bench.endpoint, unit), 9) <= limit
    assert bench.endpoint.requests <= 5


@pytest.mark.parametrize("where", ["run", "children"])
async def test_an_ample_budget_lets_agents_run_side_by_side(tmp_path, where):
    child = document({"ask": PADDED}, name="child", budget={"tokens": 1000, "cost": 0.01})
    three = asyncio.Barrier(3)

    async def together(request):
        await three.wait()
        return says("Done")

    async with shop(tmp_path) as bench:
        bench.server.script[1:4] = [together] * 3
        run = await bench.finish(
            await started(bench, under(where, {"tokens": 100_000, "cost": 1}), child=child)
        )
    assert all(run.output["all"])


async def test_an_agent_stops_at_its_budget_and_goes_on_when_a_migration_raises_it(tmp_path):
    def flow(tokens):
        node = PADDED | {"skills": ["find"], "budget": {"tokens": tokens}, "on_failure": "hold"}
        return document({"ask": node})

    async with shop(tmp_path) as bench:
        bench.endpoint.reply = asks_for("find", {})
        run = await started(bench, flow(300))
        assert "budget" in (await bench.step(run, "held")).why
        assert (await bench.entries(run, "held"))[0].outcome == "exhausted"
        assert bench.endpoint.tokens <= 300 and not bench.found, "no turn could have read its result"
        bench.endpoint.reply = says("Done")
        (tmp_path / "more.json").write_text(json.dumps(flow(2000)))
        await bench.client.migrate(run, tmp_path / "more.json")
        await bench.client.resolve(run, "retry")
        usage = (await bench.finish(run)).output["ask"]["usage"]
    assert (usage["turns"], usage["cost"], len(bench.found)) == (2, 0.00204, 1)


async def test_a_climb_that_runs_out_in_a_pass_keeps_its_best_state(tmp_path):
    body = graph({"ask": PADDED}) | {"output": "${{ iteration }}"}
    loop = {"type": "climb", "until": "false", "max_iterations": 9, "budget": {"tokens": 300}, "body": body}
    nodes = {"loop": loop, "after": {"type": "gate", "effects": {"all": 1}}}
    async with shop(tmp_path) as bench:
        flow = document(nodes, "loop>after:exhausted", output="${{ nodes.loop.state }}")
        assert (await bench.finish(await started(bench, flow))).output == 2


async def test_a_budget_of_money_needs_prices(tmp_path):
    async with shop(tmp_path, prices=None) as bench:
        run = await bench.finish(await started(bench, document({"ask": ASK}, budget={"cost": 1})))
    assert "has no prices" in run.error and not bench.endpoint.requests


async def test_requests_that_wait_for_a_budget_are_shown_and_can_be_cancelled(tmp_path):
    async with shop(tmp_path) as bench:
        bench.server.script[0] = lambda request: asyncio.Event().wait()
        run = await started(bench, under("run", {"tokens": 500}))
        await bench.step(run, "running")
        steps = (await bench.client.get(run)).steps
        assert sum("its share of a budget" in step.why for step in steps) == 5
        await bench.client.cancel(run)
        assert (await bench.finish(run)).status == "cancelled"
    assert len(bench.server.requests) <= 1


async def test_a_budget_can_be_tried_with_mocks(tmp_path):
    mock = {"models": {"small": {"output": {"text": "Done", "input_tokens": 200}}}}
    async with shop(tmp_path) as bench:
        file, _ = written(tmp_path, under("run", {"tokens": 500}), {})
        run = await bench.client.wait((await bench.client.start(file, mock=mock)).id)
    assert sum(map(bool, run.output["all"])) == 3


def test_replay_refuses_a_request_past_a_budget():
    play = Dialogue(
        document({"one": ASK, "two": ASK}, "one>two", budget={"tokens": 100}), until=(Kind.FAILED, "two")
    )
    work, reply = (
        play.open["one[0]/model"],
        {"text": "Done", "calls": [], "input_tokens": 90, "output_tokens": 10},
    )
    play.apply(Record(Kind.EXECUTING, play.now, work.path, 1, cell="east"))
    play.apply(closing(Result(reply), play.now, work.path, 1, "east", usage=Spent("small", 90, 10)))
    assert play.withheld.outcome == "exhausted"
    seq = play.forge(Record(Kind.INTENT, play.now, (("two", 0), ("model", None)), 1, payload=work.arguments))
    assert play.verdict().problem.seq == seq


DONE = Result({"text": "Done", "calls": [], "input_tokens": 0, "output_tokens": 0})
LOST = Result(None, "error", Fault.LOST, "its cell died")


def place(play):
    for work in play.open.values():
        if work.placed is None:
            play.apply(Record(Kind.EXECUTING, play.now, work.path, work.attempt, cell="east"))


def uses(play, step, result, written=None):
    """Each token costs a millionth."""
    work, usage = play.open[step], None
    if written is not None:
        usage = Spent("small", 0, written, cost=f"{written / 1e6:f}", prices=("1", "1", "1"))
    place(play)
    play.apply(closing(result, play.now, work.path, work.attempt, "east", usage=usage))


def may_use(play):
    place(play)
    return {step: to_builtins(work.supervision.budget) for step, work in play.open.items()}


def test_a_retry_may_use_only_what_the_failed_attempt_has_left():
    play = Dialogue(document({"ask": ASK | {"retry": {"attempts": 2}}}, budget={"tokens": 500}))
    uses(play, "ask[0]/model", Result(None, "error", Fault.TRANSIENT, "it broke off"), 400)
    assert may_use(play.wake()) == {"ask[0]/model": {"tokens": 100}}


def test_requests_side_by_side_divide_a_budget_and_one_that_is_cut_off_gets_the_rest():
    nodes = {"first": ASK, "all": fan_out(ASK, 2), "beside": ASK}
    play = Dialogue(document(nodes, "first>all first>beside", budget={"tokens": 100_000}))
    assert may_use(play) == {"first[0]/model": {"tokens": 100_000}}
    uses(play, "first[0]/model", DONE, 20_000)
    long, short = "all[0]/ask[0]/model", "all[1]/ask[0]/model"
    shares = {long: 20_000, short: 20_000, "beside[0]/model": 40_000}
    assert may_use(play) == {step: {"tokens": tokens} for step, tokens in shares.items()}
    uses(play, long, replace(failure("it was cut off"), types=(OVER_BUDGET,)), 20_000)
    uses(play, short, DONE, 1_000)
    uses(play, "beside[0]/model", DONE, 1_000)
    assert may_use(play) == {long: {"tokens": 58_000}}
    uses(play, long, DONE, 30_000)
    play.ended()


def test_an_attempt_that_is_lost_is_charged_and_its_price_follows():
    nodes = {"ask": ASK | {"max_tokens": 999}, "next": ASK}
    play = Dialogue(document(nodes, "ask>next", budget={"tokens": 10_000, "cost": 1}))
    reserved = may_use(play)["ask[0]/model"]["tokens"]
    uses(play, "ask[0]/model", LOST)
    assert sum(may_use(play)["ask[0]/model"]["unpaid"]) == reserved > 1_000
    uses(play, "ask[0]/model", DONE, 0)
    left = {"tokens": 10_000 - reserved, "cost": decimal(1 - reserved / 1e6)}
    assert may_use(play) == {"next[0]/model": left}
    uses(play, "next[0]/model", DONE, 0)
    play.ended()

    flow = document(
        {"child": CHILD | {"workflow": "child"}, "ask": ASK}, "child>ask", budget={"tokens": 10_000}
    )
    parent = Dialogue(flow, published=[document({"ask": ASK}, name="child")])
    child, ending = parent.open["child"], encode({"unreported": list(astuple(play.core.ending.unreported))})
    detail = {"run": child.detail.run}
    parent.apply(Record(Kind.CHILD_ENDED, parent.now, child.path, 1, "completed", None, detail, ending))
    assert may_use(parent) == {"ask[0]/model": {"tokens": 10_000 - reserved}}
