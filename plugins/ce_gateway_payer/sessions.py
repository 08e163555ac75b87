"""The one session that every request to a persistent runner shares."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

import aiohttp

from ce_gateway import Refusal
from ce_gateway.forwarding import Target
from ce_gateway.gateway import Gateway
from ce_gateway.routing import shielded
from ce_gateway_payer.budget import Unsuitable
from ce_gateway_payer.control import Answer, NoAnswer, call
from ce_gateway_payer.runners import Runner
from ce_gateway_payer.wallet import RETRY_SECONDS, Purchase, Wallet, is_challenge, keep_funded

log = logging.getLogger(__name__)

RESERVE_SECONDS = 15


@dataclass
class Session:
    runner: Runner
    app_url: str
    control_url: str
    target: Target
    funding: asyncio.Task[bool] | None
    requests: int = 0
    used_at: float = field(default_factory=monotonic)


class Sessions:
    def __init__(
        self, gateway: Gateway, http: aiohttp.ClientSession, wallet: Wallet, idle_timeout: float
    ) -> None:
        self._http = http
        self._wallet = wallet
        self._idle_timeout = idle_timeout
        self._session: Session | None = None
        self._changing = asyncio.Lock()
        if idle_timeout:
            gateway.every(min(idle_timeout / 2, 1), self._stop_if_idle)
        gateway.on_close(self._close)

    @property
    def current(self) -> Session | None:
        session = self._session
        over = session and session.funding and session.funding.done() and session.funding.result()
        return None if over else session

    async def reserve(self, runner: Runner, headers: Mapping[str, str]) -> Session:
        """It goes on if the client leaves, or a paid session would be left running unseen."""

        async def once() -> Session:
            try:
                self._session = self.current or await self._reserve(runner, headers)
                return self._session
            finally:
                self._changing.release()

        # The wait is not shielded: nothing is bought for a client that left before its turn.
        await self._changing.acquire()
        return await shielded(once())

    async def stop(self, session: Session) -> None:
        if self._session is session:
            self._session = None
            if session.funding:
                session.funding.cancel()
            await shielded(self._send_stop(session.control_url))

    async def _reserve(self, runner: Runner, headers: Mapping[str, str]) -> Session:
        async def post(more: Mapping[str, str]) -> Answer:
            sent = {**headers, **more}
            return await call(self._http, "POST", runner.url, headers=sent, seconds=RESERVE_SECONDS)

        introduced = await self._wallet.introduce(runner)
        purchase: Purchase | None = None
        try:
            answer = await post(introduced)
        except NoAnswer as error:
            raise Unsuitable(502, error.message, reason="runner_down") from None
        if answer.status == 402 and is_challenge(answer.fields):
            purchase, proof = await self._wallet.pay(runner, answer.fields, introduced)
            while (answer := await post(proof)).status == 403 and purchase.too_early(answer):
                await asyncio.sleep(RETRY_SECONDS)
        try:
            control_url, app_url = _read_reservation(runner, answer)
        except Refusal as refusal:
            kind = Refusal if purchase else Unsuitable
            raise kind(refusal.status, refusal.message, reason=refusal.reason) from None
        funding = None
        if purchase and purchase.live:
            funding = asyncio.create_task(keep_funded(self._http, purchase, lambda: True))
        log.info("reserved a session at %s", runner.url)
        target = Target(app_url, runner.target.purpose, patient=True)
        return Session(runner, app_url, control_url, target, funding)

    async def _send_stop(self, control_url: str) -> None:
        with suppress(NoAnswer):
            await call(self._http, "POST", f"{control_url}/stop")

    async def _stop_if_idle(self) -> None:
        session = self._session
        unused = session and not session.requests and monotonic() - session.used_at
        if session and session.funding and (unused or 0) > self._idle_timeout:
            log.info("stopping the idle session")
            await self.stop(session)

    async def _close(self) -> None:
        async with self._changing:
            if self._session:
                await self.stop(self._session)


def _read_reservation(runner: Runner, answer: Answer) -> tuple[str, str]:
    if answer.status != 200:
        status = answer.status if 400 <= answer.status <= 599 else 502
        raise Refusal(status, f"the runner gave no session: {answer.error}", reason="no_session")
    control_url = runner.own(answer.fields.get("control_url"), "control_url")
    try:
        app_url = runner.own(answer.fields.get("app_url"), "app_url")
    except Unsuitable:
        # A generated URL may be on a host of its own. This one reaches the same app.
        app_url = f"{control_url}/app"
    return control_url, app_url
