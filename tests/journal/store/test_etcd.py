"""The etcd store against real servers that fail, compact, fill up and ask who we are."""

import asyncio
import itertools
import ssl
import time
from contextlib import aclosing, closing, suppress
from subprocess import CalledProcessError

import pytest
import trustme
from aetcd import rpc
from grpc import StatusCode
from grpc.aio import AioRpcError

from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.store.addresses import StoreOptions
from cellmesh.journal.store.contract import Created, Full, Put, StoreError, Unavailable
from cellmesh.journal.store.etcd.errors import Unreachable
from cellmesh.journal.store.etcd.store import open_etcd
from tests.support.etcd import Etcd
from tests.support.needs import free_port
from tests.support.runs import until
from tests.support.stores import Mirror, keys_under


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("three"), members=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(three):
    yield three
    three.start()


def member_in_use(store, cluster):
    return next(member for member in cluster.members if member.target == store._cluster._current.target)


async def append(store, key):
    """As a coordinator does: after an error, read back before sending again."""
    async with asyncio.timeout(60):
        while True:
            with suppress(Unavailable):
                if await store.commit([Put(key, b"")], [Created(key, 0)]) or await store.get(key):
                    return


async def failures(*calls):
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, StoreError) for error in errors), errors
    return [str(error) for error in errors]


@pytest.mark.parametrize("fault", ["kill the leader", "kill ours", "freeze ours"])
async def test_writes_watches_and_leases_outlive_a_member(connect, cluster, tmp_path, fault):
    store = await connect(f"{cluster.address}/{tmp_path.name}")
    lease = await store.grant(15)
    revision = await store.commit([Put("member", b"", lease.id)])
    victim = cluster.leader() if fault == "kill the leader" else member_in_use(store, cluster)

    async def run(number):
        for step in range(20):
            if (number, step) == (3, 10):
                victim.freeze() if fault == "freeze ours" else victim.kill()
            await append(store, f"run/{number}/{step}")

    async with Mirror(store, "run/") as mirror:
        await asyncio.gather(*map(run, range(20)))
        await mirror.reaches({f"run/{number}/{step}": b"" for number in range(20) for step in range(20)})
    assert all(item.created == item.modified for item in (await store.range("run/")).items)
    assert await asyncio.to_thread(lease.renew, "member", b"", revision)


async def test_a_renewal_leaves_a_frozen_member_without_the_event_loop(connect, cluster):
    store = await connect(cluster.address)
    lease = await store.grant(4)
    revision = await store.commit([Put("member", b"", lease.id)])
    member_in_use(store, cluster).freeze()
    with pytest.raises(Unavailable):
        lease.renew("member", b"1", revision)
    for _ in range(6):
        with suppress(Unavailable):
            assert lease.renew("member", b"1", revision)
            return
    pytest.fail("no renewal reached a working member")


async def test_without_a_majority_calls_fail_and_afterwards_all_goes_on(connect, cluster, tmp_path):
    store = await connect(f"{cluster.address}/{tmp_path.name}")
    async with Mirror(store, "") as mirror:
        watching = asyncio.ensure_future(mirror.reaches({"after": b""}))
        ours = member_in_use(store, cluster)
        for member in cluster.members:
            if member is not ours:
                member.kill()
        with pytest.raises(Unavailable):
            await store.get("a")
        with pytest.raises(Unavailable, match="no leader"):
            await connect(cluster.address)
        await asyncio.to_thread(cluster.start)
        await append(store, "after")
        await watching


