"""The verdict on a bundle: who wrote its journals, and whether the runs obeyed their documents."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from msgspec.structs import replace

from cellmesh.coordinator.audit import family
from cellmesh.coordinator.audit.examiner import Examiner
from cellmesh.coordinator.audit.family import Launch
from cellmesh.coordinator.audit.findings import Remote, Report, Rule, Word
from cellmesh.dsl.model import Workflow
from cellmesh.executors.machine import Effect
from cellmesh.journal import verify as chains
from cellmesh.journal.attesters import Attesters, ProvenTimes, anchored_times
from cellmesh.journal.bundles import Heading, Source, open_bundle, reopenable
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.reader import Entry, Invalid
from cellmesh.journal.verify import Problem, RunReport, Verdict

__all__ = ["EntryObserver", "Report", "Verdict", "verify"]

EntryObserver: TypeAlias = Callable[[str, Workflow, Entry, Effect | None], None]
"""Is shown each entry that passed, with its run, that run's document, and any effect that replay gives it."""

_WORST_FIRST = (
    Verdict.INVALID,
    Verdict.UNTRUSTED_KEY,
    Verdict.MOCKED,
    Verdict.UNPROVEN,
    Verdict.VALID_SO_FAR,
    Verdict.REDACTED,
)


def verify(
    bundle: Source,
    trust: Trust,
    *,
    bundles: Sequence[Source] = (),
    roots: Sequence[Trust] = (),
    attesters: Attesters | None = None,
    observer: EntryObserver | None = None,
) -> Report:
    """Check a `bundle` offline against the root in `trust`, and give a report. No content makes it raise.

    A bundle is its bytes, its bytes in chunks, or the path of a file, whose reading may raise `OSError`.
    `bundles` and `roots` are those of children on other meshes. `observer` is shown each entry that passed.
    With `attesters`, each run's `ended` has its proven times, and this mesh's runs must have their word.
    """
    return _report(_Audit(observer, bundles, (*roots, trust), attesters=attesters), bundle, trust)


def verify_alone(
    bundle: Source, trust: Trust, begun: Callable[[Heading], None], observer: EntryObserver | None = None
) -> Report:
    """`begun` is told of each run that the check reaches, whether or not it then passes."""
    return _report(_Audit(observer, (), (trust,), begun), bundle, trust)


def _report(audit: "_Audit", bundle: Source, trust: Trust) -> Report:
    audit.examine(bundle, trust)
    while audit.problem is None and audit.crossings:
        audit.cross(*audit.crossings.popleft())
    if any(run.unattested and run.mesh == trust.mesh for run in audit.runs):
        audit.verdicts.add(Verdict.UNPROVEN)
    passed = [audit.examiners[run.mesh, run.run] for run in audit.runs]
    return Report(
        verdict=next((verdict for verdict in _WORST_FIRST if verdict in audit.verdicts), Verdict.COMPLETE),
        mesh=trust.mesh,
        anchored=audit.problem is None and all(run.checkpoint is not None for run in audit.runs),
        runs=tuple(audit.runs),
        problem=audit.problem,
        on_word=tuple(reliance for examiner in passed for reliance in examiner.reliances()),
        unchecked=tuple(decision for examiner in passed for decision in examiner.unchecked),
        remotes=tuple(audit.remotes),
        absent=tuple(audit.absent),
    )


class _RunCheck:
    def __init__(self, heading: Heading, trust: Trust, alone: bool, observer: EntryObserver | None) -> None:
        self._run, self._redacted = heading.run, heading.redacted
        self._trust, self._alone, self._observer = trust, alone, observer
        self.examiner: Examiner | None = None

    def entry(self, entry: Entry) -> None:
        try:
            if self.examiner is None:
                self.examiner = Examiner(self._run, self._trust, entry, self._redacted)
                if self._alone:
                    self.examiner.stands_alone()
            else:
                self.examiner.take(entry)
        except (Invalid, Untrusted):
            raise
        except Exception as error:
            # The core trusts the shape of what a coordinator wrote, and a dishonest one can sign anything.
            raise Invalid(entry.seq, Rule.DECISION, f"it cannot be replayed: {error!r:.200}") from None
        if self._observer is not None:
            self._observer(self._run, self.examiner.plan.workflow, entry, self.examiner.effect(entry))

    def end(self) -> None:
        if self.examiner is not None:
            self.examiner.end()


