"""Which member to talk to, and when a call may be made again.

A frozen or cut-off member keeps its connections open and says nothing. So one task probes the member in
use with a linearizable read, which only a member in touch with a majority can answer. It leaves out a probe
if the member has just answered another call and owes no answer, as in an idle cell that polls.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from aetcd import rpc

from cellmesh.journal.store.contract import StoreError, Unavailable
from cellmesh.journal.store.etcd.endpoint import Endpoint, Method
from cellmesh.journal.store.etcd.errors import TurnedAway, Unreachable

CALL_SECONDS = 5
OUTAGE_SECONDS = 4
"""How long a call waits for a member that works. An election takes 1 to 2 s by default."""
PROBE_EVERY_SECONDS = 0.5
PROBE_SECONDS = 1
SEARCH_SECONDS = 2
RETRY_SECONDS = 0.05


class Cluster:
    def __init__(self, name: str, endpoints: list[Endpoint], probe: Any) -> None:
        self.name = name
        self._endpoints = endpoints
        self._probe_request = probe
        self._current = self._current_for_threads = endpoints[0]
        self._term = 0
        self._answered = False
        """Since the last probe was due, in the term that it found."""
        self._healthy = asyncio.Event()
        self._suspect = asyncio.Event()
        self._trouble: StoreError = Unreachable(f"{name} does not answer")
        self._calls: set[asyncio.Timeout] = set()
        self._watch_reads: set[asyncio.Timeout] = set()
        self._closed = False

    @property
    def current(self) -> Endpoint:
        return self._current

    async def connect(self) -> None:
        deadline = time.monotonic() + SEARCH_SECONDS
        while not await self._search():
            if not isinstance(self._trouble, Unavailable) or time.monotonic() > deadline:
                raise self._trouble
            await asyncio.sleep(RETRY_SECONDS)

    async def monitor(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PROBE_EVERY_SECONDS):
                    await self._suspect.wait()
            answered, self._answered = self._answered, False
            if answered and not (self._calls or self._suspect.is_set()):
                continue
            try:
                self._use(*await self._probe(self._current, PROBE_SECONDS))
            except StoreError as error:
                self._note_failure(error)
                while not await self._search():
                    await asyncio.sleep(2 * RETRY_SECONDS)

    async def call(self, method: Method, request: Any, *, repeatable: bool = True) -> Any:
        """A call that is not repeatable is sent again only if it is certain that it did nothing."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            endpoint = await self._working_endpoint(deadline)
            try:
                async with self._interruptible(self._calls):
                    answer = await endpoint.call(method, request, CALL_SECONDS)
                self._answered = endpoint is self._current and answer.header.raft_term == self._term
                return answer
            except Unreachable as error:
                if endpoint is self._current:
                    self._note_failure(error)
                if time.monotonic() > deadline or not (repeatable or isinstance(error, TurnedAway)):
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    def call_blocking(self, method: Method, request: Any, deadline: float) -> Any:
        """For repeatable calls from a thread. It fails over by itself, since the loop may be stuck."""
        while True:
            self.require_open()
            endpoint = self._current_for_threads
            try:
                return endpoint.call_blocking(method, request, deadline)
            except Unreachable:
                if endpoint is self._current_for_threads:  # Else the monitor has found one that works.
                    following = (self._endpoints.index(endpoint) + 1) % len(self._endpoints)
                    self._current_for_threads = self._endpoints[following]
                if time.monotonic() + 2 * RETRY_SECONDS > deadline:
                    raise
            time.sleep(RETRY_SECONDS)

    async def watch(self, request: Any) -> AsyncGenerator[Any, None]:
        """The answers on one watch stream. It ends, or raises, when its member is no longer to be trusted."""
        endpoint = await self._working_endpoint(time.monotonic() + OUTAGE_SECONDS)
        stream = endpoint.open_watch(request)
        try:
            while endpoint is self._current and not self._closed:
                async with self._interruptible(self._watch_reads):
                    answer = await stream.read()
                if answer is grpc.aio.EOF:
                    return
                yield answer
        except grpc.RpcError as error:
            raise endpoint.explained(error) from None
        finally:
            stream.cancel()

    async def versions(self) -> dict[str, str | None]:
        async def ask(endpoint: Endpoint) -> str | None:
            try:
                status = await endpoint.call(
                    lambda stubs: stubs.maintenance.Status, rpc.StatusRequest(), SEARCH_SECONDS
                )
            except StoreError:
                return None
            return str(status.version)

        answers = await asyncio.gather(*map(ask, self._endpoints))
        return {endpoint.target: answer for endpoint, answer in zip(self._endpoints, answers, strict=True)}

    def require_open(self) -> None:
        if self._closed:
            raise StoreError(f"{self.name} is closed")

    async def close(self) -> None:
        self._closed = True
        self._healthy.set()
        _interrupt(self._calls)
        _interrupt(self._watch_reads)
        # Interrupted calls leave first. A closing channel would cancel their tasks outright.
        await asyncio.sleep(0)
        for endpoint in self._endpoints:
            await endpoint.close()

    async def _working_endpoint(self, deadline: float) -> Endpoint:
        if not self._healthy.is_set():
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._healthy.wait()
            except TimeoutError:
                raise Unavailable(*self._trouble.args) from None
        self.require_open()
        return self._current

    @asynccontextmanager
    async def _interruptible(self, among: set[asyncio.Timeout]) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as scope:
                among.add(scope)
                try:
                    yield
                finally:
                    among.discard(scope)
        except TimeoutError:
            raise Unreachable(
                f"{self.name}: the member in use or its leader was lost during a call"
            ) from None

    async def _probe(self, endpoint: Endpoint, timeout: float) -> tuple[Endpoint, int]:
        answer = await endpoint.call(lambda stubs: stubs.kv.Range, self._probe_request, timeout)
        return endpoint, answer.header.raft_term

    async def _search(self) -> bool:
        """Ask every member at once, and use the first that answers."""
        probes = [asyncio.create_task(self._probe(endpoint, SEARCH_SECONDS)) for endpoint in self._endpoints]
        errors: list[StoreError] = []
        try:
            for probe in asyncio.as_completed(probes):
                try:
                    self._use(*await probe)
                    return True
                except StoreError as error:
                    errors.append(error)
        finally:
            for task in probes:
                task.cancel()
            await asyncio.gather(*probes, return_exceptions=True)
        lasting = (error for error in errors if not isinstance(error, Unavailable))
        self._trouble = next(lasting, Unavailable(". ".join(map(str, errors))))
        return False

    def _use(self, endpoint: Endpoint, term: int) -> None:
        # A proposal that was forwarded to a dead leader is dropped, and its caller is never told.
        if endpoint is not self._current or term != self._term:
            _interrupt(self._calls)
        if endpoint is not self._current:
            _interrupt(self._watch_reads)
            self._current = self._current_for_threads = endpoint
        self._term = term
        self._suspect.clear()
        self._healthy.set()

    def _note_failure(self, error: StoreError) -> None:
        if self._healthy.is_set() and not self._closed:
            self._trouble = error
            self._healthy.clear()
            self._suspect.set()


def _interrupt(scopes: set[asyncio.Timeout]) -> None:
    while scopes:
        scopes.pop().reschedule(0)
