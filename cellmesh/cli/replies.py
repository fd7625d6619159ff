"""Printing models' replies as they are written."""

from typing import TextIO

from cellmesh.cell.client.replies import Piece
from cellmesh.cli import output


class ReplyPrinter:
    """One reply at a time. Those that are written meanwhile wait their turn."""

    def __init__(self, stream: TextIO, lead: str = "", indent: str = "  ") -> None:
        self._stream, self._lead, self._indent = stream, lead, indent
        self._waiting: dict[str, list[Piece]] = {}
        """By reply. The first is being printed."""
        self.mid_line = False

    def has(self, piece: Piece) -> bool:
        """Whether its reply has begun here."""
        return piece.reply in self._waiting

    def show(self, piece: Piece) -> None:
        if piece.text or self.has(piece):
            self._waiting.setdefault(piece.reply, []).append(piece)
        while self._waiting and (pieces := self._waiting[reply := next(iter(self._waiting))]):
            self._waiting[reply] = []
            for each in pieces:
                self._print(each)
            if pieces[-1].ended:
                del self._waiting[reply]

    def end_line(self) -> None:
        """So that something else can be printed. The reply goes on under its heading."""
        if self.mid_line:
            self.mid_line = False
            print(file=self._stream, flush=True)

    def _print(self, piece: Piece) -> None:
        if piece.text and not self.mid_line:
            attempt = f" (attempt {piece.attempt})" if piece.attempt > 1 else ""
            heading = f"{self._lead}{piece.node}{attempt}{', continued' if piece.offset else ''}:\n"
            output.flowing(heading, self._indent, self._stream)
            self.mid_line = True
        output.flowing(piece.text, self._indent, self._stream)
        if piece.ended == "failed" and self.mid_line:
            output.flowing("\n[this attempt failed, and its text does not count]", self._indent, self._stream)
        if piece.ended:
            self.end_line()
