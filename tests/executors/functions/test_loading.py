"""Finding skills and lifespans in files, modules and objects."""

import asyncio
import contextlib
import functools
import sys
import textwrap
import threading
from contextvars import copy_context

import pytest

import cellmesh
from cellmesh import testing
from cellmesh.executors.functions.loading import SkillError, load

WHERE = "import cellmesh\n@cellmesh.skill(name={name!r})\ndef where():\n    {before}\n    return {value}\n"


def source(name="where", value="__name__", top="", before="pass"):
    return f"{top}\n" + WHERE.format(name=name, value=value, before=before)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes files into the working folder. What is imported from there is forgotten afterwards."""

    def write(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(sys.modules)
    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name].__spec__):
            del sys.modules[name]


def results(skills):
    return {name: copy_context().run(each.call, {}, None) for name, each in skills.items()}


RATES = {"shop/rates.py": "VAT = 19"}
PACKAGE = RATES | {"shop/__init__.py": ""}


@pytest.mark.parametrize(
    ("others", "file", "top", "given", "module"),
    [
        (RATES, "shop/jobs.py", "from rates import VAT", "shop/jobs.py", "jobs"),
        (RATES, "shop/my-jobs.py", "from shop.rates import VAT", "shop/my-jobs.py", "my-jobs"),
        (RATES, "shop/eu/jobs.py", "from ..rates import VAT", "shop/eu/jobs.py", "shop.eu.jobs"),
        (PACKAGE, "shop/jobs.py", "from .rates import VAT", "shop/jobs.py", "shop.jobs"),
        (PACKAGE, "shop/jobs.py", "from .rates import VAT", "shop.jobs", "shop.jobs"),
        (PACKAGE, "shop/json.py", "import json; from shop.rates import VAT", "shop/json.py", "shop.json"),
        (PACKAGE, "shop/shop.py", "from shop.rates import VAT", "shop/shop.py", "shop.shop"),
        (RATES, "shop/__init__.py", "from .rates import VAT", "shop/", "shop"),
    ],
)
def test_a_file_loads_under_its_real_module_name(files, others, file, top, given, module):
    files(others | {file: source(value="[__name__, VAT]", top=top)})
    assert results(load([given, given])) == {"where": [module, 19]}


def test_packages_keep_files_of_one_name_apart(files):
    for name in ("billing", "shipping"):
        jobs = source(name, "settings.TABLE", "from . import settings")
        files(
            {f"{name}/__init__.py": "", f"{name}/settings.py": f"TABLE = {name!r}", f"{name}/jobs.py": jobs}
        )
    assert results(load(["billing/jobs.py", "shipping/jobs.py"])) == {n: n for n in ("billing", "shipping")}


def test_a_file_whose_name_is_taken_is_named_from_the_working_folder(files):
    files({"a/one.py": source("a"), "b/one.py": source("b"), "b/email.py": source("c")})
    assert results(load(["a/one.py", "b/one.py", "b/email.py"])) == {"a": "one", "b": "b.one", "c": "b.email"}


SETTINGS = {"a/settings.py": "", "b/settings.py": "", "a/one.py": source("one")}


@pytest.mark.parametrize(
    ("texts", "problem"),
    [
        ({"one.py": source(), "two.py": source()}, r"two skills are named 'where', in .*one.py:3 and in"),
        ({"email.py": source()}, "the module name 'email' is taken"),
        ({"calendar.py": "", "one.py": source(top="import calendar")}, "imports 'calendar', which would be"),
        (SETTINGS | {"b/two.py": source(top="import settings")}, "two.py imports 'settings'"),
        (SETTINGS | {"b/two.py": source(before="from settings import X")}, "two.py imports 'settings'"),
        (SETTINGS | {"b/db.py": "import settings", "b/two.py": source(top="import db")}, "db.py imports"),
        ({"one.py": source(top="import json; json.loads('{')")}, r"JSONDecodeError: .* \(one.py, line 1\)"),
        ({"one.py": source(top="def broken(:")}, r"SyntaxError: .*one.py, line 1"),
        ({"one.py": "import cellmesh\nclass A:\n @cellmesh.skill\n def f(self): ..."}, "an instance of A"),
    ],
)
def test_what_cannot_load_is_refused_with_its_cause(files, texts, problem):
    files(texts)
    with pytest.raises(SkillError, match=problem):
        load([name for name, text in texts.items() if "cellmesh" in text])


def test_methods_and_objects_in_a_module_are_skills(files):
    text = """
        import dataclasses, functools, cellmesh

        class Lazy:
            def __getattr__(self, name):
                raise RuntimeError("not configured")

        @dataclasses.dataclass(frozen=True, slots=True)
        class Shop:
            name: str

            @cellmesh.skill
            def marked(self): return self.name
            @cellmesh.skill
            @classmethod
            def of_class(cls): return cls.__name__
            @staticmethod
            @cellmesh.skill
            def static(): return 1
            def plain(self): return self.name
            def __call__(self): return "called"
            @property
            def costly(self): raise RuntimeError

        settings = Lazy()
        shop = same = Shop("pens")
        cellmesh.skill(shop.plain)
        cellmesh.skill(shop, name="whole")
        cellmesh.skill(functools.partial(max, 1, 2), name="larger")
        first = cellmesh.skill(lambda: 0, name="first")
        second = cellmesh.skill(first, name="second", process=True)
    """
    files({"one.py": text})
    skills = load("one.py")
    assert results(skills) == {
        "marked": "pens",
        "of_class": "Shop",
        "static": 1,
        "plain": "pens",
        "whole": "called",
        "larger": 2,
        "first": 0,
        "second": 0,
    }
    assert [each.name for each in skills.descriptions() if each.process] == ["second"]


async def test_an_object_brings_its_lifespan_which_runs_on_the_loop_of_its_skills():
    class Client:
        @cellmesh.lifespan
        async def session(self):
            yield asyncio.get_running_loop()
            self.closed = True

        async def __call__(self):
            return self.session.value is asyncio.get_running_loop()

    client = Client()
    skills = load(functools.partial(client.__call__))
    async with skills.opened():
        [skill] = skills.values()
        assert skill.description.is_async and await asyncio.create_task(skill.call_async({}, None)) is True
    assert client.closed
    with pytest.raises(RuntimeError, match="'session' is not open"):
        _ = client.session.value


async def test_the_lifespans_of_imported_modules_open_first_and_close_last(files):
    lifespan = "@cellmesh.lifespan\ndef {0}():\n log.append('+{0}')\n yield {1}\n log.append('-{0}')\n"
    files(
        {
            "db.py": "import cellmesh\nlog = []\n"
            + lifespan.format("pool", 1)
            + "def get(): return pool.value",
            "one.py": source(value="model.value", top="from db import get, log")
            + lifespan.format("model", "get() + 1"),
        }
    )
    skills = load("one.py")
    with contextlib.suppress(KeyError):
        async with skills.opened():
            assert results(skills) == {"where": 2}
            raise KeyError
    assert sys.modules["db"].log == ["+pool", "+model", "-model", "-pool"]


async def test_a_lifespan_that_fails_is_named_and_the_others_are_closed(caplog):
    threads = []

    @cellmesh.lifespan
    @contextlib.contextmanager
    def first():
        threads.append(threading.current_thread())
        yield asyncio.run(asyncio.sleep(0))
        threads.append(threading.current_thread())

    @cellmesh.lifespan
    def second():
        yield
        raise OSError("cannot close")

    @cellmesh.lifespan
    async def third(secrets):
        raise OSError(f"no {secrets['dsn']}")
        yield

    with pytest.raises(SkillError, match=r"lifespan 'third': OSError: no \*\*\* \(test_loading.py, line"):
        async with load([first, second, third]).opened({"dsn": "s3cret-value"}):
            pytest.fail("it opened")
    assert threads[0] is threads[1]
    assert "cannot close the lifespan 'second': OSError" in caplog.text


def test_a_skill_that_wants_a_process_is_refused_where_it_cannot_have_one(tmp_path):
    @cellmesh.skill(process=True)
    def parse():
        return "parsed"

    refusal = pytest.raises(SkillError, match=r"'parse' .* has process=True.* name its file")
    with refusal, cellmesh.open(tmp_path, skills=[parse]):
        pass
    flow = {"cellmesh": 1, "metadata": {"name": "flow"}, "nodes": {"a": {"type": "skill", "skill": "parse"}}}
    with testing.mesh(skills=[parse]) as mesh:
        assert mesh.wait(mesh.start(flow).id).status == "completed"
