import pytest

from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.string_formats import FORMATS

TEXTS = {
    "date-time": (
        ["2028-02-29T23:59:60.5+01:00", "2030-01-31t09:00:00z"],
        ["tomorrow", "2030-01-31", "2030-01-31T09:00:00", "2030-02-29T09:00:00Z", "2030-01-31T09:00:00Z\n"],
    ),
    "date": (["2000-02-29"], ["1900-02-29", "2030-04-31", "31/01/2030", "2030-1-1", "２０３０-01-01"]),
    "time": (["23:00:00-05:00"], ["24:00:00Z", "9am"]),
    "duration": (["PT0.5S", "P2W", "P1Y2M3DT4H5M6S"], ["P", "PT", "30s", "P1H"]),
    "email": (["o'neil+tag@sub.example.org", '"a b"@[192.0.2.1]'], ["name", "a@b@c", "a..b@c", "é@c", "a@"]),
    "idn-email": (["é@bücher.example"], ["é"]),
    "hostname": (["localhost", "xn--bcher-kva.example"], ["-a.example", "a b", "a" * 64, "a." * 130 + "a"]),
    "ipv4": (["0.0.0.0", "255.255.255.255"], ["256.1.1.1", "1.1.1", "01.1.1.1"]),
    "ipv6": (
        ["::", "::1", "1::", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1", "1:2::7:8"],
        ["1::2::3", "1:2", ":::"],
    ),
    "uri": (["mailto:a@b", "http://[::1]:80/a?b=%20#c"], ["example.com", "http://a b", "http://a/%zz"]),
    "uuid": (["123E4567-E89B-12D3-A456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
    "json-pointer": (["", "/a~1b"], ["a", "/~2"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_takes_its_own_texts_and_no_others(name):
    schema, (good, bad) = Schema({"format": name}), TEXTS.get(name, ([], ["a b"]))
    assert [text for text in [FORMATS[name][1], *good, 7] if schema.faults(text)] == []
    assert [text for text in bad if not schema.faults(text)] == []


def test_the_fault_names_the_field_and_gives_an_example():
    assert Schema({"properties": {"due": {"format": "date"}}}).faults({"due": "tomorrow"}) == [
        "due: 'tomorrow' is not in the format 'date', as in 2030-01-31"
    ]


def test_a_format_that_json_schema_does_not_define_only_describes():
    assert Schema({"format": "textarea"}).faults("anything") == []


def test_every_price_is_a_multiple_of_a_cent():
    schema = Schema({"items": {"multipleOf": 0.01}})
    assert schema.faults([float(f"{cents / 100:.2f}") for cents in range(-500, 5000)] + [7, 1e300]) == []
    assert len(schema.faults([19.999, 0.005, 1e-20])) == 3
