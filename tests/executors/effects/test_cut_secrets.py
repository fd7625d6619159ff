import pytest

from cellmesh.executors.effects.secrets import MAX_EARLIER, mask, with_earlier

TOKEN = "sk_live_AbC/12+34=é&x😀tail"


@pytest.mark.parametrize("before", range(175, 197))
def test_a_secret_that_python_cut_short_is_hidden(before):
    with pytest.raises(ValueError) as raised:
        int("x" * before + TOKEN)
    assert mask(str(raised.value), {"token": TOKEN}).endswith("x***")


@pytest.mark.parametrize(
    ("text", "shown"),
    [(ascii(TOKEN), "'***'"), ("got 'sk_l...tail'", "got '***...***'"), (f"[{TOKEN[4:15]}]", "[***]")],
)
def test_other_spellings_and_pieces_are_hidden(text, shown):
    assert mask(text, {"token": TOKEN}) == shown


def test_the_host_of_a_secret_address_is_still_named():
    error = "cannot reach db.example.org"
    assert mask(error, {"dsn": "postgresql://app:correct-horse@db.example.org/orders"}) == error


def test_the_latest_earlier_values_of_a_secret_stay_hidden():
    values = [letter * 12 for letter in "abcdefghijklmnop"[: MAX_EARLIER + 2]]
    secrets = {"token": values[0]}
    for value in (*values, values[-2], values[-1]):
        secrets = with_earlier({"token": value}, secrets)
    assert secrets["token"] == values[-1]
    assert [mask(value, secrets) for value in values] == [values[0], *["***"] * (MAX_EARLIER + 1)]
