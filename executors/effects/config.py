"""The sections of a cell's config that declare tools, models, services and secrets."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.executors.effects.secrets import REFERENCE
from cellmesh.executors.replies import COST_DIGITS
from cellmesh.executors.tool import DECLARED_NAME

MAX_CONCURRENCY = 1_000

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Positive = Annotated[int, Meta(gt=0)]
Price = Annotated[float, Meta(ge=0, le=1e9)]


class SecretError(ValueError):
    """A secret that the config needs and the cell does not have."""


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def _one_of(self, *keys: str) -> None:
        if sum(getattr(self, key) is not None for key in keys) != 1:
            raise ValueError(f"give exactly one of {', '.join(f'`{key}`' for key in keys)}")


class Secret(Section, frozen=True, kw_only=True):
    env: str | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        self._one_of("env", "file")


class Rule(Section, frozen=True, kw_only=True):
    """Shell-style patterns. A call is allowed if it matches a pattern of each list."""

    tenants: tuple[str, ...]
    workflows: tuple[str, ...] = ("*",)
    tools: tuple[str, ...] = ("*",)


def only(tenant: str) -> tuple[Rule, ...]:
    return (Rule(tenants=(glob.escape(tenant),)),)


class SkillRule(Section, frozen=True, kw_only=True):
    tenants: tuple[str, ...]
    workflows: tuple[str, ...] = ("*",)
    skills: tuple[str, ...] = ("*",)


class Rate(Section, frozen=True, kw_only=True):
    calls: Positive
    seconds: Seconds = 1


class Limit(Section, frozen=True, kw_only=True):
    """Both hold across the mesh."""

    rate: Rate | None = None
    concurrency: Annotated[int, Meta(gt=0, le=MAX_CONCURRENCY)] | None = None


class SkillPolicy(Section, frozen=True, kw_only=True):
    allow: tuple[SkillRule, ...] = ()
    limits: dict[str, Limit] = {}
    """By the name of a skill."""

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            if limit == Limit():
                raise ValueError(f"the limit of {name!r} is empty: give it `rate`, `concurrency` or both")
            if glob.escape(name) != name:
                raise ValueError(f"{name!r} is a pattern, and `limits` takes names: list each skill")


class Governed(Limit, frozen=True, kw_only=True):
    allow: tuple[Rule, ...] | None = None
    clearance: str | None = None
    """The highest level of data that may be sent there. None: the mesh's lowest."""
    timeout_seconds: Seconds = 60


class Endpoint(Section, frozen=True, kw_only=True):
    path: str = ""
    """Added to the server's `url`. `{name}` stands for that argument."""
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "POST"
    description: str = ""
    schema: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object"})

    def __post_init__(self) -> None:
        if self.path and (not self.path.startswith("/") or "?" in self.path or "#" in self.path):
            raise ValueError("`path` must start with `/` and hold no query: put that in the server's `url`")


class Server(Governed, frozen=True, kw_only=True):
    """`command`: MCP over stdio. `url`: MCP over streamable HTTP, or with `endpoints` a plain HTTP API."""

    command: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    endpoints: dict[str, Endpoint] = {}

    def __post_init__(self) -> None:
        self._one_of("command", "url")
        _check_url(self.url)
        if self.command and (self.headers or self.endpoints):
            raise ValueError("`headers` and `endpoints` go with `url`, not with `command`")
        if self.url and (self.env or self.cwd):
            raise ValueError("`env` and `cwd` go with `command`, not with `url`")


