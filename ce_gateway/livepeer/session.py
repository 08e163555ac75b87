"""A session: its stored record, and what one process keeps beside it."""

from time import perf_counter
from typing import Protocol

import msgspec

from ce_gateway.apps.endpoint import Endpoint
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slot
from ce_gateway.apps.spec import PERSISTENT
from ce_gateway.errors import Refusal
from ce_gateway.money import Terms
from ce_gateway.payments.stored_sale import StoredSale
from ce_gateway.store import Transaction

SESSIONS = "session"


class UnknownSession(Refusal):
    def __init__(self, text: str) -> None:
        super().__init__(404, text, reason="unknown_session")


class SessionEnded(Refusal):
    def __init__(self, reason: str) -> None:
        text = f"the session has ended: {reason}"
        fields = {"error": text, "reason": reason}
        super().__init__(404, text, reason="session_ended", fields=fields)
        self.ending = reason


class Stream(Protocol):
    def interrupt(self, cause: Exception) -> None: ...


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
    sale: StoredSale | None = None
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
    #: It comes from a backup, and ends as soon as a gateway sees it.
    is_restored: bool = False

    @property
    def hourly(self) -> StoredSale | None:
        """Its sale, if it is reserved by the hour. A single-shot session's is up to its call."""
        is_hourly = self.sale is not None and self.sale.is_timed and self.mode == PERSISTENT
        return self.sale if is_hourly else None


decode_record = msgspec.json.Decoder(SessionRecord).decode


class Session(msgspec.Struct, eq=False):
    """A slot and a sale, under an id that Livepeer's routes know. It is a `SessionView`."""

    record: SessionRecord
    runner: Runner
    endpoint: Endpoint
    slot: Slot
    #: Whether it can outlive one request of one process. Any other lives in memory alone.
    stored: bool
    #: Who opened it, if that was through this process.
    client_ip: str = ""
    began: float = msgspec.field(default_factory=perf_counter)
    streams: set[Stream] = set()
    #: When it was last used, last served by its app, and last funded from a balance.
    active_at: int = 0
    served_at: int = 0
    drawn_at: int = 0
    #: When its calls began to get no answer, if the last one got none.
    failed_at: int | None = None
    #: When the sweep must next look at it.
    due: int = 0
    #: The lines that tell the app about the session, built at the first request.
    headers: str = ""
    #: These are copied from its record, since each request reads them.
    id: str = ""
    mode: str = ""
    is_hourly: bool = False
    terms: Terms | None = None
    rail: str | None = None
    payer: str | None = None

    __repr__ = object.__repr__  # Its id and its token are credentials.

    def __post_init__(self) -> None:
        record = self.record
        self.id, self.mode, self.is_hourly = record.id, record.mode, record.hourly is not None
        if (sale := record.sale) is not None:
            self.terms, self.rail, self.payer = sale.terms, sale.terms.rail, sale.payer

    def cut(self, cause: Exception) -> None:
        for stream in list(self.streams):
            stream.interrupt(cause)

    def stored_record(self, tx: Transaction) -> SessionRecord | None:
        """An unserved manifest may open a second session of the same id, so check the token."""
        value = tx.get(f"{SESSIONS}/{self.id}")
        record = decode_record(value) if value else None
        return record if record and record.token == self.record.token else None

    def unserved(self, now: int) -> list[tuple[int, int]]:
        """The latest spans in which its app could not serve it."""
        spans = [self.endpoint.outage(now)]
        if self.failed_at is not None and self.endpoint.failure:
            # No probe has answered these failures yet. One may have answered its earlier ones.
            spans.append((max(self.failed_at, self.endpoint.failed_at), now))
        if self.runner.departure == "runner_expired" or not self.runner.healthy:
            spans.append((max(self.runner.seen_at, self.served_at), now))
        return sorted(spans)
