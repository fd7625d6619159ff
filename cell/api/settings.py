"""The `api:` section of a cell's config."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, field

from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import Invalid
from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Positive, Rate, Section
from cellmesh.executors.tool import DECLARED_NAME

Name = Annotated[str, Meta(min_length=1, max_length=255)]


class Hook(Section, frozen=True, kw_only=True):
    """An address, `/hooks/NAME`, whose signed posts go to an inbox or start a workflow."""

    agent: Name | None = None
    clearance: Name | None = None
    """The level of its messages. None is the lowest."""
    workflow: Name | None = None
    input: Json = "${{ body }}"
    correlation: str | None = None
    """Templates for the run, which see `body`."""
    secret: Annotated[str, Meta(min_length=1)]
    tenant: Name = "default"
    header: Name | None = None
    """Holds the hex HMAC-SHA256 of the body. Without it, posts are signed as Standard Webhooks."""

    def __post_init__(self) -> None:
        if (self.agent is None) == (self.workflow is None):
            raise ValueError("a hook needs either `agent`, an inbox, or `workflow`, a published name")
        if self.agent is not None and (self.input, self.correlation) != ("${{ body }}", None):
            raise ValueError("a hook's `input` and `correlation` go with `workflow`")
        if self.workflow is not None and self.clearance is not None:
            raise ValueError("a hook's `clearance` goes with `agent`: a run has the level of its workflow")
        try:
            template = self.template()
        except ExpressionError as error:
            raise ValueError(f"a hook's `input` or `correlation` has a bad expression: {error}") from None
        unknown = {each.name for each in template.reads} - {"body"}
        if unknown := unknown | {each.name for each in template.unknown_functions}:
            raise ValueError(f"a hook's templates do not know {min(unknown)!r}: the only name is `body`")

    def template(self) -> Template:
        return Template([self.input, self.correlation])


class Provider(Section, frozen=True, kw_only=True):
    """The OpenID provider at which a tenant's people sign in."""

    issuer: str
    client_id: Name
    client_secret: str | None = None
    claim: Name = "sub"
    """Must be a person's name, exactly."""
    scopes: tuple[Name, ...] = ()
    """To ask for besides `openid`, such as the one that releases `claim`."""
    audiences: tuple[Name, ...] = ()
    """Those that an ID token may name besides `client_id`."""
    ca: str | None = None
    """A PEM file of the authority that signed its certificate. Default: the system's."""

    def __post_init__(self) -> None:
        _check_address(self.issuer, "`issuer`")


class SignIn(Section, frozen=True, kw_only=True):
    url: str | None = None
    """At which browsers reach the mesh. Default: the address of each request."""
    providers: dict[Name, Provider] = field(default_factory=dict)
    """By tenant."""
    session_seconds: Annotated[int, Meta(ge=1, le=30 * 86_400)] = 12 * 3_600
    presence_seconds: Annotated[int, Meta(ge=1, le=366 * 86_400)] = 14 * 86_400
    rate: Rate = Rate(calls=600, seconds=10)
    """Of these pages, for one address."""

    def __post_init__(self) -> None:
        if self.url is not None:
            _check_address(self.url, "`url`")
            if urlsplit(self.url).path.strip("/") or "?" in self.url:
                raise ValueError("`url` must be like https://HOST:PORT, with no path")


def _check_address(text: str, key: str) -> None:
    try:
        browser_address(text, key)
    except Invalid as error:
        raise ValueError(str(error)) from None


class ApiSettings(Section, frozen=True, kw_only=True):
    """Each limit is of one cell."""

    max_body_bytes: Positive = 20 * 1024 * 1024
    rate: Rate = Rate(calls=20_000, seconds=10)
    """Of each caller, and of each hook."""
    refusal_rate: Rate = Rate(calls=300, seconds=10)
    """Of bad credentials, tokens and signatures from one address."""
    max_runs: Positive = 5_000
    """A cell that drives this many runs refuses starts."""
    max_waits: Positive = 2_000
    """Waits and streams that one caller holds open."""
    token_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 3_600
    mcp_wait_seconds: Annotated[float, Meta(ge=0, le=60)] = 20
    """Below the time after which MCP clients give a call up."""
    hooks: dict[str, Hook] = field(default_factory=dict)
    sign_in: SignIn = field(default_factory=SignIn)

    def __post_init__(self) -> None:
        for name in self.hooks:
            if not DECLARED_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a hook: use up to 64 letters, digits, `_` and `-`")
