"""The OpenAPI document as one page, which needs no script and fetches nothing."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: auto; padding: 1rem }
nav { columns: 11rem } nav a { display: block }
section { border-top: 1px solid #8886; margin-top: 1.5rem; overflow-x: auto }
th, td { text-align: left; vertical-align: top; padding: .15rem 1.5rem .15rem 0 }
"""
_BOUNDS = {
    "minimum": "from",
    "maximum": "up to",
    "maxLength": "longest",
    "pattern": "like",
    "default": "default",
}


def page(document: dict[str, Any]) -> str:
    operations = [
        (method, path, each) for path, item in document["paths"].items() for method, each in item.items()
    ]
    components = document["components"]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"><title>cellmesh HTTP API</title>',
        f"<style>{_STYLE}</style><main><h1>cellmesh HTTP API</h1>",
        '<p>Every cell serves these operations, and <a href="openapi.json">openapi.json</a>.</p>',
        "<nav>",
        *(_link(each["operationId"]) for _, _, each in operations),
        "</nav><h2>Operations</h2>",
        *(part for operation in operations for part in _operation(*operation)),
        f"<h2>Errors</h2><p>The body is a {_link('Problem')}.</p>",
        _table(
            ("Status", "Meaning"), ((code, _prose(each)) for code, each in components["responses"].items())
        ),
        "<h2>Types</h2>",
    ]
    for name, schema in sorted(components["schemas"].items()):
        body = _fields(_properties(schema, "")) if "properties" in schema else f"<p>{_type(schema)}</p>"
        parts.append(
            f'<section id="{escape(name)}"><h3>{escape(name)}</h3><p>{_prose(schema)}</p>{body}</section>'
        )
    return "\n".join([*parts, "</main></html>"])


def _operation(method: str, path: str, operation: dict[str, Any]) -> Iterator[str]:
    yield f'<section id="{escape(operation["operationId"])}">'
    yield f"<h3><code>{method.upper()} {escape(path)}</code></h3>"
    yield f"<p>{_prose(operation)} Scope: {escape(operation['tags'][0])}.</p>"
    fields = [
        (each["name"], each["in"], each["required"], each["schema"])
        for each in operation.get("parameters", ())
    ]
    for body in operation.get("requestBody", {}).get("content", {}).values():
        schema = body["schema"]
        fields += [("(all of it)", "body", True, schema)] if "$ref" in schema else _properties(schema, "body")
    yield _fields(fields)
    status, success = next(iter(operation["responses"].items()))
    types = (
        _type(each["schema"]) if each else escape(media) for media, each in success.get("content", {}).items()
    )
    yield f"<p>{status}: {_prose(success)} {' '.join(types)}</p></section>"


def _properties(schema: dict[str, Any], place: str) -> list[tuple[str, str, bool, dict[str, Any]]]:
    required = schema.get("required", ())
    return [(name, place, name in required, each) for name, each in schema.get("properties", {}).items()]


def _fields(fields: list[tuple[str, str, bool, dict[str, Any]]]) -> str:
    rows = (
        (f"<code>{escape(name)}</code>", f"{place} {'(required)' * required}", _type(schema), _prose(schema))
        for name, place, required, schema in fields
    )
    return _table(("Field", "Given", "Type", "Meaning"), rows)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{cell}</th>' for cell in header)}</tr>{body}</table>"


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return _link(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(f"<code>{escape(value)}</code>" for value in schema["enum"])
    if isinstance(schema.get("items"), dict):
        return f"list of {_type(schema['items'])}"
    bounds = [f"{words} {schema[key]}" for key, words in _BOUNDS.items() if schema.get(key)]
    return escape(", ".join([schema.get("format") or schema.get("type", "any JSON"), *bounds]))


def _link(name: str) -> str:
    return f'<a href="#{escape(name)}">{escape(name)}</a>'


def _prose(described: dict[str, Any]) -> str:
    text = " ".join(each.get("description", "") for each in [described, *described.get("anyOf", ())])
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text.strip()))
