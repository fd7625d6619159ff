"""The API as stock tools meet it: tokens, limits, hooks and the OpenAPI document."""

import asyncio
import hmac
import html
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
import pytest
from standardwebhooks import Webhook

import cellmesh
from cellmesh.cell.api.settings import Hook
from cellmesh.cell.client.operations import OPERATIONS
from cellmesh.executors.effects.config import Rate
from tests.support.api import LINK, QUICK, document, served
from tests.support.cells import mesh
from tests.support.cli import Cli, environment
from tests.support.needs import ROOT


async def shell(folder, *words, **env):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(*words, cwd=folder, env=environment(**env), **pipes)
    try:
        output = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output
    return output


async def test_curl_and_authlib_start_and_read_a_run_as_the_docs_show(tmp_path):
    page = (ROOT / "docs/http-api.md").read_text(encoding="utf-8")
    [curl] = [block for block in re.findall(r"```sh\n(.*?)```", page, re.S) if "curl" in block]
    [authlib] = [block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "authlib" in block]
    async with served(tmp_path) as site:
        await site.local("acme").publish(QUICK | {"metadata": {"name": "refund"}})
        env = {
            f"CELLMESH_{key.upper()}": value
            for key, value in (await site.credentials("shop", "acme")).items()
        }
        for words in (["sh", "-ec", curl], [sys.executable, "-c", authlib]):
            assert "completed" in await shell(tmp_path, *words, CELLMESH_URL=site.url, **env)


async def test_the_examples_of_the_reference_run_as_they_stand(tmp_path):
    async with served(tmp_path) as site:
        page = await (await site.http.get("/reference")).text()
        first, *calls = map(html.unescape, re.findall("<pre.*?>(.*?)</pre>", page, re.S))
        [publish], [start] = (
            [c for c in calls if f'POST "$CELLMESH_URL/v1/{n}"' in c] for n in ("workflows", "runs")
        )
        env = {f"CELLMESH_{key.upper()}": value for key, value in (await site.credentials("shop")).items()}
        said = await shell(tmp_path, "sh", "-ec", "\n".join([first, publish, start]), **env)
        [run] = (await site.local().runs()).runs
        assert said.startswith('{"runs":[]') and run.id in said
        await site.local().wait(run.id)
        values = {**dict.fromkeys(re.findall(r"/\$(\w+)", "".join(calls)), "0" * 32), "RUN": run.id}
        said = await shell(tmp_path, "sh", "-ec", "\n".join([first, *calls]), **env, **values, PERSON="NAME")
    assert len(calls) == len(OPERATIONS)
    assert not re.search(
        "missing required|unknown field|give a filter|unauthenticated|no_such_operation", said
    )


