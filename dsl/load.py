"""A document, and all that it includes, to a checked `Workflow`. Every function raises `DocumentError`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from cellmesh.dsl.build import Builder
from cellmesh.dsl.convert import BAD
from cellmesh.dsl.data import Parsed, parse_file, parse_text, parse_value
from cellmesh.dsl.faults import MAX_FAULTS, DocumentError, Fault, Findings, Place, TooManyFaults, quoted
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.keys import NodeTypes
from cellmesh.dsl.model import Include, Workflow
from cellmesh.dsl.values import MAX_BYTES, MAX_DEPTH, Json, NotJson, encode

__all__ = [
    "DocumentError",
    "Fault",
    "NodeTypes",
    "Resolver",
    "load_data",
    "load_file",
    "load_text",
    "restore",
]

MAX_INCLUDE_DEPTH = 16
MAX_DOCUMENTS = 1_000
_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_TOO_DEEP = f"workflows include each other more than {MAX_INCLUDE_DEPTH} deep"


class Resolver(Protocol):
    """Finds what is published. None means that there is no such thing."""

    def workflow(self, name: str) -> Workflow | None: ...

    def contract(self, name: str) -> Json | None: ...


class _Pinned(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The stored form of `Workflow.source`."""

    format: Literal[1]
    document: Any
    subgraphs: dict[str, str]
    contracts: dict[str, Any]


def load_file(
    path: str | os.PathLike[str],
    types: NodeTypes,
    resolver: Resolver | None = None,
    *,
    files: list[Path] | None = None,
) -> Workflow:
    """Each file that is opened is appended to `files` first, for a caller that caches the result."""
    return _Loader(types, resolver, [] if files is None else files).file(Path(path))


def load_text(
    text: str, types: NodeTypes, resolver: Resolver | None = None, *, origin: str = "<document>"
) -> Workflow:
    return _Loader(types, resolver, []).written(parse_text(text, origin), None)


def load_data(data: Json, types: NodeTypes, resolver: Resolver | None = None) -> Workflow:
    return _Loader(types, resolver, []).written(parse_value(data, "<document>"), None)


def restore(
    digest: bytes, sources: Mapping[bytes, bytes], types: NodeTypes, format: Format = FORMAT
) -> Workflow:
    """Build a pinned workflow again from the `source` of each workflow in its family, by digest."""
    return _Restorer(types, sources, format).restore(digest, 0)


class _Refused(Exception):
    """An include that cannot be had. Its arguments are a message and a hint."""


class _Includes(Protocol):
    def workflow(self, include: Include) -> Workflow: ...

    def contract(self, include: Include) -> Json: ...


