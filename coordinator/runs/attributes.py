"""The attributes of a run: values that its document computes from its data, by which the run is found.

They are payloads that no entry holds. They are stored in one envelope at the run's level, the summary names
their indexes, and both go with the first of the run's payloads that is redacted.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import starmap

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.loading import Damaged, load
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import Workflow, case_text
from cellmesh.dsl.values import Json
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.store.contract import Delete, Modified, Put, Write

MAX_LENGTH = 255
MAX_FAULT = 300


class Attributes(Struct, frozen=True, omit_defaults=True):
    values: dict[str, str] = {}
    faults: dict[str, str] = {}
    """Why an attribute has no value, although what it reads is there."""


NONE = Attributes()


def computed(workflow: Workflow, data: Mapping[str, Json]) -> Attributes:
    """`data` has `input` and, once the run has begun, `vars`, `nodes` and `errors`."""
    found, names = Attributes(), {"vars": {}, "nodes": {}, "errors": {}, **data}
    for name, template in workflow.attributes.items():
        try:
            value = template.render(names)
        except ExpressionError as error:
            if not _lacks_data(template, names):
                found.faults[name] = str(error)[:MAX_FAULT]
            continue
        if isinstance(value, dict | list):
            found.faults[name] = "it must be text, a number or a boolean"
        elif len(text := case_text(value)) > MAX_LENGTH:
            found.faults[name] = f"it has {len(text):,} characters, past the limit of {MAX_LENGTH}"
        elif value is not None:
            found.values[name] = text
    return found


def term(name: str, value: str) -> tuple[By, str]:
    """What its index is named for."""
    return By.ATTRIBUTE, keys.tag(name, value)


def stored(keyring: Keyring, run: Summary, attributes: Attributes) -> tuple[Summary, Write]:
    """The summary with their indexes, and the write that must land with it."""
    level, key = keyring.nearest(run.level), keys.attributes(run.id)
    if attributes == NONE:
        return replace(run, attributes=None), Delete(key)
    terms = starmap(term, attributes.values.items())
    run = replace(
        run, attributes=tuple(summaries.keyed_index(keyring, level, run.tenant, *each) for each in terms)
    )
    return run, Put(key, keyring.encrypt(run.level, key, msgspec.json.encode(attributes)))


def removal(run: Summary) -> list[Write]:
    if run.attributes is None:
        return []
    return [*summaries.writes(run, replace(run, attributes=None)), Delete(keys.attributes(run.id))]


async def read(storage: Storage, run: Summary) -> Attributes:
    """Raises `Locked` or `Malformed`."""
    item = None if run.attributes is None else await storage.store.get(keys.attributes(run.id))
    if item is None:
        return NONE
    return msgspec.json.decode(storage.keyring.decrypt(item.key, item.value), type=Attributes)


async def rebuild(storage: Storage, run: str) -> None:
    """From the journal of a run that has ended."""
    found = await summaries.read(storage.store, run)
    with suppress(Damaged):
        loaded = await load(storage, run, None)
        if found and loaded and (data := loaded.run.data()) is not None:
            revised, write = stored(storage.keyring, found[0], computed(loaded.run.workflow, data))
            unchanged = Modified(keys.summary(run), found[1])
            await storage.store.commit([*summaries.writes(found[0], revised), write], [unchanged])


class Updates:
    """Keeps the attributes of a run that is being driven up to date."""

    def __init__(self, storage: Storage, run: Run) -> None:
        self._storage, self._run = storage, run
        self._seen: tuple[Workflow, Json, int, int] | None = None
        self._stored: Attributes | None = None

    async def on(self, summary: Summary) -> tuple[Summary, Write] | None:
        """As `stored`, if anything has changed."""
        workflow = self._run.workflow
        if (not workflow.attributes and summary.attributes is None) or (data := self._run.data()) is None:
            return None
        seen = self._seen
        self._seen = now = workflow, data["vars"], len(data["nodes"]), len(data["errors"])
        if seen is not None and seen[0] is now[0] and seen[1] is now[1] and seen[2:] == now[2:]:
            return None
        if self._stored is None:
            with suppress(Malformed):
                self._stored = await retrying(lambda: read(self._storage, summary))
        before, self._stored = self._stored, computed(workflow, data)
        revised, write = stored(self._storage.keyring, summary, self._stored)
        # The indexes alone differ if whoever started the run was not cleared for its level.
        return None if before == self._stored and revised == summary else (revised, write)


def _lacks_data(template: Template, names: Mapping[str, Json]) -> bool:
    """Whether it reads a step that has not ended, a variable that is not set, or input that was left out."""
    return any(
        isinstance(source := names[read.name], dict) and (read.key not in source if read.key else not source)
        for read in template.reads
    )
