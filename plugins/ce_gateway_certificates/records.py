"""What the store holds, and the rules for when to order. Times are Unix seconds."""

import hashlib
from collections.abc import Iterable
from typing import Self

import msgspec
from msgspec.structs import replace

from ce_gateway import ConfigError
from ce_gateway.store import Transaction

FORMAT = b"1"
SPACE = "certificate"
ACCOUNTS = "certificate_account"
CHALLENGES = "certificate_challenge"

MINUTE, HOUR, DAY = 60, 3600, 86400
#: After each failure in a row. Let's Encrypt allows five failed proofs in an hour.
WAITS = (MINUTE, 10 * MINUTE, 100 * MINUTE, DAY)
SHORT_LIFETIME = 10 * DAY
SHORT_LIFETIME_WAIT = 3 * HOUR
#: A record that is of no more use, as after a change of names, is forgotten after this long.
KEPT_FOR = 30 * DAY
CUT_OFF = "the gateway stopped during the last order"


class Issued(msgspec.Struct, frozen=True):
    """A certificate. `pem` has its private key, and then its chain."""

    pem: str
    starts: float
    expires: float

    def __repr__(self) -> str:
        return f"Issued(expires={self.expires})"

    @property
    def lifetime(self) -> float:
        return self.expires - self.starts

    @property
    def overdue_at(self) -> float:
        return self.expires - self.lifetime / 6


class Record(msgspec.Struct, frozen=True):
    """The certificate for one set of names from one authority, and how its renewal stands."""

    issued: Issued | None = None
    renew_at: float = 0
    #: When to ask the authority whether `renew_at` should move.
    ask_at: float = 0
    #: Orders begun since the last certificate came.
    attempts: int = 0
    error: str = ""
    #: The ends of our own wait, and of one that the authority has asked for.
    wait_until: float = 0
    refused_until: float = 0

    @classmethod
    def of(cls, issued: Issued, now: float) -> Self:
        left = issued.lifetime / (2 if issued.lifetime < SHORT_LIFETIME else 3)
        # Neither bad advice nor a wrong clock may have us order again and again.
        pause = now + min(HOUR, issued.lifetime / 4)
        return cls(issued, issued.expires - left, ask_at=now + HOUR, wait_until=pause)

    @property
    def order_at(self) -> float:
        return max(self.renew_at, self.wait_until, self.refused_until)

    def begun(self, now: float) -> Self:
        """An order counts as failed from its start, so a gateway that keeps dying waits too."""
        error = self.error or (CUT_OFF if self.attempts else "")
        return replace(self, attempts=self.attempts + 1, error=error)._waiting(now)

    def failed(self, now: float, error: str, retry_after: float) -> Self:
        return replace(self, error=error, refused_until=now + retry_after)._waiting(now)

    def advised(self, renew_at: float | None, ask_at: float) -> Self:
        if renew_at is None or self.issued is None:
            return replace(self, ask_at=ask_at)
        return replace(self, renew_at=min(renew_at, self.issued.overdue_at), ask_at=ask_at)

    def hurried(self) -> Self:
        return replace(self, wait_until=0, ask_at=0)

    def _waiting(self, now: float) -> Self:
        wait = WAITS[min(self.attempts, len(WAITS)) - 1]
        if self.issued and self.issued.lifetime < SHORT_LIFETIME:
            wait = min(wait, SHORT_LIFETIME_WAIT)
        return replace(self, wait_until=now + wait)


def name_of(directory_url: str, names: Iterable[str] = ()) -> str:
    """Replicas with different settings, as during a change, must not undo each other's work."""
    return hashlib.sha256(" ".join([directory_url, *sorted(names)]).encode()).hexdigest()[:32]


def decode(stored: bytes | None) -> Record:
    return msgspec.json.decode(stored, type=Record) if stored else Record()


def load(tx: Transaction, name: str) -> Record:
    return decode(tx.get(f"{SPACE}/{name}"))


def save(tx: Transaction, name: str, record: Record, now: float) -> None:
    needed_until = max(now, record.order_at, record.issued.expires if record.issued else 0)
    tx.put(f"{SPACE}/{name}", msgspec.json.encode(record), int(needed_until + KEPT_FOR))


def require_format(tx: Transaction) -> None:
    if (found := tx.get(f"{SPACE}/format")) is None:
        tx.put(f"{SPACE}/format", FORMAT)
    elif found != FORMAT:
        raise ConfigError(
            f"certificates: the store has them in format {found.decode(errors='replace')}, "
            f"and this version reads {FORMAT.decode()}; upgrade ce-gateway"
        )


def account_key(tx: Transaction, directory_url: str, fresh: bytes) -> bytes:
    """The key of our account with this authority, which is `fresh` the first time."""
    key = f"{ACCOUNTS}/{name_of(directory_url)}"
    if (known := tx.get(key)) is None:
        tx.put(key, fresh)
    return known or fresh
