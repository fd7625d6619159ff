"""The entry point of the `cellmesh` command."""

import gc
from typing import NoReturn

from cellmesh.collector import THRESHOLDS


def main() -> NoReturn:
    gc.set_threshold(*THRESHOLDS)  # Before the imports, which gain from it too.
    from cellmesh import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # Spares a last collection of everything that was imported.


if __name__ == "__main__":
    main()
