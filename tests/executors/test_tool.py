import json

import pytest

from tests.support.documents import document, text_faults


@pytest.mark.parametrize(
    "keys", [{"tool": "refund"}, {"tool": "http://localhost/refund"}, {"tool": "a.b", "command": ["sh"]}]
)
def test_a_document_can_only_name_a_tool(keys):
    assert len(text_faults(json.dumps(document({"pay": {"type": "tool", **keys}})))) == 1