async def test_a_commit_whose_answer_is_lost_is_not_sent_again(connect, etcd):
    losing = False

    async def relay(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(*etcd.members[0].target.split(":"))

        async def pump(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    if not (losing and writer is client_writer):
                        writer.write(data)
            writer.close()

        writers.append(client_writer)
        await asyncio.gather(pump(client_reader, server_writer), pump(server_reader, client_writer))

    writers = []
    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        store = await connect(f"etcd://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/lost")
        async with Mirror(await connect(f"{etcd.address}/lost"), "") as mirror:
            losing = True
            commit = store.commit([Put("entry", b"1")])
            await mirror.reaches({"entry": b"1"})
        losing = False
        for writer in writers:
            writer.close()
        with pytest.raises(Unavailable):
            await commit
        entry = await store.get("entry")
        assert entry.created == entry.modified
        await store.close()


async def test_a_watch_that_is_cut_and_compacted_misses_nothing(connect, tmp_path):
    with Etcd(tmp_path) as server:
        store = await connect(server.address)
        await store.commit([Put("gone", b"")])
        async with Mirror(store, "") as mirror:
            server.kill()
            server.start()
            server.control("del", "cellmesh/gone")
            server.control("put", "cellmesh/new", "1")
            server.control("compact", str(server.status()["header"]["revision"]))
            await mirror.reaches({"new": b"1"})
            server.control("put", "cellmesh/new", "2")
            await mirror.reaches({"new": b"2"})
            assert mirror.listings == 2


async def test_a_watch_whose_start_is_compacted_lists_again(connect, etcd, monkeypatch):
    store = await connect(f"{etcd.address}/overtaken")
    listing = store._everything

    async def list_and_be_overtaken(prefix):
        listed = await listing(prefix)
        monkeypatch.undo()
        await store.commit([Put("a", b"")])
        etcd.control("compact", str(await store.commit([Put("b", b"")])))
        return listed

    monkeypatch.setattr(store, "_everything", list_and_be_overtaken)
    async with Mirror(store, "") as mirror:
        await mirror.reaches({"a": b"", "b": b""})
        assert mirror.listings == 2


async def test_a_watch_joins_the_fragments_of_a_large_revision(connect, etcd):
    store = await connect(f"{etcd.address}/fragments")
    lease = await store.grant(60)
    keys = [f"{n}/{'k' * 4000}" for n in range(1000)]
    await asyncio.gather(*(store.commit([Put(key, b"", lease.id)]) for key in keys))
    async with aclosing(store.watch("")) as watch:
        await anext(watch)
        await lease.revoke()
        assert (await anext(watch)).items == dict.fromkeys(keys)


async def test_old_history_is_compacted_unless_that_is_turned_off(connect, tmp_path):
    def kept(revision):
        with suppress(CalledProcessError):
            return bool(server.control("get", "cellmesh/a", f"--rev={revision}"))
        return False

    with Etcd(tmp_path) as server:
        store = await connect(server.address, compact=False, history_seconds=0.01)
        first = await store.commit([Put("a", b"1")])
        for _ in range(3):
            await store.commit([Put("a", b"2")])
            assert await asyncio.to_thread(kept, first)
        await connect(server.address, history_seconds=0.1)
        async with asyncio.timeout(20):
            while await asyncio.to_thread(kept, first):
                pass
        assert (await store.get("a")).value == b"2"


@pytest.mark.parametrize("foreign", ["/registry/pods/a", "a/", "cellmesh", "zoo/keeper"])
async def test_the_history_of_other_programs_is_kept_while_there_is_room(connect, tmp_path, foreign):
    with Etcd(tmp_path) as server:
        store = await connect(server.address)
        for mesh in (store, await connect(f"{server.address}/before"), await connect(f"{server.address}/z")):
            await mesh.commit([Put("key", b"")])
        assert await store.forget_history()
        server.control("put", foreign, "old")
        written = server.status()["header"]["revision"]
        server.control("put", foreign, "new")
        assert not await store.forget_history()
        assert "old" in server.control("get", foreign, f"--rev={written}")
        for options in ({"quota": 1000}, {"compact": True}):
            assert await (await connect(server.address, **options)).forget_history()
        with pytest.raises(CalledProcessError):
            server.control("get", foreign, f"--rev={written}")


def test_a_mistyped_switch_does_not_turn_compaction_on(monkeypatch):
    monkeypatch.setenv("CELLMESH_STORE_COMPACT", "OFF")
    assert StoreOptions.from_environment().compact is False
    monkeypatch.setenv("CELLMESH_STORE_COMPACT", "of")
    with pytest.raises(StoreError, match="neither on nor off"):
        StoreOptions.from_environment()


async def test_a_full_quota_is_named_and_nothing_is_lost(connect, tmp_path):
    with Etcd(tmp_path, flags=["--quota-backend-bytes=2000000"]) as server:
        store = await connect(server.address)
        with pytest.raises(Full, match="space quota is used up"):
            for count in itertools.count():
                await store.commit([Put(f"{count:05}", bytes(50_000))])
        with pytest.raises(Full):
            await store.commit([Put("small", b"")])
        store = await connect(server.address)
        assert (await keys_under(store, ""))[:count] == [f"{n:05}" for n in range(count)]
        assert all(await asyncio.gather(store.get("00000"), store.get("00001")))
        server.kill()
        server.members[0].command.append("--quota-backend-bytes=500000000")
        server.start()
        server.control("alarm", "disarm")
        await append(store, "small")


async def test_reads_of_one_turn_share_a_call_and_each_gets_its_own_answer(connect, etcd, monkeypatch):
    store, calls = await connect(f"{etcd.address}/reads", compact=False), []
    await asyncio.gather(*(store.commit([Put(f"small/{n}", b"%d" % n)]) for n in range(200)))
    revision = await store.commit([Put("large", bytes(1_000_000))])
    call = store._cluster.call
    monkeypatch.setattr(store._cluster, "call", lambda *given: calls.append(given) or call(*given))

    reads = [asyncio.create_task(store.get(f"small/{n}")) for n in range(201)]
    listing = asyncio.create_task(store.range("small/", limit=2))
    await asyncio.sleep(0)
    reads[0].cancel()
    *found, absent = await asyncio.gather(*reads[1:])
    assert ([int(item.value) for item in found], absent) == (list(range(1, 200)), None)
    page = await listing
    assert ([item.value for item in page.items], page.revision, page.more) == ([b"0", b"1"], revision, True)
    assert len(calls) == 2

    past_one_answer = await asyncio.gather(*(store.get("large") for _ in range(18)))
    assert [len(item.value) for item in past_one_answer] == 18 * [1_000_000]


async def test_ranges_stay_in_order_in_a_program_whose_tasks_are_eager(connect, etcd, monkeypatch):
    store, calls = await connect(f"{etcd.address}/eager", compact=False), []
    call = store._cluster.call
    monkeypatch.setattr(store._cluster, "call", lambda *given: calls.append(given) or call(*given))
    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))  # From 3.12.
    assert len(await store.ranges(["a/", "b/", "c/"])) == 3 and len(calls) == 1


