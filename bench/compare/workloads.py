"""The workloads, and the ratios that cellmesh aims for on each."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.compare.engines import ENGINES
from bench.compare.jobs import Job, Shape


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    job: Job
    unit: str
    figure: Callable[[float], str]
    """From the seconds that the job took."""


RUNS = Workload(
    "runs",
    "200 runs of 10 steps, 50 in flight",
    Job(Shape.CHAIN, 10, runs=200, in_flight=50),
    "steps/s",
    lambda seconds: f"{200 * 10 / seconds:,.0f}",
)
CHAIN = Workload(
    "chain",
    "a chain of 200",
    Job(Shape.CHAIN, 200),
    "ms a step",
    lambda seconds: f"{seconds * 1000 / 200:.2f}",
)
FAN_OUT = Workload(
    "fan-out", "a fan-out of 500", Job(Shape.FAN_OUT, 500), "s", lambda seconds: f"{seconds:.3f}"
)
WORKLOADS = [RUNS, CHAIN, FAN_OUT]

SHORT_RUNS = Job(Shape.CHAIN, 3, runs=2000, in_flight=50)
"""For the time from a start to its result, over HTTP."""
TRACED = Job(Shape.CHAIN, 50)
"""Syncs are counted on a lone chain, where no engine can share one between steps of different runs."""


@dataclass(frozen=True)
class Target:
    workload: Workload
    engine: str
    speed: float
    """At least this many times the speed of the fastest of `rivals`."""
    rivals: tuple[str, ...] = tuple(engine.name for engine in ENGINES if engine.peer)


TARGETS = [
    Target(RUNS, "cellmesh-sqlite", 1.5),
    Target(RUNS, "cellmesh-workers", 1),
    Target(RUNS, "cellmesh-etcd", 1),
    Target(CHAIN, "cellmesh-sqlite", 2),
    Target(CHAIN, "cellmesh-etcd", 1 / 1.5, ("etcd-transaction",)),
    Target(FAN_OUT, "cellmesh-sqlite", 4),
    Target(FAN_OUT, "cellmesh-etcd", 1),
    Target(CHAIN, "cellmesh-cells", 5, ("temporal-activities",)),
]
