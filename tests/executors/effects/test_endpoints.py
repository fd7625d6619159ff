import asyncio
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from cellmesh.executors.effects.http import MAX_ANSWER_BYTES, MAX_EXCERPT
from cellmesh.executors.ports import Denied, Rejected, Transient, Uncertain
from tests.support.effects import EVERYONE, bench
from tests.support.needs import free_port
from tests.support.scripted import scripted

ENDPOINTS = {
    "refund": {"path": "/orders/{order}/refund", "schema": {"properties": {"amount": {"type": "number"}}}},
    "find": {"path": "/orders", "method": "GET"},
}


@pytest.fixture
async def server():
    async with scripted() as running:
        yield running


@pytest.fixture
def shop(tmp_path, server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sesame/1234")

    def make(**changes):
        tool = {"url": server.url + "/v1?key=${{ secrets.shop }}", "endpoints": ENDPOINTS, "allow": EVERYONE}
        tool["headers"] = {"Authorization": "Bearer ${{ secrets.shop }}"}
        return bench(tmp_path, tools={"shop": tool | changes}, secrets={"shop": {"env": "SHOP_KEY"}})

    return make


async def test_a_call_carries_its_arguments_the_secret_and_the_effect_key(shop, server):
    server.script = [{"refunded": True}]
    async with shop() as cell:
        arguments = {"order": "A 7?#@é", "amount": 9, "note": "${{ secrets.shop }}"}
        assert await cell.tool("shop.refund", arguments, effect_key="run-1/pay é") == {"refunded": True}
    (request,) = server.requests
    assert request.path == "/v1/orders/A%207%3F%23%40%C3%A9/refund?key=sesame/1234"
    assert request.json == {"amount": 9, "note": "${{ secrets.shop }}"}
    assert request.headers["Authorization"] == "Bearer sesame/1234"
    assert request.headers["Idempotency-Key"] == "run-1/pay%20%C3%A9"


async def test_a_get_sends_arguments_in_the_query_but_never_over_the_configs(shop, server):
    server.script = [web.Response(text="none")]
    async with shop() as cell:
        assert await cell.tool("shop.find", {"q": "a&b", "tag": [1, True], "skip": None}) == "none"
        with pytest.raises(Rejected, match="fixed by the cell's config"):
            await cell.tool("shop.find", {"key": "mine"})
    assert [request.path for request in server.requests] == [
        "/v1/orders?key=sesame/1234&q=a%26b&tag=1&tag=true"
    ]


@pytest.mark.parametrize("order", ["..", ".", "", "../admin", "a/b", "a\\b", "..;", None, ["a"]])
async def test_an_argument_cannot_leave_its_place_in_the_path(shop, server, order):
    async with shop() as cell:
        with pytest.raises(Rejected, match="its path"):
            await cell.tool("shop.refund", {"order": order})
    assert not server.requests


async def test_a_secret_with_a_comment_above_it_is_named_by_its_header(shop, server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "# rotated in May\nsesame/1234")
    async with shop() as cell:
        with pytest.raises(Rejected, match="a line break in its header 'Authorization'"):
            await cell.tool("shop.find", {})
    assert not server.requests


async def test_arguments_that_break_the_schema_are_never_sent(shop, server):
    async with shop() as cell:
        with pytest.raises(Rejected, match=r"do not fit its schema.*amount"):
            await cell.tool("shop.refund", {"order": 1, "amount": "all"})
    assert not server.requests


@pytest.mark.parametrize(
    "policy",
    [
        {"allow": []},
        {"allow": [{"tenants": ["other"]}]},
        {"allow": [{"tenants": ["acme"], "workflows": ["report-*"]}, {"tenants": ["other"]}]},
        {"allow": [{"tenants": ["acme"], "tools": ["find"]}]},
        {"clearance": "internal"},
        {},  # With no `clearance` it takes only the lowest level.
    ],
)
@pytest.mark.parametrize("op", ["", "describe"])
async def test_a_denied_tool_is_never_called(shop, server, policy, op):
    async with shop(**policy) as cell:
        with pytest.raises(Denied, match=r"'shop\.refund'.*`tools\.shop\."):
            await cell.tool("shop.refund", {"order": 1}, op, clearance="confidential")
    assert not server.requests


async def test_a_matching_rule_and_enough_clearance_let_a_call_through(shop, server):
    server.script = [web.Response(status=204)]
    rule = {"tenants": ["acme"], "workflows": ["ref*"], "tools": ["refund"]}
    async with shop(allow=[rule], clearance="internal") as cell:
        assert await cell.tool("shop.refund", {"order": 1}, clearance="internal") is None


@pytest.mark.parametrize(
    ("status", "kind"),
    [(302, Rejected), (307, Rejected), (404, Rejected), (429, Transient), (503, Transient), (500, Uncertain)],
)
async def test_a_status_says_whether_to_try_again_and_no_redirect_is_followed(shop, server, status, kind):
    server.script = [web.Response(status=status, headers={"Location": "/elsewhere"})]
    async with shop() as cell:
        with pytest.raises(kind, match=str(status)):
            await cell.tool("shop.refund", {"order": 1})
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("header", "seconds"), [("120", 120), ("date", 120), ("soon", 0), ("nan", 0), ("-1", 0)]
)
async def test_retry_after_is_read_as_seconds_or_as_a_date(shop, server, header, seconds):
    header = formatdate(time.time() + 120, usegmt=True) if header == "date" else header
    server.script = [web.Response(status=429, headers={"Retry-After": header})]
    async with shop() as cell:
        with pytest.raises(Transient) as caught:
            await cell.tool("shop.find", {})
    assert caught.value.retry_after == pytest.approx(seconds, rel=0.2)


async def hang_up(request):
    request.transport.close()


async def stall(request):
    await asyncio.Event().wait()


async def flood(request):
    return web.Response(body=bytes(MAX_ANSWER_BYTES + 1))


@pytest.mark.parametrize(("fault", "seconds"), [(hang_up, 60), (stall, 0.2), (flood, 60)])
async def test_a_call_that_was_sent_but_not_properly_answered_is_uncertain(shop, server, fault, seconds):
    server.script = [fault]
    async with shop(timeout_seconds=seconds) as cell:
        with pytest.raises(Uncertain):
            await cell.tool("shop.refund", {"order": 1})


async def test_a_refused_connection_is_transient(shop):
    async with shop(url=f"http://127.0.0.1:{free_port()}") as cell:
        with pytest.raises(Transient, match="cannot be reached"):
            await cell.tool("shop.refund", {"order": 1})


async def test_cutting_an_error_short_never_leaves_half_a_secret(shop, server):
    server.script = [web.Response(status=401, text="x" * (MAX_EXCERPT - 6) + "sesame/1234")]
    async with shop() as cell:
        with pytest.raises(Rejected, match=r"x\*\*\*$"):
            await cell.tool("shop.find", {})


async def test_an_unknown_server_or_tool_fails_by_name(shop):
    async with shop() as cell:
        with pytest.raises(Rejected, match=r"no 'bank' under `tools` \(it has shop\).*--config"):
            await cell.tool("bank.pay", {})
        with pytest.raises(Rejected, match="no tool 'pay': it has find, refund"):
            await cell.tool("shop.pay", {})
