"""A cell's skills and models, and so its secrets, serve only the tenants that it allows."""

import json

import pytest

import cellmesh
from cellmesh.cell.service.local_client import LocalClient
from tests.support.cells import mesh
from tests.support.runs import Bench, opened, until
from tests.support.scripted import says, scripted

SKILLS = """
import cellmesh

@cellmesh.skill
def pay():
    return cellmesh.context().cell

@cellmesh.skill
async def report():
    return cellmesh.context().cell
"""
PAY = "nodes: {a: {type: skill, skill: pay}}"
REPORT = "nodes: {a: {type: skill, skill: report}}"
ASK = "nodes: {a: {type: agent, model: small, prompt: Hi}}"


def pay():
    return cellmesh.context().tenant


def rules(*allow):
    return {"skills": "skills.py", "config": {"skill_policy": {"allow": list(allow)}}}


@pytest.fixture
async def cells(tmp_path):
    (tmp_path / "skills.py").write_text(SKILLS)
    async with mesh(tmp_path) as made:
        made.of = lambda tenant: Bench(tmp_path, LocalClient(made.storage, tenant=tenant))
        yield made


async def catalog(bench, kind):
    run = await bench.run(
        f"nodes: {{a: {{type: service_call, service: catalog, op: list, input: {{kind: {kind}}}}}}}"
    )
    return [item["name"] for item in run.output["a"]]


async def test_without_rules_skills_and_models_serve_only_the_default_tenant(cells):
    async with scripted(says("Hello")) as model:
        await cells.add("a", skills="skills.py", config={"models": {"small": {"url": model.url}}})
        shop = cells.of("shop")
        for text in (PAY, REPORT, ASK):
            assert "is not allowed for tenant 'shop'" in (await shop.run(text)).error
        assert model.requests == []
        assert [await catalog(shop, kind) for kind in ("skills", "models")] == [[], []]
        assert [(await cells.run(text)).status for text in (PAY, REPORT, ASK)] == ["completed"] * 3
        assert [await catalog(cells, kind) for kind in ("skills", "models")] == [["pay", "report"], ["small"]]


async def test_a_rule_governs_the_skills_that_it_names(cells):
    options = rules({"tenants": ["sh*"], "workflows": ["flow"], "skills": ["p*"]})
    allow, url = [{"tenants": ["shop"], "tools": ["find"]}], "http://127.0.0.1:1"
    options["config"]["tools"] = {
        "api": {"url": url, "endpoints": {"find": {}, "pay": {}}, "allow": allow},
        "git": {"command": ["git-tools"], "allow": allow},
    }
    await cells.add("a", **options)
    shop = cells.of("shop")
    assert (await shop.run(PAY)).output == (await cells.run(REPORT)).output == {"a": "a"}
    for bench, text in [(shop, REPORT), (cells, PAY), (shop, f"metadata: {{name: other}}\n{PAY}")]:
        assert "add a rule to `skill_policy.allow`" in (await bench.run(text)).error
    assert [await catalog(shop, kind) for kind in ("skills", "tools")] == [["pay"], ["api.find", "git.*"]]
    assert await catalog(cells, "tools") == []


async def test_a_step_waits_for_the_cell_that_allows_it_until_that_rule_is_withdrawn(cells):
    await cells.add("a", skills="skills.py")
    theirs, shop = await cells.add("b", "--cost", "9", **rules({"tenants": ["shop"]})), cells.of("shop")
    assert [(await shop.run(PAY)).output for _ in range(4)] == [{"a": "b"}] * 4
    for allow, status in [(["shop"], "completed"), (["nobody"], "refused")]:
        theirs.terminate()
        await until(lambda cell=theirs: cell.process.poll() is not None)
        run = await shop.start(PAY)
        assert "without an `allow` rule for the tenant 'shop'" in (await shop.step(run, "unplaced")).why
        theirs = await cells.add("b", **rules({"tenants": allow}))
        assert (await shop.finish(run)).status == status


async def test_what_open_brings_serves_its_own_tenant(tmp_path):
    async with scripted(says("Hello")) as model:
        (config := tmp_path / "cell.yaml").write_text(json.dumps({"models": {"small": {"url": model.url}}}))
        async with opened(tmp_path, [pay], tenant="shop", config=config) as shop:
            assert (await shop.run(PAY)).output == {"a": "shop"}
            assert (await shop.run(ASK)).status == "completed"
            other = Bench(tmp_path, LocalClient(shop.client._cell.storage, shop.client._cell))
            for text in (PAY, ASK):
                assert "is not allowed for tenant 'default'" in (await other.run(text)).error


async def test_another_tenants_open_neither_runs_nor_refuses_an_unfinished_run(tmp_path):
    text = "nodes: {a: {type: skill, skill: pay, delay: 300ms}}"
    async with opened(tmp_path, [pay], tenant="shop") as shop:
        run = await shop.start(text)
    async with opened(tmp_path, [pay], tenant="bank") as bank:
        assert (await bank.run(text)).output == {"a": "bank"}
    async with opened(tmp_path, [pay], tenant="shop") as shop:
        assert (await shop.finish(run)).output == {"a": "shop"}
