"""Reading a chat completion, which comes whole or as a stream of server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct

from cellmesh.dsl.values import Json, double
from cellmesh.executors.effects.http import MAX_ANSWER_BYTES, excerpt, read, too_large
from cellmesh.executors.ports import Rejected, Transient
from cellmesh.executors.replies import BYTES_PER_TOKEN, Call
from cellmesh.executors.usage import Count

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_CALLING = ("tool_calls", "tool_call", "tool_use", "function_call")
_FINISHED = ("", "stop", "stop_sequence", "eos", "eos_token", "end", "end_turn", "complete", *_CALLING)
"""Endpoints have their own words for why a reply ended. Any but these may mean that it is not whole."""
_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
_FILTERED = ("content_filter", "refusal", "safety", "sensitive", "recitation", "guardrail_intervened")
_GROWING = ("text", "summary")
"""The fields of one of `reasoning_details` that come in pieces."""


class CutOff(Rejected):
    """The reply reached a limit on its tokens."""


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Json] | None = None
    """Some servers give the object, and not its text."""


class _ToolCall(Struct):
    function: _Function | None = None
    id: str | None = None
    index: int | None = None
    extra_content: dict[str, Json] | None = None


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str | None = None


class _Message(Struct):
    content: str | list[_Part] | None = None
    """Some endpoints give a list, in which a model's reasoning is a part of its own."""
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: Json = None
    reasoning_details: Json = None
    extra_content: Json = None
    """These three are of DeepSeek, OpenRouter and Gemini, which want them back. Others refuse them."""


