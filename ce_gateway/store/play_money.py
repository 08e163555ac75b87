"""Keeps play money and real money apart, since every rail's payments can buy the same credit."""

from collections.abc import Iterable, Mapping

from ce_gateway.errors import ConfigError
from ce_gateway.store import Transaction

KIND = "money/kind"
#: Format 2 had only x402's record, such as "1 play money of 6 decimals".
_OF_FORMAT_2 = "x402/format"


def kind_of(declared: Iterable[Mapping[str, bool]]) -> str | None:
    """Either "play" or "real", from what `takes_play_money` returns. None if no rail says."""
    sections = {is_play: name for each in declared for name, is_play in each.items()}
    if len(sections) > 1:
        raise ConfigError(
            f"{sections[True]}: this is play money and [{sections[False]}] is real, and both would "
            "credit the same balances; make both real, or both play"
        )
    return None if not sections else "play" if True in sections else "real"


def keep_to(kind: str, tx: Transaction) -> None:
    """Balances outlast the settings, so a store keeps the kind of money that it first took."""
    older = (tx.get(_OF_FORMAT_2) or b"").split()[1:2]
    for stored in filter(None, (tx.get(KIND), *older)):
        if stored.decode() != kind:
            raise ConfigError(
                f"this store's balances are in {stored.decode()} money, and the settings are for "
                f"{kind} money; use another data_dir, or another Valkey"
            )
    tx.put(KIND, kind.encode())