class Prices(Section, frozen=True, kw_only=True):
    """Of a million tokens. A mesh uses one currency, which is not named."""

    input: Price
    output: Price
    cached_input: Price | None = None

    @property
    def of_cached_input(self) -> float:
        return self.input if self.cached_input is None else self.cached_input

    def cost(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float:
        read = (input_tokens - cached_tokens) * self.input + cached_tokens * self.of_cached_input
        return round((read + output_tokens * self.output) / 1e6, COST_DIGITS)


class Model(Governed, frozen=True, kw_only=True):
    url: str
    """What comes before `/chat/completions`."""
    model: str | None = None
    """The endpoint's name for it, if that differs from ours."""
    api_key: str | None = None
    headers: dict[str, str] = {}
    options: dict[str, Any] = {}
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    prices: Prices | None = None
    structured_output: bool | Literal["with_tools"] = False
    """Most endpoints that enforce a schema let the model call no tool meanwhile."""
    stream: bool = True
    stall_seconds: Seconds = 120
    """The longest silence in a stream, once the reply has begun."""
    timeout_seconds: Seconds = 600

    def __post_init__(self) -> None:
        _check_url(self.url)


class Database(Governed, frozen=True, kw_only=True):
    sqlite: str | None = None
    postgres: str | None = None
    read_only: bool = False
    max_rows: Positive = 10_000
    timeout_seconds: Seconds = 30

    def __post_init__(self) -> None:
        self._one_of("sqlite", "postgres")


class Bucket(Governed, frozen=True, kw_only=True):
    folder: str | None = None
    s3: Annotated[str, Meta(pattern="^s3://")] | None = None
    endpoint: str | None = None
    region: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None

    def __post_init__(self) -> None:
        self._one_of("folder", "s3")
        _check_url(self.endpoint)


class Webhook(Governed, frozen=True, kw_only=True):
    url: str
    secret: str

    def __post_init__(self) -> None:
        _check_url(self.url)


class Services(Section, frozen=True, kw_only=True):
    folder: Annotated[str, Meta(min_length=1)] | None = None
    """Of the built-in database and bucket. Default: `services` in the home."""
    databases: dict[str, Database] = {}
    buckets: dict[str, Bucket] = {}
    webhooks: dict[str, Webhook] = {}

    def __post_init__(self) -> None:
        _check_names(*self.databases, *self.buckets, *self.webhooks)


class EffectsConfig(Section, frozen=True, kw_only=True):
    """A subclass that has a `__post_init__` must call this one."""

    tools: dict[str, Server] = {}
    models: dict[str, Model] = {}
    services: Services = msgspec.field(default_factory=Services)
    skill_policy: SkillPolicy = msgspec.field(default_factory=SkillPolicy)
    secrets: dict[str, Secret] = {}

    def __post_init__(self) -> None:
        _check_names(*self.tools, *self.secrets)
        for name in REFERENCE.findall(repr((self.tools, self.models, self.services))):
            if name not in self.secrets:
                raise ValueError(
                    f"the secret {name!r} is not declared: add `secrets: {{{name}: {{env: VARIABLE}}}}`"
                )

    def governed(self) -> dict[str, Governed]:
        """Every entry that has a policy, by its offer. That of a tool server is `tool:SERVER`."""
        sections: dict[str, Mapping[str, Governed]] = {
            "tool:": self.tools,
            "model:": self.models,
            "service:data.": self.services.databases,
            "service:storage.": self.services.buckets,
            "service:messaging.": self.services.webhooks,
        }
        return {prefix + name: entry for prefix, each in sections.items() for name, entry in each.items()}

    def limits(self) -> dict[str, Limit]:
        """By offer, as in `governed`."""
        limits = {f"skill:{name}": limit for name, limit in self.skill_policy.limits.items()}
        for offer, entry in self.governed().items():
            if entry.rate or entry.concurrency:
                limits[offer] = Limit(rate=entry.rate, concurrency=entry.concurrency)
        return limits

    def brought_by(self, tenant: str) -> Self:
        """With the models that have no `allow` open to this tenant alone."""
        models = {
            name: replace(model, allow=only(tenant)) if model.allow is None else model
            for name, model in self.models.items()
        }
        return replace(self, models=models)


def _check_names(*names: str) -> None:
    for name in names:
        if not DECLARED_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be a name: use up to 64 letters, digits, `_` and `-`")


def _check_url(url: str | None) -> None:
    if url is not None and not url.startswith(("http://", "https://")) and not REFERENCE.fullmatch(url):
        raise ValueError("an address must start with http:// or https://")


def load_secrets(config: EffectsConfig) -> Mapping[str, str]:
    """Every declared secret's value. Raises `SecretError` for the first that is missing."""
    return {name: _load(name, secret) for name, secret in config.secrets.items()}


def _load(name: str, secret: Secret) -> str:
    if secret.file is None:
        value, remedy = os.environ.get(secret.env or "", ""), f"set the environment variable {secret.env}"
    else:
        remedy = f"put it in the file {secret.file}"
        try:
            value = Path(secret.file).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
            raise SecretError(f"the secret {name!r} cannot be read ({cause}): {remedy}") from None
    if not value.strip():
        raise SecretError(f"the secret {name!r} has no value: {remedy}")
    return value.strip()
