"""The entry point of the `cellmesh` command."""

import gc
import os
from typing import NoReturn

THRESHOLDS = (10_000, 2, 2)
"""A commit of fifty runs holds more young objects than Python's garbage collector allows by default."""


def main() -> NoReturn:
    gc.set_threshold(*THRESHOLDS)  # Before the imports, which gain from it too.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its log repeats, on stderr, what our errors say.
    from cellmesh import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # Spares a last collection of everything that was imported.


if __name__ == "__main__":
    main()
