"""Getting a run's effects placed, started and reported."""

import logging
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core.state import Alarm
from cellmesh.coordinator.core.work import Work, closing
from cellmesh.coordinator.driver.desk import Desk
from cellmesh.coordinator.driver.ports import Dispatch, Job, Ticket
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.proofs import BadProof, check_proof, needs_proof
from cellmesh.journal.records import Kind, Record
from cellmesh.placement.ladder import Requirements

log = logging.getLogger("cellmesh")


class Attempts:
    def __init__(self, desk: Desk, dispatch: Dispatch, cell: str) -> None:
        self._desk, self._dispatch, self._cell = desk, dispatch, cell
        self.tickets: dict[Work, Ticket] = {}
        self._closed: dict[Ticket, None] = {}
        """Of attempts whose end is not durable yet."""
        self.paused = False
        """No further attempt is placed: the run is about to change hands."""

    def notice(self, work: Work) -> None:
        """Bring the world into line with an attempt that appeared, changed or closed."""
        desk, ticket = self._desk, self.tickets.get(work)
        if not desk.run.state.is_open(work):
            if ticket is not None:
                del self.tickets[work]
                self._closed[ticket] = None
                desk.durably(partial(self._release, ticket))
            return
        if ticket is None and work.placed is None:
            seated = partial(desk.soon, partial(self._seat, work))
            self.tickets[work] = self._dispatch.reserve(self._need(work), seated)
            seated()
        elif ticket is None and work.placed is not None:
            ticket = self.tickets[work] = self._dispatch.attach(work.placed)
            desk.durably(partial(self._start, work, ticket))
        elif ticket is not None and work.stopping:
            desk.durably(ticket.stop)

    def detach(self) -> None:
        for ticket in (*self.tickets.values(), *self._closed):
            ticket.detach()
        self.tickets.clear()
        self._closed.clear()

    def _need(self, work: Work) -> Requirements:
        plan, run = self._desk.plan, self._desk.summary
        return plan.need(work.node, work.effect, work.path).asked_by(run.tenant, run.workflow)

    def _release(self, ticket: Ticket) -> None:
        del self._closed[ticket]
        ticket.release()

    def _seat(self, work: Work) -> None:
        desk, ticket = self._desk, self.tickets.get(work)
        if self.paused or ticket is None or work.placed is not None or (seat := ticket.seat) is None:
            return
        executing = Record(
            Kind.EXECUTING,
            desk.now(),
            work.path,
            work.attempt,
            None,
            seat.cell,
            seat.detail,
            objects=seat.objects,
        )
        if desk.apply(executing):
            desk.durably(partial(self._start, work, ticket))

    def _start(self, work: Work, ticket: Ticket) -> None:
        desk = self._desk
        if not desk.run.state.is_open(work):
            return
        timeout = desk.run.state.timers.armed.get((work.path, Alarm.TIMEOUT))
        job = Job(
            desk.summary.id,
            desk.appender.fence,
            desk.appender.chain.intent(work.path),
            work.path,
            work.attempt,
            work.effect,
            work.arguments,
            self._need(work),
            desk.summary.tenant,
            desk.summary.workflow,
            None if timeout is None else timeout.deadline,
        )
        if work.stopping:
            ticket.stop()
        ticket.start(job, lambda report: desk.soon(partial(self._reported, work, job, report)))

    def _reported(self, work: Work, job: Job, report: Record) -> None:
        desk = self._desk
        if not desk.run.state.is_open(work):
            return
        report = replace(report, time=desk.now())
        if self._proven(job, report) and desk.apply(report):
            return
        lost = Result(
            None, ERROR, Fault.LOST, "the cell that had the step sent a report that cannot be accepted"
        )
        cell = work.placed.cell if work.placed else None
        desk.apply(closing(lost, desk.now(), work.path, work.attempt, cell, unreported=True))

    def _proven(self, job: Job, report: Record) -> bool:
        if (report.path, report.attempt) != (job.path, job.attempt):
            return False
        if report.proof is not None or needs_proof(report, self._cell):
            try:
                check_proof(self._desk.storage.trust, job.run, job.intent, report)
            except (BadProof, Untrusted) as error:
                log.warning("run %s: a receipt from %s was refused: %s", job.run, report.cell, error)
                return False
        return True
