"""Telling of the messages that a waiting step passes over, because they are above its level."""

from collections.abc import Sequence

from msgspec.structs import replace

from cellmesh.cell.client.views import Step
from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.loading import Loaded
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.encryption import Envelope

MAX_EXAMINED = 20
"""Inboxes of one view, and messages of each."""


async def with_higher_messages(storage: Storage, loaded: Loaded, steps: Sequence[Step]) -> list[Step]:
    keyring, run, told = storage.keyring, loaded.run, []
    highest: dict[str, int] = {}
    for step in steps:
        if step.agent is not None and isinstance(wait := run.request_at(step.path), WaitRequest):
            if step.agent not in highest and len(highest) < MAX_EXAMINED:
                inbox = keys.inbox(keys.box(keyring, run.origin.tenant, step.agent))
                items = (await storage.store.range(inbox, limit=MAX_EXAMINED)).items
                highest[step.agent] = max((Envelope.decode(i.value, i.key).rank for i in items), default=0)
            own = keyring.rank(loaded.plan.inbox_level(run.node_of(wait)))
            if (rank := highest.get(step.agent, 0)) > own:
                why = (
                    f"{step.why}, and passes over one that needs `placement.clearance: {keyring.names[rank]}`"
                )
                told.append(replace(step, why=why))
                continue
        told.append(step)
    return told
