"""The pieces of the replies that models are writing, as they are stored for those who follow a run.

Each is an envelope at its step's level. They are deleted when the attempt ends, since the journal then has
the whole reply. Those of a cell that was killed go with the step's next attempt, or with the run's logs.
"""

from msgspec import Struct

from cellmesh.coordinator.runs import attempt_logs, keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.records import Path
from cellmesh.journal.store.contract import Condition, DeletePrefix, Item, Put


class Place(Struct, frozen=True):
    reply: str
    offset: int
    """The characters of the reply that come before the piece."""


def reply_id(intent: bytes) -> str:
    return intent[:8].hex()


def place_of(key: str) -> Place:
    *_, reply, offset = key.split("/")
    return Place(reply, int(offset))


def text_of(storage: Storage, item: Item) -> str:
    return storage.keyring.decrypt(item.key, item.value).decode()


async def write(
    storage: Storage, run: str, level: str | None, path: Path, place: Place, text: str, fence: Condition
) -> None:
    """Safe to repeat."""
    key = f"{_of_step(run, path)}{place.reply}/{place.offset}"
    piece = Put(key, storage.keyring.encrypt(level, key, text.encode()))
    await storage.store.commit([piece], [fence, *attempt_logs.not_archived(run)])


async def clear(storage: Storage, run: str, path: Path, fence: Condition) -> None:
    """Those of every attempt of the step."""
    await storage.store.commit([DeletePrefix(_of_step(run, path))], [fence])


def _of_step(run: str, path: Path) -> str:
    return f"{attempt_logs.pieces(run)}{keys.tag(path)}/"
