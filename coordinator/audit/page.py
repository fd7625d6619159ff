"""A report as one self-contained page, for a reader who is no programmer."""

from collections import defaultdict
from collections.abc import Iterator

from markupsafe import Markup

from cellmesh.coordinator.audit.elements import table, tag, whole_page
from cellmesh.coordinator.audit.findings import Report, Rule, decision_text
from cellmesh.coordinator.audit.report_section import section
from cellmesh.coordinator.audit.timeline import MAX_ROWS, Timelines
from cellmesh.journal.records import Kind
from cellmesh.journal.verify import Problem, Verdict

_VERDICTS = {
    Verdict.COMPLETE: (
        "good",
        "The record is genuine and the rules were followed",
        "Its record is unchanged and whole, and every decision follows from the workflow's document.",
    ),
    Verdict.VALID_SO_FAR: (
        "warn",
        "The record is in order so far",
        "It stops before the end of the run. Ask for a new export once the run has ended.",
    ),
    Verdict.REDACTED: (
        "warn",
        "The record is genuine, but data was removed from it",
        "What remains of its record is in order. Whatever depends on the removed data could not be checked.",
    ),
    Verdict.MOCKED: (
        "warn",
        "This is the record of a test, not of real work",
        "Mocks took the place of its steps, and perhaps of its approvals. The rest is in order.",
    ),
    Verdict.UNPROVEN: (
        "warn",
        "The record is genuine, but its time is not confirmed",
        "A witness or timestamp authority that you named has not attested that the run had ended.",
    ),
    Verdict.INVALID: (
        "bad",
        "This record cannot be relied on",
        "It was changed or damaged, or the run did not follow its workflow.",
    ),
    Verdict.UNTRUSTED_KEY: (
        "bad",
        "This record is signed with a key that is not trusted",
        "The key has been revoked, or the root file that was used is not this mesh's current one.",
    ),
}
_AUTHENTIC = "Every entry is signed with a certified key, in order, and unchanged"
_CHECKS: dict[str, str] = {
    Rule.DOCUMENT: "The workflow's document is the one that the run began with",
    Rule.SCHEMA: "The input has the form that the document asks for",
    Rule.DECISION: "Every branch, gate and other decision comes out the same when it is made again",
    Rule.VOTE: "Every vote is from a person who was allowed to cast it, and counts once",
    Rule.QUORUM: "No approval passed with too few votes",
    Rule.PLACEMENT: "Every step ran on a cell with the required location and clearance",
    Rule.CODE: "Every step that requires certain code ran that code",
    Rule.COORDINATOR: "Every coordinator was cleared to see the run's data",
    Rule.TIMER: "No deadline was ignored",
    Rule.CHILD: "Every child run began and ended as its parent says",
}
_ARISES_WITH: dict[str, Kind] = {Rule.VOTE: Kind.VOTE, Rule.QUORUM: Kind.VOTE, Rule.CHILD: Kind.CHILD}
_NEED_NO_PAYLOAD = (Rule.DOCUMENT, Rule.PLACEMENT, Rule.CODE, Rule.COORDINATOR)
_GLOSSARY = (
    "A mesh is a group of computers, called cells, that run workflows together. The cell in charge of a run "
    "is its coordinator. It signs each thing that happens as an entry of the run's record."
)


def page(report: Report, timelines: Timelines, bundle_hash: bytes) -> str:
    tone, headline, meaning = _VERDICTS[report.verdict]
    passed = {run.run for run in report.runs} if report.problem is None else set()
    body = [
        tag(
            "header",
            tag("small", "Audit report. Verdict: ", tag("code", report.verdict)),
            tag("h1", headline),
            tag("p", *_gist(report, timelines), meaning),
            *_problem(report.problem),
            css=tone,
        ),
        tag("p", tag("small", _GLOSSARY)),
    ]
    for number, timeline in enumerate(timelines.by_run.values()):
        body += section(timeline, timelines.undoing(timeline), number == 0, timeline.run in passed)
    if (more := timelines.counts[Kind.START] - len(timelines.by_run)) > 0:
        further = f"{more:,} further child {'run' if more == 1 else 'runs'}"
        body.append(tag("p", f"Not shown, but checked in the same way: {further}."))
    body += [tag("h2", "The checks made"), table(("Check", "Result"), _checks(report, timelines))]
    if report.problem is None:
        body += _limits(report)
    return whole_page(report.verdict, body, report.mesh, bundle_hash, "verify")


