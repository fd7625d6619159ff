"""Starting and stopping a cell, as an operator does."""

import json
import re
import shutil
import signal
import socket

import pytest
import trustme

from cellmesh.cell.config import ConfigError, configure
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import key_at
from cellmesh.cell.runtime.listening import listen
from cellmesh.coordinator.runs import clock
from cellmesh.journal.certificates import Purpose, certify
from tests.support.api import document
from tests.support.cells import mesh
from tests.support.cli import Cli, eventually
from tests.support.etcd import Etcd
from tests.support.needs import ROOT
from tests.support.runs import write

ONE = "nodes: {one: {type: skill, skill: work}}"


async def test_a_second_cell_with_a_name_is_refused_but_a_restart_after_kill_9_is_not(etcd_cells):
    first = await etcd_cells.add("a", lease=4)
    second = etcd_cells.spawn("a")
    assert await second.exit_status() == 2
    assert f"a live cell at {first.url} is already named 'a'" in second.log

    first.kill()
    await first.spawn().ready()
    assert (await etcd_cells.run(ONE)).output == {"one": "a"}


async def test_a_cell_waits_for_a_store_that_is_away_and_says_so(tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        async with mesh(tmp_path, etcd.address) as cells:
            etcd.kill()
            a = cells.spawn("a")
            await a.says("waiting for the store: ")
            assert etcd.members[0].target in a.log
            assert (await a.status("/healthz"), await a.status("/readyz")) == (200, 503)
            etcd.start()
            await a.ready()
            assert await a.status("/readyz") == 200


async def test_cells_call_each_other_under_tls_with_a_private_authority_and_with_its_successor(
    cells, tmp_path
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cell.pem")
    config = {"tls": {"cert": "cell.pem", "key": "cell.pem", "ca": "ca.pem"}}
    a = await cells.add("a", skills=None, config=config)
    run = await cells.start(ONE)
    await cells.coordinator(run)
    b = await cells.add("b", config=config)
    assert (await cells.finish(run)).output == {"one": "b"}

    b.terminate()
    await b.exit_status()
    (other := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem", append=True)
    other.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cell.pem")
    run = await cells.start(ONE)
    await cells.coordinator(run)
    await cells.add("c", config=config)
    assert (await cells.finish(run)).output == {"one": "c"}
    assert (await cells.members())["c"].url.startswith("https://")
    assert "certificate verify failed" not in a.log and "c cannot be reached" not in a.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"listen": "0.0.0.0:0"}, "needs TLS"),
        ({"listen": "0.0.0.0:0", "encrypted_elsewhere": True}, "--advertise"),
        ({"listen": "7400"}, "HOST:PORT"),
        ({"listen": "127.0.0.1:0", "advertise": "http://cell.invalid"}, "without TLS"),
        ({"listen": "127.0.0.1:0", "advertise": "cell.invalid:1"}, "takes a URL"),
        ({"listen": "127.0.0.1:0", "tls": {"cert": "absent.pem", "key": "absent.pem"}}, "absent.pem"),
    ],
)
def test_an_address_that_is_unsafe_or_wrong_is_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        listen(configure(**settings))


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="already in use"):
        listen(configure(listen=f"127.0.0.1:{taken.getsockname()[1]}"))


def test_paths_in_a_config_file_are_relative_to_it_and_flags_are_left_alone(tmp_path):
    settings = {
        "store": "state/mesh.db",
        "blobs": "s3://bucket/prefix",
        "skills": ["skills.py", "a.module"],
        "secrets": {"token": {"file": "token"}},
        "tools": {"local": {"command": ["./server"]}},
    }
    (file := tmp_path / "cell.json").write_text(json.dumps(settings))
    config = configure(file)

    assert (config.store, config.blobs) == (str(tmp_path / "state/mesh.db"), "s3://bucket/prefix")
    assert config.skills == (str(tmp_path / "skills.py"), "a.module")
    assert (config.secrets["token"].file, config.tools["local"].cwd) == (
        str(tmp_path / "token"),
        str(tmp_path),
    )
    assert configure(file, store="here.db").store == "here.db"


async def test_a_cell_stops_clearly_before_its_certificate_expires(cells):
    home = cells.home
    public = key_at(home.file(Purpose.CELL, "a", ".key")).public
    root = key_at(home.root_key_file)
    data = certify(root, purpose=Purpose.CELL, name="a", public=public, not_after=clock.now() + 600_000)
    home.write_certificate(home.file(Purpose.CELL, "a", ".cert"), data)
    home.root_key_file.unlink()
    a = cells.spawn("a", config={"drain_seconds": 600})

    assert await a.exit_status() == 2
    assert "its certificate is about to expire: renew it with `cellmesh enroll`" in a.log
    assert await cells.members() == {}


