from types import SimpleNamespace

import pytest

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.driver import keys, summaries
from cellmesh.coordinator.driver.coordinator import Coordinator
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.journal.certificates import Trust, root_text
from cellmesh.journal.keys import Key
from cellmesh.journal.store.contract import Put
from tests.simulation.store import Connection, Database, SoundWire

RUN = "0" * 26


@pytest.mark.parametrize("still_its_own", [True, False])
async def test_a_run_that_will_not_load_is_called_damaged_only_by_its_owner(caplog, still_its_own):
    """A cell that freezes between reading the journal and the mailbox may find the start in neither."""
    database = Database()
    store = Connection(database, SoundWire())
    lease, read = await store.grant(600), store.range
    summary = Summary(format=1, id=RUN, workflow="flow", status=Status.RUNNING, started=0)
    await store.commit([*summaries.writes(None, summary), Put(keys.live(RUN), b"")])

    async def read_late(prefix, **options):
        if prefix == keys.mailbox(RUN) and not still_its_own:
            await lease.revoke()
        return await read(prefix, **options)

    store.range = read_late
    tenure = SimpleNamespace(lease=lease.id, holds=lambda: True, rank=lambda run: 0)
    coordinator = Coordinator(Storage(store, None, Trust(root_text(Key(bytes(32))))), tenure, None)
    coordinator.consider(RUN)
    await coordinator.charges[RUN].task
    held = (await summaries.read(store, RUN))[0].status is Status.HELD
    assert (held, "is held" in caplog.text) == (still_its_own, still_its_own)
