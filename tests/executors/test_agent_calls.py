"""An agent's skills, workflows and earlier messages."""

import asyncio
import json
import random
import string
from decimal import Decimal
from functools import partial

import pydantic
import pytest
from aiohttp import web

import cellmesh
from cellmesh.dsl.values import encode
from cellmesh.executors.conversation import read_json
from cellmesh.journal.records import Kind, Record
from tests.support.agents import ASK, Dialogue
from tests.support.documents import document, skill
from tests.support.effect_runs import written
from tests.support.runs import opened, until
from tests.support.scripted import asks_for, says, scripted

SHIP = document(
    {"book": skill(input={"to": "${{ input.to }}"}, compensate=skill(skill="unbook"))},
    name="ship",
    description="Send a parcel.",
    inputs={"type": "object", "required": ["to"], "properties": {"to": {"type": "string"}}},
    output="${{ nodes.book }}",
)


def at_once(*calls):
    turn = asks_for(*calls[0])
    listed = [asks_for(*call)["choices"][0]["message"]["tool_calls"][0] for call in calls]
    turn["choices"][0]["message"]["tool_calls"] = [each | {"id": f"c{n}"} for n, each in enumerate(listed)]
    return turn


def told(request):
    return [each["content"] for each in request.json["messages"] if each["role"] == "tool"]


async def test_skills_are_offered_by_their_hints_and_run_side_by_side(tmp_path):
    both = asyncio.Barrier(2)

    async def double(number: int) -> int:
        """Twice a number."""
        await both.wait()
        return number * 2

    wrong = [("double", {"number": "two"}), ("double", {"number": 1, "other": 2}), ("double", "[1]")]
    turn = at_once(("double", {"number": 1}), ("double", {"number": 2}), *wrong)
    flow = document({"ask": ASK | {"skills": ["double"], "max_concurrency": 5}})
    async with scripted(turn, says("Done")) as model:
        file, config = written(tmp_path, flow, {"models": {"small": {"url": model.url}}})
        async with opened(tmp_path, [double], config=config) as bench:
            await bench.finish((await bench.client.start(file)).id)
    [offered] = (each["function"] for each in model.requests[0].json["tools"])
    assert offered["description"] == "Twice a number."
    assert offered["parameters"]["properties"] == {"number": {"type": "integer"}}
    assert told(model.requests[1]) == [
        "2",
        "4",
        "Error: the skill 'double' cannot take its argument number: expected int, got text",
        "Error in the arguments: there is no argument 'other'",
        "Error in the arguments: they must be an object",
    ]


async def test_a_workflow_is_called_as_a_child_run_which_is_undone_with_its_parent(tmp_path):
    done = []

    def work(to):
        if to == "nowhere":
            raise cellmesh.Rejected("no carrier goes there")
        done.append(to)
        return "booked"

    def unbook():
        done.append("undone")

    calls = ("ship", {"to": "Oslo"}), ("ship", {}), ("ship", {"to": "nowhere"})
    nodes = {"ask": ASK | {"workflows": ["ship"]}, "stop": {"type": "gate", "effects": {"all": -1}}}
    async with scripted(at_once(*calls), says("Done")) as model:
        file, config = written(tmp_path, SHIP, {"models": {"small": {"url": model.url}}})
        async with opened(tmp_path, [work, unbook], config=config) as bench:
            await bench.client.publish(file)
            file, _ = written(tmp_path, document(nodes, "ask>stop"), {})
            run = await bench.finish((await bench.client.start(file)).id)
            assert await bench.nodes(run.id, "child") == ["ask[1]/ship", "ask[3]/ship"]
    offered = {"name": "ship", "description": "Send a parcel.", "parameters": SHIP["metadata"]["inputs"]}
    assert model.requests[0].json["tools"] == [{"type": "function", "function": offered}]
    booked, unfit, rejected = told(model.requests[1])
    assert booked == "booked" and "does not fit ship" in unfit and "no carrier goes there" in rejected
    assert (run.status, done) == ("refused", ["Oslo", "undone"])


def test_a_workflow_that_breaks_off_fails_the_agent():
    play = Dialogue(document({"ask": ASK | {"workflows": ["ship"]}}), published=[SHIP])
    child = play.calls("ask[0]/model", ("ship", {"to": "Oslo"})).open["ask[1]/ship"]
    ending = encode({"error": "it broke off", "error_types": ["uncertain"]})
    detail = {"run": child.detail.run}
    play.apply(Record(Kind.CHILD_ENDED, play.now, child.path, 1, "failed", None, detail, ending))
    assert "it broke off" in play.core.ending.error


