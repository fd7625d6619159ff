"""The measurements as Markdown."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median, quantiles

from bench.compare.engines import Engine
from bench.compare.workloads import TARGETS, TRACED, Workload
from bench.rig import print_table, verdict


@dataclass
class Score:
    engine: Engine
    versions: str = ""
    seconds: dict[Workload, list[float]] = field(default_factory=lambda: defaultdict(list))
    syncs_per_step: float | None = None
    latencies: tuple[float, list[float]] | None = None
    failed: bool = False


def print_report(scores: Sequence[Score], workloads: Sequence[Workload]) -> None:
    print(
        "Medians, with the slowest and fastest sample and the number of samples. Syncs are counted on a "
        f"chain of {TRACED.steps}, and include those that a server makes by the clock meanwhile.\n"
    )
    print_table(
        ["engine", *(f"{workload.title}: {workload.unit}" for workload in workloads), "syncs a step"],
        (
            [
                score.engine.name,
                *(_figures(score, workload) for workload in workloads),
                "" if score.syncs_per_step is None else f"{score.syncs_per_step:.2f}",
            ]
            for score in scores
        ),
    )
    if rows := list(target_rows({score.engine.name: score for score in scores if not score.failed})):
        print_table(["workload", "engine", "against", "times its speed", "target", ""], rows)
    if rows := [_latency_row(score.engine, *score.latencies) for score in scores if score.latencies]:
        print_table(["three steps over HTTP", "runs/s: half of its full load", "p50, ms", "p99, ms"], rows)
    print_table(
        ["engine", "versions", "set up as"],
        ([score.engine.name, score.versions, score.engine.setup] for score in scores),
    )


def _latency_row(engine: Engine, rate: float, seconds: list[float]) -> list[str]:
    percentiles = quantiles(seconds, n=100)
    return [engine.name, f"{rate:,.0f}", *(f"{percentiles[n - 1] * 1000:.1f}" for n in (50, 99))]


def _figures(score: Score, workload: Workload) -> str:
    if score.failed:
        return "failed"
    if not (samples := score.seconds[workload]):
        return ""
    middle, slowest, fastest = (workload.figure(pick(samples)) for pick in (median, max, min))
    return f"{middle} ({slowest} to {fastest}; {len(samples)})"


def target_rows(scores: Mapping[str, Score]) -> Iterator[list[str]]:
    for target in TARGETS:
        workload = target.workload
        medians = {
            name: median(each.seconds[workload]) for name, each in scores.items() if each.seconds[workload]
        }
        rivals = [name for name in target.rivals if name in medians]
        if target.engine not in medians or not rivals:
            continue
        fastest = min(rivals, key=medians.__getitem__)
        speed = medians[fastest] / medians[target.engine]
        outcome = verdict(is_met := speed >= target.speed)
        if is_met and len(rivals) < len(target.rivals):  # One that is left out may be the fastest.
            outcome = f"not known, with {len(rivals)} of {len(target.rivals)} peers measured"
        yield [workload.title, target.engine, fastest, f"{speed:.2f}", f"{target.speed:.2g}", outcome]
