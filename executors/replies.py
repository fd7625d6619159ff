"""What a model's turn gives."""

import re

import msgspec
from msgspec import Struct

from cellmesh.dsl.values import Json

COST_DIGITS = 12
BYTES_PER_TOKEN = 4
"""Of prose. It is the estimate for endpoints that report no usage."""
IMAGE_TOKENS = 3_000
MAX_REQUEST_TOKENS = 8_192
"""A larger budget is not sent as a limit: endpoints refuse one above their own, or charge quota by it."""

_CLASSES = bytes(b"p"[0] if byte in b" abcdefghijklmnopqrstuvwxyz" else b"."[0] for byte in range(256))
_IMAGE = re.compile(rb'"url":"data:image/[^"]*"')


def most_tokens(request: Json) -> int:
    """An estimate of what a model will read, which errs high: a digit, a sign, a capital or a byte outside
    ASCII may each be a token, and so may what follows one. An image's tokens do not grow with its bytes."""
    data, images = _IMAGE.subn(b"", msgspec.json.encode(request))
    classes = data.translate(_CLASSES)
    dense = classes.count(b".") + classes.count(b".p")
    return dense + (len(data) - dense) // BYTES_PER_TOKEN + images * IMAGE_TOKENS


class Call(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    arguments: str
    """As the model wrote them, so perhaps not JSON."""
    extra_content: dict[str, Json] | None = None
    """What an endpoint wants back with the call, such as the signature of the model's reasoning."""

    def echoed(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        extra = {} if self.extra_content is None else {"extra_content": self.extra_content}
        return {"id": self.id, "type": "function", "function": function, **extra}


class Reply(Struct, frozen=True, omit_defaults=True):
    """The output of a model's step. It has text, calls or both."""

    text: str
    calls: list[Call]
    input_tokens: int
    output_tokens: int
    """With the tokens of its reasoning."""
    send_back: dict[str, Json] | None = None
    """The fields of the message that hold the model's reasoning. No reply of format 1 has them."""
    cost: float | None = None
    """Of the request, by the prices in the model's config. None if it has none."""

    def echoed(self) -> Json:
        """The reply as a message of the next request."""
        calls = {"tool_calls": [call.echoed() for call in self.calls]} if self.calls else {}
        return {"role": "assistant", "content": self.text, **calls, **(self.send_back or {})}
