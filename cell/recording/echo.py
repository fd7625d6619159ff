"""Showing what a worker wrote on this process's own streams, masked."""

import sys
from contextlib import suppress
from io import StringIO

from cellmesh.cell.recording.log_buffer import CUT, Masker
from cellmesh.executors.ports import Output

LONGEST_LINE = 1024 * 1024


class Echo:
    """It holds a line back until its end, since a secret may be written in pieces."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._unfinished: dict[str, StringIO] = {}

    def write(self, output: Output) -> None:
        source, text = output.source, output.text
        if source not in ("stdout", "stderr", "handler"):
            return
        if end := max(text.rfind("\n"), text.rfind("\r")) + 1:
            self._show(source, self._take(source, text[:end]))
        if rest := text[end:]:
            held = self._unfinished.setdefault(source, StringIO())
            held.write(rest[: LONGEST_LINE - held.tell()])

    def end_lines(self) -> None:
        for source in list(self._unfinished):
            self._show(source, self._take(source, ""))

    def _take(self, source: str, ending: str) -> str:
        held = self._unfinished.pop(source, StringIO()).getvalue()
        if len(held) < LONGEST_LINE:
            return self._masker.text(held + ending)
        cut = self._masker.text(held)[: -self._masker.margin]
        return f"{cut}{CUT}\n" + self._masker.text(ending.partition("\n")[2])

    def _show(self, source: str, text: str) -> None:
        with suppress(OSError, ValueError):  # The stream is closed, or cannot write this text.
            print(text, end="", file=sys.stdout if source == "stdout" else sys.stderr, flush=True)
