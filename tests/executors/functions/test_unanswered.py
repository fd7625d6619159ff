"""A skill whose request got no answer may have taken effect, whichever client sent it."""

import asyncio
import smtplib
import socket
import struct
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import aiohttp
import httpx2
import psycopg
import pytest
import requests

import cellmesh
from cellmesh import Rejected, Transient
from tests.executors.functions.test_failures import failure_of, group, linked
from tests.support.hosted import call
from tests.support.postgres import postgres
from tests.support.runs import until

ENDINGS = {
    "close": b"",
    "cut": b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nab",
    "chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n",
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/stall":
            with suppress(OSError):
                self.rfile.read()
        elif self.path == "/reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        else:
            self.wfile.write(ENDINGS[self.path[1:]])


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def unreachable(full=False):
    """A port that refuses connections, or whose queue of them is full."""
    with socket.socket() as port, socket.socket() as first:
        port.bind(("127.0.0.1", 0))
        if full:
            port.listen(0)
            first.connect(port.getsockname())
        yield port.getsockname()[1]


def by_urllib(url, seconds):
    with urllib.request.urlopen(url, b"x", seconds) as response:
        response.read()


def by_requests(url, seconds):
    requests.post(url, b"x", timeout=seconds)


def by_httpx(url, seconds):
    httpx2.post(url, content=b"x", timeout=seconds)


async def by_async_httpx(url, seconds):
    async with httpx2.AsyncClient(timeout=seconds) as client:
        await client.post(url, content=b"x")


async def by_aiohttp(url, seconds):
    timeout = aiohttp.ClientTimeout(connect=seconds, sock_read=seconds)
    async with aiohttp.ClientSession(timeout=timeout) as session, session.post(url, data=b"x") as response:
        await response.read()


CLIENTS = [by_urllib, by_requests, by_httpx, by_async_httpx, by_aiohttp]


def kind_of(client, url, seconds):
    failure = call(client, url=url, seconds=seconds)
    return (asyncio.run(failure) if asyncio.iscoroutine(failure) else failure).kind


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("ending", ["stall", "reset", *ENDINGS])
def test_a_request_without_a_whole_answer_is_uncertain(server, client, ending):
    assert kind_of(client, f"{server}/{ending}", 0.5 if ending == "stall" else 30) == "uncertain"


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("full", [False, True])
def test_a_failure_to_connect_had_no_effect(client, full):
    with unreachable(full) as port:
        assert kind_of(client, f"http://127.0.0.1:{port}", 0.1) == "transient"


def test_a_failure_to_connect_does_not_excuse_the_request_before_it(server):
    def pay(url):
        try:
            by_requests(f"{server}/close", 30)
        except requests.ConnectionError:
            by_requests(url, 0.1)

    with unreachable(full=True) as port:
        assert call(pay, url=f"http://127.0.0.1:{port}").kind == "uncertain"


def test_a_lost_database_session_is_uncertain_and_a_refusal_is_not():
    def execute(address, sql, hang_up=False):
        with psycopg.connect(address) as connection:
            if hang_up:
                with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
                    same.shutdown(socket.SHUT_RD)
            connection.execute(sql)

    with postgres() as address, unreachable() as port:
        ended = "select pg_terminate_backend(pg_backend_pid())"
        assert call(execute, address=address, sql=ended).kind == "uncertain"
        assert call(execute, address=address, sql="select pg_sleep(60)", hang_up=True).kind == "uncertain"
        assert call(execute, address=address, sql="select 1 / 0").kind == "transient"
        assert call(execute, address=f"postgresql://127.0.0.1:{port}", sql="").kind == "transient"


def test_a_mail_that_the_server_took_and_did_not_confirm_is_uncertain():
    def take(listener):
        with listener.accept()[0] as peer, peer.makefile("rb") as lines:
            for answer in (220, 250, 250, 250):
                peer.sendall(b"%d\r\n" % answer)
                lines.readline()
            peer.sendall(b"354\r\n")
            while lines.readline() not in (b".\r\n", b""):
                pass

    def mail(port):
        smtplib.SMTP("127.0.0.1", port, "shop").sendmail("shop@example.com", "ann@example.com", "Paid")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=take, args=[listener]).start()
        assert call(mail, port=listener.getsockname()[1]).kind == "uncertain"


class ConnectionTimeout(Exception):
    """As in Elasticsearch's client, where only the cause tells a read from a connect."""


class ConnectionClosed(Exception):
    """As in websockets, which gives it no cause."""


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (linked(ConnectionTimeout(), TimeoutError()), "uncertain"),
        (linked(ConnectionTimeout(), linked(requests.ConnectTimeout(), TimeoutError())), "transient"),
        (ConnectionClosed("no close frame received or sent"), "uncertain"),
        (requests.Timeout(), "uncertain"),
        (httpx2.ReadTimeout("from a mock"), "uncertain"),
        (httpx2.WriteTimeout("from a mock"), "uncertain"),
        (httpx2.PoolTimeout("from a mock"), "transient"),
        (linked(Transient("only a read"), TimeoutError()), "transient"),
        (linked(Rejected("not paid"), context=TimeoutError()), "rejected"),
        (linked(RuntimeError(), linked(Rejected("not paid"), TimeoutError())), "rejected"),
        (linked(KeyError("in cleanup"), context=BrokenPipeError()), "uncertain"),
        (group(Rejected("no"), TimeoutError()), "uncertain"),
        (ValueError("connection closed"), "transient"),
        (linked(OSError(), socket.gaierror()), "transient"),
    ],
)
def test_the_authors_word_stands_and_other_exceptions_are_certain(error, kind):
    assert failure_of(error).kind == kind


undone = []


def refund(payment):
    undone.append(payment)


@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize(
    ("client", "type"), [(by_requests, "ConnectionError"), (by_aiohttp, "ServerDisconnectedError")]
)
async def test_it_is_held_and_compensated_under_its_own_type(server, tmp_path, in_worker, client, type):
    (tmp_path / "paying.py").write_text(
        f"import cellmesh\nfrom {__name__} import {client.__name__}\ncellmesh.skill({client.__name__})\n"
    )
    pay = {
        "type": "skill",
        "skill": client.__name__,
        "input": {"url": f"{server}/close", "seconds": 30},
        "on_crash": "hold",
        "retry": {"attempts": 3, "backoff": "1ms"},
        "compensate": {"type": "skill", "skill": "refund", "input": {"payment": "${{ output }}"}},
    }
    report = {"type": "skill", "skill": "refund", "input": {"payment": "${{ run.cause.type }}"}}
    metadata = {"name": "pay", "finally": {"nodes": {"report": report}}}
    undone.clear()
    skills = [str(tmp_path / "paying.py") if in_worker else client, refund]
    async with cellmesh.open(tmp_path / "home", skills=skills) as mesh:
        run = (await mesh.start({"cellmesh": 1, "metadata": metadata, "nodes": {"pay": pay}})).id

        async def status():
            return {(await mesh.get(run)).status} & {"held", "failed"}

        assert await until(status) == {"held"}
        await mesh.resolve(run, "fail")
        assert (await mesh.wait(run)).status == "failed"
    assert undone == [None, type]
