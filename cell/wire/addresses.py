"""The rule for addresses to which a person's browser, and with it a secret, is sent."""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from cellmesh.cell.wire.errors import Invalid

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
            and (
                parts.scheme == "https"
                or parts.hostname == "localhost"
                or ip_address(parts.hostname).is_loopback
            )
        ):
            return text
    raise Invalid(
        f"{field} must be an https address (http only on loopback) of up to {MAX_ADDRESS} ASCII characters, "
        "with no password, space or `#`",
        field,
    )