class _InputDetails(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _InputDetails | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Whole(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class _Change(Struct):
    index: int | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Change] | None = None
    usage: _Usage | None = None
    error: Json = None
    object: str | None = None


class _GrowingCall(Struct):
    id: str | None = None
    name: str = ""
    arguments: list[str] = []
    extra_content: dict[str, Json] | None = None
    echo: bool = False
    """It began with the name of the call before it, at the same place, and is no call without arguments."""

    def is_whole(self) -> bool:
        if not self.arguments or not self.arguments[-1].rstrip().endswith(("}", "]")):
            return False
        try:
            msgspec.json.decode("".join(self.arguments), type=msgspec.Raw)
        except (ValueError, RecursionError):
            return False
        return True


_read_whole = msgspec.json.Decoder(_Whole, float_hook=double).decode
_read_chunk = msgspec.json.Decoder(_Chunk, float_hook=double).decode


def is_stream(response: "ClientResponse") -> bool:
    return response.content_type == "text/event-stream"


class Completion:
    """The answer to one request, as far as it has come."""

    def __init__(self, what: str, secrets: Mapping[str, str], heard: Callable[[str], None]) -> None:
        """`heard` is called for each event of a stream, with the text that it added, if any."""
        self._what, self._secrets, self._heard = what, secrets, heard
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._thoughts: list[str] | None = None
        self._details: list[list[Json]] | None = None
        """Each with its pieces."""
        self._other: dict[str, Json] = {}
        self._calls: list[_GrowingCall] = []
        self._call_at: dict[int | None, _GrowingCall] = {}
        self._finish = ""
        self._usage: _Usage | None = None
        self._written = self._kept = 0
        """Bytes that the model wrote, and others that are kept with them."""
        self.begun = False
        self.pieces = 0
        """The events that have added to the reply."""

    async def read(self, response: "ClientResponse", stall_seconds: float) -> None:
        """An endpoint may answer whole although it was asked for a stream."""
        if not is_stream(response):
            self._take_whole(await read(response))
            return
        try:
            async with asyncio.timeout(None) as stall:
                await self._take_stream(response, stall, stall_seconds)
        except TimeoutError:
            if not stall.expired():
                raise
            raise Transient(
                f"{self._what} stalled midway: nothing came within its `stall_seconds` ({stall_seconds:g})"
            ) from None

    def tokens(self, estimated_input: int) -> tuple[int, int, int, bool]:
        """Of input, output and cached input, and whether they are estimates."""
        usage = self._usage or _Usage()
        read = usage.prompt_tokens or estimated_input
        # Some endpoints count a model's reasoning in the total alone.
        written = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - read)
        cached = min((usage.prompt_tokens_details or _InputDetails()).cached_tokens or 0, read)
        return read, written or self.estimated_output, cached, not (usage.prompt_tokens and written)

    @property
    def estimated_output(self) -> int:
        return self._written // BYTES_PER_TOKEN + 1

    def result(self) -> tuple[str, list[Call], dict[str, Json]]:
        """Its text, its calls and what goes back with them. Raises unless it is a whole answer."""
        what, finish, text, refusal = self._what, self._finish, "".join(self._text), "".join(self._refusal)
        if finish in _CUT_OFF:
            raise CutOff(f"{what} was cut off at its token limit: raise `max_tokens`, or ask for less")
        if refusal or finish in _FILTERED:
            raise Rejected(f"{what} declined to answer: {refusal or 'its content filter stopped it'}")
        if finish not in _FINISHED:
            raise Transient(f"{what} stopped midway with the reason {finish!r}")
        if not all(call.name for call in self._calls):
            raise Transient(f"{what} gave a tool call with no name")
        calls = [
            Call(call.id or f"call_{index}", call.name, "".join(call.arguments), call.extra_content)
            for index, call in enumerate(self._calls)
            if call.arguments or not call.echo
        ]
        if not calls and (not text.strip() or finish in _CALLING):
            raise Transient(f"{what} gave neither an answer nor a tool call")
        back = dict(self._other)
        if self._thoughts is not None:
            back["reasoning_content"] = "".join(self._thoughts)
        if self._details is not None:
            back["reasoning_details"] = list(map(_joined, self._details))
        return text, calls, back

    def _take_whole(self, body: bytes) -> None:
        if len(body) > MAX_ANSWER_BYTES:
            raise too_large(self._what, Rejected)
        try:
            whole = _read_whole(body)
        except (ValueError, RecursionError) as error:
            raise self._malformed(f"did not answer with a chat completion ({error})", body) from None
        self.begun, self._usage = True, whole.usage
        self._end(whole.choices[0].finish_reason)
        self._add(whole.choices[0].message, whole=True)

    async def _take_stream(self, response: "ClientResponse", stall: asyncio.Timeout, seconds: float) -> None:
        loop, unfinished = asyncio.get_running_loop(), False
        async for data in self._events(response):
            if data.strip() == b"[DONE]":
                unfinished = False
                break
            before = self._written
            finished = self._take_chunk(data)
            self.pieces += self._written > before
            unfinished = not finished and (unfinished or self._written > before)
            if self._written:  # Until then the model may be reading, or reasoning in silence.
                stall.reschedule(loop.time() + seconds)
        if unfinished or not self._finish:
            raise Transient(f"{self._what} broke off: its stream ended before the reply did")

    async def _events(self, response: "ClientResponse") -> AsyncIterator[bytes]:
        """The data of each. A line that is no field of an event may have held part of the reply."""
        from aiohttp.http_exceptions import LineTooLong

        data, failed, first = bytearray(), False, True
        while True:
            try:
                raw = await response.content.readline(max_line_length=MAX_ANSWER_BYTES)
            except LineTooLong:
                raise too_large(self._what, Rejected) from None
            line = (raw.removeprefix(b"\xef\xbb\xbf") if first else raw).rstrip(b"\r\n")
            (field, _, value), first = line.partition(b":"), False
            if field in (b"data", b"error"):
                data += value + b"\n"
            elif field not in (b"", b"event", b"id", b"retry"):
                raise self._malformed("sent a line that is no part of a stream", line)
            failed = failed or field == b"error" or (field == b"event" and value.strip() == b"error")
            if len(data) > MAX_ANSWER_BYTES:
                raise too_large(self._what, Rejected)
            if not line:
                if failed:
                    raise self._malformed("failed midway", data)
                if data.strip():
                    yield bytes(data)
                data.clear()
            if not raw:
                return

    def _take_chunk(self, data: bytes) -> bool:
        """Whether it says why the reply has ended."""
        try:
            chunk = _read_chunk(data)
        except (ValueError, RecursionError) as error:
            raise self._malformed(f"sent a malformed event ({error})", data) from None
        if chunk.error or chunk.object == "error":
            raise self._malformed("failed midway", data)
        self.begun, self._usage, finished, text = True, chunk.usage or self._usage, False, ""
        for change in chunk.choices or ():
            if not change.index:
                text += self._add(change.delta or _Message())
                finished = self._end(change.finish_reason) or finished
        if self._written + self._kept > MAX_ANSWER_BYTES:
            raise too_large(self._what, Rejected)
        self._heard(text)
        return finished

    def _end(self, reason: str | None) -> bool:
        """Whether one is given. A later reason never hides a bad one."""
        if not reason or reason == "null":
            return False
        if self._finish in _FINISHED:
            self._finish = reason.lower()
        return True

    def _add(self, message: _Message, whole: bool = False) -> str:
        """Gives the text that it adds."""
        text = message.content or ""
        if isinstance(text, list):
            self._grow(self._refusal, "".join(part.refusal or "" for part in text))
            text = "".join(part.text for part in text if part.type == "text")
        self._grow(self._text, text)
        self._grow(self._refusal, message.refusal)
        for call in message.tool_calls or ():
            self._add_call(call, whole)
        if isinstance(message.reasoning_content, str):
            self._thoughts = self._thoughts or []
            self._grow(self._thoughts, message.reasoning_content)
        elif message.reasoning_content is not None:
            self._other["reasoning_content"] = message.reasoning_content
        if isinstance(message.reasoning_details, list) and not whole:
            self._add_details(message.reasoning_details)
        elif message.reasoning_details is not None:
            self._other["reasoning_details"] = message.reasoning_details
        if message.extra_content is not None:
            self._other["extra_content"] = message.extra_content
        return text

    def _add_call(self, part: _ToolCall, whole: bool) -> None:
        """Some endpoints give no `index`, or the same one for all. A name under a new id begins a call.

        Others repeat the name in every piece of one call, each time under a new id or with none.
        So the same name begins a call only after whole arguments.
        """
        function, call = part.function or _Function(), self._call_at.get(part.index)
        another = echo = False
        if call and call.name and function.name and not whole:
            new_id = part.id != call.id if part.id else part.index is None
            echo = function.name == call.name
            another = new_id and call.is_whole() if echo else new_id or bool(call.arguments)
        if call is None or whole or another:
            call = self._call_at[part.index] = _GrowingCall(echo=echo)
            self._calls.append(call)
        if function.name and function.name != call.name:
            call.name += function.name
        call.id, call.extra_content = call.id or part.id, part.extra_content or call.extra_content
        self._kept += len(msgspec.json.encode([part.id, function.name, part.extra_content]))
        given = function.arguments
        self._grow(call.arguments, msgspec.json.encode(given).decode() if isinstance(given, dict) else given)

    def _add_details(self, parts: list[Json]) -> None:
        details = self._details = self._details or []
        for part in parts:
            self._kept += len(msgspec.json.encode(part))
            if details and _kind(part) is not None and _kind(part) == _kind(details[-1][0]):
                details[-1].append(part)
            else:
                details.append([part])

    def _grow(self, pieces: list[str], piece: str | None) -> None:
        if piece:
            pieces.append(piece)
            self._written += len(piece.encode())

    def _malformed(self, how: str, data: bytes | bytearray) -> Transient:
        return Transient(f"{self._what} {how}: {excerpt(data.decode(errors='replace'), self._secrets)}")


def _kind(detail: Json) -> Json:
    """What the pieces of one of `reasoning_details` share. None for one that comes whole."""
    grows = isinstance(detail, dict) and detail.get("type") in ("reasoning.text", "reasoning.summary")
    return [detail["type"], detail.get("index")] if grows else None


def _joined(pieces: list[Json]) -> Json:
    if len(pieces) == 1:
        return pieces[0]
    whole = pieces[0] | {key: value for piece in pieces for key, value in piece.items() if value}
    for key in _GROWING:
        if texts := [piece[key] for piece in pieces if isinstance(piece.get(key), str)]:
            whole[key] = "".join(texts)
    return whole
