import json
import subprocess
import sys
from urllib.parse import quote, quote_plus

import msgspec
import pytest

from cellmesh.executors.effects.config import EffectsConfig, SecretError, load_secrets
from cellmesh.executors.effects.extras import require
from cellmesh.executors.effects.secrets import mask
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.ports import Rejected
from tests.support.effects import bench

SECRET = 'p@ss/w"ord+é 1'


def config(**sections):
    return msgspec.convert(sections, EffectsConfig)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"tools": {"a": {"comand": ["x"]}}}, "unknown field `comand`"),
        ({"tools": {"a": {}}}, "exactly one of `command`, `url`"),
        ({"tools": {"a.b": {"command": ["x"]}}}, "cannot be a name"),
        ({"tools": {"a": {"url": "localhost/mcp"}}}, "must start with http"),
        (
            {"tools": {"a": {"url": "http://localhost", "endpoints": {"b": {"path": "b"}}}}},
            "must start with `/`",
        ),
        (
            {"models": {"m": {"url": "http://localhost", "api_key": "${{ secrets.key }}"}}},
            "'key' is not declared",
        ),
        ({"secrets": {"key": {"value": "in the open"}}}, "unknown field `value`"),
    ],
)
def test_a_wrong_config_is_refused_with_the_cause(sections, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        config(**sections)


def test_secrets_come_from_variables_and_from_files_as_editors_save_them(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "one")
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbftwo\r\n")
    declared = config(secrets={"a": {"env": "SHOP_KEY"}, "b": {"file": str(tmp_path / "key")}})
    assert load_secrets(declared) == {"a": "one", "b": "two"}


@pytest.mark.parametrize(
    ("secret", "remedy"),
    [
        ({"env": "CELLMESH_UNSET"}, "set the environment variable CELLMESH_UNSET"),
        ({"file": "absent"}, "file absent"),
    ],
)
def test_a_missing_secret_fails_by_name_and_says_how_to_supply_it(secret, remedy):
    with pytest.raises(SecretError, match=f"'shop'.*{remedy}"):
        load_secrets(config(secrets={"shop": secret}))


@pytest.mark.parametrize(
    "escape", [str, quote, quote_plus, lambda s: json.dumps(s)[1:-1], lambda s: quote(s, safe="")]
)
def test_a_secret_is_masked_however_it_was_escaped(escape):
    assert mask(f"at ?key={escape(SECRET)}&b=1", {"key": SECRET, "part": "p@ss"}) == "at ?key=***&b=1"


def test_the_password_of_any_address_is_masked_and_other_addresses_are_left():
    assert mask("postgresql://app:hu@nter@localhost/x", {}) == "postgresql://app:***@localhost/x"
    assert mask("http://localhost:80?to=a@b.example", {}) == "http://localhost:80?to=a@b.example"


async def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(Rejected, match=r"the bucket needs the extra 's3'.*pip install '\.\[s3\]'"):
        await require("not_installed", "s3", "the bucket")


async def test_a_cell_offers_what_its_config_declares(tmp_path):
    tools = {"time": {"command": ["x"]}, "shop": {"url": "http://localhost", "endpoints": {"refund": {}}}}
    services = {"databases": {"orders": {"sqlite": "x"}}, "buckets": {"reports": {"folder": "x"}}}
    async with bench(
        tmp_path, tools=tools, services=services, models={"m": {"url": "http://localhost"}}
    ) as cell:
        offers = {kind: set(provider.offers()) for kind, provider in cell.providers.items()}
    assert offers[EffectKind.TOOL] == {"time.*", "shop.refund"}
    assert offers[EffectKind.MODEL] == {"m"}
    assert {"data", "data.orders", "storage.reports", "metrics"} < offers[EffectKind.SERVICE]


def test_providers_import_nothing_heavy():
    code = "import sys, cellmesh.executors.effects.providers; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"aiohttp", "yarl", "mcp", "psycopg", "obstore", "prometheus_client", "jsonschema"}
