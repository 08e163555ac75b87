"""ECDSA on secp256k1. A signature is r, s, and a v of 27 or 28. A public key is compressed.

Every use of a private key on the curve is here, in libsecp256k1, which takes the same time for
every key. wallycore carries it, because coincurve has no wheel for Python 3.14. eth-account is no
substitute: without coincurve it signs in Python, whose timing depends on the key.
"""

import os
import warnings

# SWIG warns about its own types at import and at exit, and crashes if warnings are errors.
warnings.filterwarnings("ignore", "builtin type [Ss]wig", DeprecationWarning)
import wallycore  # noqa: E402

#: The contracts refuse the upper half, where each signature has a twin with another draw.
MAX_S = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0
_RECOVERABLE = wallycore.EC_FLAG_ECDSA | wallycore.EC_FLAG_RECOVERABLE
#: wallycore puts v first, and adds this to say that the key is compressed.
_COMPRESSED = 4

# Blinding is libsecp256k1's second defence against side channels. It changes no signature.
wallycore.secp_randomize(os.urandom(32))


def public_key(secret: bytes) -> bytes:
    try:
        return bytes(wallycore.ec_public_key_from_private_key(secret))
    except ValueError:
        raise ValueError("a private key is 32 bytes, from 1 to below the curve's order") from None


def coordinates(key: bytes) -> bytes:
    """A public key's x and y."""
    return bytes(wallycore.ec_public_key_decompress(key)[1:])


def sign(secret: bytes, digest: bytes) -> bytes:
    """Deterministic (RFC 6979), with a low s."""
    signed = wallycore.ec_sig_from_bytes(secret, digest, _RECOVERABLE)
    return b"%b%c" % (signed[1:], signed[0] - _COMPRESSED)


def recover(digest: bytes, signature: bytes) -> bytes | None:
    """The public key that signed, or None if a contract would refuse the signature's form."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    if int.from_bytes(signature[32:64]) > MAX_S:
        return None
    reordered = b"%c%b" % (signature[64] + _COMPRESSED, signature[:64])
    try:
        return bytes(wallycore.ec_sig_to_public_key(digest, reordered))
    except ValueError:
        return None
