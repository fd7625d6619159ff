"""The reference pages miss nothing."""

import re

from msgspec import inspect

from cellmesh.cell.config import Config
from cellmesh.executors.effects.config import Rate
from tests.support.needs import ROOT

DOCS = ROOT / "docs"
CONFIGURATION = (DOCS / "configuration.md").read_text()
SOURCE = ("cell", "cellmesh", "coordinator", "dsl", "executors", "journal", "placement")


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def first_column(text):
    return quoted(" ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE)))


def keys(kind, path=()):
    """The dotted path of each key below this one, or else its own."""
    match kind:
        case inspect.StructType() if kind.cls is not Rate:
            return {key for field in kind.fields for key in keys(field.type, (*path, field.encode_name))}
        case inspect.UnionType():
            return max((keys(each, path) for each in kind.types), key=len)
        case inspect.VarTupleType():
            return keys(kind.item_type, path)
        case inspect.DictType(value_type=inspect.StructType()):
            return keys(kind.value_type, (*path, "NAME"))
    return {".".join(path)}


def test_the_configuration_page_has_every_key():
    documented = set()
    for section in CONFIGURATION.split("\n## ")[1:-1]:
        under = re.search(r"^Under ((?:`[\w.]+`(?:, | and )?)+)", section, re.MULTILINE)
        prefixes = [f"{name}." for name in quoted(under[1])] if under else [""]
        documented |= {prefix + key for prefix in prefixes for key in first_column(section)}
    assert keys(inspect.type_info(Config)) == documented


def test_the_configuration_page_has_every_variable():
    source = "".join(file.read_text() for folder in SOURCE for file in (ROOT / folder).rglob("*.py"))
    used = set(re.findall(r"\b(?:CELLMESH|AWS|OTEL|GRPC|SSL)_[A-Z0-9_]*[A-Z0-9]\b", source))
    used |= set(re.findall(r"(?:environ\.\w+\(|environ\[|getenv\(|envvar=)\"(\w+)\"", source))
    used |= {f"CELLMESH_STORE_{name}" for name in re.findall(r'\bread\("([A-Z_]+)"\)', source)}
    assert {"CELLMESH_HOME", "CELLMESH_STORE_COMPACT"} <= used
    assert used - set(first_column(CONFIGURATION)) == set()


def test_the_index_leads_to_every_page():
    linked = re.findall(r"\]\(([\w/-]+\.md)\)", (DOCS / "index.md").read_text())
    assert {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")} == {"index.md", *linked}


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(page))):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
