"""A route for each operation. These only authenticate, limit and translate: the service does the rest."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import cached_property, partial
from http import HTTPStatus
from types import NoneType
from typing import Any, TypeAlias

import msgspec
from aiohttp import web

from cellmesh.cell.api import hooks, mcp, notices, openapi, people, reference, tokens
from cellmesh.cell.api.limits import Limiter, read_body
from cellmesh.cell.api.mcp_tools import WorkflowTools
from cellmesh.cell.api.sessions import SESSION, Sessions
from cellmesh.cell.api.settings import ApiSettings
from cellmesh.cell.client import operations as ops
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import (
    PROBLEM_TYPE,
    ClientError,
    Invalid,
    Overloaded,
    Problem,
    Unauthenticated,
)
from cellmesh.cell.client.operations import Media, Operation
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.remotes import NOTICE_PATH
from cellmesh.cell.client.views import Caller, Event, Run
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.service.calls import authorize
from cellmesh.cell.service.identity import proofs
from cellmesh.cell.service.service import Service
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.misfits import Misfit
from cellmesh.dsl.values import Json, NotJson, checked_double, decode, double
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import StoreError, Unavailable
from cellmesh.placement.ladder import Candidate

HEARTBEAT_SECONDS = 15.0
_PROOF: web.RequestKey[Proof | None] = web.RequestKey("proof")
_ATTRIBUTE = re.compile(r"attributes\[(.*)\]\Z")
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_UNBUFFERED = {"X-Accel-Buffering": "no"}
"""Without it nginx holds a stream back until its buffer is full."""

log = logging.getLogger("cellmesh")
Handler: TypeAlias = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Api:
    def __init__(self, storage: Storage, cell: Cell, settings: ApiSettings) -> None:
        self._cell, self._settings = cell, settings
        certified = cell.identity.certificate
        serving = Candidate(cell.identity.name, topology=certified.topology, clearance=certified.clearance)
        self._service = Service(storage, cell, serving)
        secrets = cell.secrets
        self._storage, self._sessions = storage, Sessions(storage, settings.sign_in)
        self._hooks = {name: hooks.Receiver(name, hook, secrets) for name, hook in settings.hooks.items()}
        self._calls = Limiter(settings.rate, "calls")
        self._refusals = Limiter(settings.refusal_rate, "refused calls from this address")
        self._waits: Counter[str] = Counter()
        self._lingering: dict[int, web.Request] = {}

    def mount(self, app: web.Application) -> None:
        route = app.router.add_route
        for operation in ops.OPERATIONS.values():
            route(operation.method, operation.path, partial(self._guarded, partial(self._operate, operation)))
        route("POST", ops.TOKEN_PATH, partial(self._guarded, self._token))
        route("POST", "/hooks/{name}", partial(self._guarded, self._hook))
        inlets = notices.Inlets(self._storage, self._cell.sweep, self._cell.config.remotes)
        route("POST", notices.PATH, partial(self._guarded, inlets.receive))
        route("POST", mcp.PATH, partial(self._guarded, self._mcp))
        route("GET", mcp.RESOURCE_PATH, partial(self._metadata, mcp.resource_metadata))
        route("GET", mcp.ISSUER_PATH, partial(self._metadata, mcp.issuer_metadata))
        route("GET", "/openapi.json", self._openapi)
        route("GET", "/reference", self._reference)
        people.mount(app, self._storage, self._sessions, self._settings.sign_in, self._cell.secrets)
        app.on_response_prepare.append(_say_time_left)
        app.middlewares.append(_unrouted)
        app.on_shutdown.append(self._hang_up)

    async def _guarded(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        try:
            try:
                return await handler(request)
            except Unauthenticated:
                self._refusals.take(request.remote or "")
                raise
        except ClientError as error:
            response = problem(error.status, error.code, str(error), error.field, error.misfits)
            if challenge := tokens.challenge(error):
                if request.path == mcp.PATH:
                    challenge += f', resource_metadata="{self._sessions.origin(request)}{mcp.RESOURCE_PATH}"'
                response.headers["WWW-Authenticate"] = challenge
            return response
        except Unavailable as error:
            log.warning("a call failed: %s", error)
            return problem(
                503, "unavailable", "the mesh's store is away or full: try again, with the same key"
            )
        except StoreError as error:
            log.error("a call failed: %s", error)
            return problem(500, "store", "the mesh's store failed: the cell's log says why")

    async def _operate(self, operation: Operation, request: web.Request) -> web.StreamResponse:
        caller = await self._caller(operation, request)
        self._calls.take(caller.client_id)
        self._require_room(operation)
        proof = _proof(request)
        asked = await self._asked(operation, request)
        with self._counted(operation, caller, request):
            answer = await self._service.perform(asked, caller.tenant, caller, proof)
            if operation.streams:
                return await self._stream(operation, answer, request)
        if operation.lingers:
            await self._recheck(operation, request)
        if operation.answer is NoneType:
            return web.Response(status=204)
        body = answer if operation.media is Media.BYTES else msgspec.json.encode(answer)
        return web.Response(body=body, content_type=operation.media.value, headers=_PRIVATE)

    def _require_room(self, operation: Operation) -> None:
        session, most = self._cell.session, self._settings.max_runs
        if (
            operation.request is q.Start
            and session is not None
            and len(session.coordinator.owned_runs) >= most
        ):
            raise Overloaded(f"this cell drives {most:,} runs: try later, or another cell")

    async def _caller(self, operation: Operation, request: web.Request) -> Caller:
        caller: Caller
        if "Authorization" not in request.headers and self._sessions.cookie(request, SESSION):
            caller = await self._sessions.caller(request)
        else:
            caller = await tokens.bearer(self._storage, request)
        authorize(caller, operation)
        return caller

    async def _recheck(self, operation: Operation, request: web.Request) -> None:
        """A call that lingers tells nothing more once its caller, session or proof has ended."""
        caller = await self._caller(operation, request)
        await proofs.prove(self._storage, caller.tenant, caller, request[_PROOF])

    async def _asked(self, operation: Operation, request: web.Request) -> ops.Request[Any]:
        if operation.has_body:
            if stray := next(iter(request.query), None):
                raise Invalid(
                    "this operation takes its fields in the body, not in the query", ascii(stray)[1:-1]
                )
            given = _json(await read_body(request, self._settings.max_body_bytes) or b"{}", checked_double)
            if not isinstance(given, dict):
                raise Invalid("the body must be a JSON object", "body")
            if operation.request is q.Start and q.TRACEPARENT.match(
                trace := request.headers.get("traceparent", "")
            ):
                given.setdefault("traceparent", trace)
        else:
            given = dict(request.query)
            if len(given) < len(request.query):
                twice = ascii(Counter(list(request.query)).most_common(1)[0][0])[1:-1]
                raise Invalid(f"{twice} is given twice", twice)
            if attributes := {
                name[1]: given.pop(name[0]) for name in map(_ATTRIBUTE.match, request.query) if name
            }:
                given.setdefault("attributes", attributes)
            if operation.request is q.Follow and "Last-Event-ID" in request.headers:
                given["after"] = request.headers["Last-Event-ID"]
        return ops.parse(operation.request, {**given, **request.match_info}, from_text=not operation.has_body)

    @contextmanager
    def _counted(self, operation: Operation, caller: Caller, request: web.Request) -> Iterator[None]:
        if not operation.lingers:
            yield
            return
        if self._waits[caller.client_id] >= self._settings.max_waits:
            raise Overloaded(f"this caller holds {self._settings.max_waits:,} waits open: close some first")
        self._waits[caller.client_id] += 1
        self._lingering[id(request)] = request
        try:
            yield
        finally:
            self._waits[caller.client_id] -= 1
            del self._lingering[id(request)]

    async def _stream(
        self, operation: Operation, values: AsyncGenerator[Any, None], request: web.Request
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={**_PRIVATE, **_UNBUFFERED, "Content-Type": operation.media.value}
        )
        async with aclosing(values):
            try:
                await response.prepare(request)
                if operation.media is Media.EVENTS:
                    await self._events(operation, values, request, response)
                else:
                    async for value in values:
                        is_raw = operation.media is Media.BYTES
                        await response.write(value if is_raw else msgspec.json.encode(value) + b"\n")
            except ConnectionError:
                _cut(request)
            except (ClientError, StoreError, Malformed) as error:
                log.info("an answer of %s was broken off: %s", operation.name, error)
                _cut(request)
        return response

    async def _events(
        self,
        operation: Operation,
        events: AsyncGenerator[Event, None],
        request: web.Request,
        response: web.StreamResponse,
    ) -> None:
        while True:
            coming = asyncio.ensure_future(anext(events, None))
            try:
                while not coming.done():
                    await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS)
                    await self._recheck(operation, request)
                    if not coming.done():
                        await response.write(b":\n\n")
            finally:
                if coming.cancel():
                    await asyncio.wait([coming])
            if (event := coming.result()) is None:
                return
            if event.entry is None:
                head = b"event: ended" if event.piece is None else b"event: piece"
            else:
                head = b"event: entry\nid: %d" % event.entry.seq
            await response.write(head + b"\ndata: " + msgspec.json.encode(event) + b"\n\n")

    async def _token(self, request: web.Request) -> web.Response:
        body = await read_body(request, tokens.MAX_FORM_BYTES)
        answer: tokens.Token | tokens.TokenError
        try:
            status, answer = (
                200,
                await tokens.issue(self._storage, request, body, self._settings.token_seconds),
            )
        except tokens.Refused as refusal:
            self._refusals.take(request.remote or "")
            status, answer = refusal.status, refusal.body
        headers = {**_PRIVATE, "Pragma": "no-cache"}
        if status == 401:
            headers["WWW-Authenticate"] = f"Basic {tokens.REALM}"
        return web.Response(
            status=status, body=msgspec.json.encode(answer), content_type=Media.JSON.value, headers=headers
        )

    async def _hook(self, request: web.Request) -> web.Response:
        if (receiver := self._hooks.get(request.match_info["name"])) is None:
            raise hooks.unsigned()
        body = await read_body(request, self._settings.max_body_bytes)
        name = receiver.message_id(request.headers, body)
        self._calls.take(f"/hooks/{receiver.name}")
        asked: ops.Request[Any] = receiver.request(name, _json(body, double))
        self._require_room(asked.operation)
        answer: object = await self._service.perform(asked, receiver.hook.tenant, None, None)
        return web.json_response({"run": answer.id}) if isinstance(answer, Run) else web.Response(status=204)

    async def _mcp(self, request: web.Request) -> web.Response:
        async def perform(asked: ops.Request[ops.A]) -> ops.A:
            self._require_room(asked.operation)
            with self._counted(asked.operation, caller, request):
                answer = await self._service.perform(asked, caller.tenant, caller, proof)
            if asked.operation.lingers:
                await self._recheck(asked.operation, request)
            return answer

        self._sessions.check_origin(request)
        caller = await tokens.bearer(self._storage, request)
        self._calls.take(caller.client_id)
        proof = _proof(request)
        body = await read_body(request, self._settings.max_body_bytes)
        definitions = self._service.definitions(caller.tenant)
        tools = WorkflowTools(caller, perform, definitions, self._settings.mcp_wait_seconds)
        status, message = await mcp.answer(body, request.headers, tools)
        if message is None:
            return web.Response(status=status)
        data = msgspec.json.encode(message)
        return web.Response(status=status, body=data, content_type=Media.JSON.value, headers=_PRIVATE)

    async def _metadata(self, document: Callable[[str], Json], request: web.Request) -> web.Response:
        headers = {**_PRIVATE, "Content-Security-Policy": "default-src 'none'"}
        return web.json_response(document(self._sessions.origin(request)), headers=headers)

    @cached_property
    def _document(self) -> dict[str, Any]:
        return openapi.document()

    async def _openapi(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self._document), content_type=Media.JSON.value)

    async def _reference(self, request: web.Request) -> web.Response:
        policy = {"Content-Security-Policy": "default-src 'none'; img-src 'self'; style-src 'unsafe-inline'"}
        page = reference.page(self._document, self._sessions.origin(request))
        return web.Response(
            body=page.encode(errors="replace"), charset="utf-8", content_type="text/html", headers=policy
        )

    async def _hang_up(self, app: web.Application) -> None:
        for request in list(self._lingering.values()):
            _cut(request)


def problem(
    status: int, code: str, detail: str, field: str | None = None, misfits: tuple[Misfit, ...] = ()
) -> web.Response:
    headers = dict(_PRIVATE)
    if status in (429, 503):
        headers["Retry-After"] = "1"
    detail, field = (text.encode(errors="replace").decode() for text in (detail, field or ""))
    body = Problem(PROBLEM_TYPE + code, HTTPStatus(status).phrase, status, detail, field or None, misfits)
    return web.Response(
        status=status, body=msgspec.json.encode(body), content_type=openapi.PROBLEM, headers=headers
    )


@web.middleware
async def _unrouted(request: web.Request, handler: Handler) -> web.StreamResponse:
    error = request.match_info.http_exception
    if error is None or not request.path.startswith(("/v1/", "/oauth/", "/hooks/", NOTICE_PATH)):
        return await handler(request)
    response = problem(error.status, "no_such_operation", "there is no such operation: see /reference")
    if "Allow" in error.headers:
        response.headers["Allow"] = error.headers["Allow"]
    return response


def _proof(request: web.Request) -> Proof | None:
    header = request.headers.get(ops.PERSON_HEADER)
    proof = request[_PROOF] = None if header is None else Proof.from_header(header)
    return proof


async def _say_time_left(request: web.Request, response: web.StreamResponse) -> None:
    if (proof := request.get(_PROOF)) is not None and proof.expires_in is not None:
        response.headers[ops.EXPIRES_HEADER] = str(proof.expires_in)


def _cut(request: web.Request) -> None:
    """So that no client takes half of a stream for all of it."""
    if request.transport is not None:
        request.transport.close()


_ESCAPE = re.compile(rb"(?i)\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2})|.)")
"""Its group is a surrogate that lacks its other half."""


def _json(body: bytes, number: Callable[[str], float]) -> Json:
    try:
        return decode(body.removeprefix(b"\xef\xbb\xbf"), number)
    except NotJson as error:
        if lone := next((each[1] for each in _ESCAPE.finditer(body) if each[1]), None):
            raise Invalid(
                f"the body has \\{lone.decode()}, half of a surrogate pair: send the whole character", "body"
            ) from None
        raise Invalid(f"the body is {error}", "body") from None
