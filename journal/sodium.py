"""Ed25519 signing by PyNaCl's libsodium, without giving up the interpreter lock.

PyNaCl releases the lock for the 30 µs that a signature takes. With skills and the store on other threads,
getting it back costs more than the signature. Where PyNaCl's build exports libsodium's
functions, as its Linux wheels do, the same function is called through ctypes, which can keep the lock.
"""

import ctypes

from nacl import _sodium
from nacl.bindings import crypto_sign, crypto_sign_SECRETKEYBYTES

from cellmesh.journal.encoding import SIGNATURE_SIZE

_Signature = ctypes.c_char * SIGNATURE_SIZE
_detached = getattr(ctypes.PyDLL(_sodium.__file__), "crypto_sign_detached", None)
if _detached is not None:
    _detached.argtypes = [
        ctypes.c_char_p,
        ctypes.c_void_p,
        ctypes.c_char_p,
        ctypes.c_ulonglong,
        ctypes.c_char_p,
    ]


def sign(message: bytes, secret: bytes) -> bytes:
    if _detached is None or len(secret) != crypto_sign_SECRETKEYBYTES:
        return crypto_sign(message, secret)[:SIGNATURE_SIZE]
    signature = _Signature()
    _detached(signature, None, message, len(message), secret)
    return signature.raw
