"""The verdict, from the evidence alone. A check that had nothing to look at fails."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from bench.chaos.evidence import Attempt, Effect, Evidence, Fault, Trace
from bench.chaos.faults import FREEZE_A_CELL, KINDS

FAULTS_A_MINUTE = 300 / 30
WAKING_MS = 1000
"""How soon after its thaw a cell begins an effect that it had already checked."""
WARM_UP_SECONDS = 420
"""Retention's window, a round of its sweep and two rounds of compaction, with a minute to spare."""
LONG_SECONDS = 720
"""A shorter run gets figures for its traces and its use of resources, but no verdict on them."""
LEVELS = (
    ("memory", "megabytes", " MB", 0.1, 0),
    ("tasks", "tasks", "", 0.2, 5),
    ("sockets", "sockets", "", 0.2, 3),
    ("etcd's size in use", "etcd_megabytes", " MB", 0.15, 0),
)
"""The name, the field of a sample, its unit, and by what share plus what amount its level may grow."""


class Finding(Struct, frozen=True):
    check: str
    measured: str
    failures: Sequence[str]
    judged: bool = True


def judge(evidence: Evidence) -> list[Finding]:
    checks = faults, traces, runs, keys, outputs, repeats, intents, zones, forks, bundles, ledger, processes
    return [*(check(evidence) for check in checks), *levels(evidence)]


def faults(evidence: Evidence) -> Finding:
    dealt, wanted = Counter(fault.kind for fault in evidence.faults), evidence.seconds / 60 * FAULTS_A_MINUTE
    failures = [f"never dealt: {kind}" for kind in KINDS if not dealt[kind]]
    if dealt.total() < round(wanted):
        failures.append(f"fewer than {round(wanted)}")
    return Finding("enough faults, of every kind", f"{dealt.total()}, of {len(dealt)} kinds", failures)


def traces(evidence: Evidence) -> Finding:
    found, judged = evidence.traces, evidence.seconds >= LONG_SECONDS
    failures = [f"no {trace}" for trace in Trace if judged and not found[trace]]
    measured = ", ".join(f"{found[trace]:,} {trace}" for trace in Trace)
    return Finding("the faults reach the runs", measured, failures, judged)


def runs(evidence: Evidence) -> Finding:
    orders = evidence.orders
    lost = [
        f"{each.run} is {each.status or 'gone, or not over'}" for each in orders if each.status != "completed"
    ]
    return _over("every acknowledged run completes", len(orders), "runs", lost)


def keys(evidence: Evidence) -> Finding:
    starts = Counter(order.key for order in evidence.orders)
    failures = [f"{key} started {count} runs" for key, count in starts.items() if count > 1]
    known = evidence.journals.keys() | {order.run for order in evidence.orders}
    strangers = {run for run, _ in evidence.leaves} - known
    failures += [f"{run} is in the ledger, but is no acknowledged run or child" for run in sorted(strangers)]
    return _over("a key starts one run", len(starts), "keys", failures)


def outputs(evidence: Evidence) -> Finding:
    completed = [order for order in evidence.orders if order.status == "completed"]
    wrong = [f"{o.run} gave {o.output}, not {o.expected}" for o in completed if o.output != o.expected]
    return _over("outputs are right", len(completed), "outputs", wrong)


def repeats(evidence: Evidence) -> Finding:
    """Promise 1, and the limit of promise 3: a cell that is frozen after its last check acts as it wakes."""
    begun = Counter((effect.key, effect.attempt) for effect in evidence.effects)
    failures = [f"attempt {number} at {key} began {n} times" for (key, number), n in begun.items() if n > 1]
    excused = 0
    for effect in evidence.effects:
        attempts = evidence.attempts.get(effect.key, {})
        for number, attempt in attempts.items():
            if attempt.completed is None or (effect.attempt <= number and effect.time <= attempt.completed):
                continue
            if effect.attempt < number and _on_waking(effect, attempts.get(effect.attempt), evidence.faults):
                excused += 1
            else:
                failures.append(f"{effect} began after attempt {number} had completed")
    things = f"effects, {excused} of them late on a cell that had been frozen"
    return _over("no completed step begins again", len(evidence.effects), things, failures)


