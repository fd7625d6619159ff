"""Who changed what: records of every act, grants that are signed, and a tenant's auditor."""

import base64
import io

import msgspec
import pytest

import cellmesh
from cellmesh.cell.api import tokens
from cellmesh.cell.client.operations import OPERATIONS
from cellmesh.cell.client.views import Caller, Person
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service import auditing, grants
from cellmesh.cell.service.identity import credentials, directory
from cellmesh.cell.service.identity.directory import Account, Listed
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.remotes import records as remotes
from cellmesh.coordinator.audit.controls.names import DETAIL_KEYS
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger import admin_log, changes
from cellmesh.coordinator.ledger.admin_log import this_user
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.coordinator.runs import keys
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.keys import Key
from cellmesh.journal.store.contract import Put, scan
from tests.support.api import LINK, QUICK, served
from tests.support.people import approval, asked, signed_in

HIGH = {"placement": {"clearance": "secret"}}
SECRET = QUICK | {"metadata": QUICK["metadata"] | HIGH | {"name": "hidden"}}
CUSTOMER = "customer-4711"


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


@pytest.fixture
async def low(site):
    """A client on the store, in a home that has only the key of a cell at the lowest level."""
    site.home.enroll(Purpose.CELL, "edge")
    edge = Home(site.home.path.with_name("edge"))
    (edge.path / "cells").mkdir(parents=True)
    for name in ("root.pub", "cells/edge.key", "cells/edge.cert"):
        (edge.path / name).write_bytes((site.home.path / name).read_bytes())
    async with connected(edge, configure(store=site.home.store_address)) as storage:
        client = LocalClient(storage)
        client.storage, client.home = storage, edge
        yield client


async def exported(site):
    await export_all(site.storage, file := io.BytesIO(), site.storage.ledger_key())
    return file.getvalue()


async def acts(client, **filters):
    return [(each.act, each.subject) for each in reversed((await client.admin_log(**filters)).records)]


async def test_every_act_is_recorded_with_its_actor_and_no_secret(site):
    await site.local().save_person("boss")
    ops = (await site.client("ops")).acting_for("boss")
    secrets = [(await ops.add_caller("shop")).client_secret, (await ops.rotate_secret("shop")).client_secret]
    await ops.change_caller("shop", scopes=["read"])
    await ops.remove_caller("shop")
    await ops.save_person("ann", roles=["finance"])
    await ops.save_person("ann", blocked=False)
    secrets.append((await ops.sign_in_link("ann")).path.rpartition("=")[2])
    await ops.remove_person("ann")
    digest = (await ops.publish(QUICK)).digest
    await ops.publish_contract("terms", {"clauses": []})
    await ops.save_schedule("daily", workflow="quick", cron="@daily", input={"for": CUSTOMER})
    await ops.pause_schedule("daily")
    await ops.resume_schedule("daily")
    await ops.trigger_schedule("daily")
    await ops.remove_schedule("daily")
    await ops.save_remote("far", url=site.url, client_id="us", secret="name", disabled=True)
    await ops.remove_remote("far")
    run = await ops.wait((await ops.start("quick", correlation=CUSTOMER)).id)
    await ops.erase(correlation=CUSTOMER, dry_run=True)
    assert (await ops.erase(correlation=CUSTOMER)).runs == [run.id]
    with pytest.raises(cellmesh.NotFound):
        await ops.remove_person("ann")

    found = audit(io.BytesIO(await exported(site)), site.home.trust(), None)
    assert found.verdict == "complete"
    assert [each.user for each in found.admin[:2]] == [this_user().user] * 2
    theirs = {each.act: each for each in found.admin[2:]}
    assert " ".join(each.act for each in found.admin[2:]) == (
        "add_caller rotate_secret change_caller remove_caller add_person change_person sign_in_link "
        "remove_person publish publish_contract save_schedule pause_schedule resume_schedule "
        "trigger_schedule remove_schedule save_remote remove_remote erase"
    )
    who = {(each.by, each.proof, each.caller, each.user, each.signer) for each in theirs.values()}
    assert who == {("boss", "asserted", "ops", None, "cell:api")}
    assert theirs["add_person"].detail["roles"] == ["finance"]
    assert (theirs["publish"].detail["digest"], theirs["erase"].detail["runs"]) == (digest, [run.id])
    assert {key for each in found.admin for key in each.detail} <= set(DETAIL_KEYS)
    assert not [text for text in (*secrets, CUSTOMER) if text in repr(found.admin)]
    assert await acts(ops) == [(each.act, each.subject) for each in found.admin]