class _Audit:
    def __init__(
        self,
        observer: EntryObserver | None,
        bundles: Iterable[Source],
        roots: Iterable[Trust],
        begun: Callable[[Heading], None] = lambda heading: None,
        attesters: Attesters | None = None,
    ) -> None:
        self._observer, self._begun, self._attesters = observer, begun, attesters
        self._roots = {trust.mesh: trust for trust in roots}
        self._further: dict[str, Source] = {}
        self.examiners: dict[tuple[str, str], Examiner] = {}
        self.crossings: deque[tuple[Examiner, Launch]] = deque()
        self.verdicts: set[Verdict] = set()
        self.problem: Problem | None = None
        self.runs: list[RunReport] = []
        self.remotes: list[Remote] = []
        self.absent: list[str] = []
        for number, data in enumerate(map(reopenable, bundles), 1):
            try:
                self._further[next(open_bundle(data)[1])[0].run] = data
            except Malformed as error:
                self._refuse(Problem(None, None, "bundle", f"further bundle {number}: {error}"))

    def examine(self, bundle: Source, trust: Trust) -> None:
        checks: dict[str, _RunCheck] = {}
        times: dict[str, tuple[ProvenTimes | None, list[str]] | Malformed] = {}

        def check_for(heading: Heading, trust: Trust) -> _RunCheck:
            self._begun(heading)
            if self._attesters is not None:
                try:
                    times[heading.run] = anchored_times(self._attesters, trust.mesh, heading)
                except Malformed as error:  # Kept for last, since a changed entry is the likelier cause.
                    times[heading.run] = error
            checks[heading.run] = _RunCheck(heading, trust, not checks, self._observer)
            return checks[heading.run]

        report = chains.verify(bundle, trust, check_for)
        passed = {run.run: examiner for run in report.runs if (examiner := checks[run.run].examiner)}
        self.examiners.update(((trust.mesh, run), examiner) for run, examiner in passed.items())
        self.verdicts.add(report.verdict)
        self.problem = self.problem or report.problem
        self.runs += [self._dated(run, times[run.run]) for run in report.runs] if times else report.runs
        for examiner in passed.values():
            if examiner.outside.origin.is_test:
                self.verdicts.add(Verdict.MOCKED)
            for launch in examiner.launches:
                if launch.detail.remote is not None:
                    self.crossings.append((examiner, launch))
                elif self.problem is None:
                    self._meet(launch, passed.get(_child(launch)))

    def _dated(self, run: RunReport, times: tuple[ProvenTimes | None, list[str]] | Malformed) -> RunReport:
        if isinstance(times, Malformed):
            self._refuse(Problem(run.run, None, Rule.TIME, str(times)))
            return run
        return replace(run, ended=times[0], unattested=tuple(times[1]))

    def _meet(self, launch: Launch, child: Examiner | None) -> None:
        if child is not None:
            self._compare(launch, child, family.start_objection)
        elif launch.ended is not None:
            message = (
                f"it says that the child {_child(launch)} has ended, but the bundle does not hold that run"
            )
            self._refuse(Problem(launch.parent, launch.seq, Rule.CHILD, message))
        else:
            self.absent.append(_child(launch))
            self.verdicts.add(Verdict.VALID_SO_FAR)

    def cross(self, parent: Examiner, launch: Launch) -> None:
        mesh, run = launch.news.mesh, launch.news.remote_run
        child = None
        if mesh is not None and run is not None:
            if (mesh, run) not in self.examiners and mesh in self._roots and run in self._further:
                self.examine(self._further.pop(run), self._roots[mesh])
            child = self.examiners.get((mesh, run))
        if child is not None:
            self._compare(launch, child, family.remote_start_objection)
        elif launch.ended is not None:
            parent.rely(Word.REMOTE, launch.seq)
        self.remotes.append(
            Remote(launch.parent, launch.seq, launch.detail.remote or "", mesh, run, child is not None)
        )

    def _compare(
        self, launch: Launch, child: Examiner, started: Callable[[Launch, family.Outside], str | None]
    ) -> None:
        objection: str | None = "what it says of its child is malformed"
        with suppress(ValueError, TypeError):
            objection = family.ending_objection(launch, child.outside) or started(launch, child.outside)
        if objection is not None:
            self._refuse(Problem(launch.parent, launch.seq, Rule.CHILD, objection))

    def _refuse(self, problem: Problem) -> None:
        if self.problem is None:
            self.problem = problem
            self.verdicts.add(Verdict.INVALID)


def _child(launch: Launch) -> str:
    return launch.detail.run
