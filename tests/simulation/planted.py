"""Bugs that are put in on purpose, to show that the simulation would notice them."""

from contextlib import contextmanager
from unittest.mock import patch

from msgspec.structs import replace

from cellmesh.cell.peers.server import PeerServer
from cellmesh.cell.sharing import usage
from cellmesh.cell.worker.worker import INTERRUPTED, Attempt, Worker
from cellmesh.coordinator.core import serialization
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.driver.driver import Driver
from cellmesh.coordinator.runs import keys, owners
from cellmesh.executors.machine import Fault
from cellmesh.journal.store.contract import Created, Modified
from cellmesh.placement import ladder
from tests.simulation import limits
from tests.simulation.store import Connection


def removed_fence():
    """An append no longer depends on the owner key."""
    commit = Connection.commit

    def unfenced(store, writes, conditions=()):
        if any(getattr(write, "key", "").startswith("journal/") for write in writes):
            conditions = [each for each in conditions if not _is_fence(each)]
        return commit(store, writes, conditions)

    return patch.object(Connection, "commit", unfenced)


def _is_fence(condition):
    fences = keys.OWNERS, owners.MEMBERS
    return (
        isinstance(condition, Created | Modified) and condition.key.startswith(fences) and condition.revision
    )


def ignored_lease():
    """An owner key counts until it is deleted, although its cell's lease has ended."""
    return patch.object(owners, "lease_holds", lambda session: Created("nothing", 0))


def effect_before_intent():
    """The driver dispatches while its commit is still on the way."""
    commit = Driver._commit

    async def hasty(driver):
        early = [each for each in driver._agenda.when_durable if each[0] == driver._attempts._start]
        for call, arguments in early:
            driver._agenda.when_durable.remove((call, arguments))
            call(*arguments)
        await commit(driver)

    return patch.object(Driver, "_commit", hasty)


def skipped_hard_rung():
    """The ladder forgets clearance, for every cell and for the auditor too."""
    return patch.object(ladder, "cleared", lambda held, needed, levels: True)


def forgotten_attempt():
    """A cell that is handed an attempt which it has finished runs it again."""
    start = Worker.start

    def forgetful(worker, job, *more):
        if job.intent in worker.attempts and worker.attempts[job.intent].report is not None:
            del worker.attempts[job.intent]
        return start(worker, job, *more)

    return patch.object(Worker, "start", forgetful)


def unchecked_sender():
    """A peer takes a job without asking the store who coordinates the run."""

    async def trusting(peer_server, request):
        return {(order.job.run, order.job.fence) for order in request.orders}

    return patch.object(PeerServer, "_owned", trusting)


def ignored_hold():
    """A step that was lost runs again, although its author asked for an operator."""
    decide = Step._decide

    def careless(step, state, result):
        if result.fault is Fault.LOST and not step.stopping:
            step._try(state)
        else:
            decide(step, state, result)

    return patch.object(Step, "_decide", careless)


def hasty_report():
    """An attempt that is to be killed is reported before it has ended."""

    def hasty(attempt):
        attempt._report(attempt._overdue or INTERRUPTED)

    return patch.object(Attempt, "_kill", hasty)


def forgetful_snapshot():
    """A saved run loses what its retries remember."""
    dump = serialization.dump
    return patch.object(serialization, "dump", lambda state: dump(replace(state, memories={})))


@contextmanager
def unconditional_permits():
    """A cell writes a limit's record without checking that it is as the cell read it."""
    commit = Connection.commit

    def blind(store, writes, conditions=()):
        limited = any(getattr(write, "key", "").startswith(usage.USAGE) for write in writes)
        return commit(store, writes, () if limited else conditions)

    with patch.object(Connection, "commit", blind), patch.object(limits, "SHARE", 1):
        yield


BUGS = {
    bug.__name__: bug
    for bug in (
        removed_fence,
        ignored_lease,
        effect_before_intent,
        skipped_hard_rung,
        forgotten_attempt,
        ignored_hold,
        unchecked_sender,
        forgetful_snapshot,
        hasty_report,
        unconditional_permits,
    )
}
"""Each gives a context in which the bug is there."""