async def test_cells_enrolled_offline_join_with_what_the_root_certified_and_no_more(cells, tmp_path):
    cli, edge, pool = Cli(tmp_path, CELLMESH_HOME=cells.home.path), tmp_path / "edge", tmp_path / "pool"
    public = cli.json("enroll", "--cell", "edge", "--request", "--home", edge)["public"]
    cli("enroll", "--cell", "edge", "--public", public, "--topology", "zone=eu", "--out", "parcel")
    assert not list((tmp_path / "parcel").rglob("*.key"))
    shutil.copytree(tmp_path / "parcel", edge, dirs_exist_ok=True)
    cli("enroll", "--pool", "gpu", "--clearance", "secret", "--out", pool)
    shared = ["--store", cells.home.store_address]
    config = {"blobs": cells.home.blobs_address}

    greedy = cells.spawn("edge", "--home", edge, *shared, "--clearance", "secret")
    started = [
        cells.spawn("edge", "--home", edge, *shared, config=config),
        cells.spawn("gpu-1", "--home", pool, *shared, "--gpu", config=config),
    ]
    assert await greedy.exit_status() == 2
    assert "is certified for the clearance 'public', not 'secret'" in greedy.log
    for cell in started:
        await cell.ready()
    listed = [(cell["name"], cell["topology"], cell["clearance"]) for cell in cli.json("cells")]
    assert listed == [("edge", {"zone": "eu"}, "public"), ("gpu-1", {}, "secret")]

    flow = write(
        tmp_path,
        """
        nodes:
          train: {type: skill, skill: work, placement: {gpu: true}}
          nowhere: {type: skill, skill: work, placement: {topology: {zone: eu}, clearance: secret}}
        """,
    )
    assert "It would go to gpu-1, on the rung gpu." in cli("explain", flow, "train").stdout
    stranded = cli.json("explain", flow, "nowhere", status=1)["steps"][0]
    assert stranded["summary"] == "0 of 2 cells fit: 1 topology, 1 clearance"
    assert "use one of train, nowhere" in cli("explain", flow, "absent", status=2).stderr

    caller = cli.json("admin", "callers", "add", "operator", "--scope", "admin")
    afar = Cli(
        tmp_path,
        CELLMESH_HOME=str(tmp_path / "no-home"),
        CELLMESH_URL=cli.json("cells")[0]["url"],
        **{f"CELLMESH_{name.upper()}": value for name, value in caller.items()},
    )
    assert [cell["name"] for cell in afar.json("cells")] == ["edge", "gpu-1"]
    assert afar.json("explain", flow, "nowhere", status=1)["steps"][0] == stranded


def test_a_person_is_enrolled_with_roles(tmp_path):
    cli = Cli(tmp_path)
    cli("enroll", "--person", "approver", "--role", "finance", "--role", "legal")
    assert Home(cli.home).person_identity("approver").certificate.roles == ("finance", "legal")
    assert "--role goes with --person" in cli("enroll", "--cell", "a", "--role", "x", status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_cells_of_dev_stop_with_it(tmp_path, number):
    cli = Cli(tmp_path)
    with cli.spawn("dev", "--cells", "2", "--port", "0") as dev:
        dev.wait_for("The mesh is ready")
        assert [cell["name"] for cell in cli.json("cells")] == ["cell-1", "cell-2"]
        assert dev.signal(number) == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: cli.json("cells") == [])


def test_the_takeover_example_finishes_on_a_peer(tmp_path):
    example = ROOT / "examples/takeover"
    done = Cli(tmp_path)("dev", "--skills", example / "steps.py", "--run", example / "order.yaml")

    charged, packed = (re.search(rf"{verb} by (cell-\d)", done.stdout)[1] for verb in ("charged", "packed"))
    assert f"{charged} was killed by signal 9" in done.stderr
    assert f"verifies as complete, signed by {charged} and {packed}" in done.stdout


def test_dev_runs_a_two_person_document_with_no_initiator(tmp_path):
    ask = {"type": "human_approval", "approvers": ["ann", "bob"], "quorum": 2, "two_person": True}
    ask["timeout"] = "1ms"
    (tmp_path / "ask.json").write_text(json.dumps(document(ask=ask)))
    done = Cli(tmp_path)("dev", "--cells", "1", "--port", "0", "--run", "ask.json", status=1)
    assert "verifies as complete" in done.stdout


async def test_a_malformed_request_is_refused_and_not_logged(cells):
    cell = await cells.add("a")
    assert await cell.status("/v1/handles/hunter2" + "x" * 9000) == 400
    assert await cell.status("/healthz") == 200
    assert "hunter2" not in cell.log
