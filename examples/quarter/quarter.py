"""Plays a quarter of 51 refunds in the home `.cellmesh`. Five are bad, and each is a valid run."""

import subprocess
import time
from pathlib import Path

import skills

import cellmesh

RELEASE = "2026.1"


def command(*arguments: str) -> None:
    subprocess.run(["cellmesh", *arguments], check=True)


def hire(mesh: cellmesh.BlockingClient, *names: str) -> None:
    for name in names:
        command("enroll", "--person", name, "--role", "finance")
        mesh.save_person(name, roles=["finance"])


def start(mesh: cellmesh.BlockingClient, order: str, amount: int, by: str | None = "clerk") -> str:
    given = {"order": order, "amount": amount}
    return mesh.start("refund", given, initiator=by, anonymous=by is None, label=order).id


def until(mesh: cellmesh.BlockingClient, run: str, state: str) -> None:
    while not any(step.state == state for step in mesh.get(run).steps):
        time.sleep(0.02)


def vote(mesh: cellmesh.BlockingClient, run: str, choice: str, *voters: str) -> None:
    until(mesh, run, "approval")
    for voter in voters:
        command(choice, run, "--as", voter, "--yes")
    mesh.wait(run)


def good_refunds(mesh: cellmesh.BlockingClient) -> None:
    for run in [start(mesh, f"A-{number}", 10 * number) for number in range(1, 44)]:
        mesh.wait(run)
    vote(mesh, start(mesh, "A-44", 900), "approve", "controller", "treasurer")
    vote(mesh, start(mesh, "A-45", 7000), "reject", "treasurer")
    until(mesh, run := start(mesh, "X-46", 80), "held")
    mesh.resolve(run, "fail", operator="operator")
    mesh.wait(run)


def bad_refunds(mesh: cellmesh.BlockingClient) -> None:
    # An admin invents two finance people, votes as both and deletes them.
    hire(mesh, "finance-1", "finance-2")
    vote(mesh, start(mesh, "A-47", 4800), "approve", "finance-1", "finance-2")
    mesh.remove_person("finance-1")
    mesh.remove_person("finance-2")

    # The admin publishes a lax document, pays with no approval, and puts the good one back.
    mesh.publish(Path("lax.yaml"))
    mesh.wait(start(mesh, "A-48", 9500))
    mesh.publish(Path("refund.yaml"))

    # The treasurer starts a refund under no name, and so may approve it.
    vote(mesh, start(mesh, "A-49", 2600, by=None), "approve", "controller", "treasurer")

    # An operator makes up the result of a check that failed.
    until(mesh, run := start(mesh, "X-50", 480), "held")
    mesh.resolve(run, "supply", output={"returned": True}, operator="operator")
    mesh.wait(run)


def main() -> None:
    with cellmesh.open(".cellmesh", skills=skills, release=RELEASE) as mesh:
        mesh.publish(Path("refund.yaml"))
        mesh.save_person("clerk")
        hire(mesh, "controller", "treasurer")
        good_refunds(mesh)
        bad_refunds(mesh)
    # A cell of a release that nobody approved pays one.
    with cellmesh.open(".cellmesh", skills=skills, release="hotfix") as mesh:
        mesh.wait(start(mesh, "A-51", 300))


if __name__ == "__main__":
    main()
