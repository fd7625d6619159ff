"""Bugs that are put in on purpose, to show that the simulation would notice them."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

from msgspec.structs import replace

from cellmesh.cell.peers.server import PeerServer
from cellmesh.cell.service.schedules.management import AGENDA
from cellmesh.cell.sharing import usage
from cellmesh.cell.worker.worker import INTERRUPTED, Attempt, Worker
from cellmesh.coordinator.core import serialization
from cellmesh.coordinator.core.machine import MachineAttempt
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.driver.driver import Driver
from cellmesh.coordinator.lifecycle.retention_policy import Policy
from cellmesh.coordinator.reruns import reuse
from cellmesh.coordinator.runs import keys, owners, starts
from cellmesh.coordinator.runs.admission_queues import SLOTS
from cellmesh.coordinator.runs.cold import mover
from cellmesh.coordinator.runs.summaries import INDEXES
from cellmesh.executors.machine import Fault
from cellmesh.journal.store.contract import Created, Modified, Put
from cellmesh.placement import ladder
from tests.simulation.store import Connection


@dataclass
class Bug:
    plant: Callable
    """Gives a context in which the bug is there."""
    complaint: str
    """What a seed that shows it says."""
    exposed_by: tuple
    """The features and faults with which many seeds show it, whatever course each takes."""


BUGS = {}


def bug(complaint, *exposed_by):
    return lambda plant: BUGS.setdefault(plant.__name__, Bug(plant, complaint, exposed_by))


def _ignoring(prefix):
    """The store disregards conditions on these keys."""
    commit = Connection.commit

    def blind(store, writes, conditions=()):
        kept = [
            each for each in conditions if not (getattr(each, "key", "") or each.prefix).startswith(prefix)
        ]
        return commit(store, writes, kept)

    return patch.object(Connection, "commit", blind)


@bug("promise 3: .* appended to ", "effects", "stall", "late write")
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


@bug("promise 3: .* after its lease had ended", "effects", "stall", "late write")
def ignored_lease():
    """An owner key counts until it is deleted, although its cell's lease has ended."""
    return patch.object(owners, "lease_holds", lambda session: Created("nothing", 0))


@bug("promise 2: .* before its intent was durable", "late write")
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


@bug("promise 4: |this needs the key .* of the level", "effects", "placement")
def skipped_hard_rung():
    """The ladder forgets clearance, for every cell and for the auditor too."""
    return patch.object(ladder, "cleared", lambda held, needed, levels: True)


@bug("promise 1: ", "effects", "placement", "lost message", "repeated message")
def forgotten_attempt():
    """A cell that is handed an attempt which it has finished runs it again."""
    start = Worker.start

    def forgetful(worker, job, *more):
        if job.intent in worker.attempts and worker.attempts[job.intent].report is not None:
            del worker.attempts[job.intent]
        return start(worker, job, *more)

    return patch.object(Worker, "start", forgetful)


@bug("promise 3: .* from a past coordinator", "effects", "placement", "large", "stall", "late message")
def unchecked_sender():
    """A peer takes a job without asking the store who coordinates the run."""

    async def trusting(peer_server, request):
        return {(order.job.run, order.job.fence) for order in request.orders}

    return patch.object(PeerServer, "_owned", trusting)


@bug("databases: .* wrote again", "databases", "crash")
def repeated_statement():
    """A statement that was lost on the built-in database runs again on a declared one."""
    return patch.object(Step, "could_act_twice", lambda step, state: False)


@bug("promise 2: .* without the operator", "effects", "holds", "crash")
def ignored_hold():
    """A step that was lost runs again, although its author asked for an operator."""
    decide = Step._decide

    def careless(step, state, result):
        if result.fault is Fault.LOST and not step.stopping:
            step._try(state)
        else:
            decide(step, state, result)

    return patch.object(Step, "_decide", careless)


@bug("unstarted: .* reported as crashed", "effects", "holds", "unloadable worker")
def false_crash():
    """A step whose worker did not load is reported as if it may have run."""
    return patch.object(Attempt, "unstarted", Attempt.crashed)


