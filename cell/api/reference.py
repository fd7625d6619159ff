"""The OpenAPI document as one page, which needs no script and fetches nothing."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from typing import Any, NamedTuple

from cellmesh.cell.api import reference_examples as examples
from cellmesh.cell.client.operations import PERSON_HEADER

_STYLE = files(__package__).joinpath("reference.css").read_text(encoding="utf-8")
_BOUNDS = {
    "minimum": "from",
    "maximum": "up to",
    "maxLength": "longest",
    "pattern": "like",
    "default": "default",
}
_RESOURCES = {
    "Tokens": r"/oauth/.*",
    "Approvals": r"/v1/(approvals|runs/.*/(approval|ballot|votes))",
    "Steps and messages": r"/v1/(steps/.*|messages|(runs/.*/)?signals)|/hooks/.*",
    "Incidents": r"/v1/(incidents|unplaced|runs/.*/resolve)",
    "Runs": r"/v1/(runs(?!.*/(standing|placement)$).*|bulk|erasures)",
    "Workflows": r"/v1/(workflows.*|contracts)",
    "Schedules": r"/v1/schedules.*",
    "People": r"/v1/(people.*|me|presence/.*)",
    "Cells": r"/v1/(cells.*|.*placement)",
    "Remotes": r"/v1/(remotes.*|handshake|withdrawals|.*/standing)|/notices/.*",
}
"""The first that matches a path has it. Any other path goes under its own first word."""


class _Field(NamedTuple):
    name: str
    place: str
    required: bool
    schema: dict[str, Any]


def page(document: dict[str, Any], origin: str) -> str:
    components = document["components"]
    resources: dict[str, list[tuple[str, str, dict[str, Any]]]] = {name: [] for name in _RESOURCES}
    for path, item in sorted(document["paths"].items()):
        resources.setdefault(_resource(path), []).extend((method, path, item[method]) for method in item)
    [person] = document["paths"]["/v1/me"]["get"]["parameters"]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="/console/icon.svg">',
        f"<title>cellmesh HTTP API</title><style>{_STYLE}</style><main><h1>cellmesh HTTP API</h1>",
        '<p>Every cell serves these operations, <a href="openapi.json">openapi.json</a>, '
        'and <a href="/">the console</a>.</p>',
        "<h2>A first call</h2><p>An admin adds a caller with <code>cellmesh admin callers add NAME</code>. "
        "Set the two variables that it prints, and then:</p>",
        f'<pre id="first-call">{escape(examples.first_calls(origin))}</pre>',
        "<p>The other examples use <code>CELLMESH_URL</code> and <code>TOKEN</code> too. "
        "Their other words in capitals stand for your own values.</p>",
        f"<p>Any call with a token may have the header <code>{PERSON_HEADER}</code>. "
        f"{_prose(person['schema'])}</p><nav>",
    ]
    for name, found in resources.items():
        links = "".join(_link(each["operationId"]) for *_, each in found)
        parts.append(f"<div><strong>{_link(name, _anchor(name))}</strong>{links}</div>")
    parts.append(f"<div><strong>{_link('Errors')}{_link('Types')}</strong></div></nav>")
    for name, found in resources.items():
        parts.append(f'<h2 id="{_anchor(name)}">{escape(name)}</h2>')
        parts += (part for each in found for part in _operation(*each, components["schemas"]))
    parts.append(f'<h2 id="Errors">Errors</h2><p>The body is a {_link("Problem")}.</p>')
    parts.append(_table((code, _prose(each)) for code, each in components["responses"].items()))
    parts.append('<h2 id="Types">Types</h2>')
    for name, schema in sorted(components["schemas"].items()):
        body = _fields(_properties(schema, "")) if "properties" in schema else f"<p>{_type(schema)}</p>"
        parts.append(
            f'<section id="{escape(name)}"><h3>{escape(name)}</h3><p>{_prose(schema)}</p>{body}</section>'
        )
    return "\n".join([*parts, "</main></html>"])


def _resource(path: str) -> str:
    named = (name for name, pattern in _RESOURCES.items() if re.fullmatch(pattern, path))
    return next(named, path.removeprefix("/v1").split("/")[1].replace("-", " ").capitalize())


def _operation(method: str, path: str, operation: dict[str, Any], schemas: dict[str, Any]) -> Iterator[str]:
    yield f'<section id="{escape(operation["operationId"])}">'
    yield f"<h3><code>{method.upper()} {escape(path)}</code></h3>"
    scopes = [scope for each in operation.get("security", ()) for scope in each["caller"]]
    needs = f"Scope: <code>{escape(' '.join(scopes))}</code>." if scopes else "It takes no token."
    yield f"<p>{_prose(operation)} {needs}</p>"
    fields = [
        _Field(each["name"], each["in"], each["required"], each["schema"])
        for each in operation.get("parameters", ())
        if each["name"] != PERSON_HEADER
    ]
    for body in operation.get("requestBody", {}).get("content", {}).values():
        schema = body["schema"]
        fields += [_Field("(all of it)", "body", True, schema)] if "$ref" in schema else []
        fields += _properties(schema, "body")
    yield _fields(sorted(fields, key=lambda each: (not each.required, each.place == "header")))
    status, success = next(iter(operation["responses"].items()))
    types = (
        _type(each["schema"]) if each else escape(media) for media, each in success.get("content", {}).items()
    )
    yield f"<p>{status}: {_prose(success)} {' '.join(types)}</p>"
    if scopes:
        yield f"<pre>{escape(examples.call(method, path, operation, schemas))}</pre>"
    yield "</section>"


def _properties(schema: dict[str, Any], place: str) -> list[_Field]:
    required = schema.get("required", ())
    return [
        _Field(name, place, name in required, each) for name, each in schema.get("properties", {}).items()
    ]


def _fields(fields: list[_Field]) -> str:
    return _table(
        (
            f"<code>{escape(name)}</code>{' <strong>required</strong>' * required}",
            f"<small>{f'{place}: ' * bool(place)}{_type(schema)}</small>",
            _prose(schema),
        )
        for name, place, required, schema in fields
    )


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    row = '<tr><th scope="row">{}</th>{}</tr>'
    body = "".join(row.format(head, "".join(f"<td>{cell}</td>" for cell in rest)) for head, *rest in rows)
    return f"<table>{body}</table>"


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


def _link(name: str, anchor: str | None = None) -> str:
    return f'<a href="#{escape(anchor or name)}">{escape(name)}</a>'


def _anchor(resource: str) -> str:
    """A resource may have the name of a type or of an operation."""
    return f"resource-{resource.lower().replace(' ', '-')}"


def _prose(described: dict[str, Any]) -> str:
    text = " ".join(each.get("description", "") for each in [described, *described.get("anyOf", ())])
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text.strip()))
