"""A controls file."""

import re
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct

from cellmesh.coordinator.audit.controls.checking import reads
from cellmesh.dsl.code import CodeName
from cellmesh.dsl.convert import BAD, Context, convert
from cellmesh.dsl.data import Parsed
from cellmesh.dsl.durations import DAY
from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.faults import DocumentError, Findings, Place, TooManyFaults, quoted
from cellmesh.dsl.model import Duration, OneOrMany
from cellmesh.dsl.shapes import shape_of
from cellmesh.dsl.values import Json

MAX_CONTROLS = 1000
MAX_NAME = 200

_DIGEST = re.compile(r"(?:sha256:)?[0-9a-f]{64}", re.IGNORECASE)
_Texts = Annotated[tuple[str, ...], OneOrMany(), Meta(min_length=1)]


class Control(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
    description: str = ""
    workflow: _Texts = ()
    tenant: _Texts = ()
    when: Expression | None = None
    require: Expression | None = None
    digests: _Texts = ()
    code: Annotated[tuple[CodeName, ...], OneOrMany(), Meta(min_length=1)] = ()
    admin_within: Duration = Duration(DAY)
    allow_unmatched: bool = False

    def __post_init__(self) -> None:
        if self.require is None and not self.digests and not self.code:
            raise ValueError("a control needs 'require', 'digests' or 'code'")


class _File(Struct, frozen=True):
    controls: Annotated[tuple[Control, ...], Meta(min_length=1, max_length=MAX_CONTROLS)]


class _Checking(Context):
    __slots__ = ()

    def formula(self, kind: type[Expression | Template], source: Json, place: Place) -> Any:
        rule = super().formula(kind, source, place)
        for message, hint in () if rule is BAD else reads(rule).faults:
            self.findings.add(place, message, hint)
        return rule


def read(parsed: Parsed) -> tuple[Control, ...]:
    """Raises `DocumentError`."""
    findings, file = Findings(), BAD
    with suppress(TooManyFaults):
        file = convert(shape_of(_File), {} if parsed.data is None else parsed.data, (), _Checking(findings))
        if file is not BAD:
            _check(file.controls, findings)
    if faults := parsed.all_faults(findings):
        raise DocumentError(faults)
    controls: tuple[Control, ...] = file.controls
    return controls


def _check(controls: tuple[Control, ...], findings: Findings) -> None:
    names: set[str] = set()
    for number, control in enumerate(controls):
        if control.name in names:
            findings.add(("controls", number, "name"), f"two controls are named {quoted(control.name)}")
        names.add(control.name)
        for index, digest in enumerate(control.digests):
            # Someone who can publish could find a document that shares the 12 digits that `publish` prints.
            if not _DIGEST.fullmatch(digest):
                message = f"{quoted(digest)} is not a whole digest of 64 hexadecimal digits"
                findings.add(("controls", number, "digests", index), message, "`cellmesh digest FILE` has it")