def test_an_admin_operation_that_changes_anything_has_an_act_or_a_journal_entry():
    journalled = {"rerun", "pause", "resume", "resolve", "migrate"}
    changing = {name for name, op in OPERATIONS.items() if op.scope == "admin" and op.method != "GET"}
    assert changing - set(Act) - journalled == {"save_person", "explain_document"}


async def test_the_log_is_filtered_and_paged_across_the_tenant_and_the_mesh(site, monkeypatch):
    monkeypatch.setattr(auditing, "PAGE", 2)
    admin, names = site.local(), [f"p{number}" for number in range(6)]
    for number, name in enumerate(names):
        await admin.save_person(name)
        if number in (1, 2, 3):
            site.home.enroll(Purpose.PERSON, name, act=Act.ENROLL)
    site.home.enroll(Purpose.PERSON, "stranger", act=Act.ENROLL)
    async with connected(site.home, configure()):
        whole, paged, cursor = (await admin.admin_log()).records, [], None
    while cursor or not paged:
        page = await admin.admin_log(limit=3, cursor=cursor)
        paged, cursor = paged + page.records, page.cursor
    assert paged == whole and [each.subject for each in whole[:5]] == ["stranger", "p5", "p4", "p3", "p3"]
    assert await acts(admin, subject="p2") == [("add_person", "p2"), ("enroll", "p2")]
    assert await acts(admin, act="add_person", since=whole[-1].time) == [("add_person", n) for n in names]
    assert await acts(admin, until=whole[-1].time) == await acts(admin, actor="nobody") == []
    assert [name for _, name in await acts(await site.client("ops"), act="enroll")] == ["p1", "p2", "p3"]
    assert await acts(await site.client("ops", tenant="other")) == [("add_caller", "ops")]


async def test_cancels_and_variable_writes_name_their_actor(site):
    await site.local().save_person("ann")
    for client, actor in (
        ((await site.client("shop")).acting_for("ann"), {"by": "ann", "caller": "shop"}),
        (site.local(), {"user": this_user().user}),
    ):
        run = (await client.start(LINK)).id
        await client.set_variable(run, "limit", 1)
        await client.cancel(run)
        await client.wait(run)
        details = [each.detail async for each in client.journal(run) if each.kind in ("variable", "cancel")]
        assert details == [actor, actor]
        assert (await client.verify(run)).verdict == "complete"


async def test_a_grant_that_no_certified_key_signed_is_ignored(site, low):
    store, admin = site.storage.store, site.local()
    fields = {"name": "mole", "tenant": "default", "client_id": "mole", "identity_scheme": "none"}
    account, secret = Account.issue(Caller(**fields, scopes=("read", "admin"), proofs=()))
    key, content = directory.caller_key("default", "mole"), msgspec.json.encode(account)
    cell = low.storage.signer()
    person = site.home.enroll(Purpose.PERSON, "voter", public=(voter := Key.generate()).public)

    async def works(under=key, **fields):
        signer = msgspec.structs.replace(cell, **fields)
        change, _ = await changes.change(low.storage, under, content)
        record = admin_log.signed(signer, Act.ADD_CALLER, "mole", tenant="default", change=change)
        await store.commit([Put(key, content), *admin_log.writes(low.storage, record)])
        form = {"grant_type": "client_credentials", "client_id": "mole", "client_secret": secret}
        return (await site.http.post("/oauth/token", data=form)).status == 200 or bool(await admin.callers())

    assert not await works(directory.caller_key("default", "other"))
    assert await works()
    for forged in (
        {"key": Key.generate()},
        {"cell": None, "certificate": None},
        {"clearance": "secret"},
        {"key": voter, "cell": "voter", "certificate": person},
    ):
        assert not await works(**forged)
    await admin.add_caller("mole")

    unsigned = msgspec.json.encode(Listed(1, Person("ghost", ("finance",))))
    await store.commit([Put(directory.person_key("default", "ghost"), unsigned)])
    with pytest.raises(cellmesh.Unproven):
        await admin.acting_for("ghost").me()
    await admin.save_remote("far", url=site.url, client_id="us", secret="name", disabled=True)
    item = await store.get(remotes.key("default", "far"))
    await store.commit([Put(item.key, item.value.replace(b'"us"', b'"them"'))])
    assert await admin.people() == await admin.remotes() == []

    async with signed_in(site.url, admin, "ann") as ann:
        async for item in scan(store, credentials.CREDENTIALS):
            await store.commit(
                [Put(item.key, msgspec.json.encode(msgspec.json.decode(item.value) | {"grant": ""}))]
            )
        assert (await ann.call("GET", "/v1/me"))[0] == 401


