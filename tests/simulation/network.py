"""What lies between processes: the wire to the store, and requests from cell to cell."""

import asyncio

from cellmesh.cell.peers.direct import CONNECT_SECONDS, SILENT_SECONDS, Undelivered
from cellmesh.cell.peers.messages import Refused
from cellmesh.journal.store.contract import StoreError, Unavailable
from tests.simulation.loop import PROCESS, block

STORE = "store"
STORE_SECONDS = 4.0
STALL_SECONDS = 6.0
"""Longer than any lease."""


def _settle(future, value):
    if not future.done():
        (future.set_exception if isinstance(value, Exception) else future.set_result)(value)


class Wire:
    def __init__(self, world, process):
        self._loop, self._weather, self.process = world.loop, world.weather, process

    def ask(self, act, *, writes=False):
        if writes:
            self._weather.at_a_bad_moment(self.process)
        return self._send(act, writes, STORE_SECONDS)

    def ask_blocking(self, act, seconds):
        return block(self._send(act, True, seconds))

    def _send(self, act, writes, seconds):
        loop, weather = self._loop, self._weather
        answer = loop.create_future()
        if weather.is_cut(self.process.name, STORE) or weather.strikes("lost request"):
            self._fail(answer, seconds)
        elif writes and weather.strikes("late write"):
            loop.after(self._fail(answer, seconds) + weather.spread(0.001, 10), act)
        elif writes and weather.stalls(self.process):
            loop.after(STALL_SECONDS, self._arrive, act, answer)
        elif weather.strikes("lost reply"):
            loop.after(self._fail(answer, seconds) / 2, act)
        else:
            loop.after(weather.latency(), self._arrive, act, answer)
        return answer

    def _arrive(self, act, answer):
        self._loop.after(self._weather.latency(), _settle, answer, act())

    def _fail(self, answer, within):
        seconds = self._weather.spread(0.002, within)
        self._loop.after(seconds, _settle, answer, Unavailable("the simulated store does not answer"))
        return seconds


class Network:
    """Stands in for `Direct`, and for the server at the other end. A cell's URL is its name."""

    def __init__(self, world):
        self._world, self._loop, self._weather = world, world.loop, world.weather

    async def carry(self, url, message):
        loop, weather, sender = self._loop, self._weather, PROCESS.get()
        if weather.is_cut(sender.name, url):
            await asyncio.sleep(CONNECT_SECONDS)
            raise Undelivered("no route")
        answer = loop.create_future()
        weather.at_a_bad_moment(sender)
        if weather.strikes("repeated message"):
            loop.after(weather.spread(0.001, 30), self._deliver, sender, url, message, loop.create_future())
        if weather.stalls(sender):
            loop.after(STALL_SECONDS, self._deliver, sender, url, message, answer)
        elif weather.strikes("late message"):
            loop.after(weather.spread(0.5, 30), self._deliver, sender, url, message, answer)
        elif not weather.strikes("lost message"):
            loop.after(weather.latency(), self._deliver, sender, url, message, answer)
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                return await answer
        except TimeoutError:
            raise Undelivered("it does not answer") from None

    async def close(self):
        pass

    def _deliver(self, sender, url, message, answer):
        host = self._world.hosts[url]
        if host.process.dead or host.cell is None:
            _settle(answer, Undelivered("connection refused"))
            return
        handler = host.process.spawn(self._serve(host.cell, sender, message, answer))
        if not answer.done():  # The real server cancels the handler of a caller that hangs up.
            answer.add_done_callback(lambda _: handler.cancel())

    async def _serve(self, cell, sender, message, answer):
        weather, here = self._weather, PROCESS.get()
        weather.at_a_bad_moment(here)
        try:
            session = cell.session
            reply = Undelivered("no lease") if session is None else await session.peer_server.answer(message)
        except (Refused, StoreError) as error:
            reply = Undelivered(str(error))
        if not (weather.is_cut(here.name, sender.name) or weather.strikes("lost message")):
            self._loop.after(weather.latency(), _settle, answer, reply)
