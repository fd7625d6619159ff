"""One attempt's output as lines: its beginning and its end, within a fixed size, and masked."""

from collections import deque
from collections.abc import Mapping, Sequence

from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.attempt_logs import Line
from cellmesh.executors.effects.secrets import mask

HEAD_CHARACTERS = 64 * 1024
TAIL_CHARACTERS = 192 * 1024
MAX_LINE = 8 * 1024
LINE_COST = 32
"""What each line counts beside its text, so that empty lines are bounded too."""
SHORTEST_PIECE = 4
CUT = " [cut]"


class Masker:
    """A secret of several lines, such as a private key, is hidden line by line, since it may arrive so."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self.learn(secrets)

    def learn(self, secrets: Mapping[str, str]) -> None:
        self._pieces = {
            f"{name}/{number}": line.strip()
            for name, secret in secrets.items()
            for number, line in enumerate(secret.splitlines())
            if len(line.strip()) >= SHORTEST_PIECE or line == secret.strip()
        }
        self.margin = 1024 + 6 * max(map(len, self._pieces.values()), default=0)
        """How far back from the place where a line was cut a part of a secret, escaped, may reach."""

    def text(self, text: str) -> str:
        return mask(text, self._pieces)

    def masked(self, lines: Sequence[Line]) -> list[Line]:
        texts = self.text("\n".join(line.text for line in lines)).split("\n")
        return [
            Line(line.number, line.time, line.source, self._within_limit(line.text, text))
            for line, text in zip(lines, texts, strict=False)
        ]

    def _within_limit(self, raw: str, text: str) -> str:
        if len(raw) >= MAX_LINE + self.margin:
            text = text[: -self.margin][:MAX_LINE] + CUT
        elif len(text) > MAX_LINE:
            text = text[:MAX_LINE] + CUT
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class LogBuffer:
    def __init__(self, margin: int) -> None:
        self._longest = MAX_LINE + margin
        self._head: list[Line] = []
        self._tail: deque[Line] = deque()
        self._head_size = self._tail_size = 0
        self._unfinished: dict[str, str] = {}
        """By source, the line that has no end yet."""
        self.count = 0

    def write(self, source: str, text: str) -> None:
        *whole, rest = (self._unfinished.pop(source, "") + text).split("\n")
        now = clock.now()
        for line in whole:
            self._add(now, source, line)
        if rest:
            self._unfinished[source] = _visible(rest)[: self._longest] + "\r" * rest.endswith("\r")

    def end_lines(self) -> None:
        for source in list(self._unfinished):
            self.write(source, "\n")

    def lines(self) -> list[Line]:
        return [*self._head, *self._tail]

    def _add(self, time: int, source: str, text: str) -> None:
        line = Line(self.count, time, source, _visible(text)[: self._longest])
        self.count += 1
        if self._head_size < HEAD_CHARACTERS:
            self._head.append(line)
            self._head_size += len(line.text) + LINE_COST
            return
        self._tail.append(line)
        self._tail_size += len(line.text) + LINE_COST
        while self._tail_size > TAIL_CHARACTERS:
            self._tail_size -= len(self._tail.popleft().text) + LINE_COST


def _visible(text: str) -> str:
    """A progress bar draws over itself with carriage returns, and only its last state counts."""
    return text.rstrip("\r").rpartition("\r")[2] if "\r" in text else text
