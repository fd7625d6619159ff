"""A serving cell: its HTTP server, from the wait for the store to the end of its drain."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from aiohttp.typedefs import Handler

from cellmesh.cell import api
from cellmesh.cell.config import Config
from cellmesh.cell.console import files as console
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home, HomeError
from cellmesh.cell.peers.messages import MAX_MESSAGE, PATH, Refused
from cellmesh.cell.runtime.background import background_tasks
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.listening import Listener, listen
from cellmesh.cell.runtime.renewal import Renewal
from cellmesh.cell.runtime.skill_hosts import started
from cellmesh.cell.telemetry.observer import Observer
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.store.contract import StoreError, Unavailable

STORE_RETRY_SECONDS = 1.0
SHUTDOWN_SECONDS = 0.5
BACKLOG = 1024
EXPIRY_CHECK_SECONDS = 60
OWN_PATHS = ("/healthz", "/readyz", "/metrics", PATH)

log = logging.getLogger("cellmesh")
T = TypeVar("T")


class Server:
    def __init__(self, home: Home, config: Config) -> None:
        self._home, self._config = home, config
        self._cell: Cell | None = None

    async def serve(self) -> None:
        """Until it is cancelled. Then it drains, unless it is cancelled again."""
        home, config = self._home, self._config
        async with AsyncExitStack() as stack:
            skills = await stack.enter_async_context(started(config))
            listener = listen(config)
            stack.enter_context(listener.socket)
            identity = home.create().cell_identity(
                config.name or socket.gethostname(), config.topology, config.clearance
            )
            early = self._application()
            early.router.add_route("*", "/{path:.*}", self._starting)
            async with _answering(early, listener):
                # A mistake in the skills must not wait for a store that is away.
                storage = await _when_available(
                    lambda: stack.enter_async_context(
                        connected(home, config, identity.certificate.clearance)
                    ),
                    skills.loaded,
                )
                await skills.loaded()
            cell = self._cell = Cell(
                home,
                config,
                storage,
                identity,
                skills,
                url=listener.url,
                background_tasks=background_tasks(home, config),
            )
            renewal, observer = Renewal(home, cell), Observer(cell)
            stack.push_async_callback(observer.close)
            app = self._application()
            app.router.add_get("/metrics", observer.metrics)
            app.middlewares.append(self._after_recovery)
            api.mount(app, storage, cell, config.api)
            console.mount(app)
            await stack.enter_async_context(_answering(app, listener))
            await _when_available(lambda: stack.enter_async_context(cell.running()), skills.loaded)
            log.info("cell %s of mesh %s is ready at %s", identity.name, storage.trust.mesh, listener.url)
            stack.callback(log.info, "cell %s is draining", identity.name)
            await self._until_stopped(cell, renewal)

    async def _until_stopped(self, cell: Cell, renewal: Renewal) -> None:
        async with asyncio.TaskGroup() as group:
            following = group.create_task(renewal.follow())
            while not cell.stopped.is_set() and (seconds := renewal.seconds_left(cell.identity)) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, EXPIRY_CHECK_SECONDS)):
                        await cell.stopped.wait()
            following.cancel()
        if cell.stopped.is_set():
            return
        identity = cell.identity
        file = self._home.file(Purpose.CELL, identity.certificate.name, ".cert")
        raise HomeError(
            f"cell {identity.name!r} stopped because its certificate is about to expire: renew it with "
            f"`cellmesh enroll`, put it at {file}, and start the cell again"
        )

    def _application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_post(PATH, self._peer)
        return app

    @web.middleware
    async def _after_recovery(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A restored store has callers and people who were removed, until it is recovered."""
        if request.path in OWN_PATHS or (self._cell is not None and self._cell.storage.marks.is_sound):
            return await handler(request)
        return await self._starting(request)

    async def _starting(self, request: web.Request) -> web.Response:
        detail = "the cell is waiting for its store: try again, or call another cell"
        problem = {"type": "about:blank", "title": "Service Unavailable", "status": 503, "detail": detail}
        return web.json_response(problem, status=503, content_type="application/problem+json")

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        cell = self._cell
        if cell is not None and cell.draining:
            return web.Response(status=503, text="draining\n")
        if cell is None or cell.session is None or not cell.session.holds():
            return web.Response(status=503, text="no lease: waiting for the store\n")
        return web.Response(text="ready\n")

    async def _peer(self, request: web.Request) -> web.Response:
        message = await request.clone(client_max_size=MAX_MESSAGE).read()
        if self._cell is None or (session := self._cell.session) is None:
            return web.Response(status=503, text="the cell has no lease")
        try:
            return web.Response(body=await session.peer_server.answer(message))
        except Refused as refusal:
            return web.Response(status=403, text=str(refusal))
        except StoreError:
            return web.Response(status=503, text="the cell cannot reach the store")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its first bytes, which may be a token or a handle."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


@asynccontextmanager
async def _answering(app: web.Application, listener: Listener) -> AsyncIterator[None]:
    """The port stays open afterwards, so no connection is refused between one application and the next."""
    server_logger.addFilter(_is_our_fault)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener.socket.dup(), ssl_context=listener.tls, backlog=BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


async def _when_available(call: Callable[[], Awaitable[T]], meanwhile: Callable[[], Awaitable[object]]) -> T:
    said = None
    while True:
        try:
            return await call()
        except Unavailable as error:
            if str(error) != said:
                log.warning("waiting for the store: %s", said := str(error))
            await meanwhile()
            await asyncio.sleep(STORE_RETRY_SECONDS)
