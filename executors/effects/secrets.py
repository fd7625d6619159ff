"""Putting secrets into the text of a config, finding them in results, and hiding them in errors."""

import binascii
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from html import escape
from string import ascii_letters, digits
from urllib.parse import quote, quote_plus, unquote, urlsplit

from cellmesh.dsl.faults import Place
from cellmesh.dsl.values import Json

MASK = "***"
REFERENCE = re.compile(r"\$\{\{\s*secrets\.([\w-]+)\s*\}\}")
SHORT = 8
"""Shorter text occurs by chance, so it counts as a secret only where it is a word of its own."""
DISTINCT = 12
"""A password inside a secret counts in results from this length. A shorter one may be the user's name too."""
AT_A_CUT = 3
"""A piece of a secret is hidden from this length where a text was cut short, and elsewhere from `SHORT`."""
MAX_SEARCHED = 200_000
"""Characters of an error that are searched for such pieces. Far fewer of them are kept."""
MAX_EARLIER = 8
"""Of each secret, how many earlier values are still hidden."""

_Span = tuple[int, int]
_BASE64 = f"{ascii_letters}{digits}+/"
_BASE64_REST = re.compile(f"[{_BASE64}]+={{0,2}}")
_URL_PASSWORD = re.compile(r"://[^\s/:@\"]*:([^\s/?#\"]+)@")
_BASIC = re.compile(r"\bBasic(?: |%20|\+)([A-Za-z0-9+/]{4,}={0,2})", re.IGNORECASE)
_KEYWORD_PASSWORD = re.compile(r"\bpassword\s*=\s*(?:'((?:\\.|[^'\\])+)'|([^\s&]+))")
_CUT = re.compile(r"\.\.\.|\u2026|$", re.MULTILINE)
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt])|(?<=\\u[0-9A-Fa-f]{4}))"


def inject(text: str, secrets: Mapping[str, str]) -> str:
    """Fill in `${{ secrets.NAME }}`. For text from the config alone, never for arguments."""
    return REFERENCE.sub(lambda found: secrets[found[1]], text)


