"""An MCP server without the SDK, which would round the numbers that it is to write."""

import json
import sys

RESULT = r"""{"content": [], "structuredContent": {"text": "é\" 1.000000000000000001",
"numbers": [-1.000000000000000001, 19.989999999999998, 12345678901234567890123, 1.0000000000000000001e2]}}"""


def answer(line):
    if "id" not in (asked := json.loads(line)):
        return ""
    about = {"name": "numbers", "version": "1"}
    results = {
        "initialize": json.dumps({"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about}),
        "tools/list": json.dumps({"tools": [{"name": "quote", "inputSchema": {"type": "object"}}]}),
        "tools/call": RESULT.replace("\n", ""),
    }
    result = results.get(asked["method"])
    rest = f'"result": {result}' if result else '"error": {"code": -32601, "message": "unknown"}'
    return f'{{"jsonrpc": "2.0", "id": {json.dumps(asked["id"])}, {rest}}}'


if __name__ == "__main__":
    for line in sys.stdin:
        if text := answer(line):
            print(text, flush=True)
