"""A session: its stored record, and what one process keeps beside it."""

import asyncio
from time import perf_counter
from typing import Protocol

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.money import Units, load_units
from ce_gateway.payments import Terms, holds
from ce_gateway.payments.tariffs import tariff_of
from ce_gateway.runners.runner import Runner
from ce_gateway.store import Transaction


class UnknownSession(Exception):
    pass


class SessionEnded(Refusal):
    def __init__(self, reason: str) -> None:
        text = f"the session has ended: {reason}"
        fields = {"error": text, "reason": reason}
        super().__init__(404, text, reason="session_ended", fields=fields)


class Stream(Protocol):
    def interrupt(self, cause: Exception) -> None: ...


class Account(msgspec.Struct):
    terms: Terms
    payer: str
    proof: str
    #: All that its hold has been given.
    credited: str = "0"
    #: The key of its hold. A session that was stored in format 1 has none at first.
    hold: str = ""
    #: Whether it is funded from its payer's balance, with no top-ups.
    draws: bool = False


class ChannelRecord(msgspec.Struct):
    """`home` is the process that holds its segments, and `head` where that one began."""

    channel_name: str
    mime_type: str
    home: str
    head: int = 0


class SessionRecord(msgspec.Struct, omit_defaults=True):
    """Times are service time. Once `reason` is set, it only remembers that the session ended."""

    id: str
    runner_id: str
    app: str
    mode: str
    token: str
    slots: tuple[str, ...]
    owner: str
    started_at: int = 0
    active_at: int = 0
    account: Account | None = None
    #: The generated proxy that is the session's `app_url`.
    app_proxy: str = ""
    #: The runner's own proxies: id to target URL, empty for the runner's URL.
    proxies: dict[str, str] = {}
    channels: dict[str, ChannelRecord] = {}
    #: Its fixed fee is not charged yet, so it serves nothing. The payer knows its id already.
    pending: bool = False
    reason: str = ""
    charged: int = 0
    #: Where it is served, if it stays there when its app is given another URL.
    runner_url: str = ""

    @property
    def credited(self) -> Units:
        return load_units(self.account.credited) if self.account else 0

    @property
    def runs_out_at(self) -> int | None:
        """None unless it is charged by the second."""
        if self.account is None:
            return None
        return tariff_of(self.account.terms).runs_out_at(self.started_at, self.credited)


encode_record = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(SessionRecord).decode


class Session:
    """Plugins see it as a `SessionView`."""

    __slots__ = (
        "active_at",
        "began",
        "client_ip",
        "drawn_at",
        "due",
        "funded",
        "headers",
        "headers_at",
        "id",
        "payer",
        "record",
        "runner",
        "served_at",
        "stored",
        "streams",
    )

    def __init__(self, record: SessionRecord, runner: Runner, stored: bool) -> None:
        self.id = record.id
        self.record = record
        self.payer = record.account.payer if record.account else None
        self.runner = runner
        self.stored = stored
        self.streams: set[Stream] = set()
        self.began = perf_counter()
        #: Who opened it, if that was through this process.
        self.client_ip = ""
        #: When it was last used, last answered by its app, and last funded from a balance.
        self.active_at = self.served_at = self.drawn_at = 0
        #: When the sweep must next look at it.
        self.due = 0
        #: The lines that tell the app about the session, built at the first request.
        self.headers = ""
        self.headers_at: int | None = None
        self.funded: asyncio.Event | None = None

    @property
    def mode(self) -> str:
        return self.record.mode

    @property
    def terms(self) -> Terms | None:
        return self.record.account.terms if self.record.account else None

    @property
    def rail(self) -> str | None:
        return self.record.account.terms.rail if self.record.account else None

    def cut(self, cause: Exception) -> None:
        for stream in list(self.streams):
            stream.interrupt(cause)


def stored_record(tx: Transaction, session: Session) -> SessionRecord | None:
    """An unserved manifest may open a second session of the same id, so check the token."""
    value = tx.get(f"session/{session.id}")
    record = decode_record(value) if value else None
    return record if record and record.token == session.record.token else None


def hold_key(tx: Transaction, record: SessionRecord) -> str:
    """Empty if it has no hold. The caller stores `record`, which this may change."""
    account = record.account
    if account is None:
        return ""
    if not account.hold and (record.pending or record.runs_out_at is not None):
        account.hold = f"{holds.OF_SESSIONS}/{record.id}"
        holds.adopt(tx, account.hold, account.terms, account.payer, record.app, record.credited)
    elif not account.hold:
        record.charged = account.terms.price
    return account.hold
