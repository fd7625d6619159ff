import base64

import pytest

from cellmesh.journal.certificates import Purpose, Untrusted
from cellmesh.journal.checkpoints import open_checkpoint, open_note, sign_checkpoint
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.ledger import Frontier, consistency_proof, inclusion_proof, is_included
from tests.support.journals import Keys

KEYS = Keys()
LEDGER = KEYS.identity("ledger", Purpose.LEDGER)
WRONG = digest(b"wrong")


def grow(leaves):
    trees, stored = [Frontier()], {}
    for data in leaves:
        tree, completed = trees[-1].append(data)
        trees.append(tree)
        stored |= completed
    return trees, stored.__getitem__


LEAVES = [b"leaf %d" % index for index in range(34)]
TREES, STORED = grow(LEAVES)


def spoiled(proof):
    yield [*proof, WRONG]
    for at in range(len(proof)):
        yield proof[:at] + proof[at + 1 :]
        yield [*proof[:at], WRONG, *proof[at + 1 :]]


def test_roots_match_the_certificate_transparency_vectors():
    leaves = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", bytes(range(96, 112)).hex()]
    trees, _ = grow(map(bytes.fromhex, leaves))
    assert {size: trees[size].root.hex() for size in (0, 1, 3, 7, 8)} == {
        0: "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
        1: "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
        3: "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
        7: "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
        8: "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
    }


def test_proofs_have_the_shape_of_the_seven_leaf_example_in_the_rfc():
    a, b, c, d, e, f, j = (STORED((0, index)) for index in range(7))
    g, h, i = (STORED((1, index)) for index in range(3))
    k, ell = STORED((2, 0)), digest(b"\1" + i + j)
    assert g == digest(b"\1" + a + b) and i == digest(b"\1" + e + f)
    paths = [inclusion_proof(STORED, index, 7) for index in (0, 3, 4, 6)]
    assert paths == [[b, h, ell], [c, g, ell], [f, j, k], [i, k]]
    proofs = [consistency_proof(STORED, old, 7) for old in (0, 3, 4, 6, 7)]
    assert proofs == [[], [c, d, g, ell], [ell], [i, j, k], []]


def test_a_frontier_is_loaded_from_the_stored_subtrees():
    assert [Frontier.load(STORED, tree.size) for tree in TREES] == TREES


def test_inclusion_holds_for_the_right_leaf_place_and_proof_only():
    for tree in TREES:
        for index in range(tree.size):
            proof = inclusion_proof(STORED, index, tree.size)
            places = range(-1, tree.size + 1)
            assert [at for at in places if is_included(LEAVES[index], at, tree.size, tree.root, proof)] == [
                index
            ]
            assert not is_included(b"other", index, tree.size, tree.root, proof)
            assert not any(
                is_included(LEAVES[index], index, tree.size, tree.root, bad) for bad in spoiled(proof)
            )


def test_the_example_of_the_signed_note_specification_opens():
    encoded = "AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k"
    public = base64.b64decode(encoded)[1:]
    signature = "Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXppzi2ONncAlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM="
    signed = f"This is an example message.\n\n— example.com/foo {signature}\n"
    assert open_note(signed, "example.com/foo", public)[0] == "This is an example message.\n"


def test_a_checkpoint_opens_with_cosignatures_and_as_people_save_it():
    signed = sign_checkpoint(LEDGER, 7, TREES[7].root)
    cosigned = signed + "— witness.example AAAAAAAAAAA=\n" * 16
    for text in (signed, cosigned, "\ufeff" + signed.replace("\n", "\r\n"), signed.strip()):
        checkpoint, _ = open_checkpoint(text, LEDGER.certificate)
        assert (checkpoint.size, checkpoint.root) == (7, TREES[7].root)


def test_a_changed_or_foreign_checkpoint_is_refused():
    signed = sign_checkpoint(LEDGER, 7, TREES[7].root)
    for text in (signed.replace("\n7\n", "\n8\n"), signed.replace("—", "-"), signed.split("\n\n")[0], ""):
        with pytest.raises(Malformed):
            open_checkpoint(text, LEDGER.certificate)
    with pytest.raises(Untrusted):
        open_checkpoint(signed, KEYS.identity("newer", Purpose.LEDGER).certificate)
    with pytest.raises(Malformed, match="not certified for the ledger"):
        open_checkpoint(signed, KEYS.identity("ledger").certificate)
