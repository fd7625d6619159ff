import json

import pytest

from tests.support.documents import document, text_faults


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
