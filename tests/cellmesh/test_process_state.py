"""A program that embeds a cell keeps its process as it set it up."""

import asyncio
import json
import subprocess
import sys

from tests.cell.telemetry.test_telemetry import receiver
from tests.executors.effects.test_mcp import http_server
from tests.support.cli import environment
from tests.support.etcd import Etcd
from tests.support.needs import ROOT, free_port
from tests.support.s3 import S3


async def test_a_cell_with_etcd_mcp_s3_and_otlp_changes_nothing_and_logs_no_secret(tmp_path):
    port = free_port()
    shop = {"url": f"http://127.0.0.1:{port}/mcp?key=${{{{ secrets.shop }}}}", "allow": [{"tenants": ["*"]}]}
    with Etcd(tmp_path / "etcd") as etcd, S3(tmp_path / "s3") as s3:
        config = {"tools": {"shop": shop}, "secrets": {"shop": {"env": "SHOP_KEY"}}, "blobs": s3.address}
        (tmp_path / "cell.json").write_text(json.dumps(config))
        async with http_server(port), receiver() as (collector, spans):
            env = environment(SHOP_KEY="sesame", OTEL_EXPORTER_OTLP_ENDPOINT=collector, **s3.environment)
            program = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", ROOT / "tests/support/process_state.py", etcd.address, "cell.json"),
                cwd=tmp_path,
                env={name: value for name, value in env.items() if not name.startswith("GRPC_")},
                stdout=asyncio.subprocess.PIPE,
            )
            printed, _ = await program.communicate()
    assert program.returncode == 0 and spans
    report = json.loads(printed)
    otel = "filters opentelemetry.sdk._shared_internal"  # The SDK adds its own.
    assert set(report["after"]) <= {otel}
    # While an MCP session is open, a filter drops the records of the cell's own calls, and no others.
    sdk = ("filters mcp", "filters client", "filters httpx2", "filters httpcore2", otel)
    assert [name for name in report["during"] if not name.startswith(sdk)] == []
    assert "the program's own request" in report["log"]
    assert "sesame" not in report["log"] and "payload-4711" not in report["log"]


FORKS = """
import os, sys, cellmesh
with cellmesh.open(".cellmesh") as mesh:
    if not (child := os.fork()):
        try:
            mesh.acting_for("clerk").runs()
        except cellmesh.Invalid as error:
            print(error)
        try:
            cellmesh.open(".cellmesh").__enter__()
        except cellmesh.StoreError as error:
            print(error)
        sys.exit()
    print(os.waitpid(child, 0)[1], len(mesh.cells()), flush=True)
if not os.fork():
    with cellmesh.open(".cellmesh") as mesh:
        print(len(mesh.cells()))
"""


def test_a_forked_child_neither_uses_nor_closes_its_parents_mesh(tmp_path):
    command = [sys.executable, "-c", FORKS]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment(), timeout=60)
    assert b"fork before you open or connect\n" in printed
    assert printed.endswith(b"use multiprocessing's start method 'spawn'\n0 1\n1\n")
