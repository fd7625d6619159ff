import asyncio
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import FunctionType
from unittest import mock

import pytest

import cellmesh
from cellmesh import testing
from cellmesh.cell.client.requests import GetRun
from cellmesh.cell.service.calls import handles
from tests.support.api import QUICK, served


def test_every_public_name_is_there_but_none_is_loaded_before_it_is_used():
    assert all(getattr(cellmesh, name) for name in cellmesh.__all__)
    code = "import cellmesh, sys; cellmesh.evaluate('1', {}); sys.exit('cellmesh.coordinator' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_imports_the_engine_only_once_its_workers_are_started_and_leaves_other_handlers_out():
    code = (
        "import sys, cellmesh.cli.commands.run; print(*sys.modules); "
        "import cellmesh.cli.embedded; print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    early, late = map(str.split, printed.splitlines())
    engine = {"cellmesh.coordinator.driver.driver", "cellmesh.cell.client.client"}
    assert engine.isdisjoint(early)
    assert engine <= {*late}
    assert {"cellmesh.cell.service.runs.bulk", "aiohttp", "email.utils"}.isdisjoint(late)


def public_things():
    for module, name in [(each, name) for each in (cellmesh, testing) for name in each.__all__]:
        yield name, (thing := getattr(module, name))
        for kind in thing.__mro__ if inspect.isclass(thing) else ():
            members = vars(kind) if kind.__module__.startswith("cellmesh") else {}
            for member, value in members.items():
                if member[0] != "_" and isinstance(
                    value, FunctionType | property | staticmethod | classmethod
                ):
                    yield f"{name}.{member}", getattr(thing, member)


def test_every_public_name_has_a_docstring_that_names_what_it_takes():
    lacking = {}
    for name, thing in public_things():
        words = re.findall(r"\w+", thing.__doc__ or "")
        takes = inspect.signature(thing).parameters if inspect.isroutine(thing) else ()
        if (absent := set(takes) - {"self", *words}) or not words:
            lacking[name] = absent or "no docstring"
    assert lacking == {}


def test_type_checkers_are_shown_every_public_name():
    source = Path(cellmesh.__file__).read_text()
    shown = {name: module for module, name in re.findall(r"from (\S+) import (\w+) as \2", source)}
    assert sorted(shown) == cellmesh.__all__
    assert all(getattr(import_module(shown[name]), name) is getattr(cellmesh, name) for name in shown)


def test_the_names_that_the_released_docs_show_are_still_there():
    names = (
        "BlockingClient Client ClientError Conflict Context DocumentError ExpressionError Forbidden Invalid "
        "Misplaced NotFound Overloaded Proof ProofExpired Rejected Reply Run Status Step StoreError "
        "Transient Unauthenticated Unavailable Uncertain Unproven connect context evaluate identity_scheme "
        "open skill"
    )
    assert set(names.split()) <= set(cellmesh.__all__)
    assert import_module("cellmesh.coordinator.audit.replay").verify is cellmesh.verify
    assert import_module("cellmesh.journal.certificates").Trust is cellmesh.Trust


def test_the_blocking_client_has_every_method_and_none_is_a_coroutine():
    names = [name for name in dir(cellmesh.Client) if not name.startswith("_")]
    for method in (getattr(cellmesh.BlockingClient, name) for name in names):
        assert not (inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)), method


def test_a_method_shows_its_real_signature_and_can_be_mocked_by_it():
    mesh = mock.create_autospec(cellmesh.BlockingClient, instance=True)
    mesh.save_person("ada", roles=["clerk"])
    with pytest.raises(TypeError):
        mesh.save_person("ada", role="clerk")


def test_a_handler_that_gives_another_answer_than_its_request_declares_is_refused():
    async def get(call, request: GetRun) -> str: ...

    with pytest.raises(TypeError, match="must return"):
        handles(get)


def use(session):
    with session as mesh:
        run = mesh.start(QUICK, {"n": 1})
        assert list(mesh.follow(run.id))[-1].run.output == {"n": 1}
        with pytest.raises(cellmesh.NotFound):
            mesh.get("absent")


async def test_with_gives_the_blocking_form_of_either_client(tmp_path):
    await asyncio.to_thread(use, cellmesh.open(tmp_path / "own"))
    async with served(tmp_path) as site:
        await asyncio.to_thread(use, cellmesh.connect(site.url, **await site.credentials("shop")))


def test_a_secret_is_not_sent_in_clear_beyond_loopback():
    with pytest.raises(cellmesh.Invalid, match="https"):
        cellmesh.connect("http://cell.invalid", client_id="shop", client_secret="secret")
