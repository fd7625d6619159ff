"""What `.ci/lowest` relies on: every package that the source imports is declared, with a lower bound."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.needs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [
    Requirement(text)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for text in group
]


def imported():
    for folder in (ROOT / "cellmesh", *(link for link in (ROOT / "cellmesh").iterdir() if link.is_symlink())):
        for file in folder.rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module


def test_every_dependency_has_a_lower_bound():
    assert [each.name for each in DECLARED if ">=" not in {part.operator for part in each.specifier}] == []


def test_every_imported_package_is_a_dependency():
    standard = {*sys.stdlib_module_names, "annotationlib", "compression"}  # Python 3.14 added them.
    users_own = {"pydantic", "pydantic_core"}  # Imported only for a skill's hints that come from it.
    packages = {name.partition(".")[0] for name in imported()} - {"cellmesh", *standard, *users_own}
    names, providers = {canonicalize_name(each.name) for each in DECLARED}, packages_distributions()
    assert "aiohttp" in packages
    assert [each for each in packages if names.isdisjoint(map(canonicalize_name, providers[each]))] == []
