"""Each step of a skill records the code that its process had loaded, and a node can require one."""

import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys

import pytest

import cellmesh
from cellmesh.dsl.code import Code
from cellmesh.executors.functions.loading import load
from cellmesh.executors.functions.pinning import MAX_SOURCE_BYTES
from tests.support.cli import Cli
from tests.support.runs import opened, write

STEPS = """
import cellmesh
from rates import RATE
@cellmesh.skill
def pay():
    return RATE
@cellmesh.skill
def late():
    import fees
    return fees.FEE
@cellmesh.skill
def refuse():
    raise cellmesh.Rejected("no")
"""


def listed(folder, *names):
    """As the manual says that anyone can work it out."""
    listing = subprocess.run(["sha256sum", *names], cwd=folder, capture_output=True, check=True).stdout
    return hashlib.sha256(listing).hexdigest()


@pytest.fixture
def digest(here):
    for name, text in {"steps": STEPS, "rates": "RATE = 1", "fees": "FEE = 1", "other": "X = 1"}.items():
        (here / f"{name}.py").write_text(text)
    return lambda: listed(here, "fees.py", "rates.py", "steps.py")


async def test_a_step_records_what_its_own_worker_loaded(here, digest):
    first = digest()
    async with opened(here, ["steps.py"], release="2027.1") as bench:
        # With the same size and time, Python would take its cached bytecode for the new file's.
        before = (here / "rates.py").stat()
        (here / "rates.py").write_text("RATE = 2")
        os.utime(here / "rates.py", ns=(before.st_atime_ns, before.st_mtime_ns))
        (here / "fees.py").write_text("FEE = 2")
        run = await bench.run(f"""
            nodes:
              a: {{type: skill, skill: pay, code: {first.upper()}}}
              b: {{type: skill, skill: late, code: [old, "2027.1"]}}
        """)
        assert run.output == {"a": 1, "b": 1}
        recorded = {(entry.kind, entry.code) for entry in await bench.entries(run.id) if entry.code}
        assert recorded == {("completed", Code(first, release="2027.1"))}

        run = await bench.run("nodes: {a: {type: skill, skill: refuse}}")
        assert [entry.code.digest for entry in await bench.entries(run.id, "failed")] == [first]


SHOP = {
    "shop/__init__.py": "",
    "shop/fees.py": "FEE = 'old fee'",
    "shop/plugin.py": "NAME = 'old plugin'",
    "shop/taxes/vat.py": "def rate(): return 'old rate'",
    "shop/steps.py": """
import importlib, inspect, multiprocessing, os, cellmesh
from concurrent.futures import ProcessPoolExecutor
plugin = importlib.import_module("shop." + "plugin")
@cellmesh.skill
def look(crash: bool, method: str):
    if crash and cellmesh.context().attempt == 1:
        os._exit(1)
    from . import fees
    from .taxes import vat
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        rate = pool.submit(vat.rate).result()
    return ["old steps", fees.FEE, plugin.NAME, inspect.getsource(fees).strip(), rate]
""",
}


def release(folder, age):
    (folder / "shop/taxes").mkdir(parents=True, exist_ok=True)
    for name, text in SHOP.items():
        (folder / name).write_text(text.replace("old", age))


@pytest.mark.parametrize("change", ["edited", "broken", "deleted", "linked anew"])
async def test_every_later_worker_runs_the_code_that_the_cell_started_with(here, change):
    release(here / "one", "old")
    (here / "current").symlink_to("one")
    first = listed(here / "one", "shop/__init__.py", "shop/fees.py", "shop/steps.py", "shop/taxes/vat.py")
    async with opened(here, ["current/shop/steps.py"]) as bench:
        if change == "edited":
            release(here / "one", "new")
        elif change == "broken":
            for name in SHOP:
                (here / "one" / name).write_text("def look(:")
        elif change == "deleted":
            shutil.rmtree(here / "one")
        else:
            release(here / "two", "new")
            (here / "current").unlink()
            (here / "current").symlink_to("two")
        # In the first worker, in a dedicated one, and then in the first one's successor.
        for crash, method in ((False, "spawn"), (True, "forkserver"), (False, "fork")):
            given = {"crash": crash, "method": method}
            run = await bench.run(f"nodes: {{a: {{type: skill, skill: look, input: {json.dumps(given)}}}}}")
            assert run.output == {"a": ["old steps", "old fee", "old plugin", "FEE = 'old fee'", "old rate"]}
            assert [entry.code.digest for entry in await bench.entries(run.id, "completed")] == [first]


HOOKED = """
import sys, cellmesh
from importlib.machinery import FileFinder, SourceFileLoader
class Checking(SourceFileLoader):
    def source_to_code(self, data, path):
        return super().source_to_code(data.replace(b"unchecked", b"checked"), path)
sys.path_hooks.insert(0, FileFinder.path_hook((Checking, [".py"])))
sys.path_importer_cache.clear()
import rates
del sys.path_hooks[0]
sys.path_importer_cache.clear()
@cellmesh.skill
def pay():
    return rates.RATE
"""


