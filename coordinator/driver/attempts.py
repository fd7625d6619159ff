"""Getting a run's effects placed, started and reported."""

import logging
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core.reports import closing, wrong_code
from cellmesh.coordinator.core.requests import EffectRequest
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.driver.ports import Claimant, Dispatch, Job, Reservation
from cellmesh.coordinator.driver.throttle import Throttle
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.proofs import BadProof, check_proof, needs_proof
from cellmesh.journal.records import Kind, Record
from cellmesh.placement.ladder import Requirements

log = logging.getLogger("cellmesh")


class Attempts:
    def __init__(self, context: RunContext, dispatch: Dispatch, cell: str, throttle: Throttle) -> None:
        self._throttle = throttle
        self._context, self._dispatch, self._cell = context, dispatch, cell
        self.reservations: dict[int, Reservation] = {}
        """By the id of their request."""
        self._requests: dict[int, EffectRequest] = {}
        self._needs: dict[int, Requirements] = {}
        """A migration that changes those of an attempt with no cell begins another."""
        self.stranded: set[int] = set()
        """The requests that no live cell fits."""
        self._closed: dict[Reservation, None] = {}
        """Of attempts whose end is not durable yet."""
        self.paused = False
        """No further attempt is placed: the run is about to get a new owner."""

    def see_to(self, request: EffectRequest) -> None:
        """Bring the world into line with an attempt that appeared or changed."""
        agenda, id, reservation = self._context.agenda, request.id, self.reservations.get(request.id)
        self._requests[id] = request
        if reservation is not None:
            if request.stopping:
                agenda.durably(reservation.stop)
            return
        need, claimant = self._need(request), self._claimant(request)
        self._needs[id] = need
        if request.placed is None:
            assigned = partial(agenda.soon, partial(self._place, id))
            self.reservations[id] = self._dispatch.reserve(need, claimant, assigned)
            assigned()
        else:
            reservation = self.reservations[id] = self._dispatch.attach(request.placed, claimant)
            agenda.durably(partial(self._start, id, reservation))

    def forget(self, id: int) -> bool:
        """False if the request was not an attempt's."""
        if (reservation := self.reservations.pop(id, None)) is None:
            return False
        del self._requests[id], self._needs[id]
        self.stranded.discard(id)
        self._closed[reservation] = None
        self._context.agenda.durably(partial(self._release, reservation))
        return True

    def unplaced(self) -> list[EffectRequest]:
        return [request for request in self._requests.values() if request.placed is None]

    def detach(self) -> None:
        for reservation in (*self.reservations.values(), *self._closed):
            reservation.detach()
        self.reservations.clear()
        self._closed.clear()

    def _need(self, request: EffectRequest) -> Requirements:
        origin = self._context.run.origin
        return self._context.run.need(request).asked_by(origin.tenant, origin.workflow)

    def _claimant(self, request: EffectRequest) -> Claimant:
        run = self._context.summary
        party = run.tenant, run.root or run.id
        return Claimant(party, run.id, request.path, request.attempt, request.effect)

    def _release(self, reservation: Reservation) -> None:
        del self._closed[reservation]
        reservation.release()

    def _place(self, id: int) -> None:
        context, reservation = self._context, self.reservations.get(id)
        (self.stranded.add if reservation and reservation.stranded else self.stranded.discard)(id)
        if (
            self.paused
            or reservation is None
            or (assignment := reservation.assignment) is None
            or (request := self._requests[id]).placed
        ):
            return
        executing = Record(
            Kind.EXECUTING,
            context.now(),
            request.path,
            request.attempt,
            None,
            assignment.cell,
            assignment.detail,
            objects=assignment.objects,
        )
        if context.apply(executing):
            context.agenda.durably(partial(self._start, id, reservation))

    def _start(self, id: int, reservation: Reservation) -> None:
        context = self._context
        if (request := self._requests.get(id)) is None:
            return
        job = Job(
            context.run.id,
            context.appender.fence,
            context.appender.chain.intent(request.path),
            request.path,
            request.attempt,
            request.effect,
            request.arguments,
            self._needs[id],
            context.summary.tenant,
            context.run.origin.workflow,
            context.run.deadline(request.path),
            request.supervision,
            root=context.summary.root,
            constant=request.node.input is not None and request.node.input.constant,
        )
        if request.stopping:
            reservation.stop()
        reservation.start(job, lambda report: context.agenda.soon(partial(self._reported, id, job, report)))

    def _reported(self, id: int, job: Job, report: Record) -> None:
        context = self._context
        if (request := self._requests.get(id)) is None:
            return
        if (admitted := self._throttle.admits(report, partial(self._reported, id, job, report))) is False:
            return
        report = replace(report, time=context.now())
        if admitted and self._proven(job, report) and context.apply(report):
            return
        cause = "that cannot be accepted" if admitted else "for which the store has no room"
        lost = Result(None, ERROR, Fault.LOST, f"the cell that had the step sent a report {cause}")
        cell = request.placed.cell if request.placed else None
        context.apply(closing(lost, context.now(), job.path, job.attempt, cell, unreported=True))

    def _proven(self, job: Job, report: Record) -> bool:
        if (report.path, report.attempt) != (job.path, job.attempt):
            return False
        if objection := wrong_code(report, job.need.code):
            log.warning("run %s: a report from %s was refused: %s", job.run, report.cell, objection)
            return False
        if report.proof is not None or needs_proof(report, self._cell):
            try:
                check_proof(self._context.storage.trust, job.run, job.intent, report)
            except (BadProof, Untrusted) as error:
                log.warning("run %s: a receipt from %s was refused: %s", job.run, report.cell, error)
                return False
        return True
