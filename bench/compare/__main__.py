"""Measure cellmesh, Restate, DBOS, LangGraph and Temporal in one run, and print Markdown.

Every step is a plain function that adds one, and every result is checked. The peers are installed under
build/peers on first use, by uv, npm and micromamba. etcd comes from .ci/servers, and strace counts the syncs.
Restate runs in a network namespace, which needs unshare, nsenter and ip.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from bench.compare.contestant import Contestant
from bench.compare.engines import ENGINES, Engine
from bench.compare.report import Score, print_report
from bench.compare.workloads import CHAIN, SHORT_RUNS, TRACED, WORKLOADS, Workload
from bench.rig import BenchError, Rig, launch, machine

WARM_UP = 10
"""The most runs and steps of a job that warms an engine up."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    names = [engine.name for engine in ENGINES]
    choices = sorted({*names, *(engine.side for engine in ENGINES)})
    workloads = [*(workload.name for workload in WORKLOADS), "latency", "syncs"]
    add = parser.add_argument
    add("-e", "--engines", nargs="+", choices=choices, default=names, metavar="NAME", help=", ".join(choices))
    add("-w", "--workloads", nargs="+", choices=workloads, default=workloads)
    add("-r", "--repeats", type=int, default=5, help="samples of each workload (default: 5)")
    add(
        "--budget",
        type=float,
        default=10,
        help="seconds of samples after which a peer gets no more (default: 10)",
    )
    return parser.parse_args()


@contextmanager
def attempt(score: Score, what: str) -> Iterator[None]:
    """One engine's failure does not cost the figures of the others."""
    print(f"{score.engine.name}: {what}", file=sys.stderr)
    try:
        yield
    except BenchError as error:
        score.failed = True
        print(f"{score.engine.name} failed: {error}", file=sys.stderr)


def takes(engine: Engine, workload: Workload) -> bool:
    return workload is CHAIN or not engine.chains_only


def sample(
    field: Sequence[tuple[Contestant, Score]], workload: Workload, repeats: int, budget: float
) -> None:
    """The engines take turns, so that a noisy minute falls on all of them."""
    for turn in range(repeats):
        for contestant, score in field:
            samples = score.seconds[workload]
            spent = score.engine.peer and sum(samples) > budget
            if takes(score.engine, workload) and not (score.failed or spent):
                with attempt(score, f"{workload.name}, sample {turn + 1}"):
                    samples.append(contestant.seconds(workload.job))
                    if workload.job.runs > 1 and not score.engine.peer:
                        contestant.settle()


def main() -> None:
    options, hardware = arguments(), machine()
    scores = [Score(engine) for engine in ENGINES if {engine.name, engine.side} & {*options.engines}]
    workloads = [workload for workload in WORKLOADS if workload.name in options.workloads]
    with ExitStack() as rigs:
        field = []
        for score in scores:
            with attempt(score, "starting"):
                contestant = Contestant(score.engine, rigs.enter_context(Rig()))
                score.versions = contestant.versions
                for job in (workload.job for workload in workloads if takes(score.engine, workload)):
                    contestant.seconds(replace(job, steps=WARM_UP, runs=min(job.runs, WARM_UP)))
                field.append((contestant, score))
        for workload in workloads:
            sample(field, workload, options.repeats, options.budget)
        for contestant, score in field:
            if "latency" in options.workloads and score.engine.http and not score.failed:
                with attempt(score, "latency"):
                    score.latencies = contestant.latencies(SHORT_RUNS)
                    if not score.engine.peer:
                        contestant.settle()
        for contestant, score in field:
            if "syncs" in options.workloads and not score.failed:
                print(f"{score.engine.name}: counting syncs", file=sys.stderr)
                try:
                    syncs = contestant.syncs(TRACED)
                    score.syncs_per_step = None if syncs is None else syncs / TRACED.steps
                except BenchError as error:  # Many systems let only root attach to a process.
                    print(f"the syncs were not counted: {error}", file=sys.stderr)
    print(f"{hardware}\n")
    print_report(scores, workloads)
    if failed := [score.engine.name for score in scores if score.failed]:
        raise BenchError(f"no figures for {', '.join(failed)}: see the messages above")


if __name__ == "__main__":
    launch(main)
