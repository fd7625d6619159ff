"""How an operation is declared. Its route, scope, OpenAPI entry and client methods all follow from that.

Adding one takes three files: a request class under `@operation`, a `performs` line in client.py, and a
function under `@handles` anywhere in cell/service/.
"""

import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from enum import StrEnum
from functools import cache
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_origin,
)

import msgspec
from msgspec import Struct

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import NotJson, is_one_line, plain

A = TypeVar("A")
Q = TypeVar("Q", bound="Request[Any]")
Stream: TypeAlias = AsyncGenerator[A, None]
"""The answer of an operation that gives many values."""

if TYPE_CHECKING:  # What a caller may give for a field. `parse` converts it to the types below.
    OrText: TypeAlias = A | str
    Many: TypeAlias = Sequence[A]
else:
    OrText, Many = Annotated[A, "an enum"], tuple[A, ...]

MAX_TAG = 255
_FIELD = re.compile(r"at `\$\.(\w+)|field `(.*)`$")
TOKEN_PATH = "/oauth/token"
PERSON_HEADER = "Cellmesh-Person"
"""`SCHEME VALUE`, the value percent-encoded."""
EXPIRES_HEADER = "Cellmesh-Person-Expires-In"
"""In the answer to a call with a presence key: the seconds that the key has left."""


class Media(StrEnum):
    JSON = "application/json"
    BYTES = "application/octet-stream"
    LINES = "application/x-ndjson"
    EVENTS = "text/event-stream"


class Operation(Struct, frozen=True, eq=False):
    """Fields that the path does not name go in the query or body."""

    name: str
    scope: Scope
    method: str
    path: str
    request: "type[Request[Any]]"
    answer: Any
    """Its type. For a stream, that of each value."""
    media: Media
    lingers: bool
    """It may stay open for long, so its caller is counted and checked again."""
    streams: bool
    personal: bool
    """A person who is signed in needs no scope for it, on their own runs and approvals."""
    audited: bool
    """The scope `audit` allows it too, as it does all that `read` allows."""

    @property
    def in_path(self) -> list[str]:
        return re.findall(r"\{(\w+)\}", self.path)

    @property
    def has_body(self) -> bool:
        return self.method not in ("GET", "DELETE")


class Request(msgspec.Struct, Generic[A], frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What an operation takes. `A` is what it answers."""

    operation: ClassVar[Operation]
    prose: ClassVar[tuple[str, ...]] = ("comment", "sources")
    opaque: ClassVar[tuple[str, ...]] = ("key", "label", "search", "correlation", "id")
    """One line of any text. All other text is a name, and so must be printable."""


OPERATIONS: dict[str, Operation] = {}


def operation(
    name: str,
    scope: Scope,
    route: str,
    media: Media = Media.JSON,
    *,
    lingers: bool = False,
    personal: bool = False,
    audited: bool = False,
) -> Callable[[type[Q]], type[Q]]:
    def declare(request: type[Q]) -> type[Q]:
        if name in OPERATIONS:
            raise ValueError(f"there are two operations named {name!r}")
        (method, path), answer = route.split(), answer_of(request)
        streams = get_origin(answer) is AsyncGenerator
        answer = get_args(answer)[0] if streams else answer
        declared = Operation(
            name,
            scope,
            method,
            path,
            request,
            answer,
            media,
            lingers,
            streams,
            personal,
            audited or scope is Scope.READ,
        )
        request.operation = OPERATIONS[name] = declared
        return request

    return declare


def answer_of(request: type[Request[Any]]) -> Any:
    return get_args(vars(request)["__orig_bases__"][0])[0]


def parse(kind: type[Q], given: Mapping[str, object], *, from_text: bool = False) -> Q:
    """The one check of every request, from Python, from JSON or from a query. Raises `Invalid`."""
    free = _json_fields(kind)
    fields = dict(given)
    for name, value in given.items():
        if value is None or (name not in free and not isinstance(value, (str, tuple, list))):
            continue
        try:
            fields[name] = plain(value)
        except NotJson as error:
            raise Invalid(f"{name}: {error}", name) from None
        if name not in free and name not in kind.prose:
            texts = value if isinstance(value, tuple | list) else (value,)
            fits = is_one_line if name in kind.opaque else str.isprintable
            if not all(fits(text) for text in texts if isinstance(text, str)):
                raise Invalid(f"{name[:MAX_TAG]} must be printable text", name[:MAX_TAG])
    try:
        return cast(Q, msgspec.convert(fields, kind, strict=not from_text))
    except msgspec.ValidationError as error:
        found = _FIELD.search(str(error))
        field = (found and (found[1] or found[2])[:MAX_TAG]) or None
        cause = str(error).partition(" - at `")[0][:500]
        raise Invalid(f"{field}: {cause}" if field else cause, field) from None


def checked(request: Q) -> Q:
    """A struct's constructor checks nothing."""
    return parse(type(request), msgspec.structs.asdict(request))


@cache
def _json_fields(kind: type[Request[Any]]) -> frozenset[str]:
    def bare(annotation: Any) -> Any:
        return annotation.__origin__ if hasattr(annotation, "__metadata__") else annotation

    return frozenset(field.name for field in msgspec.structs.fields(kind) if bare(field.type) is Any)
