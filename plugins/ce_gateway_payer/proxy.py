"""The local listener: each request goes to a runner, and is paid for if the runner asks."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import closing
from time import monotonic

from aiohttp import web

from ce_gateway import Refusal, Response, hookimpl
from ce_gateway.forwarding import Exchange, Target, UpstreamFailed, split_target
from ce_gateway.gateway import Gateway
from ce_gateway_credits.wire import HEADERS
from ce_gateway_payer.access import require_local
from ce_gateway_payer.budget import Budget, Unsuitable
from ce_gateway_payer.control import MAX_ANSWER, Answer
from ce_gateway_payer.runners import Runner, Runners
from ce_gateway_payer.sessions import Session, Sessions
from ce_gateway_payer.settings import PaySettings
from ce_gateway_payer.upload import BEFORE_CHALLENGE, OTHERWISE, Upload
from ce_gateway_payer.wallet import RETRY_SECONDS, Wallet, is_challenge, keep_funded

log = logging.getLogger(__name__)

CHALLENGE_SECONDS = 15
_PROOF_HEADERS = (*HEADERS, "Livepeer-Payment", "Livepeer-Segment", "Livepeer-Payer-Address")
_ABOUT_THE_CALL = ("content-", "accept", "sec-", "if-", "host", "range")


class PayingProxy:
    """A plugin object: give it to the gateway that is to run it."""

    def __init__(self, settings: PaySettings) -> None:
        self._settings = settings
        self.budget = Budget(settings)
        self._reported = self.budget.spent

    @hookimpl
    def startup(self, gateway: Gateway) -> None:
        settings, budget = self._settings, self.budget
        self._runners = Runners(gateway, settings)
        self._http = gateway.client(self._runners.purpose)
        self._wallet: Wallet
        if settings.signer:
            from ce_gateway_payer.tickets import Tickets

            self._wallet = Tickets(gateway, settings, budget, self._http)
        else:
            from ce_gateway_payer.receipts import Receipts

            self._wallet = Receipts(gateway, settings, budget)
        self._sessions = Sessions(gateway, self._http, self._wallet, settings.idle_timeout)
        # OpenAI's clients show an error's text only if it has this shape.
        self._router = gateway.router("pay", body=lambda text: {"error": {"message": text}})
        self._operation = self._router.operation("pay")
        self._front = gateway.front(self._router, ignored=_PROOF_HEADERS)
        gateway.listen("pay", settings, self._handle, self._router)
        gateway.every(5, self._log_total, delay=True)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            require_local(request.headers)
            path, query = split_target(request.raw_path)
        except Refusal as refusal:
            self._operation.record(request.method, refusal.status, 0)
            return self._router.refuse(refusal)
        exchange = self._front.open(request, "edge", "", path + query)
        return await self._front.serve(exchange, self._operation, self._forward)

    async def _forward(self, exchange: Exchange) -> None:
        with closing(Upload(exchange.request)) as upload:
            session = self._sessions.current
            if session and await self._try_session(exchange, upload, session):
                return
            *others, last = await self._runners.candidates()
            fault = None
            for runner in (*others, last):
                try:
                    if runner.persistent:
                        return await self._start_session(exchange, upload, runner)
                    return await self._call(exchange, upload, runner, runner is not last)
                except Unsuitable as unsuitable:
                    self._runners.shun(runner)
                    fault = fault or unsuitable
            assert fault is not None
            raise fault

    async def _call(self, exchange: Exchange, upload: Upload, runner: Runner, spare: bool) -> None:
        """`spare` says whether there is another runner to try."""
        introduced = await self._wallet.introduce(runner)
        exchange.start_over()
        try:
            async with asyncio.timeout(
                CHALLENGE_SECONDS if spare and runner.priced and upload.brief else None
            ):
                response = await _ask_unpaid(exchange, upload, runner.target, _lines(introduced))
        except (UpstreamFailed, TimeoutError) as error:
            # A free app may have acted on it.
            if exchange.delivered and not runner.priced:
                raise
            text = f"the runner at {runner.origin} failed: {str(error) or 'it did not answer'}"
            raise Unsuitable(502, text, reason="runner_down") from None
        status = response.status_code
        if status == 402 or (spare and status in (404, 502, 503)):
            answer = await _peek(exchange, response)
            if status == 402 and is_challenge(answer.fields):
                upload.hold()
                return await self._call_paid(exchange, upload, runner, answer, introduced)
            if status == 503 or answer.runner_down:
                raise Unsuitable(status, answer.error, reason="runner_down")
        await _relay(exchange, response, runner.url, runner.target)

    async def _call_paid(
        self,
        exchange: Exchange,
        upload: Upload,
        runner: Runner,
        challenge: Answer,
        introduced: Mapping[str, str],
    ) -> None:
        """Whatever the answer, a second 402 too, it is the client's: a call is paid for once."""
        purchase, proof = await self._wallet.pay(runner, challenge.fields, introduced)
        answered, funding = False, None
        if purchase.live:
            funding = asyncio.create_task(keep_funded(self._http, purchase, lambda: answered))
        try:
            while True:
                response = await exchange.ask(runner.target, _lines(proof), upload.body(OTHERWISE))
                if response.status_code != 403 or not upload.repeatable:
                    break
                if not purchase.too_early(await _peek(exchange, response)):
                    break
                upload.hold()
                await asyncio.sleep(RETRY_SECONDS)
            answered = True
            await _relay(exchange, response, runner.url, runner.target)
        finally:
            if funding:
                funding.cancel()

    async def _start_session(self, exchange: Exchange, upload: Upload, runner: Runner) -> None:
        # The operator's policy sees the reservation first, so it needs the client's credentials.
        headers = {
            name: value
            for name, value in exchange.flow.request.headers.items()
            if not name.lower().startswith(_ABOUT_THE_CALL)
        }
        session = await self._sessions.reserve(runner, headers)
        await self._try_session(exchange, upload, session, new=True)

    async def _try_session(
        self, exchange: Exchange, upload: Upload, session: Session, new: bool = False
    ) -> bool:
        """False if the session is of no more use, and the request did not reach its app."""
        session.requests += 1
        try:
            try:
                response = await exchange.ask(session.target, "", upload.body(OTHERWISE))
            except UpstreamFailed:
                # With nowhere else to go, keep the session: it outlives a restart.
                if new or exchange.delivered or not await self._leave(session):
                    raise
                return False
            if response.status_code in (404, 502):
                answer = await _peek(exchange, response)
                if answer.session_over:
                    await self._sessions.stop(session)
                    if not new:
                        upload.hold()
                        return False
                elif not new and answer.runner_down and await self._leave(session):
                    return False
            await _relay(exchange, response, session.app_url, session.target)
            return True
        finally:
            session.requests -= 1
            session.used_at = monotonic()

    async def _leave(self, session: Session) -> bool:
        """Give up a session whose runner is down, if there is another runner."""
        self._runners.shun(session.runner)
        if all(other.url == session.runner.url for other in await self._runners.candidates()):
            return False
        await self._sessions.stop(session)
        return True

    async def _log_total(self) -> None:
        if self._reported != self.budget.spent:
            self._reported = self.budget.spent
            log.info("%s", self.budget)


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