async def test_a_condition_that_a_whole_group_has_fails_all_of_it(connect, etcd):
    store = await connect(f"{etcd.address}/common")
    lease = await store.commit([Put("lease", b""), Put("b", b"")])

    def group(*common):
        return asyncio.gather(*(store.commit([Put(key, b"1")], [*common, Created(key, 0)]) for key in "abc"))

    assert await group(Created("lease", lease + 1)) == [None, None, None]
    assert await keys_under(store, "") == ["b", "lease"]
    assert list(map(bool, await group(Created("lease", lease)))) == [True, False, True]


async def test_every_key_is_under_the_namespace(connect, tmp_path):
    with Etcd(tmp_path) as server:
        one, ten = await connect(f"{server.address}/mesh1"), await connect(f"{server.address}/mesh10/")
        await one.commit([Put("a", b"")])
        await ten.commit([Put("b", b"")])
        assert (await keys_under(one, ""), await keys_under(ten, "")) == (["a"], ["b"])
        stored = server.control("get", "", "--prefix", "--keys-only").split()
        assert {key.partition("/")[0] for key in stored} == {"mesh1", "mesh10"}


async def test_tls_works_and_each_wrong_certificate_is_named(connect, tmp_path):
    other = trustme.CA()
    ca, pair = str(tmp_path / "other-ca.pem"), str(tmp_path / "other-pair.pem")
    other.cert_pem.write_to_path(ca)
    other.issue_cert("cell.test").private_key_and_cert_chain_pem.write_to_path(pair)
    with Etcd(tmp_path, tls=True) as server:
        address, good = server.address, server.options
        store = await connect(address, **good)
        assert (await store.grant(9)).renew("member", b"", 0)
        cases = {
            "untrusted; check CELLMESH_STORE_CA": connect(address, **good | {"ca": ca}),
            "client certificate": connect(address, **good | {"cert": pair, "key": pair}),
            "CELLMESH_STORE_CERT": connect(address, ca=good["ca"]),
            "etcds:// if": connect(address.replace("etcds", "etcd")),
            "write etcds://": connect(address.replace("etcds", "etcd"), **good),
            "cannot read": connect(address, ca=str(tmp_path / "absent")),
            "is not a PEM certificate": connect(address, ca=good["key"]),
            "its unencrypted key": connect(address, **good | {"key": pair}),
        }
        for cause, message in zip(cases, await failures(*cases.values()), strict=True):
            assert cause in message


