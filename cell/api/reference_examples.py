"""The commands on the reference page."""

import json
import re
import shlex
from typing import Any

from cellmesh.cell.client.operations import PERSON_HEADER, TOKEN_PATH, Media

_AUTHORIZATION = '-H "Authorization: Bearer $TOKEN"'
_DOCUMENT = {"cellmesh": 1, "metadata": {"name": "hello"}, "nodes": {"go": {"type": "parallel"}}}
_USUAL: dict[str, dict[str, Any]] = {
    "start": {"workflow": "hello", "input": {}},
    "publish": {"document": _DOCUMENT},
    "explain_document": {"document": _DOCUMENT, "node": "go"},
    "migrate": {"workflow": "hello", "dry_run": True},
    "bulk": {"workflow": "hello", "dry_run": True},
    "erase": {"label": "LABEL", "dry_run": True},
}
"""For the operations that need one field of several, so that the schema requires none of them."""
_FOR_A_PERSON = ("vote", "approvals")


def first_calls(origin: str) -> str:
    """Runs as it stands, given a caller's credentials in the environment."""
    return f"""CELLMESH_URL={shlex.quote(origin)}
TOKEN=$(curl -fsS -u "$CELLMESH_CLIENT_ID:$CELLMESH_CLIENT_SECRET" \\
  -d grant_type=client_credentials "$CELLMESH_URL{TOKEN_PATH}" |
  sed 's/.*"access_token":"\\([^"]*\\)".*/\\1/')
curl -fsS {_AUTHORIZATION} "$CELLMESH_URL/v1/runs?limit=5\""""


def call(method: str, path: str, operation: dict[str, Any], schemas: dict[str, Any]) -> str:
    """With the fields that it requires. Those of the path are shell variables."""
    name = operation["operationId"]
    verb = "" if method == "get" else f"-X {method.upper()} "
    address = re.sub(r"\{(\w+)\}", lambda field: f"${field[1].upper()}", path)
    asked = (each for each in operation["parameters"] if each["in"] == "query" and each["required"])
    query = "&".join(f"{each['name']}={_sample(each['name'], each['schema'], schemas)}" for each in asked)
    lines = [f'curl -sS {verb}"$CELLMESH_URL{address}{"?" * bool(query)}{query}"', _AUTHORIZATION]
    if Media.BYTES.value in operation["responses"].get("200", {}).get("content", ()):
        lines.append("-o FILE")
    if name in _FOR_A_PERSON:
        lines.append(f'-H "{PERSON_HEADER}: asserted $PERSON"')
    for body in operation.get("requestBody", {}).get("content", {}).values():
        fields = body["schema"]["properties"]
        given = {each: _sample(each, fields[each], schemas) for each in body["schema"]["required"]}
        if given := given | _USUAL.get(name, {}):
            lines += ['-H "Content-Type: application/json"', f"-d {shlex.quote(json.dumps(given))}"]
    return " \\\n  ".join(lines)


def _sample(name: str, schema: dict[str, Any], schemas: dict[str, Any]) -> Any:
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("format") == "date-time":
        return "2025-01-31T09:00:00Z"
    samples = {"integer": 1, "number": 1, "boolean": False, "array": [], "string": name.upper()}
    return samples.get(schema.get("type", ""), {})
