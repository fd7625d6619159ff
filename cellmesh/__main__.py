"""The entry point of the `cellmesh` command."""

import ctypes
import gc
import os
import sys
from typing import NoReturn

from cellmesh.startup import importing

THRESHOLDS = (10_000, 2, 2)
"""A commit of fifty runs holds more young objects than Python's garbage collector allows by default."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
RETURNED_BYTES = 5 * 1024 * 1024
"""A larger buffer goes back to the system when it is freed. Left alone, glibc keeps some for every thread."""


def main() -> NoReturn:
    gc.set_threshold(*THRESHOLDS)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its log repeats, on stderr, what our errors say.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, RETURNED_BYTES)
        mallopt(M_TRIM_THRESHOLD, 2 * RETURNED_BYTES)
    with importing():
        from cellmesh import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # Spares a last collection.


if __name__ == "__main__":
    main()
