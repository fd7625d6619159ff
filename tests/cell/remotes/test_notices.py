"""Notices: what is sent, and what is believed."""

import asyncio
import json
import ssl
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web
from standardwebhooks.webhooks import Webhook

import cellmesh
from cellmesh.cell.client import remotes as wire
from cellmesh.cell.service.remotes import partners
from cellmesh.coordinator.runs import notices
from tests.support.remotes import NEVER, admit, away, join, lending, pair, parent, side
from tests.support.runs import until


def notice(secret, run, sequence, variables=None, minutes=0):
    sent = datetime.now(UTC) + timedelta(minutes=minutes)
    data = {"run": run, "status": "running", "sequence": sequence, "variables": variables}
    body = json.dumps({"type": "run.changed", "timestamp": sent.isoformat(), "data": data})
    return signed(secret, body, sent)


def signed(secret, body, sent):
    signature = Webhook(secret).sign("one", sent, body)
    headers = {"webhook-id": "one", "webhook-timestamp": str(int(sent.timestamp()))}
    return {"data": body, "headers": headers | {"webhook-signature": signature}}


async def address(near, far):
    url, secret = await partners.listener(far.storage, "default", "near")
    return url.removeprefix(near.url), secret


async def post(near, path, given):
    async with near.http.post(path, **given) as answer:
        headers = {name: value for name, value in answer.headers.items() if name != "Date"}
        return answer.status, await answer.read(), headers


async def queue_is_empty(far):
    return not (await far.storage.store.range(notices.QUEUES)).items


async def test_notices_alone_bring_variables_and_the_ending(tmp_path):
    async def variables():
        return await near.client.variables(run)

    async with pair(tmp_path, poll_seconds=NEVER) as (near, far):
        run = await near.begin(parent("ship", live_variables=["stage"]))
        child = await near.attached(run)
        await far.answer(child)
        assert await until(variables) == {"stage": "packed"}
        await far.client.set_variable(child, "stage", "packed")
        await far.client.set_variable(child, "private", 2)
        await far.answer(child, "parcel")
        assert (await near.finish(run)).output == "parcel"
        await until(lambda: queue_is_empty(far))
        assert [status for _, status in near.seen] == [204, 204]
        assert [path for path, _ in far.seen].count(
            f"/v1/runs/{child}/standing"
        ) == 2  # At its start and its end.


async def test_a_long_number_from_a_remote_does_not_pass_for_exact(tmp_path):
    async def lengthened(request, handler):
        response = await handler(request)
        response.body = response.body.replace(b"[1.25]", f"[{long}]".encode())
        return response

    long, sent = "1.000000000000000001", datetime.now(UTC)
    async with pair(tmp_path, poll_seconds=NEVER) as (near, far):
        run = await near.begin(parent(live_variables=["price"]))
        child, (path, secret) = await near.attached(run), await address(near, far)
        body = notice(secret, child, 1, {"price": "HERE"})["data"].replace('"HERE"', long)
        await post(near, path, signed(secret, body, sent))
        assert await until(lambda: near.client.variables(run)) == {"price": 1.0000000000000002}
        run, far.fault = await near.begin(parent()), lengthened
        await far.answer(await near.attached(run), [1.25])
        assert (await near.finish(run)).output == [1.0000000000000002]


async def test_variables_too_large_for_a_notice_are_asked_for(tmp_path):
    async def variables():
        return await near.client.variables(run)

    large = "x" * 3 * notices.MAX_VARIABLE_BYTES
    async with pair(tmp_path, poll_seconds=NEVER) as (near, far):
        run = await near.begin(parent(live_variables=["stage"]))
        await far.client.set_variable(await near.attached(run), "stage", large)
        assert await until(variables) == {"stage": large}


async def test_lost_notices_are_retried_then_recorded_and_polling_brings_the_output(tmp_path):
    times = []

    async def redirecting(request, handler):
        times.append(datetime.fromisoformat((await request.json())["timestamp"]))
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    async def given_up():
        return (await far.client.get(child)).undelivered

    async with pair(tmp_path, {"notice_seconds": 0.05, "notice_tries": 4}) as (near, far):
        near.fault = redirecting
        run = await near.begin(parent())
        child = await near.attached(run)
        await far.answer(child, "parcel")
        assert (await near.finish(run)).output == "parcel"
        assert "after 4 tries: the caller answers 307" in await until(given_up)
        assert len(times) == 4 and (times[3] - times[2]).total_seconds() > 0.19
        assert "/elsewhere" not in dict(near.seen)
        assert (await far.client.get(child)).status == "completed"
        assert await queue_is_empty(far)


