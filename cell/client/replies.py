"""A model's reply as it is written."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class Piece(Struct, frozen=True, kw_only=True):
    """Some text of a model's reply. The pieces of a reply that has `completed` make its journalled text."""

    run: str
    """The run that is followed, or one of its children."""
    node: str
    """The turn's path. For a turn of a child, it begins with the node that started the child."""
    attempt: int
    reply: str
    """Names this attempt of this turn. A number can repeat, when a node around the turn is tried again."""
    offset: int
    """How many code points of the reply come before `text`."""
    text: str
    ended: Literal["completed", "failed"] | None = None
    """Set on a reply's last piece. Drop the text of one that has `failed`."""


class Received:
    """What a reader has of each reply. After a cut, one that was under way is sent again from its start."""

    def __init__(self) -> None:
        self._lengths: dict[str, int | None] = {}
        """None once it has ended."""

    def new(self, piece: Piece) -> Piece | None:
        """What the piece adds, if anything."""
        if (length := self._lengths.get(piece.reply, 0)) is None:
            return None
        text = piece.text[length - piece.offset :]
        self._lengths[piece.reply] = None if piece.ended else length + len(text)
        return replace(piece, offset=length, text=text) if text or piece.ended else None
