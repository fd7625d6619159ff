"""What an agent and its model have said to each other, from the journal."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.client.inspection import GetTranscript, Transcript, TranscriptCall, TranscriptMessage
from cellmesh.cell.service.calls import Call, handles
from cellmesh.executors.conversation import as_text
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.replies import Reply
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind, Path, path_text

MAX_MESSAGES = 200
MAX_TEXT = 16 * 1024


class _Turn(Struct):
    """Its payloads have their salts, and are None if they are erased."""

    path: Path
    request: bytes | None
    replied: bool = False
    reply: bytes | None = None


class _Request(Struct):
    messages: list[dict[str, Any]]


@handles
async def transcript(call: Call, request: GetTranscript) -> Transcript:
    """Each turn's request holds all that was said before it, so the last turn is enough."""
    call.may_serve(await call.summary(request.run))
    turn = None
    async for piece in recut(call.storage.pieces(request.run)):
        turn = await asyncio.to_thread(_last_turn, piece, request.node, turn)
    with suppress(msgspec.ValidationError):  # A node of a body may be named as a turn is.
        if turn is not None:
            return await asyncio.to_thread(_transcript, turn)
    raise NotFound(f"no agent at {request.node!r} has asked its model in the run {request.run}", "node")


def _last_turn(piece: Journal, node: str, turn: _Turn | None) -> _Turn | None:
    for body, salted in piece.bodies():
        path = body.path
        if body.kind is Kind.INTENT and len(path) > 1 and path[-1][0] == EffectKind.MODEL:
            if path_text((*path[:-2], (path[-2][0], None))) == node:
                turn = _Turn(path, salted)
        elif turn is not None and path == turn.path and body.kind is Kind.COMPLETED:
            turn.replied, turn.reply = True, salted
    return turn


def _transcript(turn: _Turn) -> Transcript:
    said = msgspec.json.decode(turn.request[SALT_SIZE:], type=_Request).messages if turn.request else []
    if turn.reply:
        with suppress(msgspec.ValidationError):  # The agent has failed for it, and says so.
            said.append(msgspec.json.decode(turn.reply[SALT_SIZE:], type=Reply).echoed())
    return Transcript(
        messages=list(map(_message, said[-MAX_MESSAGES:])),
        earlier=max(len(said) - MAX_MESSAGES, 0),
        awaited=None if turn.replied else path_text(turn.path),
        redacted=turn.request is None or (turn.replied and turn.reply is None),
    )


def _message(message: dict[str, Any]) -> TranscriptMessage:
    """Earlier messages are a document's own, and may have any shape."""
    calls = message.get("tool_calls")
    return TranscriptMessage(
        message["role"],
        _cut(message.get("content") or ""),
        list(map(_call, calls)) if isinstance(calls, list) else [],
    )


def _call(call: object) -> TranscriptCall:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return TranscriptCall(_cut(name), _cut(arguments))
        case _:
            return TranscriptCall("", _cut(call))


def _cut(value: object) -> str:
    text = as_text(value)
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}… ({len(text) - MAX_TEXT:,} more characters)"
