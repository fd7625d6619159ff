"""A mock file, read where the client is. It travels as text, so that its faults have lines and columns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.requests import MAX_MOCK, MAX_TAG, MockFile
from cellmesh.dsl.values import Json, encode, plain

Mock: TypeAlias = os.PathLike[str] | str | Mapping[str, Json]
"""A path, or a mock file's data."""


def mock_file(mock: Mock) -> MockFile:
    try:
        if isinstance(mock, Mapping):
            return MockFile(encode(plain(dict(mock))).decode())
        with Path(mock).open(encoding="utf-8") as file:
            text = file.read(MAX_MOCK + 1)
    except (OSError, ValueError, TypeError) as error:
        raise Invalid(f"the mock file cannot be read: {error}", "mock") from None
    if len(text) > MAX_MOCK:
        raise Invalid(f"{mock} is past the limit of {MAX_MOCK:,} characters for a mock file", "mock")
    return MockFile(text, os.fspath(mock)[-MAX_TAG:])
