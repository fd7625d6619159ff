"""Mistakes around the start of a worker or of a skill's process get an error that names them."""

import subprocess
import sys

import pytest

import cellmesh
from cellmesh.cell.worker import pool
from tests.support.runs import opened, until

UNGUARDED = """
import os, cellmesh
with open("imports", "a") as file:
    file.write("x")
if os.path.getsize("imports") < 4:
    with cellmesh.open("home", skills=[__file__]):
        pass
"""
BLOCKING = """
import time, cellmesh
@cellmesh.lifespan
def database():
    time.sleep(600)
    yield
"""
CURIOUS = """
import multiprocessing, os, cellmesh
def pulse():
    cellmesh.context().heartbeat()
@cellmesh.skill
def forked():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(pulse)
@cellmesh.skill
def leaked():
    return [name for name, value in os.environ.items() if value == "key=private"]
"""


def test_a_script_that_names_itself_without_a_guard_is_refused(here):
    (here / "app.py").write_text(UNGUARDED)
    ended = subprocess.run([sys.executable, "app.py"], capture_output=True, text=True, timeout=60)
    assert "SkillError" in ended.stderr
    assert 'under `if __name__ == "__main__":`' in ended.stderr
    assert (here / "imports").read_text() == "xx"


async def test_a_lifespan_that_blocks_is_named_in_the_log_and_in_the_error(here, monkeypatch, caplog):
    monkeypatch.setattr(pool, "SLOW_SECONDS", 0.05)
    (here / "steps.py").write_text(BLOCKING)
    workers = pool.Pool(["steps.py"], {}, {}, 1)
    try:
        await until(lambda: "for the lifespan 'database' to open" in caplog.text)
        monkeypatch.setattr(pool, "START_SECONDS", 0.05)
        with pytest.raises(cellmesh.SkillError, match="waiting for the lifespan 'database' to open"):
            await workers.described()
    finally:
        await workers.close()


async def test_a_worker_gets_no_credential_and_its_forks_cannot_send_heartbeats(here, monkeypatch):
    for name in ("CELLMESH_CLIENT_SECRET", "CELLMESH_STORE_PASSWORD", "OTEL_EXPORTER_OTLP_HEADERS"):
        monkeypatch.setenv(name, "key=private")
    (here / "steps.py").write_text(CURIOUS)
    async with opened(here, ["steps.py"]) as bench:
        assert (await bench.run("nodes: {a: {type: skill, skill: leaked}}")).output == {"a": []}
        ended = await bench.run("nodes: {a: {type: skill, skill: forked}}")
        assert "call it in the skill itself" in ended.error


async def test_workers_start_on_a_python_without_memfd_create(here, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    (here / "steps.py").write_text(CURIOUS)
    async with opened(here, ["steps.py"]) as bench:
        assert (await bench.run("nodes: {a: {type: skill, skill: leaked}}")).status == "completed"