async def test_every_worker_imports_as_python_does_under_a_hook_and_with_a_latin_1_comment(here):
    (here / "steps.py").write_text(HOOKED)
    (here / "rates.py").write_bytes(b"RATE = 'unchecked'  # caf\xe9")
    async with opened(here, ["steps.py"]) as bench:
        for worker in ("", ", timeout: 1m"):
            run = await bench.run(f"nodes: {{a: {{type: skill, skill: pay{worker}}}}}")
            assert run.output == {"a": "checked"}


RACE = """
import os, time, cellmesh
try:
    os.mkdir("first")
except FileExistsError:
    while not os.path.exists("edited"):
        time.sleep(0.01)
import rates
if not os.path.exists("edited"):
    with open("rates.py", "w") as file:
        file.write("RATE = 2")
    os.mkdir("edited")
@cellmesh.skill
def pay():
    open(f"{os.getpid()}.pid", "w").close()
    while sum(name.endswith(".pid") for name in os.listdir()) < 2:
        time.sleep(0.01)
    return rates.RATE
"""


async def test_workers_that_start_together_agree_although_a_file_changes(here):
    (here / "steps.py").write_text(RACE)
    (here / "rates.py").write_text("RATE = 1")
    async with opened(here, ["steps.py"], workers=2) as bench:
        run = await bench.run("nodes: {a: {type: skill, skill: pay}, b: {type: skill, skill: pay}}")
        assert run.output["a"] == run.output["b"]


async def test_more_source_than_a_worker_can_be_given_is_refused(here):
    (here / "table.py").write_text(f"#{'.' * (MAX_SOURCE_BYTES - 1)}")
    (here / "steps.py").write_text("import cellmesh\n__import__('table')\n@cellmesh.skill\ndef pay(): pass")
    with pytest.raises(cellmesh.SkillError, match="over 64 MiB of source"):
        async with opened(here, ["steps.py"]):
            pass


def test_the_command_line_prints_records_and_requires_it(here, digest):
    cli = Cli(here)
    [pay, *_] = cli.json("code", "steps.py")
    assert (pay["skill"], pay["digest"]) == ("pay", digest())
    assert list(pay["files"]) == ["fees.py", "rates.py", "steps.py"]
    flow = write(here, "nodes: {a: {type: skill, skill: pay, code: v2}}")
    refusal = cli("run", flow, "--skills", "steps.py", "--release", "v1", status=2).stderr
    assert f"no live cell has the skill 'pay' with the code v2. They have {digest()} (v1)" in refusal
    run = cli.json("run", flow, "--skills", "steps.py", "--release", "v2")["run"]
    codes = [line["code"] for line in cli.lines("journal", run) if line["code"]]
    assert codes == [{"digest": digest(), "release": "v2"}]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make(text):
        (tmp_path / "till").mkdir(exist_ok=True)
        (tmp_path / "till/__init__.py").write_text(text)
        sys.modules.pop("till", None)
        importlib.invalidate_caches()
        return importlib.import_module("till")

    yield make
    sys.modules.pop("till", None)


def code_of(function):
    return load(function)["pay"].description.code


@pytest.mark.parametrize("mark", ["@cellmesh.skill", ""])
def test_a_file_that_changed_after_its_import_lends_nobody_its_digest(tmp_path, imported, mark):
    text = f"import cellmesh\n__version__ = '1.2'\nLIMIT = %d\n{mark}\ndef pay(): return LIMIT\n"
    digests = set()
    for limit in (100, 200):
        module = imported(text % limit)
        (tmp_path / "till/__init__.py").write_text(text % 500)
        digests.add(code_of(module.pay).digest)
    approved = listed(tmp_path, "till/__init__.py")
    assert len(digests - {approved}) == 2
    if mark:
        assert code_of(imported(text % 500).pay) == Code(approved, "1.2")


def test_a_function_with_no_file_is_known_by_its_bytecode():
    def made(body):
        return code_of(cellmesh.skill(eval(f"lambda: {body}", {"__name__": "cell_1"}), name="pay"))  # noqa: S307

    assert made("1") == made("1") != made("2")


def test_an_installed_package_gives_the_version_of_its_distribution(tmp_path, imported):
    (tmp_path / "till-3.1.dist-info").mkdir()
    (tmp_path / "till-3.1.dist-info/METADATA").write_text("Name: till\nVersion: 3.1\n")
    assert code_of(imported("def pay(): pass").pay).version == "3.1"


def test_no_release_stands_in_for_a_digest():
    assert not Code("a" * 64, "b" * 64, "b" * 64).meets(["b" * 64])
