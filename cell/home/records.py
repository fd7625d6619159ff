"""Admin records that the root signs with no store at hand. They wait in the home, which also keeps them."""

import logging
from functools import partial
from itertools import accumulate
from pathlib import Path

from cellmesh.cell.home.key_files import MAX_FILE_SIZE, HomeError, explained, read_file, write_file
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Certificate
from cellmesh.journal.encoding import digest
from cellmesh.journal.keys import Form, all_from_text, to_text
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Created, Put, Unavailable

DELIVERED = "admin-delivered/"
"""Has a key for each set of files that the store has had, so that a home with no new one costs one read."""
JOINED = "all.record"
"""Many records in one file, for a home that is mounted file by file."""

log = logging.getLogger("cellmesh")


def keep(folder: Path, root: Signer, act: Act, subject: str, detail: object) -> Path:
    return save(folder, admin_log.signed(root, act, subject, detail))


def save(folder: Path, record: bytes) -> Path:
    file = folder / f"{admin.parse(record).id}.record"
    write_file(file, to_text(Form.ADMIN_RECORD, record), replace=True)
    return file


def files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.record"))


def pack(folder: Path, other: Path) -> None:
    """Copy them to another home's folder, and the newest into one file as well."""
    texts = {file.name: file.read_text(encoding="utf-8") for file in files(folder) if file.name != JOINED}
    for name, text in texts.items():
        if not (other / name).exists():
            write_file(other / name, text, replace=True)
    newest = list(texts.values())[::-1]
    count = sum(size <= MAX_FILE_SIZE for size in accumulate(map(len, newest)))
    write_file(other / JOINED, "".join(reversed(newest[:count])), replace=True)


def facts(certificate: Certificate) -> dict[str, object]:
    """For the detail of a record."""
    names = ("purpose", "pool", "clearance", "topology", "roles", "not_after")
    return {name: getattr(certificate, name) for name in names} | {"key": certificate.public.hex()}


async def deliver(folder: Path, storage: Storage) -> None:
    """Give the store those that it lacks."""
    store, found = storage.store, files(folder)
    joined = read_file(folder / JOINED, lambda text: [digest(text).hex()]) or ()
    mark = DELIVERED + keys.tag([file.name for file in found], *joined)
    if not found or await store.get(mark) is not None:
        return
    try:
        await storage.marks.require_recovered()
    except Unavailable:  # Their leaves would push recovered runs past the place of a revocation.
        return
    is_whole = True
    for file in found:
        if await store.get(keys.admin_records(None) + file.stem) is not None:
            continue
        try:
            for record in read_file(file, partial(all_from_text, Form.ADMIN_RECORD)) or ():
                with explained(f"cannot use {file}"):
                    if await store.get(key := keys.admin_records(None) + admin.parse(record).id) is not None:
                        continue
                    admin.checked(storage.trust, record)
                await store.commit(admin_log.writes(storage, record), [Created(key, 0)])
        except HomeError as error:
            log.warning("an admin record stays out of the ledger: %s", error)
            is_whole = False
    if is_whole:
        await store.commit([Put(mark, b"")])
