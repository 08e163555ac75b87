"""eth-account, as a second implementation to test against. Import it from here alone.

One of its dependencies raises the recursion limit to 100,000. Under that limit a deeply nested
JSON body overflows the C stack and ends the process, so the limit is put back.
"""

import sys

__all__ = ["Account", "encode_defunct", "keyfile"]

_limit = sys.getrecursionlimit()
try:
    from eth_account import Account
    from eth_account.messages import encode_defunct
    from eth_keyfile import keyfile
finally:
    sys.setrecursionlimit(_limit)
