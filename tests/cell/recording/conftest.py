import secrets

import pytest

from tests.support.etcd import Etcd


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def etcd_address(etcd):
    return f"{etcd.address}/{secrets.token_hex(4)}"
