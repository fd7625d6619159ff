"""Replies reach a follower while the model is still writing them."""

import asyncio
import base64
import json
import random
from contextlib import aclosing
from urllib.parse import quote

import pytest

import cellmesh
from cellmesh.cell.recording.log_buffer import Masker
from cellmesh.cell.recording.reply_writer import Holdback
from cellmesh.coordinator.runs import attempt_logs
from cellmesh.executors.usage import ModelUsage
from tests.support.api import ALL, document
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.effect_runs import written
from tests.support.scripted import CUT, END, says, scripted, streams

ASK = {"type": "agent", "model": "small", "prompt": "Hello", "retry": {"attempts": 2, "backoff": "1ms"}}
PRICES = {"input": 2, "output": 10}
KEY = "sk-0123456789abcdef"


def told(pieces):
    return [(piece.attempt, piece.offset, piece.text, piece.ended) for piece in pieces]


async def next_piece(events):
    return await anext(event.piece async for event in events if event.piece)


async def pieces_of(client, run, **options):
    return [event.piece async for event in client.follow(run, replies=True, **options) if event.piece]


async def stored(storage, run):
    return (await storage.store.range(attempt_logs.pieces(run))).items


async def test_a_childs_reply_streams_by_attempt_without_a_secret_and_is_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY)
    go = asyncio.Semaphore(0)
    script = [
        streams("Wrong st", go.acquire, CUT),
        streams("Right \U0001f600 ans", go.acquire, "wer", *END),
        streams("It is ", KEY[:10], go.acquire, KEY[10:], " so. ", lambda: asyncio.sleep(0.25), *END),
    ]
    async with scripted(*script) as server:
        settings = {"models": {"small": {"url": server.url, "prices": PRICES}}}
        _, config = written(tmp_path, {}, settings | {"secrets": {"key": {"env": "MODEL_KEY"}}})
        async with cellmesh.open(tmp_path / "home", config=config) as client:
            await client.publish(document("child", ask=ASK))
            parent = document(sub={"type": "subgraph", "workflow": "child"})
            followed = []
            for flow in (parent, "child"):
                run, events = await client.start(flow, correlation="ada"), []
                async for event in client.follow(run.id, replies=True):
                    events.append(event)
                    if event.piece and not event.piece.ended:
                        go.release()
                followed.append(([event.piece for event in events if event.piece], events[-1].run))
            (pieces, run), (leaking, failed) = followed
            assert told(pieces) == [
                (1, 0, "Wrong ", None),
                (1, 6, "", "failed"),
                (2, 0, "Right \U0001f600 ", None),
                (2, 8, "answer", "completed"),
            ]
            assert {piece.node for piece in pieces} == {"sub/ask[0]/model"}
            assert pieces[0].reply == pieces[1].reply != pieces[2].reply
            assert run.usage == {"small": ModelUsage(2, 23, 8, (23 * 2 + 8 * 10) / 1e6)}
            assert (told(leaking), failed.status) == (
                [(1, 0, "It is ", None), (1, 6, "", "failed")],
                "failed",
            )
            assert (await client.verify(run.id)).problem is None

            late = await pieces_of(client, run.id)
            assert told(late) == [(1, 0, "", "failed"), (2, 0, "Right \U0001f600 answer", "completed")]
            assert not [event async for event in client.follow(run.id) if event.piece]
            assert (await client.erase(correlation="ada")).complete
            assert [piece.text for piece in await pieces_of(client, run.id) if piece.text] == []


@pytest.mark.parametrize("secret", [KEY, "Bearer a b/c+d-12345678", "p\u00e4ss\u5bc6word\nline two"])
def test_no_part_of_a_secret_is_let_go_before_all_of_it_has_come(secret):
    holdback, chance = Holdback({"s": secret}, Masker({"s": secret}).margin), random.Random(1)
    for spelled in (
        secret,
        quote(secret),
        json.dumps(secret)[1:-1],
        base64.b64encode(secret.encode()).decode(),
    ):
        before = "".join(chance.choices("ab \n\u6f22", k=2000))
        for size in range(len(spelled)):
            assert len(before) - 60 < holdback.safe(before + spelled[:size]) <= len(before)
    assert Holdback({"s": KEY}, 1024).safe("\u6f22\u5b57") == 2