async def test_a_grant_reaches_no_higher_than_its_signer(site, low):
    admin = site.local()
    await admin.publish(SECRET)
    run = (await admin.wait((await admin.start("hidden", {"pin": 1})).id)).id
    made = await low.add_caller("mole", scopes=["read", "drive", "admin", "audit"])

    async def output(credentials):
        caller = {"client_id": credentials.caller.client_id, "client_secret": credentials.client_secret}
        async with cellmesh.connect(site.url, **caller) as client:
            return (await client.get(run)).output

    async with cellmesh.connect(site.url, client_id="mole", client_secret=made.client_secret) as mole:
        assert "reaches only 'public'" in (await mole.get(run)).withheld
        for refused in (mole.export(run), mole.start("hidden"), mole.rerun(run), anext(mole.export_tenant())):
            with pytest.raises(cellmesh.Misplaced, match="reaches only 'public'"):
                await refused
        log = await mole.admin_log()
        assert ([each.act for each in log.records], log.unread) == (["add_caller"], 1)
        for refused in (
            mole.change_caller("mole", clearance="secret"),
            mole.publish(SECRET | {"metadata": SECRET["metadata"] | {"name": "new"}}),
            mole.publish(QUICK | {"metadata": {"name": "hidden"}}),
            mole.save_remote("far", url=site.url, client_id="us", secret="name", clearance="secret"),
        ):
            with pytest.raises(cellmesh.Forbidden, match="nothing above 'public'"):
                await refused
        assert await output(await mole.add_caller("friend")) is None
        assert await output(high := await admin.add_caller("shop")) == {"pin": 1}
        assert await output(await mole.rotate_secret(high.caller.name)) is None
        await admin.save_remote(
            "far", url=site.url, client_id="us", secret="name", clearance="secret", disabled=True
        )
        assert (await mole.save_remote("far", client_id="them")).remote.clearance == "public"
    assert (await admin.change_caller("mole", consent=False)).clearance == "public"
    await admin.change_caller("mole", clearance="secret")
    assert await output(made) == {"pin": 1}


async def test_a_lower_key_makes_no_voter_session_or_token_for_a_higher_run(site, low):
    admin, document = site.local(), approval(approvers=["role:finance"])
    run = (await admin.start(document | {"metadata": document["metadata"] | HIGH})).id
    await admin.save_person("ann", roles=["finance"], scopes=["read"])
    await asked(admin.acting_for("ann"))
    await low.save_person("ghost", roles=["finance"])
    site.home.enroll(Purpose.PERSON, "ghost", roles=["finance"])
    shop = await site.client("shop")
    for voter, refusal in (
        ("ghost", cellmesh.Misplaced),
        (site.home.person_identity("ghost"), cellmesh.Unproven),
    ):
        with pytest.raises(refusal, match=r"only (for )?'public'"):
            await shop.approve(run, voter)

    async with signed_in(site.url, admin, "ann") as ann:
        assert (await ann.call("GET", f"/v1/runs/{run}"))[1]["withheld"] is None
        ann.http.cookie_jar.clear()
        await ann.submit((await low.sign_in_link("ann")).path, next="/account")
        assert "reaches only" in (await (await ann.http.get(f"/v1/runs/{run}")).json())["withheld"]

    account = await directory.account(low.storage, "shop")
    claims = grants.sign(low.storage, tokens.TOKEN, ["shop", 2**50, ["read"]])
    minted = tokens._signed(account, base64.urlsafe_b64encode(claims).rstrip(b"=").decode())
    answer = await site.http.get(f"/v1/runs/{run}", headers={"Authorization": f"Bearer {minted}"})
    assert "reaches only" in (await answer.json())["withheld"]