def _on_waking(effect: Effect, attempt: Attempt | None, dealt: Sequence[Fault]) -> bool:
    return attempt is not None and any(
        fault.kind == FREEZE_A_CELL
        and effect.cell in fault.hosts
        and attempt.placed <= fault.began + WAKING_MS
        and fault.began <= effect.time <= fault.ended + WAKING_MS
        for fault in dealt
    )


def intents(evidence: Evidence) -> Finding:
    failures = []
    for effect in evidence.effects:
        attempt = evidence.attempts.get(effect.key, {}).get(effect.attempt)
        if attempt is None or attempt.cell != effect.cell or attempt.placed > effect.time:
            failures.append(f"{effect} follows no entry that placed it there")
    begun = {(effect.key, effect.attempt) for effect in evidence.effects}
    for key, attempts in evidence.attempts.items():
        for number, attempt in attempts.items():
            if attempt.completed is not None and (key, number) not in begun:
                failures.append(f"attempt {number} at {key} completed, but never began")
    return _over("effects and journals agree", len(evidence.attempts), "steps", failures)


def zones(evidence: Evidence) -> Finding:
    """A node that is bound to a zone has that zone's name."""
    bound = [
        (key, attempt)
        for key, attempts in evidence.attempts.items()
        for attempt in attempts.values()
        if attempt.node in evidence.zones.values()
    ]
    astray = [f"{key} ran on {each.cell}" for key, each in bound if evidence.zones[each.cell] != each.node]
    return _over("steps stay in their zone", len(bound), "attempts", astray)


def forks(evidence: Evidence) -> Finding:
    compared = [sighting for sighting in evidence.sighted if sighting[0] in evidence.journals]
    forked = [
        f"entry {seq} of {run} was once another than its bundle has"
        for run, seq, entry in compared
        if evidence.journals[run][seq : seq + 1] != [entry]
    ]
    things = f"of {sum(map(len, evidence.journals.values())):,} entries also seen by a watch"
    return _over("no journal forks", len(compared), things, forked)


def bundles(evidence: Evidence) -> Finding:
    verified = [order for order in evidence.orders if order.verdict is not None]
    bad = [f"{order.run} is {order.verdict}" for order in verified if order.verdict != "complete"]
    return _over("every bundle is `complete`", len(verified), "bundles", bad)


def ledger(evidence: Evidence) -> Finding:
    if (audit := evidence.audit) is None:
        return Finding("the ledger audits", "", ["there is no export"])
    failures = [
        f"the ledger lacks the start or the seal of {run}"
        for run, hashes in evidence.journals.items()
        if not {(run, hashes[0]), (run, hashes[-1])} <= evidence.leaves
    ]
    if audit.verdict != "complete":
        found = audit.problem or [*audit.missing, *audit.changed, *audit.invalid][:5]
        failures.append(f"the audit says {audit.verdict}: {found}")
    if not audit.since:
        failures.append("there was no checkpoint to keep halfway")
    things = f"leaves, {audit.since or 0:,} at the kept checkpoint; {len(audit.removed):,} runs removed"
    return _over("the ledger audits", audit.leaves, things, failures)


def processes(evidence: Evidence) -> Finding:
    return Finding("no crash, hang or refusal", f"{len(evidence.mishaps)} seen", evidence.mishaps)


def levels(evidence: Evidence) -> Iterator[Finding]:
    """The lower quartile, in the first and the last third of the time after the warm-up.

    A leak raises it. A backlog after a fault, or on a busy machine, does not.
    """
    end = evidence.seconds
    judged = end >= LONG_SECONDS
    start = WARM_UP_SECONDS if judged else 0
    third = (end - start) / 3
    early = [sample for sample in evidence.samples if start <= sample.seconds <= start + third]
    late = [sample for sample in evidence.samples if end - third <= sample.seconds <= end]
    for name, field, unit, share, amount in LEVELS:
        if not (early and late):
            yield Finding(f"level: {name}", "", ["a window has no sample"])
            continue
        before, after = (sorted(getattr(s, field) for s in some)[len(some) // 4] for some in (early, late))
        limit = before * (1 + share) + amount
        measured = f"{before:.1f}{unit} early, {after:.1f}{unit} late; limit {limit:.1f}{unit}"
        yield Finding(f"level: {name}", measured, ["it grew"] if judged and after > limit else [], judged)


def _over(check: str, count: int, things: str, failures: Sequence[str]) -> Finding:
    return Finding(check, f"{count:,} {things}", failures if count else [*failures, "nothing was checked"])
