"""The rules for addresses to which a secret is sent."""

from contextlib import suppress
from urllib.parse import urlsplit

from cellmesh.cell.client.errors import Invalid
from cellmesh.journal.store.options import is_loopback

MAX_ADDRESS = 2048


def browser_address(text: str, field: str) -> str:
    """Gives the text back. Raises `Invalid`, also for spellings that browsers read in their own way."""
    with suppress(ValueError):
        parts = urlsplit(text)
        plain = all(" " < char <= "~" and char not in "\\#" for char in text) and "@" not in parts.netloc
        if (
            plain
            and len(text) <= MAX_ADDRESS
            and parts.hostname
            and parts.port != 0
            and parts.scheme in ("http", "https")
            and (parts.scheme == "https" or is_loopback(parts.hostname))
        ):
            return text
    raise Invalid(
        f"{field} must be an https address (http only on loopback) of up to {MAX_ADDRESS} ASCII characters, "
        "with no password, space or `#`",
        field,
    )
