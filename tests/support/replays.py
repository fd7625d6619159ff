"""Every journal that a test leaves behind is replayed, whatever the test itself looked at."""

from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import connected, for_repair
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.coordinator.ledger.export import bundled, family
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import keys, marker
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.store.contract import scan
from tests.support.saved_states import check_saved_states

MOST_RELOADED = 3
"""Journals of one store that are also saved and loaded along the way."""


async def exported(storage, run):
    return [chunk async for chunk in bundled(family(storage, run, await Tree.open(storage)))]


async def journalled(home, run):
    """All that the entries of a run name, decrypted."""
    async with connected(Home(home), Config()) as storage:
        journals = read_bundle(await exported(storage, run))
    return b"".join(data for journal in journals for data in journal.objects.values())


async def replay_store(storage):
    runs = [item.key.removeprefix(keys.RUNS) async for item in scan(storage.store, keys.RUNS)]
    replayed, reloaded = set(), []
    for run in runs:
        if run not in replayed and (bundle := await exported(storage, run)):
            report, journals = verify(bundle, storage.trust), read_bundle(bundle)
            assert report.verdict not in (Verdict.INVALID, Verdict.UNTRUSTED_KEY), report.problem
            whole = report.verdict in (Verdict.COMPLETE, Verdict.VALID_SO_FAR, Verdict.MOCKED)
            if whole and not storage.trust.revocations:
                for journal in journals[:MOST_RELOADED]:
                    if len(journal.entries) < 1000 and len(reloaded) < MOST_RELOADED and not journal.redacted:
                        reloaded.append(
                            check_saved_states(storage, journal, every=1 + len(journal.entries) // 15)
                        )
            replayed.update(journal.run for journal in journals)


async def replay_homes(folder):
    for store in folder.rglob("store.db"):
        if (home := Home(store.parent)).exists:
            async with for_repair(home, Config(store=str(store)), marker.Left) as storage:
                if not (await marker.find(storage.store))[0].moved:
                    await replay_store(storage)
