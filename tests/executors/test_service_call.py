import json

import pytest

from tests.support.documents import document, text_faults
from tests.support.effect_runs import finished, killed_and_resumed
from tests.support.effects import EVERYONE
from tests.support.scripted import scripted


def call(service, op, **keys):
    return {"type": "service_call", "service": service, "op": op, **keys}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (call("shell", "run"), "shell"),
        (call("storage", "copy"), "use one of put, get"),
        (call("data", "query", input={"sql": "select 1"}), "needs `sql`"),
        (call("data", "query", sql="select ${{ input.column }}"), "expression"),
        (call("data", "query", sql="select 1", database="/tmp/x.sqlite"), "declare the database"),
        (call("storage", "list", database="orders"), "belongs to the service data"),
        (call("messaging", "webhook"), "needs `webhook`"),
        (call("messaging", "webhook", webhook="http://localhost"), "declare the webhook"),
    ],
)
def test_a_wrong_call_is_a_fault_of_the_document(node, message):
    (fault,) = text_faults(json.dumps(document({"step": node})))
    assert message in fault.message


async def test_all_six_services_work_with_no_set_up(tmp_path):
    nodes = {
        "data": call("data", "query", sql="select :n + 1 as n", input={"n": 1}),
        "put": call("storage", "put", input={"key": "a", "value": "${{ nodes.data.rows }}"}),
        "get": call("storage", "get", input={"key": "a", "as": "value"}),
        "sign": call("security", "sign", input={"text": "x"}),
        "verify": call(
            "security",
            "verify",
            input={"text": "x", "key": "${{ nodes.sign.key }}", "signature": "${{ nodes.sign.signature }}"},
        ),
        "send": call("messaging", "send", input={"agent": "desk", "message": {"n": 3}}),
        "take": {"type": "inbox", "agent": "desk"},
        "cells": call("catalog", "list", input={"kind": "cells"}),
        "count": call("metrics", "count", input={"name": "runs"}),
    }
    run = await finished(tmp_path, document(nodes, "data>put put>get sign>verify send>take"))
    assert run.status == "completed", run.error
    assert run.output["get"]["value"] == [{"n": 2}]
    assert run.output["verify"] == {"valid": True}
    assert run.output["take"] == {"n": 3}
    assert len(run.output["cells"]) == 1
    assert run.output["count"] == {"metric": "cellmesh_count_runs_total"}


async def test_a_statement_that_is_refused_fails_the_run(tmp_path):
    run = await finished(tmp_path, document({"step": call("data", "query", sql="select * from absent")}))
    assert run.status == "failed"
    assert "no such table: absent" in str(run.error)


async def test_a_webhook_in_flight_at_a_crash_goes_again_under_the_same_id(tmp_path):
    async with scripted() as server:
        services = {"webhooks": {"ops": {"url": server.url, "secret": "whsec_a2V5", "allow": EVERYONE}}}
        flow = document({"tell": call("messaging", "webhook", webhook="ops")})
        run = await killed_and_resumed(tmp_path, server, [], [None], flow, services=services)
    assert [request.headers["webhook-id"] for request in server.requests] == [run.output["tell"]["id"]] * 2
