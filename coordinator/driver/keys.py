"""Where everything lives in the store and the blob store.

Run ids have one length and users' text appears only as a hash, so no key is a prefix of another's.
"""

import hashlib

import msgspec

RUNS = "run/"
LIVE = "live/"
"""Runs that are neither parked nor sealed. One that has no owner is an orphan."""
OWNERS = "owner/"
MAIL = "mail/"
DUE = "due/"
"""The next deadline of each parked run, in order of time."""


def tag(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def summary(run: str) -> str:
    return RUNS + run


def live(run: str) -> str:
    return LIVE + run


def owner(run: str) -> str:
    return OWNERS + run


def journal(run: str) -> str:
    return f"journal/{run}/"


def segment(run: str, seq: int) -> str:
    return f"journal/{run}/{seq:010d}"


def mailbox(run: str) -> str:
    return f"{MAIL}{run}/"


def due(deadline: int, run: str) -> str:
    return f"{DUE}{deadline:016d}/{run}"


def start_key(tenant: str, caller: str | None, workflow: str, key: str) -> str:
    return f"key/{tag(tenant, caller, workflow, key)}"


def blob(run: str, address: bytes) -> str:
    return f"runs/{run}/{address.hex()}"