async def test_a_reply_is_followed_through_any_cleared_cell_and_outlives_a_kill(tmp_path):
    go = asyncio.Semaphore(0)
    script = streams("classified one", go.acquire), streams("classified two", go.acquire, " ends", *END)
    async with scripted(*script) as server, mesh(tmp_path) as cells:
        config = {"models": {"small": {"url": server.url, "clearance": "secret"}}}
        front = cells.spawn("front", "--clearance", "secret", skills=None, relayed=True)
        low = cells.spawn("low", "--clearance", "public", skills=None)
        a, b = (
            cells.spawn(name, "--clearance", "secret", skills=None, config=config, lease=3) for name in "ab"
        )
        made = await cells.client.add_caller("chat", scopes=ALL)
        credentials = {"client_id": made.caller.client_id, "client_secret": made.client_secret}
        await cells.client.publish(document(metadata={"placement": {"clearance": "secret"}}, ask=ASK))
        for cell in cells.processes:
            await cell.ready()
        async with (
            cellmesh.connect(f"http://127.0.0.1:{front.peer_relay.port}", **credentials) as client,
            cellmesh.connect(low.url, **credentials) as outsider,
        ):
            run = (await client.start("flow")).id
            async with aclosing(client.follow(run, replies=True)) as events:
                pieces = [await next_piece(events)]
                [item] = await stored(cells.storage, run)
                assert b"classified" not in item.value
                with pytest.raises(cellmesh.Misplaced):
                    await pieces_of(outsider, run)
                [step] = (await client.get(run)).steps
                (a if step.cell == "a" else b).kill()
                pieces += [await next_piece(events), await next_piece(events)]
                front.peer_relay.cut()
                front.peer_relay.heal()
                resumed = asyncio.ensure_future(next_piece(events))
                await asyncio.sleep(0.4)
                go.release()
                pieces += [await resumed, *[event.piece async for event in events if event.piece]]
        assert told(pieces) == [
            (1, 0, "classified one", None),
            (1, 14, "", "failed"),
            (2, 0, "classified two", None),
            (2, 14, " ends", "completed"),
        ]
        await cells.finish(run)
        assert await stored(cells.storage, run) == []


async def test_the_command_line_prints_replies_as_text_and_shows_what_they_cost(tmp_path):
    go = asyncio.Event()
    script = streams("Wrong", go.wait, CUT), streams("One\n\x1b[2Jtwo", *END), says("Whole")
    async with scripted(*script) as server:
        flow = document(edges=[{"from": "ask", "to": "again"}], ask=ASK, again=ASK)
        written(tmp_path, flow, {"models": {"small": {"url": server.url, "prices": PRICES}}})
        cli = Cli(tmp_path)
        with cli.spawn("run", "flow.json", "--config", "cell.yaml", "--json") as running:
            await asyncio.to_thread(running.wait_for, "Wrong")
            go.set()
            assert await asyncio.to_thread(running.wait) == 0
            lines, run = running.stderr.splitlines(), json.loads(running.stdout)["run"]
    assert lines.pop(4).startswith("  failed   ask[0]/model: model 'small' broke off")
    assert [line.strip() for line in lines[1:8]] == [
        "reply    ask[0]/model:",
        "Wrong",
        "[this attempt failed, and its text does not count]",
        "reply    ask[0]/model (attempt 2):",
        "One",
        "\\x1b[2Jtwo",
        "done     ask[0]/model",
    ]
    assert (
        cli("follow", run).stdout
        == "ask[0]/model (attempt 2):\n  One\n  \\x1b[2Jtwo\nagain[0]/model:\n  Whole\n"
    )
    assert ["small", "3", "33", "12", "0.000186"] in map(str.split, cli("show", run).stdout.splitlines())