async def test_renewed_tls_files_are_taken_up(connect, tmp_path):
    with Etcd(tmp_path, tls=True) as server:
        store = await connect(server.address, **server.options)
        lease = await store.grant(60)
        revision = lease.renew("member", b"", 0)
        server.kill()
        server._issue_certificates()  # From a new authority, so that none of the old files will do.
        await asyncio.to_thread(server.start)
        assert await asyncio.wait_for(retrying(lambda: store.get("member")), 40)
        assert await asyncio.to_thread(lease.renew, "member", b"", revision)


async def test_a_certificate_for_another_host_is_named(connect, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("elsewhere.test").configure_cert(context)
    context.set_alpn_protocols(["h2"])

    async def listen(reader, writer):
        with closing(writer), suppress(OSError):
            await reader.read()

    async with await asyncio.start_server(listen, "127.0.0.1", 0, ssl=context) as server:
        with pytest.raises(StoreError, match="another host name"):
            await connect(
                f"etcds://127.0.0.1:{server.sockets[0].getsockname()[1]}", ca=str(tmp_path / "ca.pem")
            )


async def test_logins_work_across_expired_tokens_and_a_wrong_one_is_named(connect, tmp_path):
    (tmp_path / "token-key").write_text("only for this test")
    flags = [
        f"--auth-token=jwt,priv-key={tmp_path / 'token-key'},sign-method=HS256,ttl=2s",
        "--bcrypt-cost=4",
    ]
    with Etcd(tmp_path, flags=flags) as server:
        login = {"user": "cell", "password": "right-secret"}
        early = await connect(server.address, **login)
        server.require_login(**login)
        assert await early.commit([Put("a", b"")])
        reader, writer, renewer, watcher = [await connect(server.address, **login) for _ in range(4)]
        lease = await renewer.grant(30)
        async with Mirror(watcher, "a") as mirror:
            # With the loop held up, no probe renews a token before these calls meet its expiry.
            time.sleep(3.1)
            assert lease.renew("member", b"", 0)
            assert all(await asyncio.gather(writer.commit([Put("a", b"1")]), reader.get("a")))
            await mirror.reaches({"a": b"1"})
        cases = {
            "wrong user or password": connect(server.address, user="cell", password="wrong-secret"),
            "it needs a user": connect(server.address),
            "permission denied": connect(f"{server.address}/other", **login),
            "set both": connect(server.address, user="cell"),
        }
        for cause, message in zip(cases, await failures(*cases.values()), strict=True):
            assert cause in message and "-secret" not in message


async def test_an_unreachable_store_is_named_and_one_live_endpoint_is_enough(connect, etcd):
    dead = f"127.0.0.1:{free_port()}"
    with pytest.raises(Unavailable, match=f"etcd at {dead}: connection refused"):
        await connect(f"etcd://{dead}")
    assert await (await connect(f"etcd://{dead},{etcd.members[0].target}")).commit([Put("a", b"")])


async def test_a_bad_address_is_refused_without_being_shown(connect):
    addresses = ["", "sqlite:", "etcd://", "etcd://127.0.0.1:99999", "etcd://127.0.0.1:1/a/b"]
    addresses += [f"{scheme}://cell:secret@127.0.0.1:1" for scheme in ("etcd", "postgres")]
    assert not any("secret" in message for message in await failures(*map(connect, addresses)))


def test_options_come_from_the_environment_and_hide_the_password(monkeypatch):
    values = {"ca": "a.pem", "cert": "b.pem", "key": "c.pem", "user": "cell", "password": "secret"}
    for name, value in {**values, "compact": "off"}.items():
        monkeypatch.setenv(f"CELLMESH_STORE_{name.upper()}", value)
    options = StoreOptions.from_environment()
    assert options == StoreOptions(**values, compact=False)
    assert "secret" not in repr(options)


async def test_a_renewal_that_fails_keeps_the_member_that_the_loop_has_moved_to(
    connect, cluster, monkeypatch
):
    store = await connect(cluster.address)
    lease = await store.grant(15)
    revision = await store.commit([Put("member", b"", lease.id)])
    members = store._cluster._endpoints
    at = members.index(store._cluster._current)
    silent, following, working = members[at:] + members[:at]

    def time_out(*_):
        store._cluster._current_for_threads = working
        raise Unreachable("no answer in time")

    monkeypatch.setattr(silent, "call_blocking", time_out)
    monkeypatch.setattr(following, "call_blocking", lambda *_: pytest.fail("it left the member that works"))
    assert lease.renew("member", b"1", revision)


async def test_a_keep_alive_that_only_a_former_leader_heard_is_sent_again(connect, cluster, monkeypatch):
    store = await connect(cluster.address)
    lease = await store.grant(60)
    revision = await store.commit([Put("member", b"", lease.id)])
    call, terms = store._cluster.call_blocking, []

    def depose_after_the_first(method, request, deadline):
        answer = call(method, request, deadline)
        if hasattr(answer, "TTL"):
            terms.append(answer.header.raft_term)
            if len(terms) == 1:
                leader = cluster.leader()
                heir = cluster.status(next(member for member in cluster.members if member is not leader))
                cluster.control("move-leader", f"{heir['header']['member_id']:x}", member=leader)
        return answer

    monkeypatch.setattr(store._cluster, "call_blocking", depose_after_the_first)
    assert lease.renew("member", b"1", revision) == (await store.get("member")).modified
    assert terms[-1] > terms[0]


async def test_an_etcd_that_lets_only_root_compact_is_answered_with_the_way_out(
    connect, etcd, monkeypatch, caplog
):
    """Releases after 3.4.41 refuse. The one that the tests run does not."""
    store = await connect(etcd.address, history_seconds=0.01)
    call = store._cluster.call

    async def refuse(method, request, **options):
        if isinstance(request, rpc.CompactionRequest):
            error = AioRpcError(StatusCode.PERMISSION_DENIED, None, None, "etcdserver: permission denied")
            raise store._cluster._current.explained(error)
        return await call(method, request, **options)

    monkeypatch.setattr(store._cluster, "call", refuse)
    await until(lambda: "not compacted" in caplog.text)
    assert "--auto-compaction-retention" in caplog.text and "readwrite" not in caplog.text


async def test_a_compaction_that_meets_an_outage_is_made_up_for(connect, etcd, monkeypatch):
    store = await connect(etcd.address, history_seconds=0.01)
    call, revisions = store._cluster.call, []

    async def stumble(method, request, **options):
        if not isinstance(request, rpc.CompactionRequest):
            return await call(method, request, **options)
        await store.commit([Put("a", b"")])
        revisions.append(request.revision)
        raise Unreachable("no answer in time")

    monkeypatch.setattr(store._cluster, "call", stumble)
    await until(lambda: len(revisions) >= 2)
    assert revisions[0] == revisions[1]


@pytest.mark.parametrize(
    ("address", "allowed", "outcome"),
    [
        ("etcd://127.0.0.1,etcd.invalid", "", "password in clear"),
        ("etcd://etcd.invalid", "1", "dialled"),
        ("etcds://etcd.invalid", "", "dialled"),
        ("etcd://localhost,[::1]:2379", "", "dialled"),
    ],
)
async def test_a_password_goes_in_clear_only_to_loopback(monkeypatch, address, allowed, outcome):
    def endpoint(*_):
        raise StoreError("dialled")

    monkeypatch.setattr("cellmesh.journal.store.etcd.store.Endpoint", endpoint)
    for name, value in {"STORE_USER": "cell", "STORE_PASSWORD": "sesame", "ALLOW_HTTP": allowed}.items():
        monkeypatch.setenv(f"CELLMESH_{name}", value)
    with pytest.raises(StoreError, match=outcome):
        await open_etcd(address, StoreOptions.from_environment())