@bug("stop means stop: ", "effects", "timeouts", "compensation", "large")
def hasty_report():
    """An attempt that is to be killed is reported before it has ended."""

    def hasty(attempt):
        attempt._report(attempt._overdue or INTERRUPTED)

    return patch.object(Attempt, "_kill", hasty)


@bug("KeyError|not its replay's", "snapshots")
def forgetful_snapshot():
    """A saved run loses what its retries remember."""
    dump = serialization.dump
    return patch.object(serialization, "dump", lambda state: dump(replace(state, memories={})))


@bug("limits: |a limit still has", "limits", "effects", "latency")
def unconditional_permits():
    """A cell writes a limit's record without checking that it is as the cell read it."""
    return _ignoring(usage.USAGE)


@bug("concurrency: ", "concurrency", "effects", "latency")
def late_slot():
    """A run is admitted in one commit, and takes its slot in the next."""
    commit = Connection.commit

    async def in_two(store, writes, slots, conditions):
        admitted = await commit(store, [each for each in writes if each not in slots], conditions)
        return admitted and await commit(store, slots)

    def split(store, writes, conditions=()):
        slots = [each for each in writes if isinstance(each, Put) and each.key.startswith(SLOTS)]
        return in_two(store, writes, slots, conditions) if slots else commit(store, writes, conditions)

    return patch.object(Connection, "commit", split)


@bug("schedules: .* has 0 runs", "schedules", "lost request")
def lost_due_time():
    """A schedule moves on in one commit, and its run is made in the next."""
    submit = starts.submit

    async def in_two(storage, new, *more):
        moves = [each for each in new.writes if getattr(each, "key", "").startswith(("schedule/", AGENDA))]
        if moves:
            if await storage.store.commit(moves, new.unless) is None:
                return False
            new = replace(new, writes=[each for each in new.writes if each not in moves], unless=[])
        return await submit(storage, new, *more)

    return patch.object(starts, "submit", in_two)


@bug("reruns: .* ran again", "reruns", "effects")
def forgotten_result():
    """A rerun is not given the last of the results that it should reuse."""
    reusable = reuse.reusable

    def shorter(*arguments):
        return replace(table := reusable(*arguments), results=table.results[:-1])

    return patch.object(reuse, "reusable", shorter)


@bug("reruns: .* has a new effect key", "reruns", "effects")
def forgotten_key():
    """A rerun is not told of the steps that may have taken effect."""
    reusable = reuse.reusable
    return patch.object(reuse, "reusable", lambda *arguments: replace(reusable(*arguments), unfinished=()))


@bug("reruns: the admins were told", "reruns")
def unconditional_rerun():
    """A rerun is made without checking that the run has had none."""
    return _ignoring("rerun/")


@bug("retention: .* under a legal hold", "retention")
def ignored_legal_hold():
    """The sweep finds no hold on any run."""

    async def none(policy, store, run):
        return None

    return patch.object(Policy, "hold_on", none)


@bug("cold records: .* is listed 0 times", "cold records")
def unmoved_indexes():
    """The keys of indexes leave the store, and are not written to the blob store."""
    edited = mover.edited

    def without(writer, root, edits):
        return edited(writer, root, [edit for edit in edits if not edit[0].startswith(INDEXES)])

    return patch.object(mover, "edited", without)


@bug("remotes: more children ran", "remotes", "lost message", "repeated message")
def unconditional_remote_start():
    """A start that another mesh repeats makes another run."""
    prepare = starts.prepare

    def keyless(*arguments, **options):
        new = prepare(*arguments, **options)
        return replace(new, unless=new.unless[:1]) if new.summary.caller else new

    return patch.object(starts, "prepare", keyless)


@bug("promise 1: .* has a second child", "remotes", "holds")
def forgotten_child():
    """A retry does not know that its step's child has completed."""
    return patch.object(MachineAttempt, "_keep_child", lambda *_: None)