async def test_an_export_says_that_it_needs_the_records_of_a_higher_workflow(site, low):
    await site.local().publish(SECRET)
    low.storage.ledger_key = site.storage.ledger_key
    with pytest.raises(cellmesh.Misplaced, match="cleared for all of the tenant's workflows"):
        await anext(low.export_tenant())


async def test_a_home_with_no_key_of_a_cell_cannot_administer(low):
    (low.home.path / "cells/edge.key").unlink()
    with pytest.raises(cellmesh.HomeError, match=r"neither root\.key nor a cell's key"):
        await low.save_person("ann")
    assert await low.people() == []


async def test_an_auditor_reads_and_exports_all_of_one_tenant_and_changes_nothing(site):
    await site.local().save_person("clerk")
    shop, other = await site.client("shop"), await site.client("rival", tenant="other")
    ours = [(await shop.wait((await shop.start(QUICK, {"n": 1})).id)).id]
    ours.append((await site.local().start(LINK, initiator="clerk")).id)
    theirs = (await other.wait((await other.start(QUICK)).id)).id
    auditor = await site.client("auditor", scopes=["audit"])
    assert [each.id for each in (await auditor.runs()).runs] == ours[::-1]
    assert (await auditor.get(ours[0])).output == {"n": 1}
    live = await auditor.get(ours[1])
    assert (live.initiator, live.steps[0].handle) == ("clerk", None)
    assert cellmesh.verify(await auditor.export(ours[0]), site.home.trust()).verdict == "complete"
    with pytest.raises(cellmesh.NotFound):
        await auditor.get(theirs)
    for change in (
        auditor.cancel(ours[1]),
        auditor.save_person("x"),
        auditor.select("cancel", {"live": True}),
    ):
        with pytest.raises(cellmesh.Forbidden):
            await change
    with pytest.raises(cellmesh.NotFound):
        await (await site.client("both", scopes=["audit", "drive"])).cancel((await shop.start(LINK)).id)

    data = b"".join([chunk async for chunk in auditor.export_tenant()])
    assert theirs.encode() not in data and b"rival" not in data
    assert "--one-tenant" in audit(io.BytesIO(data), site.home.trust(), None).problem
    found = audit(io.BytesIO(data), site.home.trust(), None, one_tenant=True)
    assert (found.verdict, found.runs, found.withheld) == ("complete", 3, 3)
    assert [each.subject for each in found.admin] == ["clerk", "shop", "auditor", "both"]

    async with signed_in(site.url, site.local(), "ida", scopes=["audit"]) as ida:
        assert len((await ida.call("GET", "/v1/runs"))[1]["runs"]) == 3
        assert (await ida.call("GET", "/v1/admin/log"))[1]["records"][0]["act"] == "sign_in_link"
        assert (await ida.call("GET", "/v1/export"))[0] == 200
        assert (await ida.call("POST", f"/v1/runs/{ours[1]}/cancel"))[0] == 403
        assert (await ida.call("POST", f"/v1/runs/{ours[1]}/votes", vote="approved"))[0] == 404


async def test_a_failed_commit_leaves_neither_the_act_nor_its_record(site, monkeypatch):
    async def away(writes, conditions=()):
        seen.append({write.key.partition("/")[0] for write in writes})
        raise cellmesh.Unavailable("the store is away")

    seen = []
    with monkeypatch.context() as patch, pytest.raises(cellmesh.Unavailable):
        patch.setattr(site.storage.store, "commit", away)
        await site.local().save_person("ann")
    assert seen == [{"person", "change", "admin", "leaf", "uncopied"}]
    assert not (await site.storage.store.range(keys.ADMIN)).items
