"""Putting secrets into the text of a config, and hiding them in whatever comes back."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, quote_plus

MASK = "***"
REFERENCE = re.compile(r"\$\{\{\s*secrets\.([\w-]+)\s*\}\}")
_URL_PASSWORD = re.compile(r"(://[^\s/:@\"]*:)[^\s/?#\"]+@")


def inject(text: str, secrets: Mapping[str, str]) -> str:
    """Fill in `${{ secrets.NAME }}`. For text from the config alone, never for arguments."""
    return REFERENCE.sub(lambda found: secrets[found[1]], text)


def inject_all(texts: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    return {key: inject(text, secrets) for key, text in texts.items()}


def inject_url(url: str, secrets: Mapping[str, str]) -> str:
    """As `inject`, but a secret that is only part of the address is escaped."""
    if "://" not in url or REFERENCE.fullmatch(url):
        return inject(url, secrets)
    return REFERENCE.sub(lambda found: quote(secrets[found[1]], safe=""), url)


def mask(text: str, secrets: Mapping[str, str]) -> str:
    """Hide each secret, as it is and as URLs, JSON and `repr` escape it, and the password of any URL."""
    forms = {form for secret in secrets.values() if secret for form in _forms(secret)}
    # Longest first, so that a secret which contains another is hidden whole.
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, MASK)
    return _URL_PASSWORD.sub(rf"\1{MASK}@", text) if "://" in text else text


@lru_cache(maxsize=1024)
def _forms(secret: str) -> frozenset[str]:
    escaped = {quote(secret, safe=safe) for safe in ("", "/", "/?:@!$'()*,")} | {quote_plus(secret)}
    lowered = {re.sub("%..", lambda found: found[0].lower(), form) for form in escaped}
    quoted = {json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1]}
    return frozenset({secret} | escaped | lowered | quoted)
