"""The values of `format` that JSON Schema 2020-12 defines.

A contract's verdict must be the same on every cell and for an auditor years later, so these are fixed here.
The jsonschema library checks a format only if some optional package happens to be installed.
"""

import calendar

_DATE = r"[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_N = r"[0-9]+(?:[.,][0-9]+)?"
_IN_A_DAY = rf"T(?:{_N}H(?:{_N}M)?(?:{_N}S)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = rf"(?:{_N}Y(?:{_N}M)?(?:{_N}D)?|{_N}M(?:{_N}D)?|{_N}D)"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = "[0-9A-Fa-f]{1,4}"
_WIDE = r"\x{80}-\x{10FFFF}"
_POINTER = r"(?:/(?:[^~/]|~[01])*)*"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""

    def groups(most: int) -> str:
        return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""

    last_two = f"(?:{_GROUP}:{_GROUP}|{_IPV4})"
    forms = [f"(?:{_GROUP}:){{6}}{last_two}", f"{groups(6)}::{_GROUP}", f"{groups(7)}::"]
    forms += [f"{groups(before)}::(?:{_GROUP}:){{{5 - before}}}{last_two}" for before in range(6)]
    return f"(?:{'|'.join(forms)})"


def _host(more: str) -> str:
    label = f"[A-Za-z0-9{more}](?:[A-Za-z0-9{more}-]{{0,61}}[A-Za-z0-9{more}])?"
    return rf"{label}(?:\.{label})*"


def _email(more: str) -> str:
    word = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{more}-]+"
    quoted = rf'"(?:[ !#-\[\]-~{more}]|\\[ -~])*"'
    return rf"(?:{word}(?:\.{word})*|{quoted})@(?:{_host(more)}|\[(?:{_IPV4}|IPv6:{_ipv6()})\])"


def _reference(more: str, scheme: str) -> str:
    part = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?{more}-]|%[0-9A-Fa-f]{{2}})*"
    return rf"(?:[A-Za-z][A-Za-z0-9+.-]*:){scheme}(?://(?:{part}@)?\[{_ipv6()}\])?{part}(?:#{part})?"


FORMATS: dict[str, tuple[str, str]] = {
    "date-time": (f"{_DATE}[Tt]{_TIME}", "2030-01-31T09:00:00Z"),
    "date": (_DATE, "2030-01-31"),
    "time": (_TIME, "09:00:00Z"),
    "duration": (f"P(?:{_DAYS}(?:{_IN_A_DAY})?|{_IN_A_DAY}|{_N}W)", "P1DT12H"),
    "email": (_email(""), "name@example.com"),
    "idn-email": (_email(_WIDE), "name@example.com"),
    "hostname": (_host(""), "example.com"),
    "idn-hostname": (_host(_WIDE), "example.com"),
    "ipv4": (_IPV4, "192.0.2.1"),
    "ipv6": (_ipv6(), "2001:db8::1"),
    "uri": (_reference("", ""), "https://example.com/a"),
    "uri-reference": (_reference("", "?"), "/a?b"),
    "iri": (_reference(_WIDE, ""), "https://example.com/a"),
    "iri-reference": (_reference(_WIDE, "?"), "/a?b"),
    "uri-template": (r"(?:[^\x00-\x20\"<>\\^`{|}]|\{[^\x00-\x20{}]+\})*", "/orders/{id}"),
    "uuid": ("[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}", "123e4567-e89b-12d3-a456-426614174000"),
    "json-pointer": (_POINTER, "/a/0"),
    "relative-json-pointer": (f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})", "1/a"),
}
"""For each, an RE2 pattern of the whole text, and an example."""


def is_possible(name: str, text: str) -> bool:
    """What a pattern cannot say of a text that matches it."""
    if name in ("date", "date-time"):
        year, month, day = int(text[:4]), int(text[5:7]), int(text[8:10])
        return day <= calendar.monthrange(year or 400, month)[1]
    return not name.endswith("hostname") or len(text) <= 253
