import pytest

from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted, certify
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.keys import Form, Key, Label, public_from_text, public_to_text, signed_by, to_text
from tests.support.journals import Keys

KEYS = Keys()


def test_a_signature_holds_under_its_own_label_only():
    key = Key.generate()
    signature = key.sign(Label.RECEIPT, b"body")
    assert [label for label in Label if signed_by(key.public, label, b"body", signature)] == [Label.RECEIPT]


def test_bytes_cannot_move_from_the_message_to_the_signature():
    key = Key.generate()
    assert not signed_by(key.public, Label.CHECKPOINT, b"ody", key.sign(Label.CHECKPOINT, b"body") + b"b")


def test_key_files_read_as_people_save_them():
    def mangled(text):
        return ("\ufeff  " + text[:40] + "\r\n" + text[40:].strip() + " \r\n\r\n").encode()

    key = Key.generate()
    assert Key.from_text(mangled(key.to_text())).public == key.public
    assert public_from_text(mangled(public_to_text(key.public))) == key.public
    assert Trust(mangled(KEYS.public_file)).mesh == KEYS.trust.mesh


def test_a_private_key_given_for_a_root_is_named_and_not_quoted():
    text = KEYS.root.to_text()
    with pytest.raises(Malformed, match="but with cellmesh-private-key-1") as caught:
        Trust(text)
    assert text.split()[1] not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "",
        b"\xff\xfe",
        "cellmesh-root-1",
        "cellmesh-root-1 é",
        KEYS.public_file[:-20],
        to_text(Form.ROOT, KEYS.identity("east").certificate_bytes),
    ],
)
def test_anything_but_a_root_file_is_refused(text):
    with pytest.raises(Malformed):
        Trust(text)


def test_a_certificate_says_what_the_root_gave_it():
    data = KEYS.identity("east", topology={"region": "eu"}, clearance="secret").certificate_bytes
    certificate = KEYS.trust.check(data)
    assert (certificate.topology, certificate.clearance) == ({"region": "eu"}, "secret")
    assert KEYS.identity("west").certificate.clearance == "public"


def test_no_changed_certificate_is_trusted():
    data = KEYS.identity("east").certificate_bytes
    for at in range(len(data)):
        with pytest.raises(Untrusted):
            KEYS.trust.check(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def test_another_root_cannot_certify_for_this_mesh():
    with pytest.raises(Untrusted):
        KEYS.trust.check(Keys("other").identity("east", mesh=KEYS.trust.mesh).certificate_bytes)


def test_a_pool_covers_only_the_names_under_it():
    pool = KEYS.identity("gpu", pool=True, member="gpu-1").certificate
    names = ["gpu", "gpu-", "gpu1", "gpu-1", "gpu-a-b", "xgpu-1"]
    assert [name for name in names if pool.covers(name)] == ["gpu-1", "gpu-a-b"]
    assert [name for name in names if KEYS.identity("gpu").certificate.covers(name)] == ["gpu"]


@pytest.mark.parametrize(
    "fields",
    [
        {"name": ""},
        {"name": "a\nb"},
        {"clearance": "cosmic"},
        {"levels": []},
        {"levels": ["a", "a"]},
        {"public": b"short"},
        {"topology": {"rack": 7}},
        {"purpose": Purpose.PERSON, "pool": True},
    ],
)
def test_a_senseless_certificate_is_not_issued(fields):
    with pytest.raises(Malformed):
        certify(KEYS.root, **{"purpose": Purpose.CELL, "name": "east", "public": bytes(32)} | fields)


def test_an_identity_needs_the_certified_key():
    with pytest.raises(Malformed, match="another key"):
        Identity.of(Key.generate(), KEYS.identity("east").certificate_bytes)
