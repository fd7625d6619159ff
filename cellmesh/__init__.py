"""Durable workflows with a signed journal. The names in `__all__` are the public Python face."""

from pathlib import Path

# A wheel has `dsl`, `journal` and the rest inside this package. A checkout has them beside it.
if not Path(__file__).with_name("dsl").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
