from hypothesis import given
from hypothesis import strategies as st
from nacl.bindings import crypto_sign, crypto_sign_seed_keypair

from cellmesh.journal import sodium


@given(st.binary(min_size=32, max_size=32), st.binary(max_size=2000))
def test_a_signature_is_the_one_that_pynacl_gives(seed, message):
    _, secret = crypto_sign_seed_keypair(seed)
    assert sodium.sign(message, secret) == crypto_sign(message, secret)[:64]
