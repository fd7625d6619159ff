"""Serving cells take up new certificates, keys, roots and secrets from their files."""

import asyncio
import base64
import hmac
import json
import os
import shutil
from functools import partial

import aiohttp
import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home import records, rotation
from cellmesh.cell.home.connect import LEDGER
from cellmesh.cell.home.folder import DAY, Home, HomeError
from cellmesh.cell.home.key_files import certificates_in_text
from cellmesh.cell.runtime import server
from cellmesh.cell.runtime.cell import Cell
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import clock, keys
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Purpose, parse
from cellmesh.journal.keys import Form, all_from_text, to_text
from tests.support.cells import SKILLS
from tests.support.runs import until

TAKEN = "signs with its new certificate"
ONE = "nodes: {one: {type: skill, skill: work}}"


def across(gate, *zones):
    """A step in each zone that waits for the gate, and then another."""
    nodes, edges = {}, []
    for zone in zones:
        step = {"type": "skill", "skill": "work", "placement": {"topology": {"zone": zone}}}
        nodes |= {f"held_{zone}": step | {"input": {"gate": gate}}, f"then_{zone}": step}
        edges.append({"from": f"held_{zone}", "to": f"then_{zone}"})
    return f"nodes: {json.dumps(nodes)}\nedges: {json.dumps(edges)}"


class Mount:
    """A cell's home as Kubernetes mounts a secret: every name is a link through `..data`."""

    def __init__(self, root, name):
        self._root, self.name, self.path = root, name, root.path.with_name(f"{name}-home")
        self.files = ["root.pub", f"cells/{name}.cert", f"cells/{name}.key"]
        self.path.mkdir()
        for each in ("root.pub", "cells", "ledger"):
            (self.path / each).symlink_to(f"..data/{each}")

    def swap(self, *only):
        """For the files of the root's home, or only these of them."""
        new = self.path / f"..{os.urandom(4).hex()}"
        for file in self.files:
            (new / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy((self.path if only and file not in only else self._root.path) / file, new / file)
        (self.path / "..next").symlink_to(new.name)
        (self.path / "..next").replace(self.path / "..data")
        return self


async def mounted(cells, *names, **options):
    mounts = []
    for name in names:
        cells.home.enroll(Purpose.CELL, name, topology={"zone": name})
        mounts.append(Mount(cells.home, name).swap())
    store = cells.home.store_address
    started = [cells.spawn(each.name, "--home", each.path, "--store", store, **options) for each in mounts]
    return mounts, [await cell.ready() for cell in started]


async def certificate_of(cells, name):
    return (await cells.members())[name].certificate


async def test_new_keys_and_a_new_root_are_taken_up_under_steps_that_outlast_any_drain(cells):
    (at_a, at_b), (a, b) = await mounted(cells, "a", "b", config={"drain_seconds": 0})
    before = await cells.members()
    runs = [await cells.start(across("go", "a", "b")) for _ in range(6)]
    await until(lambda: len(cells.effects()) == 12)

    rotation.rotate(cells.home, Purpose.CELL, "a")
    rotation.rotate_root(cells.home)
    at_a.swap()
    await a.says("it is from a root that these cells do not know yet: b. Give them the new root.pub")
    assert await certificate_of(cells, "a") == before["a"].certificate
    at_b.swap()
    await asyncio.gather(a.says(TAKEN), b.says(TAKEN))
    cells.open_gate("go")

    after = await cells.members()
    for run in runs:
        assert (await cells.finish(run)).status == "completed"
        assert [each["attempt"] for each in cells.effects(run=run)] == [1] * 4
        assert await cells.entries(run, "takeover")
    assert all(after[name].certificate != before[name].certificate for name in "ab")
    assert parse(after["a"].certificate).public != parse(before["a"].certificate).public
    assert all(after[name].lease == before[name].lease for name in "ab")
    assert "cannot be reached" not in a.log + b.log

    ledger = await sequencer.checkpoint(cells.storage, cells.storage.ledger_key())
    signed, _ = rotation.revoke(cells.home, parse(before["a"].certificate), ledger.size)
    await revocations.publish(cells.storage, signed)
    assert (await cells.run(across(None, "a", "b"))).status == "completed"


async def test_a_cell_that_starts_under_a_new_root_waits_until_its_peers_know_it(cells):
    (at_a,), _ = await mounted(cells, "a")
    rotation.rotate_root(cells.home)
    cells.home.enroll(Purpose.CELL, "b", topology={"zone": "b"})
    b = cells.spawn("b", "--home", Mount(cells.home, "b").swap().path, "--store", cells.home.store_address)
    await b.says("has to wait: it is from a root that these cells do not know yet: a.")
    assert "is ready" not in b.log
    at_a.swap("root.pub")
    await b.ready()
    assert (await cells.run(across(None, "a", "b"))).status == "completed"


async def test_a_cell_outlives_its_first_certificate(cells, monkeypatch, caplog):
    """The server is in this process, so that the mesh's clock can be moved past the certificate's end."""
    home, skew, now = cells.home, 0, clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + skew)
    monkeypatch.setattr(server, "EXPIRY_CHECK_SECONDS", 0.01)
    caplog.set_level("INFO", "cellmesh")
    first = home.enroll(Purpose.CELL, "a", days=1)
    mount = Mount(home, "a").swap()
    config = configure(name="a", store=home.store_address, blobs=cells.blobs, listen="127.0.0.1:0")
    serving = asyncio.create_task(server.Server(Home(mount.path), config).serve())
    try:
        lease = (await until(cells.members))["a"].lease
        run = await cells.start("nodes: {told: {type: inbox, agent: desk}}")
        await until(partial(cells.entries, run, "waiting"))
        home.enroll(Purpose.CELL, "a", days=3)
        mount.swap()
        await until(lambda: TAKEN in caplog.text)
        skew = 2 * DAY
        assert not parse(first).valid_at(clock.now())
        await cells.client.send("desk", None)
        assert (await cells.finish(run)).status == "completed"
        assert (await cells.members())["a"].lease == lease and not serving.done()

        skew = 3 * DAY - 20_000
        with pytest.raises(HomeError, match="about to expire"):
            await serving
    finally:
        serving.cancel()
        await asyncio.wait([serving])


