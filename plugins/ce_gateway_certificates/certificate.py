"""The certificate's life: one replica orders it, and each gives it to its own listeners."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.settings import write_secret
from ce_gateway.store import StoreUnavailable, Transaction
from ce_gateway_certificates import records
from ce_gateway_certificates.authority import Authority, AuthorityFailed, new_key
from ce_gateway_certificates.records import HOUR, Issued, Record
from ce_gateway_certificates.settings import FILE, CertificateSettings

log = logging.getLogger(__name__)

#: Between looks at the record, which is in memory.
LOOK_SECONDS = 0.5
#: How often, a second apart, the outcome of an order is offered to a store that is away.
STORE_TRIES = 3600
CHALLENGE_SECONDS = 600


class Certificate:
    """The certificate for the configured names. The store has it, and a file mirrors that."""

    def __init__(self, gateway: Gateway, settings: CertificateSettings) -> None:
        self._gateway = gateway
        self._store = gateway.store
        self._settings = settings
        self._subject = ", ".join(settings.names)
        self._name = records.name_of(settings.directory_url, settings.names)
        self._file = gateway.data_dir / FILE
        self._record = Record()
        self._served: Issued | None = None
        self._file_fault = ""
        gauge = gateway.metrics.gauge
        self._expiry = gauge("certificate_expiry_timestamp_seconds", "When it expires.")
        self._lifetime = gauge("certificate_lifetime_seconds", "How long it was issued for.")
        self._failing = gauge("certificate_failing", "1 while it needs a person.").labels()

    async def start(self) -> None:
        gateway = self._gateway
        await self._store.transact(records.require_format)
        await self._store.watch(records.SPACE, self._changed)
        await self._serve_newest()
        gateway.register(self)
        gateway.readiness("certificate", self._readiness_fault)
        gateway.metrics.on_scrape(self._refresh_metrics)
        gateway.every(LOOK_SECONDS, self._renew_if_due)
        gateway.every(LOOK_SECONDS, self._serve_newest)
        gateway.on_reload(self._hurry)

    @hookimpl
    def needs_attention(self) -> list[dict[str, str]]:
        record, served = self._record, self._served
        if self._file_fault:
            what = f"The certificate cannot be served: {self._file_fault}"
            advice = "Make room in data_dir, or let the gateway write there."
        elif record.error:
            what = f"No certificate could be had: {record.error}"
            if served:
                what = f"It expires at {_text(served.expires)}, and will not renew: {record.error}"
            advice = (
                "See that each name leads here, and that port 80 reaches certificates.listen. "
                f"The next try is at {_text(record.order_at)}, or when you reload the gateway."
            )
        elif served and time.time() > served.overdue_at + min(HOUR, served.lifetime / 12):
            what = f"It expires at {_text(served.expires)}, and has not been renewed"
            advice = "See that the store works, and read each replica's log."
        else:
            return []
        return [{"kind": "certificate", "subject": self._subject, "what": what, "advice": advice}]

    @hookimpl
    def status_fields(self) -> dict[str, object]:
        record = self._record
        fields = {
            "names": self._settings.names,
            "expires": _text(self._served.expires) if self._served else None,
            "next_order": _text(max(record.order_at, time.time())),
            "attempts": record.attempts,
        }
        return {"certificate": fields}

    def _readiness_fault(self) -> str | None:
        if self._served is None:
            return "there is no certificate yet"
        return "the certificate has expired" if self._served.expires < time.time() else None

    def _refresh_metrics(self) -> None:
        self._failing.value = len(self.needs_attention())
        if self._served:
            self._expiry.labels().value = self._served.expires
            self._lifetime.labels().value = self._served.lifetime

    def _changed(self, name: str, stored: bytes | None) -> None:
        if name == self._name:
            self._record = records.decode(stored)

    async def _serve_newest(self) -> None:
        if (issued := self._record.issued) is None or issued == self._served:
            return
        try:
            await asyncio.to_thread(write_secret, self._file, issued.pem.encode())
        except ConfigError as error:
            if not self._file_fault:
                log.error("the certificate cannot be served: %s", error)
            self._file_fault = str(error)
            return
        await self._gateway.refresh_certificates()
        self._served, self._file_fault = issued, ""

    async def _hurry(self) -> None:
        """An operator who has mended the cause need not sit out a wait of a day."""
        try:
            await self._update(Record.hurried)
        except StoreUnavailable:
            log.warning("the next order of a certificate stays as planned: the store is away")

    async def _renew_if_due(self) -> None:
        record = self._record
        now = time.time()
        if record.order_at <= now:
            if await self._leads() and await self._store.transact(partial(self._claim, now)):
                await self._order()
        elif record.issued and record.ask_at <= now < record.renew_at and await self._leads():
            await self._ask_for_advice(record.issued)

    async def _leads(self) -> bool:
        return await self._gateway.leads(f"certificate.{self._name}")

    def _claim(self, now: float, tx: Transaction) -> bool:
        """The record in memory may be behind another replica's order."""
        if (record := records.load(tx, self._name)).order_at > now:
            return False
        records.save(tx, self._name, record.begun(now), now)
        return True

    async def _order(self) -> None:
        log.info("ordering a certificate for %s", self._subject)
        try:
            authority = await self._authority()
            answers = await authority.place_order()
            await self._store.transact(partial(_publish, answers, time.time()))
            issued = await authority.collect()
        except AuthorityFailed as failure:
            await self._note_failure(str(failure), failure.retry_after)
        except StoreUnavailable:
            await self._note_failure("the store was away", 0)
        else:
            renewed = Record.of(issued, time.time())
            await self._update(lambda _: renewed, STORE_TRIES)
            log.info("%s has a certificate until %s", self._subject, _text(issued.expires))

    async def _note_failure(self, cause: str, retry_after: float) -> None:
        log.warning("no new certificate for %s: %s", self._subject, cause)
        now = time.time()
        await self._update(lambda record: record.failed(now, cause, retry_after), STORE_TRIES)

    async def _ask_for_advice(self, issued: Issued) -> None:
        """An authority that must revoke certificates says so this way, ahead of time."""
        try:
            renew_at, ask_at = await (await self._authority()).advice(issued)
        except AuthorityFailed as failure:
            log.info("no advice on when to renew the certificate: %s", failure)
            renew_at, ask_at = None, time.time() + 6 * HOUR
        await self._update(
            lambda old: old.advised(renew_at, ask_at) if old.issued == issued else old
        )

    async def _authority(self) -> Authority:
        url = self._settings.directory_url
        fresh = new_key()
        key = await self._store.transact(lambda tx: records.account_key(tx, url, fresh))
        return Authority(self._settings, key)

    async def _update(self, change: Callable[[Record], Record], tries: int = 1) -> None:
        name = self._name
        now = time.time()

        def update(tx: Transaction) -> None:
            records.save(tx, name, change(records.load(tx, name)), now)

        for _ in range(tries - 1):
            try:
                return await self._store.transact(update)
            except StoreUnavailable:
                await asyncio.sleep(1)
        await self._store.transact(update)


def _publish(answers: dict[str, str], now: float, tx: Transaction) -> None:
    for token, answer in answers.items():
        tx.put(f"{records.CHALLENGES}/{token}", answer.encode(), int(now + CHALLENGE_SECONDS))


def _text(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"
