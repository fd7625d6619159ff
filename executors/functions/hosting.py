"""Calling skills that have been loaded, and opening their lifespans."""

from __future__ import annotations

import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import copy_context
from types import CoroutineType, MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from cellmesh.dsl.values import Json, NotJson
from cellmesh.executors.functions import marks
from cellmesh.executors.functions.arguments import Mismatch
from cellmesh.executors.functions.descriptions import Description, SkillError, merged
from cellmesh.executors.functions.failures import Failure, FailureKind, classify_skill, formatted, summary
from cellmesh.executors.functions.marks import Lifespan, Mark
from cellmesh.executors.functions.results import to_json
from cellmesh.executors.functions.signatures import Signature
from cellmesh.executors.functions.sources import identify

if TYPE_CHECKING:
    from cellmesh.executors.ports import Context

log = logging.getLogger("cellmesh")

Arguments: TypeAlias = dict[str, Json] | None


class Found(NamedTuple):
    function: Callable[..., Any]
    mark: Mark
    module: ModuleType | None = None
    """The one that was searched for skills."""


class Skill:
    """A call never raises. It sets a context variable, so give each a task or a context of its own.

    With null for its arguments the function is not called, and the result describes it to a model.
    """

    def __init__(self, found: Found, shared: Mapping[object, object]) -> None:
        function, mark, found_in = found
        self.function, self._shared = function, shared
        self.signature = Signature(function, mark.local_types)
        innermost = self.signature.innermost
        self.module = str(getattr(innermost, "__module__", None))
        self.package = self.module.partition(".")[0]
        code = getattr(innermost, "__code__", None)
        identity, self.files = identify(self.signature.layers, found_in)
        self.description = Description(
            name=mark.name,
            origin=self.module if code is None else f"{code.co_filename}:{code.co_firstlineno}",
            parameters=self.signature.parameters,
            code=identity,
            is_async=marks.is_async(function),
            process=mark.process,
        )

    def call(self, arguments: Arguments, context: Callable[[], Context]) -> Json | Failure:
        """If the skill turns out to be async, it gives a coroutine, which gives the result or the failure."""
        value = self._begin(arguments, context)
        return self._awaited(value, context) if type(value) is CoroutineType else self._result(value)

    async def call_async(self, arguments: Arguments, context: Callable[[], Context]) -> Json | Failure:
        return await self._awaited(self._begin(arguments, context), context)

    def _begin(self, arguments: Arguments, context: Callable[[], Context]) -> Any:
        marks.current.set((context, self._shared))
        if arguments is None:
            from cellmesh.executors.functions.schemas import as_tool

            return as_tool(self.signature)
        if objection := self.description.parameters.objection(arguments):
            return self._rejected(objection)
        try:
            places, names = self.signature.bound(arguments)
            return self.function(*places, **names)
        except Mismatch as mismatch:
            return self._rejected(f"cannot take its argument {mismatch}", mismatch.__cause__)
        except BaseException as error:  # Also SystemExit: a skill ends its step, never its process.
            return self._failed(error)

    async def _awaited(self, work: Awaitable[object], context: Callable[[], Context]) -> Json | Failure:
        marks.current.set((context, self._shared))
        value: Any = work
        try:
            while type(value) is CoroutineType:
                value = await value
        except BaseException as error:
            return self._failed(error)
        return self._result(value)

    def _result(self, value: object) -> Json | Failure:
        try:
            return value if type(value) is Failure else to_json(value)
        except NotJson as fault:
            return Failure(FailureKind.UNUSABLE, str(fault))
        except BaseException as error:
            return Failure(FailureKind.UNUSABLE, summary(error, self.package), 0, formatted(error))

    def _failed(self, error: BaseException) -> Failure:
        if self.signature.is_bad_call(error):
            return self._rejected(f"cannot take its arguments: {error}", error)
        return classify_skill(error, self.package)

    def _rejected(self, problem: str, cause: BaseException | None = None) -> Failure:
        message = f"the skill {self.description.name!r} {problem}".encode(errors="replace").decode()
        return Failure(FailureKind.REJECTED, message, 0, "" if cause is None else formatted(cause))


class SkillSet(Mapping[str, Skill]):
    """The skills that one process hosts, by name."""

    def __init__(self, functions: Sequence[Found] = ()) -> None:
        """Raises `SkillError` if two share a name."""
        self._shared: dict[object, object] = {}
        skills = [Skill(each, self._shared) for each in functions]
        self._skills = dict(zip(merged(each.description for each in skills), skills, strict=True))
        self.lifespans: list[Lifespan[Any]] = []

    def __getitem__(self, name: str) -> Skill:
        return self._skills[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._skills)

    def __len__(self) -> int:
        return len(self._skills)

    def descriptions(self) -> list[Description]:
        return [each.description for each in self._skills.values()]

    @asynccontextmanager
    async def opened(
        self, secrets: Mapping[str, str] = MappingProxyType({}), opening: Callable[[str], object] = str
    ) -> AsyncIterator[None]:
        """Opens the lifespans in order and closes them in reverse. Raises `SkillError` if one cannot open.

        `opening` is told the name of each before it is opened.
        """
        marks.opened.append(self._shared)
        try:
            async with AsyncExitStack() as stack:
                for each in self.lifespans:
                    opening(each.name)
                    await self._open(each, secrets, stack)
                yield
        finally:
            marks.opened[:] = [each for each in marks.opened if each is not self._shared]

    async def _open(self, lifespan: Lifespan[Any], secrets: Mapping[str, str], stack: AsyncExitStack) -> None:
        def problem(verb: str, error: BaseException) -> str:
            from cellmesh.executors.effects.secrets import mask

            return mask(f"cannot {verb} the lifespan {lifespan.name!r}: {summary(error)}", secrets)

        try:
            manager = _manager(lifespan.function, secrets)
            self._shared[lifespan.function] = await manager.__aenter__()
        except (Exception, SystemExit) as error:
            raise SkillError(problem("open", error)) from error

        async def close() -> None:
            """It is told of no exception, so the code after a bare `yield` always runs."""
            try:
                await manager.__aexit__(None, None, None)
            except (Exception, SystemExit) as error:
                log.error("%s", problem("close", error))
            finally:
                del self._shared[lifespan.function]

        stack.push_async_callback(close)


def _manager(function: Callable[..., Any], secrets: Mapping[str, str]) -> Any:
    asks = "secrets" in Signature(function, {}).names
    made = function(secrets=secrets) if asks else function()
    if inspect.isasyncgen(made):
        return asynccontextmanager(lambda: made)()
    if inspect.isgenerator(made):
        return _on_a_thread(contextmanager(lambda: made)())
    if hasattr(made, "__aenter__"):
        return made
    if hasattr(made, "__enter__"):
        return _on_a_thread(made)
    if inspect.iscoroutine(made):
        made.close()
    raise TypeError("it must yield once, or return a context manager")


@asynccontextmanager
async def _on_a_thread(manager: Any) -> AsyncIterator[object]:
    """Sync code may block, or run a loop of its own. What it opens, it closes on the same thread."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    thread, variables = ThreadPoolExecutor(1, "cellmesh-lifespan"), copy_context()
    try:
        yield await asyncio.wrap_future(thread.submit(variables.run, manager.__enter__))
        await asyncio.wrap_future(thread.submit(variables.run, manager.__exit__, None, None, None))
    finally:
        thread.shutdown(wait=False)
