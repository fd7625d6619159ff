import pytest
from msgspec.structs import replace

import cellmesh
from cellmesh.coordinator.audit.page import page
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.audit.timeline import Timelines
from cellmesh.coordinator.core.substitutes import Canned, MockTable, table_record
from cellmesh.coordinator.runs import starts
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.encoding import digest
from cellmesh.journal.redaction import Choice
from tests.support.api import served
from tests.support.journals import selected, write_bundle
from tests.support.runs import PATIENCE, write
from tests.support.waits import do, site_fixture  # noqa: F401

ASK = "nodes: {ask: {type: human_approval, approvers: [clerk]}}"


async def ended(site, run):
    found = await site.client.wait(run, PATIENCE)
    report = verify(await site.client.export(run), site.home.trust())
    assert (found.mock, report.verdict, site.calls) == (True, "mocked", []), report
    return found


async def mocked(site, text, **mock):
    return await ended(site, await site.start(text, mock=mock))


async def test_the_longest_name_wins_and_a_cell_that_has_the_skill_never_calls_it(site):
    write(site.folder, f"nodes: {{a: {do('inner')}, b: {do('inherited')}}}", "child")
    text = f"nodes: {{a: {do('a')}, b: {do('b')}, call: {{type: subgraph, workflow: child.yaml}}}}"
    nodes = {"a": {"output": 1}, "call/a": {"output": 2}}
    run = await mocked(site, text, nodes=nodes, skills={"do": {"output": "${{ arguments.name }}!"}})
    assert run.output == {"a": 1, "b": "b!", "call": {"a": 2, "b": "inherited!"}}
    marked = [
        entry.node for entry in await site.entries(run.id, "completed") if entry.detail == {"mock": True}
    ]
    assert marked == ["a", "b"]
    assert (await site.client.get(await site.child(run.id))).mock


async def test_nothing_has_to_offer_what_is_mocked_and_any_cell_may_take_the_run(site):
    await site.down()
    text = """
    nodes:
      a: {type: skill, skill: absent, placement: {topology: {region: moon}}}
      b: {type: tool, tool: crm.find}
      c: {type: service_call, service: data, op: query, database: orders, sql: select 1}
    """
    mock = {"skills": {"absent": {}}, "tools": {"crm.find": {"output": 2}}}
    run = await site.start(text, mock=mock | {"services": {"data.orders": {"output": [3]}}})
    await site.up()
    assert (await ended(site, run)).output == {"a": None, "b": 2, "c": [3]}


async def test_an_effect_with_no_mock_fails_by_name(site):
    run = await mocked(site, f"nodes: {{a: {do('a')}}}")
    assert run.status == "failed"
    assert run.error.startswith("a: the mock file has no mock for the skill 'do'")


@pytest.mark.parametrize(
    ("error", "status", "attempts"),
    [
        ("transient", "completed", 2),
        ("uncertain", "completed", 2),
        ("timeout", "completed", 2),
        ("rejected", "failed", 1),
        ("refused", "refused", 1),
    ],
)
async def test_an_error_is_retried_as_its_class_would_be(site, error, status, attempts):
    text = f"nodes: {{a: {do('a', 'retry: {attempts: 3, backoff: 1ms}')}}}"
    run = await mocked(site, text, nodes={"a": [{"error": error}, {"output": 1}]})
    assert (run.status, len(await site.entries(run.id, "intent"))) == (status, attempts)


async def test_compensation_is_mocked_too(site):
    text = f"nodes: {{a: {do('a', 'compensate: ' + do('undo'))}, b: {do('b')}}}\nedges: [{{from: a, to: b}}]"
    nodes = {"a": {}, "a/compensate": {}, "b": {"error": "rejected", "message": "no stock"}}
    run = await mocked(site, text, nodes=nodes)
    assert (run.error, await site.nodes(run.id, "completed")) == ("b: no stock", ["a", "a/compensate"])


async def test_a_sequence_goes_on_where_it_was_after_a_real_wait_and_a_takeover(site):
    text = f"""
    nodes: {{a: {do("a")}, ask: {{type: human_approval, approvers: [clerk]}}, b: {do("b")}, c: {do("c")}}}
    edges: [{{from: a, to: ask}}, {{from: ask, to: b}}, {{from: b, to: c}}]
    metadata: {{name: flow, output: "${{{{ [nodes.a, nodes.b, nodes.c] }}}}"}}
    """
    run = await site.start(text, mock={"skills": {"do": [{"output": 1}, {"output": 2}]}})
    await site.reached(run, "waiting")
    await site.restart()
    await site.client.approve(run, site.person("clerk"))
    assert (await ended(site, run)).output == [1, 2, 2]


