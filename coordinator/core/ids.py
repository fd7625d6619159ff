"""Run ids: 26 lowercase letters and digits, which sort by the time of the start."""

import base64
import re

RUN_ID = re.compile(r"[0-9a-v]{26}")


def run_id(time: int, entropy: bytes) -> str:
    return base64.b32hexencode((time % 2**48).to_bytes(6) + entropy[:10]).decode().rstrip("=").lower()


def first_id_at(time: int) -> str:
    """Sorts after every run that started before this time, and after no other."""
    return run_id(max(time, 0), bytes(10))


def time_of(run: str) -> int:
    """When a run started. 0 if this is no run's id."""
    return int(run[:10], 32) >> 2 if RUN_ID.fullmatch(run) else 0