@pytest.mark.parametrize("source", ["workflows", "approve", "neither"])
def test_a_model_needs_the_clearance_of_what_it_may_be_told(source):
    secret = skill(placement={"clearance": "secret"})
    more = {
        "workflows": {"workflows": ["vault"]},
        "approve": {"approve": {"calls": "*", "approvers": "lead", "show": "${{ nodes.read }}"}},
    }
    flow = document({"read": secret, "ask": ASK | {"skills": ["find"]} | more.get(source, {})}, "read>ask")
    play = Dialogue(flow, published=[document({"read": secret}, name="vault")]).ends("read", "classified")
    need = play.core.need(play.open["ask[1]/model"])
    assert need.clearance == (None if source == "neither" else "secret")


def test_one_agent_goes_on_with_the_messages_of_another():
    first = ASK | {"skills": ["find"], "system": "Be kind"}
    second = ASK | {"system": "Be brief", "messages": "${{ nodes.first.messages }}", "prompt": "And now?"}
    play = Dialogue(document({"first": first, "second": second}, "first>second"))
    play.calls("first[1]/model", ("find", {})).ends("first[2]/skill", "found").says("first[3]/model", "Here")
    sent = play.arguments("second[0]/model")["messages"]
    assert [(each["role"], each["content"]) for each in sent] == [
        ("system", "Be brief"),
        ("user", "Help"),
        ("assistant", ""),
        ("tool", "found"),
        ("assistant", "Here"),
        ("user", "And now?"),
    ]
    output = play.says("second[0]/model", "No more").ended()["second"]
    assert output["messages"] == [*sent[1:], {"role": "assistant", "content": "No more"}]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("Hello", "must be a list"),
        (["Hello"], "item 1 of `messages` must be a map whose `role`"),
        (
            [{"role": "user", "content": "a"}, {"role": "user", "text": "b"}],
            "item 2 of `messages` needs `content`",
        ),
        (None, "nothing to ask"),
    ],
)
def test_messages_that_an_endpoint_would_refuse_are_named(messages, words):
    node = {"type": "agent", "model": "small", "messages": "${{ input.messages }}"}
    assert words in Dialogue(document({"ask": node}), {"messages": messages}).core.ending.error


CHAT = """
nodes:
  chat:
    type: climb
    until: iteration == 100
    body:
      nodes:
        hear: {type: inbox, agent: user}
        answer: {type: agent, model: small, messages: "${{ state }}", prompt: "${{ nodes.hear }}"}
      edges: [{from: hear, to: answer}]
      output: ${{ nodes.answer.messages }}
"""


async def test_the_stored_size_of_a_chat_follows_its_text(tmp_path):
    chance = random.Random(1)
    texts = ["".join(chance.choices(string.ascii_letters + string.digits, k=1024)) for _ in range(200)]
    async with scripted(*map(says, texts[1::2])) as model:
        _, config = written(tmp_path, {}, {"models": {"small": {"url": model.url}}})
        async with opened(tmp_path, config=config) as bench:
            for text in texts[::2]:
                await bench.client.send("user", text)
            run = await bench.client.wait(await bench.start(CHAT))
            bundle = await bench.client.export(run.id)
    assert [each["content"] for each in run.output["chat"]["state"]] == texts
    assert len(bundle) < 2_000_000


@pytest.mark.parametrize("metadata", [{}, {"budget": {"cost": 1}}])
async def test_a_rerun_asks_again_and_does_not_reuse_a_reply_to_another_answer(tmp_path, metadata):
    """A turn that is held must give back its share of a budget, or its retry would wait for itself."""

    def refund():
        return "paid"

    flow = document(
        {"ask": ASK | {"skills": ["refund"], "approve": {"calls": "refund", "approvers": "lead"}}}, **metadata
    )
    async with scripted(asks_for("refund", {}), says("Paid"), says("Sorry")) as model:
        small = {"url": model.url, "prices": {"input": 1, "output": 10}}
        file, config = written(tmp_path, flow, {"models": {"small": small}})
        async with opened(tmp_path, [refund], config=config) as bench:
            run = (await bench.client.start(file)).id
            for vote in bench.client.approve, bench.client.approve, bench.client.reject:
                await until(partial(bench.entries, run, "waiting"))
                await vote(run, "lead")
                if vote == bench.client.reject:
                    break
                assert (await bench.finish(run)).output["ask"]["text"] == "Paid"
                run = (await bench.client.rerun(run)).id
            assert len(model.requests) == 2
            await bench.step(run, "held")
            await bench.client.resolve(run, "retry")
            assert (await bench.finish(run)).output["ask"]["text"] == "Sorry"