async def test_a_run_that_is_being_loaded_as_the_key_changes_is_signed_with_the_new_key(cells, monkeypatch):
    home, config, storage = cells.home, configure(), cells.storage
    run, old = await cells.start("nodes: {told: {type: inbox, agent: desk}}"), home.cell_identity("a")
    async with Cell(home, config, storage, old).running():
        await until(partial(cells.entries, run, "waiting"))
    rotation.rotate(home, Purpose.CELL, "a")
    cell, new, run_key = Cell(home, config, storage, old), home.cell_identity("a"), storage.run_key

    async def slowly(run):
        if cell.owned_run(run) is not None:
            cell.take_identity(new)
            await until(lambda: cell.session.identity is new)
        return await run_key(run)

    monkeypatch.setattr(storage, "run_key", slowly)
    await cells.client.send("desk", None)
    async with cell.running():
        assert (await cells.finish(run)).status == "completed"
    assert cell.identity is new


async def test_a_bad_set_is_logged_by_cause_and_the_old_one_stays_until_a_good_one_is_whole(cells):
    (mount,), (a,) = await mounted(cells, "a")
    old, home = await certificate_of(cells, "a"), cells.home
    run = await cells.start(across("go", "a"))
    await cells.effect(run=run)

    rotation.rotate(home, Purpose.CELL, "a")
    mount.swap("cells/a.cert")
    await a.says("a.cert: the certificate of 'a' is for another key")
    mount.swap()
    text = (file := mount.path / "cells/a.cert").read_bytes()
    file.write_text(to_text(Form.CERTIFICATE, certificates_in_text(text)[0]))
    await a.says("the .cert file of 'a' has no level keys")
    home.enroll(Purpose.CELL, "a", topology={"zone": "b"})
    mount.swap()
    await a.says("is certified for the topology {'zone': 'b'}, not {'zone': 'a'}")
    assert await certificate_of(cells, "a") == old
    assert (await cells.run(ONE)).status == "completed"

    new = home.enroll(Purpose.CELL, "a", topology={"zone": "a"})
    mount.swap()
    await a.says(TAKEN)
    cells.open_gate("go")
    assert (await cells.finish(run)).status == "completed"
    assert [each["attempt"] for each in cells.effects(run=run)] == [1, 1]
    assert await certificate_of(cells, "a") == new


async def test_a_cell_takes_up_the_ledgers_first_key_and_its_next(cells):
    home, ((mount,), (a,)) = cells.home, await mounted(cells, "a")

    async def signer():
        await cells.client.wait(await cells.start(ONE))
        return (await sequencer.checkpoint(cells.storage, None)).certificate

    first = home.enroll(Purpose.LEDGER, LEDGER)
    mount.files += ["ledger/ledger.cert", "ledger/ledger.key"]
    mount.swap()
    await a.says("the ledger's new certificate is in use")
    assert await signer() == first
    second = rotation.rotate(home, Purpose.LEDGER, LEDGER)
    mount.swap()
    await until(lambda: a.log.count("the ledger's new certificate is in use") == 2)
    assert parse(await signer()) == second