async def test_a_caller_that_hangs_delays_no_other(tmp_path):
    async def hanging(request, handler):
        if request.path == "/stuck":
            stuck.append(request)
            await asyncio.Event().wait()
        return await handler(request)

    stuck = []
    async with pair(tmp_path, poll_seconds=NEVER) as (near, far):
        near.fault = hanging
        secret = (await far.client.add_caller("slow")).client_secret
        async with cellmesh.connect(far.url, client_id="slow", client_secret=secret) as slow:
            await slow.call(wire.Handshake(oldest_wire=1, wire=1, notice_url=f"{near.url}/stuck"))
            for _ in range(10):
                await slow.start("quick")
        await until(lambda: stuck)
        run = await near.begin(parent())
        await far.answer(await near.attached(run))
        assert (await near.finish(run)).status == "completed"
        assert len(stuck) < 10


async def test_every_refusal_looks_alike(tmp_path):
    async with pair(tmp_path, poll_seconds=NEVER) as (near, far):
        run = await near.begin(parent(live_variables=["stage"]))
        child = await near.attached(run)
        path, secret = await address(near, far)
        good = notice(secret, child, 1, {"stage": "true"})
        assert (await post(near, path, good))[:2] == (204, b"")

        def bad(key=secret, **options):
            return notice(key, child, 2, {"stage": "false"}, **options)

        refusals = {
            "replayed": await post(near, path, good),
            "forged": await post(near, path, bad("whsec_" + "A" * 43 + "=")),
            "changed": await post(near, path, good | {"data": bad()["data"]}),
            "early": await post(near, path, bad(minutes=6)),
            "late": await post(near, path, bad(minutes=-6)),
            "unsigned": await post(near, path, {"data": bad()["data"]}),
            "no notice": await post(near, path, signed(secret, "[]", datetime.now(UTC))),
            "huge": await post(near, path, notice(secret, child, 2, {"stage": "x" * 200_000})),
            "another address": await post(near, path[:-8] + "0" * 8, bad()),
            "no address": await post(near, "/notices/x", bad()),
        }
        await near.client.save_remote("far", disabled=True)
        refusals["disabled"] = await post(near, path, bad())
        far.fault = away
        await near.client.save_remote("far", disabled=False, client_id="another")
        refusals["other credentials"] = await post(near, path, bad())
        assert refusals == dict.fromkeys(refusals, refusals["forged"]) and refusals["forged"][0] == 401
        assert await near.client.variables(run) == {"stage": "true"}


async def test_a_notice_writes_only_named_variables_and_never_over_newer_ones(tmp_path):
    async with pair(tmp_path, poll_seconds=NEVER) as (near, far):
        run = await near.begin(parent(live_variables=["stage"]))
        child = await near.attached(run)
        path, secret = await address(near, far)
        for sequence in (5, 4):
            given = notice(secret, child, sequence, {"stage": sequence, "admin": True})
            assert (await post(near, path, given))[0] == 204
        await join(near, far.url, "second")
        other, secret = await address(near, far)
        assert other != path
        assert (await post(near, other, notice(secret, child, 9, {"stage": 9})))[0] == 204
        assert await near.client.variables(run) == {"stage": 5}


@pytest.mark.parametrize(("here", "remote"), [({}, {"notice_rate": 1}), ({"total_notice_rate": 1}, {})])
async def test_rates_are_limited_for_a_remote_and_in_total(tmp_path, monkeypatch, here, remote):
    monkeypatch.setattr("cellmesh.cell.api.limits.time", SimpleNamespace(monotonic=lambda: 0.0))
    async with pair(tmp_path, **here) as (near, far):
        await join(near, far.url, **remote)
        path, secret = await address(near, far)
        first, second = [await post(near, path, notice(secret, "0" * 26, sequence)) for sequence in (1, 2)]
        assert first[0] == 204 and second == await post(near, path, {"data": "{}"})


async def test_a_notice_that_is_given_up_names_an_untrusted_certificate(tmp_path):
    async def given_up():
        return (await far.client.get(child)).undelivered

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    async with side(tmp_path / "far", {"remotes": {"notice_tries": 1}}) as far:
        secret = await admit(far, tmp_path)
        async with side(tmp_path / "near", lending(secret), tls) as near:
            await join(near, far.url)
            child = await near.attached(await near.begin(parent()))
            await far.answer(child)
            assert "certificate is not trusted" in await until(given_up)
