"""Getting a run's effects placed, started and reported."""

import logging
from functools import lru_cache, partial
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.reports import closing, wrong_code
from cellmesh.coordinator.core.requests import EffectRequest
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.driver.ports import Claimant, Dispatch, Job, Reservation
from cellmesh.coordinator.driver.throttle import SMALL_RESULT, Throttle
from cellmesh.coordinator.runs import keys
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.proofs import BadProof, check_proof, needs_proof
from cellmesh.journal.records import Kind, Record
from cellmesh.placement.ladder import Requirements

log = logging.getLogger("cellmesh")


_EXECUTING = Kind.EXECUTING
_asked_by = lru_cache(4096)(Requirements.asked_by)
_is_stranded = attrgetter("reservation.stranded")


class _Attempt(Struct):
    request: EffectRequest
    need: Requirements
    """A migration that would change it before the attempt has a cell begins another attempt."""
    reservation: Reservation


class Attempts:
    def __init__(self, context: RunContext, dispatch: Dispatch, cell: str, throttle: Throttle) -> None:
        self._throttle = throttle
        self._context, self._dispatch, self._cell = context, dispatch, cell
        self._party = context.summary.tenant, context.summary.root or context.summary.id
        self.open: dict[int, _Attempt] = {}
        """By the id of their request."""
        self.stranded: set[int] = set()
        """The requests that no live cell fits."""
        self._closed: list[Reservation] = []
        """Of attempts whose end is not durable yet."""
        self.paused = False
        """No further attempt is placed: the run is about to get a new owner."""

    def see_to(self, request: EffectRequest) -> None:
        """Bring the world into line with an attempt that appeared or changed."""
        context, id = self._context, request.id
        if (attempt := self.open.get(id)) is not None:
            attempt.request = request
            if request.stopping:
                context.agenda.durably(attempt.reservation.stop)
            return
        origin = context.run.origin
        need = _asked_by(context.run.need(request), origin.tenant, origin.workflow)
        step = Claimant(self._party, context.run.id, request.path, request.attempt, request.effect)
        if request.placed is None:
            reservation = self._dispatch.reserve(need, step, partial(context.agenda.soon, self._place, id))
            if reservation.assignment is not None or reservation.stranded:
                context.agenda.soon(self._place, id)
        else:
            reservation = self._dispatch.attach(request.placed, step)
            context.agenda.durably(self._start, id)
        self.open[id] = _Attempt(request, need, reservation)

    def forget(self, id: int) -> bool:
        """False if the request was not an attempt's."""
        if (attempt := self.open.pop(id, None)) is None:
            return False
        self.stranded.discard(id)
        if not self._closed:
            self._context.agenda.durably(self._release_closed)
        self._closed.append(attempt.reservation)
        return True

    def are_under_way(self) -> bool:
        """Whether any has a cell, or waits for one that is live."""
        return not all(map(_is_stranded, self.open.values()))

    def unplaced(self) -> list[EffectRequest]:
        return [each.request for each in self.open.values() if each.request.placed is None]

    def detach(self) -> None:
        for reservation in (*(each.reservation for each in self.open.values()), *self._closed):
            reservation.detach()
        self.open.clear()
        self._closed.clear()

    def _release_closed(self) -> None:
        closed, self._closed = self._closed, []
        for reservation in closed:
            reservation.release()

    def _place(self, id: int) -> None:
        if (attempt := self.open.get(id)) is None:
            return
        context, request, reservation = self._context, attempt.request, attempt.reservation
        if reservation.stranded:
            self.stranded.add(id)
        else:
            self.stranded.discard(id)
        if self.paused or (assignment := reservation.assignment) is None or request.placed:
            return
        executing = Record(
            _EXECUTING,
            context.now(),
            request.path,
            request.attempt,
            None,
            assignment.cell,
            assignment.detail,
            objects=assignment.objects,
        )
        if context.apply(executing):
            context.agenda.durably(self._start, id)

    def _start(self, id: int) -> None:
        if (attempt := self.open.get(id)) is None:
            return
        context, request = self._context, attempt.request
        observer, scope = context.appender.observer, context.run.origin.key_scope
        job = Job(
            context.run.id,
            context.appender.fence,
            context.appender.chain.intent(request.path),
            request.path,
            request.attempt,
            request.effect,
            request.arguments,
            attempt.need,
            context.summary.tenant,
            context.run.origin.workflow,
            context.run.deadline(request.path),
            request.supervision,
            context.summary.root,
            request.node.input is not None and request.node.input.constant,
            observer.traceparent(request.path, request.attempt) if observer and observer.traced else None,
            request.inherited_key or (scope and keys.effect_key(scope, request.path)),
        )
        if request.stopping:
            attempt.reservation.stop()
        attempt.reservation.start(job, lambda report: context.agenda.soon(self._reported, id, job, report))

    def _reported(self, id: int, job: Job, report: Record) -> None:
        context = self._context
        if (attempt := self.open.get(id)) is None:
            return
        size = len(report.payload or b"")
        admitted = size <= SMALL_RESULT or self._throttle.admits(
            size, partial(self._reported, id, job, report)
        )
        if admitted is False:
            return
        report = replace(report, time=context.now())
        if admitted and self._proven(job, report) and context.apply(report):
            return
        cause = "that cannot be accepted" if admitted else "for which the store has no room"
        lost = Result(None, ERROR, Fault.LOST, f"the cell that had the step sent a report {cause}")
        cell = attempt.request.placed.cell if attempt.request.placed else None
        context.apply(closing(lost, context.now(), job.path, job.attempt, cell, unreported=True))

    def _proven(self, job: Job, report: Record) -> bool:
        if report.path != job.path or report.attempt != job.attempt:
            return False
        if job.need.code and (objection := wrong_code(report, job.need.code)):
            log.warning("run %s: a report from %s was refused: %s", job.run, report.cell, objection)
            return False
        if report.proof is not None or (report.cell != self._cell and needs_proof(report, self._cell)):
            try:
                check_proof(self._context.storage.trust, job.run, job.intent, report)
            except (BadProof, Untrusted) as error:
                log.warning("run %s: a receipt from %s was refused: %s", job.run, report.cell, error)
                return False
        return True
