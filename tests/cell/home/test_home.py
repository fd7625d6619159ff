import shutil
import subprocess
import sys

import pytest

from cellmesh.cell.home import folder as home_module
from cellmesh.cell.home.folder import DAY, SELF_ENROLLED_DAYS, Home, HomeError
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.keys import public_from_text


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "a" / "home").create()


@pytest.fixture
def remote(home, tmp_path):
    """A production cell's home, which has only the root's public file."""
    remote = Home(tmp_path / "remote")
    remote.path.mkdir()
    shutil.copy(home.root_public_file, remote.root_public_file)
    return remote


def enroll_offline(home, remote, name, **fields):
    public = public_from_text(remote.make_key(Purpose.CELL, name).read_bytes())
    home.enroll(Purpose.CELL, name, public=public, **fields)
    shutil.copy(home.file(Purpose.CELL, name, ".cert"), remote.file(Purpose.CELL, name, ".cert"))


def test_the_default_home_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CELLMESH_HOME", raising=False)
    assert Home.default().store_address == str(tmp_path / ".cellmesh" / "store.db")
    monkeypatch.setenv("CELLMESH_HOME", "elsewhere")
    assert Home.default().blobs_address == str(tmp_path / "elsewhere" / "blobs")
    assert not Home.default().exists


def test_a_home_is_made_once_with_private_keys(home):
    mesh, identity = home.trust().mesh, home.cell_identity("east")
    assert home.create().trust().mesh == mesh
    assert home.cell_identity("east").id == identity.id
    assert home.trust().check(identity.certificate_bytes).clearance == "public"
    assert [file.stat().st_mode & 0o777 for file in home.path.rglob("*.key")] == [0o600] * 3
    assert (home.path / ".gitignore").read_text() == "*\n"


def test_a_home_in_a_project_folder_hides_only_its_own_files(tmp_path):
    (tmp_path / "refund.yaml").touch()
    ignored = (Home(tmp_path).create().path / ".gitignore").read_text().split()
    assert "/root.key" in ignored and "*" not in ignored


def test_a_project_that_has_a_gitignore_gets_the_private_files_added(tmp_path):
    (tmp_path / ".gitignore").write_text("/blobs/\n*.pyc")
    ignored = (Home(tmp_path).create().path / ".gitignore").read_text().split()
    assert ignored[:2] == ["/blobs/", "*.pyc"] and ignored.count("/blobs/") == 1
    assert {"/root.key", "/levels.key*", "/scratch/"} <= set(ignored)


def test_racing_processes_agree_on_the_root_and_the_cells_key(tmp_path):
    script = (
        "import sys; from cellmesh.cell.home.folder import Home; print(flush=True); input();"
        "cell = Home(sys.argv[1]).create().cell_identity('east'); print(cell.mesh, cell.key.public.hex())"
    )
    command = [sys.executable, "-c", script, tmp_path / "home"]
    racers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.flush()
    answers = {racer.communicate()[0].decode().strip() for racer in racers}
    cell = Home(tmp_path / "home").cell_identity("east")
    assert answers == {f"{cell.mesh} {cell.key.public.hex()}"}
    assert not list(tmp_path.rglob(".draft*"))


def test_a_crash_between_the_two_root_files_keeps_the_key(home):
    mesh = home.trust().mesh
    home.root_public_file.unlink()
    assert home.create().trust().mesh == mesh


def test_a_public_root_alone_never_gets_a_new_key(remote):
    with pytest.raises(HomeError, match="cellmesh enroll"):
        remote.create().cell_identity("east")
    assert [file.name for file in remote.path.iterdir()] == ["root.pub"]


def test_a_mesh_keeps_its_own_levels(tmp_path):
    home = Home(tmp_path / "home")
    with pytest.raises(HomeError, match="twice"):
        home.create(levels=["low", "low"])
    assert not home.path.exists()
    assert home.create(levels=["low", "high"]).create().cell_identity("east").certificate.clearance == "low"
    with pytest.raises(HomeError, match="low, high"):
        home.create(levels=["other"])
    with pytest.raises(HomeError, match="low, high"):
        home.cell_identity("east", clearance="secret")


def test_a_cell_enrols_again_for_what_differs_and_keeps_the_rest(home):
    first = home.cell_identity("east", {"region": "eu"})
    second = home.cell_identity("east", clearance="secret")
    assert (second.certificate.topology, second.certificate.clearance) == ({"region": "eu"}, "secret")
    assert second.key.public == first.key.public and second.id != first.id


def test_an_expired_cell_enrols_again_only_beside_the_root_key(home, remote, monkeypatch):
    enroll_offline(home, remote, "west")
    later = home.cell_identity("east").certificate.not_before + (SELF_ENROLLED_DAYS + 5) * DAY
    monkeypatch.setattr(home_module, "_now", lambda: later)
    assert home.cell_identity("east").certificate.valid_at(later)
    with pytest.raises(HomeError, match="expired"):
        remote.cell_identity("west")


def test_a_key_made_on_the_cell_is_enrolled_offline(home, remote):
    enroll_offline(home, remote, "west", clearance="internal")
    assert remote.cell_identity("west").certificate.clearance == "internal"
    with pytest.raises(HomeError, match="certified for the clearance 'internal'"):
        remote.cell_identity("west", clearance="secret")
    with pytest.raises(HomeError, match="private key is not at"):
        home.cell_identity("west")


def test_a_pool_serves_the_names_it_covers(home, remote):
    enroll_offline(home, remote, "gpu", pool=True)
    identity = remote.cell_identity("gpu-7f-x")
    assert (identity.name, identity.certificate.name) == ("gpu-7f-x", "gpu")
    remote.make_key(Purpose.CELL, "not-enrolled")
    for name in ("gpu", "gpus-1"):
        with pytest.raises(HomeError, match="gpu-anything"):
            remote.cell_identity(name)


def test_a_person_is_enrolled_with_roles_and_never_by_themselves(home):
    with pytest.raises(HomeError, match="cellmesh enroll"):
        home.person_identity("trésorier@example.com")
    home.enroll(Purpose.PERSON, "trésorier@example.com", roles=["finance"])
    assert home.person_identity("trésorier@example.com").certificate.roles == ("finance",)


def test_no_name_leaves_its_folder(home):
    names = ["../root", "..", "a/b", "a%2Fb", "a:b", "a\\b"]
    assert len({home.cell_identity(name).key.public for name in names}) == len(names)
    assert len(list((home.path / "cells").glob("*.key"))) == len(names)
    for name in ("", "a\nb", "x" * 129, "é" * 100):
        with pytest.raises(HomeError):
            home.cell_identity(name)


@pytest.mark.parametrize("name", ["root.pub", "cells/east.key", "cells/east.cert"])
def test_a_damaged_file_is_named_and_left_alone(home, name):
    home.cell_identity("east")
    (home.path / name).write_bytes(b"\xff damaged")
    with pytest.raises(HomeError, match=name):
        home.create().cell_identity("east")
    assert (home.path / name).read_bytes() == b"\xff damaged"


def test_files_of_another_mesh_are_refused(home, tmp_path):
    home.cell_identity("east")
    shutil.copy(Home(tmp_path / "other").create().root_public_file, home.root_public_file)
    with pytest.raises(HomeError, match="not issued by the root"):
        home.cell_identity("east")
    with pytest.raises(HomeError, match="different meshes"):
        home.cell_identity("west")


def test_a_file_in_place_of_the_home_is_a_clear_error(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(HomeError, match="CELLMESH_HOME"):
        Home(tmp_path / "home").create()
