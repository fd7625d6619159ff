"""Wherever a command is given a root, the revocations that lie with it count."""

import shutil

import pytest

from cellmesh.cell.home.folder import Home, HomeError
from cellmesh.cell.home.key_files import read_trust
from tests.support.cli import Cli

pytestmark = pytest.mark.tampers
FLOW = "{cellmesh: 1, metadata: {name: flow}, nodes: {go: {type: parallel}}}"


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    """Its exports were made before the cell's key was revoked, so they hold no revocation."""
    cli = Cli(tmp_path_factory.mktemp("revoked"))
    (cli.folder / "flow.yaml").write_text(FLOW)
    cli("export", cli.json("run", "flow.yaml")["run"], "-o", "run.bundle")
    cli("export", "--all", "-o", "all.export")
    cli("revoke", "cell", "local", "--since", "0")
    return cli


def verdict(cli, root):
    return cli.json("verify", "run.bundle", "--root", root, status=None)["verdict"]


def test_verify_and_audit_read_the_revocations_of_the_home_that_holds_the_root(cli):
    assert verdict(cli, cli.home / "root.pub") == "untrusted_key"
    assert cli.json("audit", "all.export", "--root", cli.home / "root.pub", status=1)["invalid"]


def test_an_auditors_folder_may_hold_the_files_of_several_meshes(cli, tmp_path):
    root = shutil.copy(cli.home / "root.pub", tmp_path / "ours.pub")
    assert verdict(cli, root) == "complete"
    shutil.copy(next(cli.home.glob("revoked/*")), tmp_path)
    assert verdict(cli, root) == "untrusted_key"
    theirs = shutil.copy(Home(tmp_path / "other").create().root_public_file, tmp_path / "theirs.pub")
    assert read_trust(theirs).revocations == []


def test_the_revocations_follow_a_link_to_the_root_and_a_home_that_is_made_for_a_cell(cli, tmp_path):
    (tmp_path / "link.pub").symlink_to(cli.home / "root.pub")
    cli("enroll", "--cell", "east", "--out", tmp_path / "east")
    for root in ("link.pub", "east/root.pub"):
        assert len(read_trust(tmp_path / root).revocations) == 1


def test_revocations_that_cannot_be_read_are_not_passed_over(cli, tmp_path):
    root = shutil.copy(cli.home / "root.pub", tmp_path / "root.pub")
    (tmp_path / "cut.revocation").write_text("cellmesh-rev")
    assert "cut.revocation" in cli("verify", "run.bundle", "--root", root, status=2).stderr
    (tmp_path / "revoked").symlink_to("revoked")  # Unlike a mode, a loop also stops the superuser.
    with pytest.raises(HomeError, match="cannot look for revocations"):
        read_trust(root)


def test_an_auditor_with_no_home_is_told_to_give_the_root(cli, tmp_path):
    assert "give --root" in Cli(tmp_path)("verify", cli.folder / "run.bundle", status=2).stderr


def test_verify_and_audit_each_name_the_other_for_its_file(cli):
    root = ("--root", cli.home / "root.pub")
    assert "`cellmesh audit`" in cli("verify", "all.export", *root, status=2).stderr
    assert "`cellmesh verify`" in cli("audit", "run.bundle", *root, status=2).stderr
