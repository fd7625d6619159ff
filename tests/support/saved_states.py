"""Checking that a run's state, saved and loaded again, is the state that a replay gives."""

import cbor2

from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.replay import Replay
from cellmesh.journal.reader import Reader
from cellmesh.journal.records import Kind


def spelt(saved):
    """As text, so that 1, 1.0 and true differ and the order of keys counts, but sharing does not."""
    version, state, names = cbor2.loads(saved)
    return repr((version, state, cbor2.loads(names)))


def check_saved_states(storage, journal, snapshots=(), every=1):
    """One replay goes on in memory. Another is saved and loaded whenever it rests, and must keep up.

    `snapshots` are (seq, saved state) pairs, each of which must be the state of the first at that entry.
    """
    reader, snapshots = Reader(storage.trust, journal.run, journal.objects), list(snapshots)
    start, *records = (entry.record for entry in reader.entries(journal.entries))
    plan = storage.plans.of(Origin.of(start), start)
    plain, reloaded = Replay(journal.run, plan, start), Replay(journal.run, plan, start)
    rests = 0
    for seq, record in enumerate(records, 1):
        plain.feed(record)
        reloaded.feed(record)
        written = [state for at, state in snapshots if at == seq]
        if not written and seq < len(records) and records[seq].kind is Kind.ZONE:
            continue
        if plain.expected() is not None or reloaded.expected() is not None:
            assert not written, f"the snapshot at entry {seq} is not of a run at rest"
            continue
        rests += 1
        if written or rests % every == 0:
            saved, expected = reloaded.run.save(), spelt(plain.run.save())
            for state in (saved, *written):
                assert spelt(state) == expected, (
                    f"the state at entry {seq} of {journal.run} is not its replay's"
                )
            reloaded = Replay(journal.run, plan, start, saved)
