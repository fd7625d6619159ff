"""Storing a reply piece by piece while its model writes it, but never any part of a secret."""

import asyncio
import logging
import re
from collections.abc import Mapping
from contextlib import suppress

from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import reply_pieces
from cellmesh.coordinator.runs.reply_pieces import Place
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.effects.secrets import find
from cellmesh.journal.store.contract import Condition, StoreError

PIECE_SECONDS = 0.1
"""A reply that ends within this time is never stored in pieces."""
PIECES_PER_SECOND = 100
"""Of all the replies on one cell. With more than ten at once, their pieces are longer."""
MAX_PIECE = 16 * 1024
"""Characters."""

log = logging.getLogger("cellmesh")


class Holdback:
    """Finds the end of a text that could still grow into a secret, however that is escaped or encoded."""

    def __init__(self, secrets: Mapping[str, str], margin: int) -> None:
        """No spelling of a secret is longer than `margin`."""
        used = re.escape(
            "".join({char for secret in secrets.values() for char in secret if not char.isspace()})
        )
        self._gap, self._margin = re.compile(f"[^!-~{used}]+"), margin
        self._words = max((len(self._gap.findall(secret)) + 1 for secret in secrets.values()), default=0)

    def safe(self, text: str) -> int:
        """The length of what comes before that end."""
        if not self._words:
            return len(text)
        start = max(0, len(text) - self._margin)
        gaps = [gap.end() for gap in self._gap.finditer(text, start)]
        return gaps[-self._words] if len(gaps) >= self._words else start


class ReplyWriters:
    """What the replies on one cell share."""

    def __init__(self, storage: Storage, fence: Condition, secrets: Mapping[str, str], margin: int) -> None:
        self.storage, self.fence, self.secrets = storage, fence, secrets
        self.count = 0
        self.learn_secrets(margin)

    def learn_secrets(self, margin: int) -> None:
        self.holdback, self.margin = Holdback(self.secrets, margin), margin


class ReplyWriter:
    """Whatever it does not store, a follower gets from the journal once the reply is whole."""

    def __init__(self, shared: ReplyWriters, job: Job, ending: asyncio.Event) -> None:
        self._shared, self._job, self._ending = shared, job, ending
        self._unsent: list[str] = []
        self._offset, self._stopped = 0, False
        self._has_stored = job.attempt > 1

    def add(self, text: str) -> None:
        if not self._stopped:
            self._unsent.append(text)

    async def keep_writing(self) -> None:
        """Until the attempt ends, and then it deletes the step's pieces."""
        shared, job = self._shared, self._job
        shared.count += 1
        try:
            while not await self._ended_within(max(PIECE_SECONDS, shared.count / PIECES_PER_SECOND)):
                await self._write()
        finally:
            shared.count -= 1
        if self._has_stored:
            with suppress(StoreError):
                await reply_pieces.clear(shared.storage, job.run, job.path, shared.fence)

    async def _ended_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ending.wait()
        return self._ending.is_set()

    async def _write(self) -> None:
        shared, job, unsent = self._shared, self._job, "".join(self._unsent)
        self._unsent, seen = [unsent], unsent[: MAX_PIECE + shared.margin]
        if not (size := min(shared.holdback.safe(seen), MAX_PIECE)):
            return
        if find(seen, shared.secrets):  # The attempt is going to fail for that.
            self._unsent, self._stopped = [], True
            return
        self._unsent, self._has_stored = [unsent[size:]], True
        place = Place(reply_pieces.reply_id(job.intent), self._offset)
        try:
            await reply_pieces.write(
                shared.storage, job.run, job.need.clearance, job.path, place, seen[:size], shared.fence
            )
        except StoreError as error:
            log.warning("run %s: the rest of a reply is not streamed: %s", job.run, error)
            self._unsent, self._stopped = [], True
        self._offset += size
