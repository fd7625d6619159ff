"""`service_call`: one operation of a service that every cell has."""

from collections.abc import Iterator
from enum import StrEnum
from typing import ClassVar

from cellmesh.dsl.model import Repeats
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Effect, EffectKind, Executor, Names
from cellmesh.executors.tool import DECLARED_NAME


class Service(StrEnum):
    DATA = "data"
    STORAGE = "storage"
    CATALOG = "catalog"
    MESSAGING = "messaging"
    SECURITY = "security"
    METRICS = "metrics"


OPS = {
    Service.DATA: ("query", "execute"),
    Service.STORAGE: ("put", "get", "stat", "list", "delete"),
    Service.CATALOG: ("list", "get"),
    Service.MESSAGING: ("send", "webhook"),
    Service.SECURITY: ("hash", "sign", "verify", "check_clearance"),
    Service.METRICS: ("count", "gauge", "observe"),
}


class ServiceCall(Executor, frozen=True, kw_only=True):
    takes_input: ClassVar[bool] = True
    inline: ClassVar[bool] = True

    service: Service
    op: str
    sql: str | None = None
    """Plain text, not a template: values reach the database only as bound parameters."""
    database: str | None = None
    bucket: str | None = None
    webhook: str | None = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.op not in OPS[self.service]:
            yield "op", f"{self.service} has no op {self.op!r}: use one of {', '.join(OPS[self.service])}"
        yield from self._target_faults()
        if self.service != Service.DATA:
            if self.sql is not None:
                yield "sql", "`sql` belongs to the service data: remove it"
        elif not self.sql:
            yield "service", "data needs `sql` beside `op`, with the statement's parameters in `input`"
        elif "${{" in self.sql:
            yield "sql", "SQL cannot hold an expression: write a placeholder and give its value in `input`"

    def _target_faults(self) -> Iterator[tuple[str, str]]:
        posts = self.service == Service.MESSAGING and self.op == "webhook"
        if posts and self.webhook is None:
            yield "op", "this op needs `webhook`, the name of one in the cell's config"
        for key, name, fits, owner in (
            ("database", self.database, self.service == Service.DATA, "the service data"),
            ("bucket", self.bucket, self.service == Service.STORAGE, "the service storage"),
            ("webhook", self.webhook, posts, "messaging's op webhook"),
        ):
            if name is not None and not fits:
                yield key, f"`{key}` belongs to {owner}: remove it"
            elif name is not None and not DECLARED_NAME.fullmatch(name):
                yield key, f"{name!r} is not a name: declare the {key} in the cell's config and name it here"

    def repeats(self) -> Repeats:
        """Only the built-in database remembers the statements it has run, and a config may replace it."""
        if self.op != "execute":
            return Repeats.SAFE
        return Repeats.BUILT_IN if self.database is None else Repeats.UNSAFE

    def arguments(self, given: Json, names: Names) -> Json:
        if self.service == Service.DATA:
            return {"sql": self.sql, "params": given}
        return {} if given is None else given

    def effect(self) -> Effect:
        """The target is part of the name, so that the step is placed on a cell that declares it."""
        target = self.database or self.bucket or self.webhook
        return Effect(
            EffectKind.SERVICE, f"{self.service}.{target}" if target else str(self.service), self.op
        )