class _Assembly:
    """One document, with what it includes and the faults of both."""

    def __init__(self, parsed: Parsed, includes: _Includes) -> None:
        self.parsed = parsed
        self.includes = includes
        self.findings = Findings()
        self.inner_faults: dict[Fault, None] = {}
        self.unresolved: dict[Include, None] = {}
        self.fetched: dict[tuple[bool, str], Any] = {}

    def workflow(self, types: NodeTypes, source: bytes | None = None, format: Format = FORMAT) -> Workflow:
        self.findings.strict = source is None
        builder = Builder(types, self.findings, self._fetch, format)
        with suppress(TooManyFaults):
            metadata, graph = builder.document(self.parsed.data)
            for include, place in builder.workflows:
                if metadata is not BAD and include.name == metadata.name and not _is_file(include):
                    self.findings.add(place, f"the workflow {quoted(include.name)} includes itself")
                else:
                    self._fetch(include, place)
            if (
                metadata is not BAD
                and metadata.concurrency is not None
                and self._limits_itself(metadata.name)
            ):
                message = "a run would wait for ever for a limited subgraph of its own name"
                self.findings.add(("metadata", "concurrency"), message, "rename the subgraph")
            for key, message in metadata.mcp_faults() if metadata is not BAD else ():
                self.findings.add(("metadata", key), message)
        if faults := [*self.parsed.all_faults(self.findings), *list(self.inner_faults)[:MAX_FAULTS]]:
            raise DocumentError(faults, self.unresolved)
        subgraphs = {name: found for (contract, name), found in self.fetched.items() if not contract}
        if _height(subgraphs) > MAX_INCLUDE_DEPTH:
            raise _fault(self.parsed.origin, _TOO_DEEP)
        source = source or self._source(subgraphs)
        return Workflow(
            name=metadata.name,
            graph=graph,
            source=source,
            digest=sha256(source).digest(),
            format=format,
            warnings=tuple(self.parsed.all_faults(builder.warnings)),
            description=metadata.description,
            inputs=metadata.inputs,
            mcp=metadata.mcp,
            placement=metadata.placement,
            timeout=metadata.timeout,
            budget=metadata.budget,
            concurrency=metadata.concurrency,
            final=builder.final,
            attributes=builder.attributes,
            subgraphs=subgraphs,
            contracts=builder.contracts,
            by_address=builder.by_address,
            graphs={(): graph, **builder.graphs},
        )

    def _limits_itself(self, name: str) -> bool:
        included = (found for found in self.fetched.values() if isinstance(found, Workflow))
        family = (member for found in included for member in found.family().values())
        return any(member.name == name and member.concurrency is not None for member in family)

    def _source(self, subgraphs: dict[str, Workflow]) -> bytes:
        digests = {name: child.digest.hex() for name, child in subgraphs.items()}
        contracts = {name: found for (contract, name), found in self.fetched.items() if contract}
        try:
            return encode(_Pinned(1, self.parsed.data, digests, contracts))
        except NotJson as error:
            raise _fault(self.parsed.origin, str(error)) from None

    def _fetch(self, include: Include, place: Place) -> Any:
        key = (include.contract, include.name)
        if key not in self.fetched:
            self.fetched[key] = BAD
            try:
                self.fetched[key] = (self.includes.contract if include.contract else self.includes.workflow)(
                    include
                )
            except _Refused as refusal:
                if isinstance(refusal, _Unpublished):
                    self.unresolved[include] = None
                self.findings.add(place, *refusal.args)
            except DocumentError as error:
                self.inner_faults.update(dict.fromkeys(error.faults))
                self.unresolved.update(dict.fromkeys(error.unresolved))
        return self.fetched[key]


class _Unpublished(_Refused):
    pass


class _Loader:
    def __init__(self, types: NodeTypes, resolver: Resolver | None, files: list[Path]) -> None:
        self.types = types
        self.resolver = resolver
        self.files = files
        self.loaded: dict[str, Workflow | DocumentError] = {}
        self.contracts: dict[str, Parsed] = {}
        self.trail: list[str] = []

    def written(self, parsed: Parsed, folder: Path | None) -> Workflow:
        return _Assembly(parsed, _Neighbours(self, folder)).workflow(self.types)

    def file(self, path: Path) -> Workflow:
        real = os.path.realpath(path)
        if real in self.trail:
            chain = " -> ".join(
                quoted(Path(step).name) for step in [*self.trail[self.trail.index(real) :], real]
            )
            raise _Refused(f"the workflow includes itself: {chain}", "to repeat work, use a body")
        if real not in self.loaded:
            if len(self.trail) > MAX_INCLUDE_DEPTH:
                raise _Refused(_TOO_DEEP)
            if len(self.loaded) + len(self.trail) >= MAX_DOCUMENTS:
                raise _Refused(f"more than {MAX_DOCUMENTS:,} files are included")
            self.trail.append(real)
            self.files.append(path)
            try:
                self.loaded[real] = self.written(
                    parse_file(path), Path(real).parent if path.is_symlink() else path.parent
                )
            except DocumentError as error:
                self.loaded[real] = error
            self.trail.pop()
        found = self.loaded[real]
        if isinstance(found, DocumentError):
            raise found
        return found

    def contract_file(self, path: Path) -> Json:
        real = os.path.realpath(path)
        if real not in self.contracts:
            self.files.append(path)
            self.contracts[real] = parse_file(path)
        if self.contracts[real].faults:
            raise DocumentError(self.contracts[real].faults)
        return self.contracts[real].data