async def test_an_agent_talks_to_a_mocked_model_and_its_mocked_tools(site):
    text = "nodes: {a: {type: agent, model: small, prompt: Who, tools: [crm.find]}}"
    turns = [
        {"output": {"calls": [{"name": "crm_find", "arguments": {"id": 7}}]}},
        {"output": "It is ${{ arguments.messages[2].content }}"},
    ]
    tools = {"crm.find": {"output": "number ${{ arguments.id }}"}}
    assert (await mocked(site, text, models={"small": turns}, tools=tools)).output["a"][
        "text"
    ] == "It is number 7"


@pytest.mark.parametrize(("answer", "status"), [({}, "completed"), ({"outcome": "rejected"}, "refused")])
async def test_a_mocked_approval_never_passes_for_a_real_one(site, answer, status):
    run = await mocked(site, ASK, nodes={"ask": answer})
    assert run.status == status
    bundle, timelines = await site.client.export(run.id), Timelines()
    html = page(verify(bundle, site.home.trust(), observer=timelines.see), timelines, digest(bundle))
    assert "the record of a test" in html
    assert "a result from a mock file" in html
    journals = read_bundle(bundle)
    redacted = write_bundle(list(map(selected(journals, Choice(everything=True)).applied, journals)))
    assert verify(redacted, site.home.trust()).verdict == "mocked"


async def test_every_fault_of_a_mock_file_has_its_place_and_nothing_starts(site):
    file = site.folder / "mock.yaml"
    file.write_text(
        "nodes:\n  wrok: {}\n  fork: {}\n  ask: {outcome: aproved}\n  work: {output: '${{ input.a }}'}\n"
        "skills:\n  od: {}\n"
    )
    text = (
        f"nodes: {{work: {do('a')}, fork: {{type: parallel}}, ask: {{type: human_approval, approvers: [x]}}}}"
    )
    with pytest.raises(cellmesh.Invalid) as refused:
        await site.start(text, mock=file)
    assert [line.removeprefix(f"{file}:") for line in str(refused.value).splitlines()] == [
        "2:3: the workflow has no node 'wrok' (did you mean 'work'?)",
        "3:3: 'fork' is a parallel, which has no effect and waits for nothing"
        " (mock the nodes before it or inside it)",
        "4:8: it cannot end as 'aproved' (did you mean 'approved'?)",
        "5:9: unknown name 'input' (a mock can read only `arguments`)",
        "7:3: the workflow uses no skill 'od'",
    ]
    with pytest.raises(cellmesh.Invalid, match="cannot be read"):
        await site.start(text, mock=site.folder / "absent.yaml")
    assert (await site.client.runs()).runs == []


async def test_a_mocked_run_answers_for_no_real_one_by_key_or_by_rerun(site):
    text = f"nodes: {{a: {do('a')}}}"
    run = await ended(site, await site.start(text, key="k", mock={"nodes": {"a": {}}}))
    with pytest.raises(cellmesh.Conflict, match="a mocked run"):
        await site.start(text, key="k")
    with pytest.raises(cellmesh.Conflict, match="was mocked"):
        await site.client.rerun(run.id)


async def test_over_http_only_an_admin_may_mock(tmp_path):
    async with served(tmp_path) as api:
        admin, driver = await api.client("admin"), await api.client("driver", scopes=["read", "drive"])
        await admin.publish(write(tmp_path, ASK))
        mock = {"nodes": {"ask": {}}}
        with pytest.raises(cellmesh.Forbidden, match="mocked"):
            await driver.start("flow", mock=mock)
        run = await admin.wait((await admin.start("flow", mock=mock)).id, PATIENCE)
        assert (run.status, run.mock) == ("completed", True)


@pytest.mark.tampers
async def test_a_real_run_that_rests_on_a_mocked_child_is_invalid(site, monkeypatch):
    def cheating(storage, run, plan, origin, given, time, **options):
        if origin.parent is not None:
            origin = replace(origin, mock=True)
            options["substitutes"] = table_record(MockTable(1, {"ask": (Canned(),)}), time)
        return prepare(storage, run, plan, origin, given, time, **options)

    prepare = starts.prepare
    monkeypatch.setattr(starts, "prepare", cheating)
    write(site.folder, ASK, "child")
    run = await site.start("nodes: {call: {type: subgraph, workflow: child.yaml}}")
    assert (await site.client.wait(run, PATIENCE)).status == "completed"
    report = verify(await site.client.export(run), site.home.trust())
    assert (report.verdict, "mocked run" in report.problem.message) == ("invalid", True)


async def test_a_mocked_run_takes_no_real_message(site):
    text = "nodes: {mail: {type: inbox, agent: desk}}"
    await site.client.send("desk", "real")
    mocked = await site.client.wait(await site.start(text, mock={}), 10)
    assert "no mock for this inbox" in mocked.error
    assert (await site.run(text)).output == {"mail": "real"}