class Terms(pydantic.BaseModel):
    force: bool = False
    fee: Decimal = Decimal(0)
    code: str = pydantic.Field("a", pattern="^[a-z]$")


async def test_a_value_that_a_skill_would_convert_is_no_way_around_people(tmp_path):
    done = []

    def cancel(terms: Terms, refund: Decimal = Decimal(0)):
        done.append((terms.force, terms.fee, refund))

    harmless = {"terms": {"force": False, "fee": "1.50"}, "refund": 2.5}
    calls = [{"terms": {"force": "true"}}, {"terms": {"force": 1}}, harmless]
    approve = {"calls": "cancel", "when": "call.arguments.terms.force == true", "approvers": "lead"}
    flow = document({"ask": ASK | {"skills": ["cancel"], "approve": approve}})
    async with scripted(at_once(*(("cancel", each) for each in calls)), says("Done")) as model:
        file, config = written(tmp_path, flow, {"models": {"small": {"url": model.url}}})
        async with opened(tmp_path, [cancel], config=config) as bench:
            await bench.finish((await bench.client.start(file)).id)
    assert done == [(False, Decimal("1.50"), Decimal("2.5"))]
    assert all("terms.force" in each and "boolean" in each for each in told(model.requests[1])[:2])


def test_a_models_mistakes_do_not_go_back_in_a_form_that_endpoints_refuse():
    play = Dialogue(document({"ask": ASK | {"skills": ["find"]}}))
    broken = {"id": "same", "name": "find", "arguments": '{"order": '}
    reply = {"text": "", "calls": [broken, broken], "input_tokens": 1, "output_tokens": 1}
    play.ends("ask[1]/model", reply).ends("ask[2]/model", reply)
    messages = play.arguments("ask[3]/model")["messages"]
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    ids = [call["id"] for call in calls]
    assert ids == [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    assert (ids[0], len(set(ids))) == ("same", 4)
    assert {call["function"]["arguments"] for call in calls} == {"{}"}
    assert all("not valid JSON" in each for each in play.told("ask[3]/model"))
    play.says("ask[3]/model").ended()


async def test_an_agents_skills_run_only_as_the_code_that_it_requires(tmp_path):
    def find():
        return "found"

    def flow(code):
        return document({"ask": ASK | {"skills": ["find"], "code": code}})

    async with scripted(asks_for("find", {}), says("Done")) as model:
        file, config = written(tmp_path, flow("winter"), {"models": {"small": {"url": model.url}}})
        async with opened(tmp_path, [find], config=config, release="spring") as bench:
            unmet = (await bench.client.start(file)).id
            file, _ = written(tmp_path, flow(["spring", "summer"]), {})
            await bench.finish((await bench.client.start(file)).id)
            [step] = (await bench.client.get(unmet)).steps
    assert "without the code winter" in step.why
    assert told(model.requests[1]) == ["found"]


async def test_a_models_long_number_does_not_reach_a_decimal_as_another_amount(tmp_path):
    paid, long = [], '{"amount": 1.000000000000000001}'

    def pay(amount: Decimal) -> None:
        paid.append(amount)

    as_object = json.dumps(asks_for("pay", "HERE")).replace('"HERE"', long)
    texts = long, '{"amount": 12345678901234567.89}', '{"amount": 19.99}'
    turns = web.json_response(text=as_object), at_once(*(("pay", text) for text in texts)), says(long)
    ask = ASK | {"skills": ["pay"], "output_schema": {"type": "object"}}
    flow = document({"ask": ask, "then": skill(skill="pay", input="${{ nodes.ask.value }}")})
    async with scripted(*turns) as model:
        flow["edges"] = [{"from": "ask", "to": "then"}]
        file, config = written(tmp_path, flow, {"models": {"small": {"url": model.url}}})
        async with opened(tmp_path, [pay], config=config) as bench:
            run = await bench.finish((await bench.client.start(file)).id)
    assert paid == [Decimal("19.99")]
    assert run.status == "failed" and "digits" in run.error
    assert ["digits" in each for each in told(model.requests[2])] == [True, True, True, False]


@pytest.mark.parametrize(("format", "number"), [(1, 1.0), (2, 1.0000000000000002)])
def test_a_run_of_format_1_reads_a_models_numbers_as_it_did(format, number):
    assert read_json("[1.000000000000000001]", format) == [number]
