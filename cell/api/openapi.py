"""The OpenAPI 3.1 document, from the table of operations."""

from importlib.metadata import version
from types import NoneType
from typing import Any

import msgspec

from cellmesh.cell.api import notices
from cellmesh.cell.api.tokens import FIELDS, Token, TokenError
from cellmesh.cell.client.errors import Problem
from cellmesh.cell.client.operations import (
    EXPIRES_HEADER,
    OPERATIONS,
    PERSON_HEADER,
    TOKEN_PATH,
    Media,
    Operation,
)
from cellmesh.cell.client.remotes import Notice
from cellmesh.cell.client.views import Scope

PROBLEM = "application/problem+json"
_SCHEMAS = "#/components/schemas/"
_PERSON = (
    "Whom the call acts for: `asserted NAME`, percent-encoded, or `presence KEY`. "
    f"The answer's `{EXPIRES_HEADER}` then gives the seconds that the key has left."
)
_HEADERS = {
    "start": {"traceparent": "A W3C trace context for the run, unless the body has one."},
    "follow": {"Last-Event-ID": "In place of `after`."},
}
_SIGNED = {
    "webhook-id": "The sender's name for the post.",
    "webhook-timestamp": "Seconds since 1970, within five minutes of now.",
    "webhook-signature": "As Standard Webhooks defines it, under the secret from the handshake.",
}
_PROBLEMS = {
    "400": "A field is wrong, and `field` names it. A URL or header over 8,190 bytes gets plain text.",
    "401": "The token or signature is missing, or no longer good.",
    "403": "The caller lacks the scope, or the proof of a person is refused.",
    "404": "There is no such thing, or it is another's.",
    "409": "The call contradicts an earlier one, or the state of the run.",
    "413": "The body is too large.",
    "421": "This cell may not serve the run's payloads.",
    "429": "Too many calls, runs or messages. Try again after `Retry-After` seconds.",
    "503": "The store is away. A write may or may not have happened.",
}
_SCOPES = {
    Scope.READ.value: "Read runs and definitions",
    Scope.DRIVE.value: "Start, answer and cancel runs",
    Scope.ADMIN.value: "Publish, resolve incidents, and manage the tenant",
    Scope.AUDIT.value: "Read and export every run of the tenant, and its admin log",
}


def document() -> dict[str, Any]:
    operations = list(OPERATIONS.values())
    answers, schemas = msgspec.json.schema_components(
        [*(each.answer for each in operations), Notice, Problem, Token, TokenError],
        ref_template=_SCHEMAS + "{name}",
    )
    paths: dict[str, dict[str, Any]] = {
        TOKEN_PATH: {"post": _token()},
        "/hooks/{name}": {"post": _hook()},
        notices.PATH: {"post": _notice()},
    }
    for operation, answer in zip(operations, answers, strict=False):
        paths.setdefault(operation.path, {})[operation.method.lower()] = _operation(
            operation, answer, schemas
        )
    refusals = {
        status: {"description": text, "content": _content(PROBLEM, "Problem")}
        for status, text in _PROBLEMS.items()
    }
    refusals["400"] |= {"content": {**_content(PROBLEM, "Problem"), "text/plain": {}}}
    flow = {"clientCredentials": {"tokenUrl": TOKEN_PATH, "scopes": _SCOPES}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "cellmesh",
            "version": version("cellmesh"),
            "description": "Every cell serves this API.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"caller": {"type": "oauth2", "flows": flow}},
            "responses": refusals,
        },
    }