@pytest.mark.timeout(400)
async def test_the_document_is_valid_and_generated_requests_meet_no_fault(tmp_path):
    from openapi_spec_validator import validate

    async with served(tmp_path) as site:
        validate(await (await site.http.get("/openapi.json")).json())
        page = await (await site.http.get("/reference")).text()
        assert "POST /v1/runs" in page and not re.search('<script|src=|href="http', page)
        token = (await site.bearer("fuzzer"))["Authorization"]
        await site.local().publish(QUICK)
        run = (await site.local().wait((await site.local().start("quick")).id)).id
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.run" = "{run}"\n')
        checks = (
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        )
        await shell(
            tmp_path,
            *[Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json"],
            *["-H", f"Authorization: {token}", "--checks", checks, "--phases", "fuzzing", "--seed", "1"],
            *["--max-examples", "5", "--suppress-health-check", "all"],
        )


async def test_a_bad_request_names_its_field(tmp_path):
    async with served(tmp_path, max_body_bytes=2000) as site:
        headers = await site.bearer("shop")
        bodies = {b"{": "body", b"[]": "body", b'{"workflow": 1}': "workflow", b'{"flow": "a"}': "flow"}
        bodies[b'{"workflow": "a", "input": 12345678901234567.89}'] = "body"
        for body, field in (bodies | {b'{"document": {}}': "document", b" " * 2001: None}).items():
            problem = await (await site.http.post("/v1/runs", data=body, headers=headers)).json()
            assert (problem["status"], problem.get("field")) == (400 if field else 413, field)
        for half in (r"\ud83d", r"\uDE00"):
            body = rf'{{"input": ["\ud83d\ude00 \\ud800", "{half}"]}}'.encode()
            problem = await (await site.http.post("/v1/runs", data=body, headers=headers)).json()
            assert f"has {half}, half of a surrogate pair" in problem["detail"]
        assert (await (await site.http.get("/v1/runs?limit=0", headers=headers)).json())["field"] == "limit"
        overlong = await site.http.get("/v1/runs", params={"label": "a" * 8190}, headers=headers)
        assert (overlong.status, overlong.content_type) == (400, "text/plain")


async def test_a_busy_caller_and_a_full_cell_are_told_to_wait(tmp_path):
    async with served(tmp_path, rate=Rate(calls=3, seconds=3600), max_runs=1) as site:
        shop = await site.client("shop")
        await shop.start(
            document(
                nap={
                    "type": "climb",
                    "max_iterations": 999,
                    "every": "2s",
                    "until": "false",
                    "state": 0,
                    "body": {"nodes": {"go": {"type": "parallel"}}},
                }
            )
        )
        with pytest.raises(cellmesh.Overloaded, match="drives 1 runs"):
            await shop.start(LINK)
        await shop.runs()
        with pytest.raises(cellmesh.Overloaded, match="slow down"):
            await shop.runs()
        assert (await (await site.client("other")).runs()).runs == []


async def test_a_hook_delivers_signed_posts_once(tmp_path):
    secret, body = "whsec_" + "c2VjcmV0" * 4, '{"paid": 12345678901234567.89}'
    hooks = {"std": Hook(agent="desk", secret=secret), "hex": Hook(agent="desk", secret="s", header="X-Sig")}

    def signed(when):
        stamp, signature = str(int(when.timestamp())), Webhook(secret).sign("m1", when, body)
        return {"webhook-id": "m1", "webhook-timestamp": stamp, "webhook-signature": signature}

    good, late = signed(datetime.now(UTC)), signed(datetime.now(UTC) - timedelta(hours=1))
    plain = {"X-Sig": "sha256=" + hmac.digest(b"s", body.encode(), "sha256").hex()}
    posts = [("std", late, 401), ("std", plain, 401), ("hex", {"X-Sig": "00"}, 401), ("none", good, 401)]
    async with served(tmp_path, hooks=hooks) as site:
        for name, headers, status in [*posts, *2 * [("std", good, 204), ("hex", plain, 204)]]:
            assert (await site.http.post(f"/hooks/{name}", data=body, headers=headers)).status == status
        client = site.local()
        await client.send("desk", "last")
        take = document(take={"type": "inbox", "agent": "desk"})
        taken = [(await client.wait((await client.start(take)).id)).output["take"] for _ in range(3)]
        assert taken == [*2 * [{"paid": 12345678901234567.89}], "last"]  # Its sender cannot round it.


async def test_a_hook_starts_one_run_for_each_delivery(tmp_path):
    secret, name = "whsec_" + "c2VjcmV0" * 4, "h" * 64
    hook = Hook(
        workflow="quick", input="${{ body.data }}", correlation="${{ body.data.order }}", secret=secret
    )
    async with served(tmp_path, hooks={name: hook}) as site:

        async def post(id, body='{"data": {"order": 7}}'):
            when = datetime.now(UTC)
            headers = {"webhook-id": id, "webhook-timestamp": str(int(when.timestamp()))}
            headers["webhook-signature"] = Webhook(secret).sign(id, when, body)
            answer = await site.http.post(f"/hooks/{name}", data=body, headers=headers)
            return (await answer.json())["run"] if answer.ok else answer.status

        assert await post("m1") == 404
        await site.local().publish(QUICK)
        first, repeat, second = await asyncio.gather(*map(post, ("m1", "m1", "m2")))
        assert first == repeat != second and await post("m3", "{}") == 400
        assert {run.id for run in (await site.local().runs(correlation="7")).runs} == {first, second}
        assert (await site.local().wait(first)).output == {"order": 7}
        ask = {"type": "human_approval", "approvers": ["ann", "bob"], "two_person": True}
        await site.local().publish(document("quick", ask=ask))
        assert (await site.local().get(await post("m4"))).initiator is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"agent": "a", "workflow": "w"}, {"agent": "a", "input": 1}, {"workflow": "w", "input": "${{ x }}"}],
)
def test_a_hook_that_could_not_work_is_refused(settings):
    with pytest.raises(ValueError, match="a hook"):
        Hook(secret="s", **settings)


async def test_fifty_identical_starts_across_three_cells_make_one_run(tmp_path):
    async with mesh(tmp_path) as cells:
        urls = [cell.url for cell in await asyncio.gather(*map(cells.add, "abc"))]
        await cells.client.publish(QUICK)
        cli = Cli(tmp_path)
        made = await asyncio.to_thread(
            cli.json, "admin", "callers", "add", "shop", "--home", str(cells.home.path)
        )
        async with aiohttp.ClientSession() as http:
            token = await http.post(
                f"{urls[0]}/oauth/token", data={"grant_type": "client_credentials", **made}
            )
            headers = {"Authorization": f"Bearer {(await token.json())['access_token']}"}

            async def start(url):
                answer = await http.post(
                    f"{url}/v1/runs", json={"workflow": "quick", "key": "k"}, headers=headers
                )
                return (await answer.json())["id"]

            [run] = set(await asyncio.gather(*(start(urls[n % 3]) for n in range(50))))
        assert [each.id for each in (await cells.client.runs()).runs] == [run]
        env = {f"CELLMESH_{key.upper()}": value for key, value in made.items()}
        assert "completed" in await shell(tmp_path, "cellmesh", "wait", run, "--url", urls[1], **env)
