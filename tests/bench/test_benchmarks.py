import json

import pytest

from bench import encryption, graphs, payloads, scaling
from bench.compare.contestant import Contestant
from bench.compare.engines import ENGINES
from bench.compare.jobs import Job, Shape
from bench.compare.report import Score, target_rows
from bench.compare.workloads import RUNS
from bench.rig import BenchError, Rig
from tests.support.needs import program

ENGINE = {engine.name: engine for engine in ENGINES}


@pytest.mark.parametrize("name", ["cellmesh-workers", "cellmesh-http", "cellmesh-cells", "etcd-transaction"])
def test_a_side_that_needs_no_peer_does_its_jobs(name):
    program("etcd", "run .ci/servers")
    with Rig() as rig:
        contestant = Contestant(ENGINE[name], rig)
        assert contestant.seconds(Job(Shape.CHAIN, 4, runs=3, in_flight=2)) > 0
        if not ENGINE[name].chains_only:
            assert contestant.seconds(Job(Shape.FAN_OUT, 5)) > 0
        if ENGINE[name].http:
            assert len(contestant.latencies(Job(Shape.CHAIN, 3, runs=4))[1]) == 4
    assert all(process.poll() is not None for process in rig.processes)


def test_a_wrong_result_gives_no_time():
    class Mistaken(Job):
        expected = (5,)

    with Rig() as rig, pytest.raises(BenchError, match=r"a wrong result .*: 4"):
        Contestant(ENGINE["cellmesh-sqlite"], rig).seconds(Mistaken(Shape.CHAIN, 4))


def test_a_target_is_judged_by_medians_against_the_fastest_peer():
    samples = {
        "cellmesh-sqlite": [1, 9, 0.1],
        "cellmesh-etcd": [5],
        "dbos-sqlite": [8, 8, 0.1],
        "langgraph-sqlite": [4.5],
    }
    scores = {name: Score(ENGINE[name]) for name in samples}
    for name, seconds in samples.items():
        scores[name].seconds[RUNS] = seconds
    assert [row[1:] for row in target_rows(scores)] == [
        ["cellmesh-sqlite", "langgraph-sqlite", "4.50", "1.5", "not known, with 2 of 7 peers measured"],
        ["cellmesh-etcd", "langgraph-sqlite", "0.90", "1", "**missed**"],
    ]


@pytest.mark.parametrize("measure", [scaling.chain, scaling.over, scaling.edges, scaling.takeover_many])
async def test_a_scaling_case_passes_its_own_check(measure):
    with Rig() as rig:
        assert await measure(rig, 5) > 0


@pytest.mark.parametrize("workload", payloads.WORKLOADS, ids=lambda each: each.name)
async def test_a_workload_of_repeated_payloads_passes_its_own_check(workload, tmp_path):
    assert min(await payloads.sizes(tmp_path, workload, 3)) > 0


@pytest.mark.tampers
async def test_the_side_without_encryption_has_none(tmp_path):
    await encryption.cpu_seconds(tmp_path, Job(Shape.CHAIN, 2), 1)
    for side, encrypted in (("clear", False), ("encrypted", True)):
        stored = (tmp_path / side / "store.db").read_bytes()
        assert (b"cellmesh segment" in stored, b"data-key/" in stored) == (not encrypted, encrypted)


async def test_a_graph_gives_the_expected_finishes(tmp_path):
    diamond = [("a", [], 1), ("b", ["a"], 5), ("c", ["a"], 2), ("d", ["b", "c"], 1)]
    tasks = [{"id": name, "parents": parents, "seconds": seconds} for name, parents, seconds in diamond]
    (tmp_path / "diamond.json").write_text(json.dumps({"tasks": tasks}))
    assert (await graphs.row(tmp_path / "diamond.json", 0.07, graphs.blocking_task))[:2] == ["diamond", "4"]
