"""What lies between processes: the wire to the store, and requests from cell to cell."""

import asyncio
from types import coroutine

from cellmesh.cell.peers.direct import CONNECT_SECONDS, SILENT_SECONDS, Undelivered
from cellmesh.cell.peers.messages import Refused
from cellmesh.journal.store.contract import StoreError, Unavailable
from tests.simulation.loop import PROCESS, block

STORE = "store"
STORE_SECONDS = 4.0


def _settle(future, value):
    if not future.done():
        (future.set_exception if isinstance(value, Exception) else future.set_result)(value)


@coroutine
def _at_once(value):
    yield
    return value


class Wire:
    def __init__(self, world, process):
        self._loop, self._weather, self.process = world.loop, world.weather, process
        self._way = process.name, STORE

    def ask(self, act, *, writes=False):
        if writes:
            self._weather.at_a_bad_moment(self.process)
        elif self._weather.spares(self._way):
            return _at_once(act())
        return self._send(act, writes, STORE_SECONDS)

    def ask_blocking(self, act, seconds):
        return act() if self._weather.spares(self._way) else block(self._send(act, True, seconds))

    def _send(self, act, writes, seconds):
        loop, weather = self._loop, self._weather
        answer = asyncio.Future(loop=loop)
        if weather.is_cut(*self._way) or weather.strikes("lost request"):
            self._fail(answer, seconds)
        elif writes and weather.strikes("late write"):
            weather.later(self._fail(answer, seconds) + weather.spread(0.001, 10), act)
        elif writes and (stall := weather.stall(self.process)):
            weather.later(stall, self._arrive, act, answer)
        elif weather.strikes("lost reply"):
            loop.after(self._fail(answer, seconds) / 2, act)
        else:
            loop.after(weather.latency(), self._arrive, act, answer)
        return answer

    def _arrive(self, act, answer):
        self._loop.after(self._weather.latency(), _settle, answer, act())

    def _fail(self, answer, within):
        seconds = self._weather.spread(0.002, within)
        self._weather.last_failure = max(self._weather.last_failure, self._loop.now + seconds)
        self._loop.after(seconds, _settle, answer, Unavailable("the simulated store does not answer"))
        return seconds


class Network:
    """Stands in for `Direct`, and for the server at the other end. A cell's URL is its name."""

    def __init__(self, world):
        self._world, self._loop, self._weather = world, world.loop, world.weather

    async def carry(self, url, message):
        async def serve(cell):
            if cell.session is None:
                return Undelivered("no lease")
            try:
                return await cell.session.peer_server.answer(message)
            except (Refused, StoreError) as error:
                return Undelivered(str(error))

        return await self.request(url, serve, SILENT_SECONDS)

    async def close(self):
        pass

    async def request(self, url, serve, seconds):
        """What `serve` gives for the cell there, raised if it is an exception. Raises `Undelivered`."""
        loop, weather, sender = self._loop, self._weather, PROCESS.get()
        if weather.is_cut(sender.name, url):
            await asyncio.sleep(CONNECT_SECONDS)
            raise Undelivered("no route")
        answer, sent = loop.create_future(), (self._deliver, sender, url, serve)
        weather.at_a_bad_moment(sender)
        if weather.strikes("repeated message"):
            weather.later(weather.spread(0.001, 15), *sent, None)
        if stall := weather.stall(sender, chances=4):  # Messages are fewer than writes.
            weather.later(stall, *sent, answer)
        elif weather.strikes("late message"):
            weather.later(weather.spread(0.5, 15), *sent, answer)
        elif not weather.strikes("lost message"):
            loop.after(weather.latency(), *sent, answer)
        try:
            async with asyncio.timeout(seconds):
                return await answer
        except TimeoutError:
            raise Undelivered("it does not answer") from None

    def _deliver(self, sender, url, serve, answer):
        host, answer = self._world.hosts[url], answer or self._loop.create_future()
        if host.process.dead or host.cell is None:
            _settle(answer, Undelivered("connection refused"))
            return
        handler = host.process.spawn(self._serve(host.cell, sender, serve, answer))
        if not answer.done():  # The real server cancels the handler of a caller that hangs up.
            answer.add_done_callback(lambda _: handler.cancel())

    async def _serve(self, cell, sender, serve, answer):
        weather, here = self._weather, PROCESS.get()
        weather.at_a_bad_moment(here)
        reply = await serve(cell)
        if not (weather.is_cut(here.name, sender.name) or weather.strikes("lost message")):
            self._loop.after(weather.latency(), _settle, answer, reply)
