"""Durable workflows with a signed journal. The names in `__all__` are the public Python face."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cellmesh.blocking import BlockingClient as BlockingClient
    from cellmesh.cell.client.client import Client as Client
    from cellmesh.cell.client.errors import ClientError as ClientError
    from cellmesh.cell.client.errors import Conflict as Conflict
    from cellmesh.cell.client.errors import Forbidden as Forbidden
    from cellmesh.cell.client.errors import Invalid as Invalid
    from cellmesh.cell.client.errors import Misplaced as Misplaced
    from cellmesh.cell.client.errors import NotFound as NotFound
    from cellmesh.cell.client.errors import Overloaded as Overloaded
    from cellmesh.cell.client.errors import ProofExpired as ProofExpired
    from cellmesh.cell.client.errors import Unauthenticated as Unauthenticated
    from cellmesh.cell.client.errors import Unproven as Unproven
    from cellmesh.cell.client.people import Proof as Proof
    from cellmesh.cell.client.views import Reply as Reply
    from cellmesh.cell.client.views import Run as Run
    from cellmesh.cell.client.views import Step as Step
    from cellmesh.cell.config import ConfigError as ConfigError
    from cellmesh.cell.home.key_files import HomeError as HomeError
    from cellmesh.cell.home.key_files import read_trust as read_trust
    from cellmesh.cell.service.identity.proofs import identity_scheme as identity_scheme
    from cellmesh.connected import connect as connect
    from cellmesh.coordinator.audit.findings import Report as Report
    from cellmesh.coordinator.audit.replay import verify as verify
    from cellmesh.coordinator.core.origin import Status as Status
    from cellmesh.dsl.expr import ExpressionError as ExpressionError
    from cellmesh.dsl.expr import evaluate as evaluate
    from cellmesh.dsl.faults import DocumentError as DocumentError
    from cellmesh.embedded import open as open
    from cellmesh.executors.functions.descriptions import SkillError as SkillError
    from cellmesh.executors.functions.files import File as File
    from cellmesh.executors.functions.marks import context as context
    from cellmesh.executors.functions.marks import lifespan as lifespan
    from cellmesh.executors.functions.marks import skill as skill
    from cellmesh.executors.ports import Context as Context
    from cellmesh.executors.ports import Rejected as Rejected
    from cellmesh.executors.ports import Transient as Transient
    from cellmesh.executors.ports import Uncertain as Uncertain
    from cellmesh.journal.attesters import Attesters as Attesters
    from cellmesh.journal.certificates import Trust as Trust
    from cellmesh.journal.store.contract import StoreError as StoreError
    from cellmesh.journal.store.contract import Unavailable as Unavailable
    from cellmesh.journal.verify import Verdict as Verdict
else:
    # Each name is imported when it is first used, so that a command loads only what it needs.
    _MODULES = {
        "blocking": "BlockingClient",
        "cell.service.identity.proofs": "identity_scheme",
        "cell.client.client": "Client",
        "cell.client.errors": "ClientError Conflict Forbidden Invalid Misplaced NotFound Overloaded "
        "ProofExpired Unauthenticated Unproven",
        "cell.client.people": "Proof",
        "cell.client.views": "Reply Run Step",
        "cell.config": "ConfigError",
        "cell.home.key_files": "HomeError read_trust",
        "connected": "connect",
        "coordinator.audit.findings": "Report",
        "coordinator.audit.replay": "verify",
        "coordinator.core.origin": "Status",
        "dsl.expr": "ExpressionError evaluate",
        "dsl.faults": "DocumentError",
        "embedded": "open",
        "executors.functions.files": "File",
        "executors.functions.descriptions": "SkillError",
        "executors.functions.marks": "context lifespan skill",
        "executors.ports": "Context Rejected Transient Uncertain",
        "journal.store.contract": "StoreError Unavailable",
        "journal.attesters": "Attesters",
        "journal.certificates": "Trust",
        "journal.verify": "Verdict",
    }
    _HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'cellmesh' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"cellmesh.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