class _Neighbours:
    """What a written document can include. Without a folder it can never make us open a file."""

    def __init__(self, loader: _Loader, folder: Path | None) -> None:
        self.loader = loader
        self.folder = folder

    def workflow(self, include: Include) -> Workflow:
        if _is_file(include):
            return self.loader.file(self._path(include))
        found = self.loader.resolver.workflow(include.name) if self.loader.resolver else None
        if found is None:
            raise self._unpublished("workflow", include)
        return found

    def contract(self, include: Include) -> Json:
        if _is_file(include):
            return self.loader.contract_file(self._path(include))
        found = self.loader.resolver.contract(include.name) if self.loader.resolver else None
        if found is None:
            raise self._unpublished("contract", include)
        return parse_value(found, include.name).data

    def _path(self, include: Include) -> Path:
        if self.folder is None:
            message = f"{quoted(include.name)} is a file, and this document did not come from one"
            raise _Refused(message, "publish it and use its name")
        path = self.folder / include.name
        if not os.path.isfile(path):
            raise _Refused(f"there is no file {quoted(include.name)}", f"it is looked for from {self.folder}")
        return path

    @staticmethod
    def _unpublished(what: str, include: Include) -> _Unpublished:
        hint = "publish it first, or name a file that ends in .yaml or .json"
        return _Unpublished(f"no {what} {quoted(include.name)} is published", hint)


class _Restorer:
    def __init__(self, types: NodeTypes, sources: Mapping[bytes, bytes], format: Format) -> None:
        self.types = types
        self.sources = sources
        self.format = format
        self.restored: dict[bytes, Workflow] = {}

    def restore(self, digest: bytes, depth: int) -> Workflow:
        if digest in self.restored:
            return self.restored[digest]
        origin = f"<pinned {digest.hex()[:12]}>"
        source = self.sources.get(digest)
        if source is None:
            raise _fault(origin, "its source is missing")
        if len(source) > MAX_BYTES or sha256(source).digest() != digest:
            raise _fault(origin, "its source does not match its digest")
        if depth > MAX_INCLUDE_DEPTH:
            raise _fault(origin, _TOO_DEEP)
        try:
            pinned = msgspec.json.decode(source, type=_Pinned)
            digests = {name: bytes.fromhex(text) for name, text in pinned.subgraphs.items()}
        except (ValueError, RecursionError) as error:
            raise _fault(origin, f"not a source that this release can read: {str(error)[:200]}") from None
        children = {name: self.restore(child, depth + 1) for name, child in digests.items()}
        if _is_too_deep(pinned.document):
            raise _fault(origin, f"it is nested more than {MAX_DEPTH} deep")
        assembly = _Assembly(Parsed(origin, pinned.document), _Pins(children, pinned.contracts))
        self.restored[digest] = assembly.workflow(self.types, source, self.format)
        return self.restored[digest]


class _Pins:
    def __init__(self, workflows: dict[str, Workflow], contracts: dict[str, Json]) -> None:
        self.workflows = workflows
        self.contracts = contracts

    def workflow(self, include: Include) -> Workflow:
        if include.name not in self.workflows:
            raise _Refused(f"the workflow {quoted(include.name)} is not pinned")
        return self.workflows[include.name]

    def contract(self, include: Include) -> Json:
        if include.name not in self.contracts:
            raise _Refused(f"the contract {quoted(include.name)} is not pinned")
        return parse_value(self.contracts[include.name], include.name).data


def _is_too_deep(value: Json) -> bool:
    """Decoded JSON is plain already, and copying it would take a fifth of the time of a takeover."""
    level = [value]
    for _ in range(MAX_DEPTH):
        parts = (
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        )
        if not (level := [inner for part in parts for inner in part if type(inner) in (dict, list)]):
            return False
    return True


def _is_file(include: Include) -> bool:
    return include.name.lower().endswith(_FILE_SUFFIXES)


def _height(subgraphs: dict[str, Workflow]) -> int:
    height, level = 0, list(subgraphs.values())
    while level:
        height += 1
        level = list(
            {child.digest: child for parent in level for child in parent.subgraphs.values()}.values()
        )
    return height


def _fault(origin: str, message: str) -> DocumentError:
    return DocumentError([Fault(origin, 0, 0, message)])