def _gist(report: Report, timelines: Timelines) -> Iterator[str]:
    """A good verdict on a run that failed must not read as a run that went well."""
    if report.problem is None and (run := report.runs[0]).sealed:
        yield f"This run of “{timelines.by_run[run.run].origin.workflow}” ended as {run.outcome}. "
        if run.ended is not None and (run.ended.after or run.ended.before):
            yield f"Outside parties prove that it ended {run.ended}. "


def _problem(problem: Problem | None) -> Iterator[Markup]:
    if problem is not None:
        where = "The file" if problem.run is None else f"Run {problem.run}"
        where += "" if problem.seq is None else f", entry {problem.seq}"
        yield tag("p", tag("strong", where, ": "), problem.message)


def _checks(report: Report, timelines: Timelines) -> Iterator[tuple[str, Markup]]:
    failed = None if report.problem is None else _CHECKS.get(report.problem.rule, _AUTHENTIC)
    partial = any(run.redacted for run in report.runs)

    def result(check: str, applies: bool, whole: bool) -> tuple[str, Markup]:
        if failed is not None:
            tone, words = ("bad", "failed") if check == failed else ("idle", "not finished")
        elif not applies:
            tone, words = "idle", "does not arise"
        else:
            tone, words = ("good", "passed") if whole else ("warn", "passed in part")
        return check, tag("mark", words, css=tone)

    yield result(_AUTHENTIC, True, True)
    unfollowed = report.absent or not all(remote.followed for remote in report.remotes)
    for rule, check in _CHECKS.items():
        whole = (rule in _NEED_NO_PAYLOAD or not partial) and not (rule is Rule.CHILD and unfollowed)
        yield result(check, timelines.counts[_ARISES_WITH.get(rule, Kind.START)] > 0, whole)
    anchored = "The run is entered in the mesh's ledger, where deleting or rewriting it would show"
    if failed is None and not report.anchored:
        yield anchored, tag("mark", "not shown", css="warn")
    else:
        yield result(anchored, True, True)


def _limits(report: Report) -> Iterator[Markup]:
    yield tag("h2", "What rests on the coordinator's word")
    yield tag("p", "The coordinator signed these things, and nothing else in the record can confirm them.")
    entries: dict[str, int] = defaultdict(int)
    for reliance in report.on_word:
        entries[reliance.text] += len(reliance.entries)
    counts = ((text, f" ({count:,} entries)" if count > 1 else "") for text, count in entries.items())
    yield tag("ul", *(tag("li", text[0].upper() + text[1:], count) for text, count in counts))
    missing = [f"{child}, which has not ended" for child in report.absent]
    missing += [f"{each.run or 'A run'} on {each.remote}" for each in report.remotes if not each.followed]
    if missing:
        yield tag("h2", "Child runs that were not checked")
        yield tag("ul", *(tag("li", line) for line in missing[:MAX_ROWS]))
    if report.unchecked:
        yield tag("h2", "Decisions that could not be made again")
        count = "1 entry" if len(report.unchecked) == 1 else f"{len(report.unchecked):,} entries"
        yield tag("p", f"These follow data that was removed: {count}.")
        rows = (
            (
                each.node or "The run",
                decision_text(each.kind),
                each.outcome,
                each.seq,
                tag("code", each.run),
            )
            for each in report.unchecked[:MAX_ROWS]
        )
        yield table(("Step", "Decision", "Outcome", "Entry", "Run"), rows)