async def _ask_unpaid(exchange: Exchange, upload: Upload, target: Target, extra: str) -> Response:
    request = exchange.flow.request
    response = await exchange.ask(target, extra, upload.body(BEFORE_CHALLENGE))
    if response.status_code == 402 and request.method == "HEAD":
        # The challenge is in the body.
        request.method = "GET"
        try:
            response = await exchange.ask(target, extra, upload.body(BEFORE_CHALLENGE))
        finally:
            request.method = "HEAD"
    return response


async def _peek(exchange: Exchange, response: Response) -> Answer:
    """Read what may be the orchestrator's own refusal. It can still be relayed afterwards."""
    headers, length = response.headers, response.headers.get("Content-Length", "")
    small = int(length) <= MAX_ANSWER if length.isdecimal() else response.status_code == 402
    described = exchange.request.method == "HEAD" and response.status_code != 402
    if small and not described and "json" in headers.get("Content-Type", ""):
        response.content = await exchange.read(MAX_ANSWER)
    return Answer(response.status_code, response.content or b"")


async def _relay(exchange: Exchange, response: Response, url: str, target: Target) -> None:
    location = response.headers.get("Location", "")
    for prefix in (url, target.path):
        if prefix and location.startswith(f"{prefix}/"):
            response.headers["Location"] = "/" + location[len(prefix) :].lstrip("/\\")
            break
    if response.content is None:
        await exchange.relay(response)
    else:
        exchange.answer(response)
