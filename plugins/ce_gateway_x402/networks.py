"""The networks that are known by name, and the token that is paid on one."""

import re
from typing import NamedTuple

from ce_gateway.settings import suggestion

DEV = "dev"
_NAMED = {"base": 8453, "base-sepolia": 84532, "arbitrum": 42161, "arbitrum-sepolia": 421614}
#: By chain: its address, and the name in its EIP-712 domain.
_USDC = {
    8453: ("833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin"),
    84532: ("036CbD53842c5426634e7929541eC2318f3dCF7e", "USDC"),
    42161: ("af88d065e77c8cC2239327C5EDb3A432268e5831", "USD Coin"),
    421614: ("75faf114eafb1BDbe2F0316DF893fd58CE46AA4d", "USD Coin"),
}
#: Sepolia and its rollups, Hoodi, Fuji, Amoy, and the ids that local nodes take.
_TEST_CHAINS = {84532, 421614, 11155111, 11155420, 560048, 43113, 80002, 1337, 31337}
#: A client of version 1 throws at any name that it does not know.
_V1_NAMES = {8453: "base", 84532: "base-sepolia"}


class Token(NamedTuple):
    """One of it is worth a dollar. `name` and `version` are those of its EIP-712 domain."""

    chain_id: int
    address: bytes
    name: str
    version: str = "2"
    decimals: int = 6

    @property
    def network(self) -> str:
        return f"eip155:{self.chain_id}"

    @property
    def v1_network(self) -> str | None:
        return _V1_NAMES.get(self.chain_id)

    @property
    def is_test(self) -> bool:
        return self.chain_id in _TEST_CHAINS

    @property
    def per_usd(self) -> int:
        return int(10**self.decimals)


def chain_id(network: str) -> int:
    """Raises ValueError. "dev" passes for Base Sepolia, which stock clients know."""
    if known := _NAMED.get("base-sepolia" if network == DEV else network):
        return known
    if found := re.fullmatch(r"eip155:([1-9][0-9]{0,17})", network):
        return int(found[1])
    names = [DEV, *_NAMED]
    raise ValueError(f"must be {', '.join(names)} or eip155:CHAIN_ID{suggestion(network, names)}")


def usdc(chain: int) -> Token | None:
    known = _USDC.get(chain)
    return None if known is None else Token(chain, bytes.fromhex(known[0]), known[1])