def _operation(operation: Operation, answer: dict[str, Any], schemas: dict[str, Any]) -> dict[str, Any]:
    _, used = msgspec.json.schema_components([operation.request], ref_template=_SCHEMAS + "{name}")
    request = used.pop(operation.request.__name__)
    schemas.update(used)
    fields, required = request["properties"], request["required"]
    outside = operation.in_path if operation.has_body else list(fields)
    parameters = [
        _parameter(name, "path" if name in operation.in_path else "query", name in required, fields.pop(name))
        for name in outside
    ]
    headers = {PERSON_HEADER: _PERSON, **_HEADERS.get(operation.name, {})}
    described: dict[str, Any] = {
        "operationId": operation.name,
        "description": request.pop("description"),
        "tags": [operation.scope.value],
        "security": [
            {"caller": [scope.value]} for scope in (operation.scope, *[Scope.AUDIT] * operation.audited)
        ],
        "parameters": [*parameters, *_headers(headers, required=False)],
        "responses": {**_success(operation, answer), **_problems(*_PROBLEMS)},
    }
    if fields:
        request["required"] = [name for name in required if name in fields]
        content = {Media.JSON.value: {"schema": request}}
        described["requestBody"] = {"required": bool(request["required"]), "content": content}
    return described


def _parameter(name: str, place: str, required: bool, schema: dict[str, Any]) -> dict[str, Any]:
    """A parameter is left out, never null."""
    schema = next((each for each in schema.get("anyOf", ()) if each != {"type": "null"}), schema)
    style = {"style": "deepObject", "explode": True} if schema.get("type") == "object" else {}
    return {"name": name, "in": place, "required": required, "schema": schema, **style}


def _headers(meanings: dict[str, str], *, required: bool) -> list[dict[str, Any]]:
    return [
        _parameter(name, "header", required, {"type": "string", "description": text})
        for name, text in meanings.items()
    ]


def _success(operation: Operation, answer: dict[str, Any]) -> dict[str, Any]:
    if operation.answer is NoneType:
        return {"204": {"description": "Done."}}
    if operation.media is Media.JSON:
        return {"200": {"description": "The answer.", "content": {Media.JSON.value: {"schema": answer}}}}
    text = (
        "The bytes."
        if operation.media is Media.BYTES
        else f"A stream of `{operation.answer.__name__}` as JSON."
    )
    return {"200": {"description": text, "content": {operation.media.value: {}}}}


def _content(media: str, schema: str) -> dict[str, Any]:
    return {media: {"schema": {"$ref": _SCHEMAS + schema}}}


def _problems(*statuses: str) -> dict[str, Any]:
    return {status: {"$ref": f"#/components/responses/{status}"} for status in statuses}


def _token() -> dict[str, Any]:
    fields = {name: {"type": "string"} for name in FIELDS}
    form = {
        "type": "object",
        "required": ["grant_type"],
        "properties": {**fields, "grant_type": {"enum": ["client_credentials"]}},
    }
    refused = {"description": "Refused.", "content": _content(Media.JSON.value, "TokenError")}
    return {
        "operationId": "token",
        "description": "Get a token. The id and secret go in the form, or in Basic authentication.",
        "tags": ["no token"],
        "requestBody": {"required": True, "content": {"application/x-www-form-urlencoded": {"schema": form}}},
        "responses": {
            "200": {"description": "A token for every cell.", "content": _content(Media.JSON.value, "Token")},
            "400": refused,
            "401": refused,
            **_problems("413", "429", "503"),
        },
    }


def _notice() -> dict[str, Any]:
    return {
        "operationId": "notice",
        "description": "Post a notice, at the address that this mesh announced in its handshake with you. "
        "This mesh posts the same to each caller that has announced a `notice_url`.",
        "tags": ["no token"],
        "parameters": [
            _parameter("inlet", "path", True, {"type": "string"}),
            *_headers(_SIGNED, required=True),
        ],
        "requestBody": {"required": True, "content": _content(Media.JSON.value, "Notice")},
        "responses": {"204": {"description": "Taken."}, **_problems("400", "401", "404", "429", "503")},
    }


def _hook() -> dict[str, Any]:
    return {
        "operationId": "hook",
        "description": "Post JSON, signed with the secret of a configured hook, to its inbox or workflow.",
        "tags": ["no token"],
        "parameters": [_parameter("name", "path", True, {"type": "string"})],
        "requestBody": {"required": True, "content": {Media.JSON.value: {"schema": {}}}},
        "responses": {
            "200": {
                "description": "The id of the `run` for this delivery.",
                "content": {Media.JSON.value: {}},
            },
            "204": {"description": "Kept in the inbox."},
            **_problems("400", "401", "404", "409", "413", "429", "503"),
        },
    }