def inject_all(texts: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    return {key: inject(text, secrets) for key, text in texts.items()}


def inject_url(url: str, secrets: Mapping[str, str]) -> str:
    """As `inject`, but a secret that is only part of the address, or is a DSN's `password=`, is escaped."""

    def escaped(found: re.Match[str]) -> str:
        secret = secrets[found[1]]
        if "://" in url:
            return quote(secret, safe="")
        # PostgreSQL would read what follows a space as a keyword, and quote it in its error.
        is_password = re.search(r"\bpassword\s*=\s*'?$", url[: found.start()])
        return re.sub(r"[\s'\\]", r"\\\g<0>", secret) if is_password else secret

    return REFERENCE.sub(escaped, url)


def used_by(section: object, secrets: Mapping[str, str]) -> list[str]:
    """The values that a part of the config names. What was made of that part is stale once they differ."""
    return [secrets[name] for name in REFERENCE.findall(repr(section))]


def with_earlier(new: Mapping[str, str], old: Mapping[str, str]) -> dict[str, str]:
    """A step may still hold a replaced value, so that stays to be hidden, under a name that no config has."""
    merged = dict(old)
    for name, value in new.items():
        if value != old[name]:
            names = [name, *(f"{name} (earlier {number + 1})" for number in range(MAX_EARLIER))]
            values = dict.fromkeys([value, *(old[each] for each in names if each in old)])
            merged.update(zip(names, values, strict=False))
    return merged


def mask(text: str, secrets: Mapping[str, str]) -> str:
    """For errors, never results. It also hides any URL's password and any Basic credentials."""
    spans = [found.span(1) for found in _URL_PASSWORD.finditer(text)]
    spans += [found.span(1) for found in _BASIC.finditer(text) if _credentials(found[1])]
    for secret in secrets.values():
        for finder in _finders(secret, in_errors=True):
            spans += finder.spans(text)
    spans += _pieces(text[:MAX_SEARCHED], tuple(secrets.values()))
    pieces, end = [], 0
    for start, stop in sorted(spans):  # Secrets that overlap are hidden as one.
        if start >= end:
            pieces += [text[end:start], MASK]
        end = max(end, stop)
    return "".join(pieces) + text[end:]


def find(value: Json, secrets: Mapping[str, str]) -> tuple[str, Place] | None:
    """The name of a secret that a key or a value holds, and its place. Mask the place before showing it."""
    whole = "\0".join(text for text, _ in _texts(value, ()))
    for name, secret in secrets.items():
        for finder in _finders(secret, in_errors=False):
            if any(finder.spans(whole)):
                return name, next((place for text, place in _texts(value, ()) if any(finder.spans(text))), ())
    return None


def _texts(value: Json, place: Place) -> Iterator[tuple[str, Place]]:
    if isinstance(value, str):
        yield value, place
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts(item, (*place, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key, (*place, key)
            yield from _texts(item, (*place, key))
    elif isinstance(value, int) and value >= 10 ** (SHORT - 1):
        yield str(value), place


class _Finder:
    """Finds one piece of text: as it is, with any of its characters escaped, or inside base64."""

    def __init__(self, secret: str, whole_word: bool) -> None:
        pattern = "".join(map(_spellings, secret))
        self._anywhere = re.compile(pattern)
        self._pattern = re.compile(f"{_WORD_START}{pattern}(?![A-Za-z0-9])" if whole_word else pattern)
        # A Basic header holds UTF-8 or Latin-1, which OAuth escapes first.
        raw = secret.encode(errors="surrogateescape")
        self._forms = {raw, secret.encode("latin-1", "replace"), quote_plus(raw).encode()}
        self._is_short = len(secret) < SHORT
        sought = {form + b":" for form in self._forms} | {b":" + form for form in self._forms}
        self._cores = {
            _core(form, offset) for form in (sought if self._is_short else self._forms) for offset in range(3)
        }

    def spans(self, text: str) -> Iterator[_Span]:
        if first := self._anywhere.search(text):  # Far quicker than a search that begins by looking behind.
            yield from (found.span() for found in self._pattern.finditer(text, first.start()))
        for core in self._cores:
            end = 0
            while (at := text.find(core, end)) >= 0:
                # The characters around the core hold bits of the secret too.
                start = end + len(text[end:at].rstrip(_BASE64))
                end = after.end() if (after := _BASE64_REST.match(text, at)) else len(text)
                if not self._is_short or not self._forms.isdisjoint(_credentials(text[start:end])):
                    yield start, end


@lru_cache(maxsize=1024)
def _finders(secret: str, in_errors: bool) -> list[_Finder]:
    """To mask too much in an error costs little, but a false find in a result fails a step."""
    if in_errors:
        parts = {secret, *_passwords(secret), *(part for part in _url_parts(secret) if len(part) >= SHORT)}
    else:
        parts = {secret, *(part for part in _passwords(secret) if len(part) >= DISTINCT)}
    return [_Finder(part, len(part) < (SHORT // 2 if in_errors else SHORT)) for part in sorted(parts) if part]


def _pieces(text: str, secrets: tuple[str, ...]) -> Iterator[_Span]:
    """Python and servers cut long values short in their messages, also in the middle of a secret."""
    windows, heads, tails = _parts_of(secrets)
    if not windows:
        return
    yield from ((at, at + SHORT) for at in range(len(text) - SHORT + 1) if text[at : at + SHORT] in windows)
    for cut in _CUT.finditer(text):
        for size in range(AT_A_CUT, SHORT):
            if cut.start() >= size and text[cut.start() - size : cut.start()] in heads:
                yield cut.start() - size, cut.start()
            if text[cut.end() : cut.end() + size] in tails:
                yield cut.end(), cut.end() + size


@lru_cache(maxsize=64)
def _parts_of(secrets: tuple[str, ...]) -> tuple[set[str], set[str], set[str]]:
    """Their pieces, beginnings and ends. Of an address only the credentials count: errors name its host."""
    forms = set()
    for secret in secrets:
        parts = {*_passwords(secret), *_url_parts(secret)} or {secret}
        for part in (part for part in parts if len(part) >= SHORT and "://" not in part):
            data = part.encode(errors="surrogateescape")
            forms |= {part, repr(part)[1:-1], ascii(part)[1:-1], repr(data)[2:-1], quote(data, safe="")}
    sizes = range(AT_A_CUT, SHORT)
    return (
        {form[at : at + SHORT] for form in forms for at in range(len(form) - SHORT + 1)},
        {form[:size] for form in forms for size in sizes},
        {form[-size:] for form in forms for size in sizes},
    )


def _passwords(secret: str) -> Iterator[str]:
    """What is sent apart from the rest, where a secret is a whole address, DSN or header."""
    if found := _URL_PASSWORD.search(secret):
        yield unquote(found[1])
    if found := _KEYWORD_PASSWORD.search(secret):
        yield unquote(found[1] or found[2]) if "://" in secret else found[1] or found[2]
    if found := re.fullmatch(r"(?:Bearer |Basic |Token |whsec_)(.+)", secret, re.IGNORECASE):
        yield found[1]


def _url_parts(secret: str) -> Iterator[str]:
    """A webhook's address often holds its token, and a server quotes the path that it does not know."""
    if secret.startswith(("http://", "https://")):
        with suppress(ValueError):
            url = urlsplit(secret)
            values = (pair.partition("=")[2] for pair in url.query.split("&"))
            yield from map(unquote, (url.username or "", *url.path.split("/"), *values))


def _spellings(char: str) -> str:
    """A pattern for a character as URLs, JSON, HTML, Python and DSNs write it, also one inside another."""
    if char.isascii() and char.isalnum():
        return char
    data, units = char.encode(errors="surrogateescape"), char.encode("utf-16-be", "surrogatepass").hex()
    slash = r"\\{1,4}"
    coded = [
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(f"{slash}x{byte:02x}" for byte in data),
        "".join(f"{slash}u{units[at : at + 4]}" for at in range(0, len(units), 4)),
        f"{slash}x{ord(char):02x}|{slash}U{ord(char):08x}",
        f"&#0*{ord(char)};|&#x{ord(char):x};",
    ]
    plain = [rf"\\{{0,3}}{re.escape(char)}"]
    if escape(char) != char:
        coded.append(escape(char))
    if char in _ESCAPES:
        plain.append(slash + _ESCAPES[char])
    if char == " ":
        plain.append(r"\+")
    return f"(?:(?i:{'|'.join(coded)})|{'|'.join(plain)})"


def _core(data: bytes, offset: int) -> str:
    """The base64 characters that depend on `data` alone, when `offset` bytes of a group come before it."""
    encoded = b64encode(bytes(offset) + data).decode()
    return encoded[(offset * 4 + 2) // 3 : (offset + len(data)) * 4 // 3]


def _credentials(encoded: str) -> list[bytes]:
    """The user and the password, if this is the base64 of a Basic header."""
    with suppress(binascii.Error):
        pair = b64decode(encoded + "==")
        if b":" in pair and min(pair) >= ord(" "):
            return pair.split(b":", 1)
    return []