async def test_a_cell_delivers_the_records_that_its_secret_brings(cells):
    home, ((mount,), _) = cells.home, await mounted(cells, "a")
    for name in ("b", "c"):
        home.enroll(Purpose.CELL, name, act=Act.ENROLL)
        records.pack(home.records_folder, out := home.path.with_name("out"))
        (mount.path / "records").mkdir(exist_ok=True)
        shutil.copy(out / records.JOINED, mount.path / "records")
        for file in records.files(home.records_folder):
            await until(partial(cells.storage.store.get, keys.admin_records(None) + file.stem))


async def test_records_of_a_new_root_are_delivered_once_that_root_is_known(cells):
    home, ((mount,), (a,)) = cells.home, await mounted(cells, "a")
    rotation.rotate_root(home)
    home.enroll(Purpose.CELL, "b", act=Act.ENROLL)
    records.pack(home.records_folder, mount.path / "records")
    await a.says("an admin record stays out of the ledger")
    mount.swap("root.pub")
    for file in records.files(home.records_folder):
        await until(partial(cells.storage.store.get, keys.admin_records(None) + file.stem))


async def test_a_cell_stops_once_a_whole_new_root_shows_that_its_certificate_is_revoked(cells):
    (mount,), (a,) = await mounted(cells, "a")
    rotation.rotate_root(cells.home)
    signed, _ = rotation.revoke(cells.home, cells.home.trust().roots[1], 0)
    cells.storage.trust.learn_roots(cells.home.trust())
    await revocations.publish(cells.storage, signed)
    await a.says("is root.pub current?")
    newest = all_from_text(Form.ROOT, cells.home.root_public_file.read_bytes())[0]
    (mount.path / "root.pub").write_text(to_text(Form.ROOT, newest))
    await a.says("the change of root.pub is not taken up: it lacks a root key of mesh")
    mount.swap("root.pub")

    assert await a.exit_status() == 2
    assert "the root key that certified 'a' has been revoked" in a.log
    assert await cells.members() == {}


SECRET_SKILLS = f"""{SKILLS.read_text()}

@cellmesh.skill
async def tell(gate=None, leak=False):
    first = cellmesh.context().secrets["token"]
    await work(gate)
    print(first, cellmesh.context().secrets["token"])
    return first if leak else first[::-1]
"""


async def test_a_changed_secret_is_used_and_the_earlier_value_stays_hidden(cells, tmp_path):
    async def statuses(token):
        """Of the metrics and of a hook."""
        signed = {"X-Sig": hmac.digest(token.encode(), b"{}", "sha256").hex()}
        async with (
            aiohttp.ClientSession(a.url) as http,
            http.get("/metrics", headers={"Authorization": f"Bearer {token}"}) as metrics,
            http.post("/hooks/plain", data=b"{}", headers=signed) as post,
        ):
            return metrics.status, post.status

    def tell(**input):
        node = {"type": "skill", "skill": "tell", "input": input}
        return cells.start("nodes: " + json.dumps({"one": node}))

    old, new = "first-of-two-values", "4f1c9a7e52d8b360"
    signing = "whsec_" + base64.b64encode(b"k" * 24).decode()
    (token := tmp_path / "token").write_text(old)
    (hook := tmp_path / "hook").write_text(signing)
    (skills := tmp_path / "telling.py").write_text(SECRET_SKILLS)
    config = {
        "secrets": {"token": {"file": "token"}, "hook": {"file": "hook"}},
        "metrics_token": "${{ secrets.token }}",
        "api": {
            "hooks": {
                "in": {"secret": "${{ secrets.hook }}", "agent": "x"},
                "plain": {"secret": "${{ secrets.token }}", "agent": "x", "header": "X-Sig"},
            }
        },
    }
    a = await cells.add("a", skills=skills, config=config)
    leaking = await tell(gate="go", leak=True)
    await cells.effect(run=leaking)

    token.write_text(new)
    hook.write_text("whsec_")
    await a.says("the change of the secrets is not taken up: the `secret` of hook 'in' must be")
    assert (await statuses(old), await statuses(new)) == ((200, 204), (401, 401))
    hook.write_text(signing)
    await a.says("the new value of the secret 'token' is in use")
    assert (await statuses(old), await statuses(new)) == ((401, 401), (200, 204))

    assert (await cells.finish(await tell())).output == {"one": new[::-1]}
    cells.open_gate("go")
    assert "returned the secret 'token (earlier 1)'" in (await cells.finish(leaking)).error
    assert [line.text async for line in cells.client.logs(leaking)] == ["*** ***"]
    assert old not in a.log and new not in a.log
