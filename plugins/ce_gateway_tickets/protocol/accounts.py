"""eth-account, which is slow to import, and must be imported from here alone.

One of its dependencies raises the recursion limit to 100,000. Under that limit a deeply nested
JSON body overflows the C stack and ends the process, so the limit is put back.
"""

import sys

__all__ = ["Account"]

_limit = sys.getrecursionlimit()
try:
    from eth_account import Account
finally:
    sys.setrecursionlimit(_limit)
