"""The local listener: each request goes to a runner, and is paid for if the runner asks."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import closing
from time import monotonic

from aiohttp import web
from multidict import MultiMapping
from pydantic import BaseModel

from ce_gateway import ConfigError, Refusal, Response, hookimpl
from ce_gateway.forwarding import Exchange, UpstreamFailed, split_target
from ce_gateway.gateway import Gateway
from ce_gateway_payer import grpc
from ce_gateway_payer.answers import MANIFEST, MAX_ANSWER, TOKEN, Answer, base_of
from ce_gateway_payer.credentials import Credentials
from ce_gateway_payer.local_only import require_local
from ce_gateway_payer.plain_http import PlainHttp
from ce_gateway_payer.runners import RemoteRunner, Runners, purpose_of
from ce_gateway_payer.seller_routes import SellerRoutes, is_for_seller
from ce_gateway_payer.sessions import Session, Sessions
from ce_gateway_payer.settings import PaySettings
from ce_gateway_payer.spending.budget import Budget, Unsuitable
from ce_gateway_payer.spending.buying import FOR_KNOWN_PAYERS, Buyer, Order
from ce_gateway_payer.spending.ceilings import Ceilings
from ce_gateway_payer.spending.saved_state import SavedState
from ce_gateway_payer.upload import KEPT_PAID, KEPT_UNPAID, Upload
from ce_gateway_payer.wallet import WalletContext, WalletKind

log = logging.getLogger(__name__)

CHALLENGE_SECONDS = 15
_ABOUT_THE_CALL = ("content-", "accept", "sec-", "if-", "host", "range")
_WORTH_READING = (402, 403, 404, 429, 502, 503)
#: A gateway's reasons for refusing an id that another runner may have given.
_UNKNOWN_IDS = ("unknown_job", "unknown_session", "unknown_id")


class _NotHere(Refusal):
    """The request names a job, a session or a stored response that this runner does not have."""


class PayingProxy:
    """The proxy, as a plugin object. Give it to the gateway that is to run it."""

    def __init__(
        self,
        settings: PaySettings,
        kind: WalletKind,
        wallet_settings: BaseModel,
        proof_headers: Sequence[str],
    ) -> None:
        self._ignored = (TOKEN, MANIFEST, *proof_headers)
        self.settings = settings
        self.kind = kind
        self._wallet_settings = wallet_settings
        self.budget = Budget(kind.currency, kind.currency.units(settings.budget))
        self._reported = self.budget.spent
        self._credentials = Credentials(settings.pass_header)
        self._plain_http = PlainHttp(settings.allow_http)

    @hookimpl
    async def startup(self, gateway: Gateway) -> None:
        settings, budget, require_safe = self.settings, self.budget, self._plain_http.require_safe
        await require_safe(settings.url or settings.discovery or "")
        saved = SavedState(gateway, budget, settings.target)
        remembered = await saved.open()
        http = gateway.client(purpose_of(settings))
        context = WalletContext(gateway, budget, http, require_safe, saved.save_total)
        wallet = await self.kind.open(self._wallet_settings, context)
        most = settings.max_price
        ceilings = Ceilings(wallet, http, self.kind.currency.units(most) if most else None)
        self._buyer = Buyer(self.kind.name, wallet, budget, ceilings, saved, http, remembered)
        self._runners = Runners(gateway, settings, wallet)
        self._sessions = Sessions(gateway, self._buyer, settings.idle_timeout)
        self._seller_routes = SellerRoutes(self._buyer, self.kind.currency)
        # OpenAI's clients show an error's text only if it has this shape.
        self._router = gateway.router("pay", body=lambda text: {"error": {"message": text}})
        self._operation = self._router.operation("pay")
        self._front = gateway.front(self._router, ignored=self._ignored)
        gateway.listen("pay", settings, self._handle, self._router)
        gateway.every(5, self._log_total, delay=True)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            require_local(request.headers)
            path, query = split_target(request.raw_path)
        except Refusal as refusal:
            return self._router.reject(refusal, request)
        exchange = self._front.open(request, "edge", "", path + query)
        return await self._front.serve(exchange, self._operation, self._forward)

    async def _forward(self, exchange: Exchange) -> None:
        if is_for_seller(exchange.request):
            return await self._ask_seller(exchange)
        sent = exchange.request.headers
        exchange.request.path = self._credentials.without_keys(exchange.request.path)
        with closing(Upload(exchange.client.request())) as upload:
            if session := self._sessions.current:
                self._address(exchange, sent, session.runner)
                if await self._try_session(exchange, upload, session):
                    return
            await self._try_runners(exchange, sent, upload)

    async def _try_runners(
        self, exchange: Exchange, sent: MultiMapping[str], upload: Upload
    ) -> None:
        runners = await self._runners.candidates(may_poll=exchange.request.method == "GET")
        fault: Refusal | None = None
        missing: _NotHere | None = None
        for runner in runners:
            # An id may be a secret, so it is not shown to sellers that cannot have given it.
            if missing and not await self._may_have_ids(runner, runners[0]):
                continue
            self._address(exchange, sent, runner)
            try:
                await self._require_safe(runner)
                if runner.persistent:
                    return await self._start_session(exchange, upload, runner)
                return await self._call(exchange, upload, runner, runners)
            except Unsuitable as unsuitable:
                self._runners.shun(runner)
                fault = fault or unsuitable
            except _NotHere as refusal:
                missing = refusal
        fault = fault or missing  # The runner that failed may be the one that has the id.
        assert fault is not None
        raise fault

    async def _may_have_ids(self, runner: RemoteRunner, first: RemoteRunner) -> bool:
        if base_of(runner.url) == base_of(first.url):
            return True
        return await self._buyer.is_known_at(runner)

    async def _ask_seller(self, exchange: Exchange) -> None:
        runner, *others = await self._runners.candidates()
        if any(base_of(other.url) != base_of(runner.url) for other in others):
            text = (
                "discovery lists several sellers, each with its own balances; name one with --url"
            )
            raise Refusal(409, text, reason="several_sellers")
        await self._require_safe(runner)
        request = exchange.request
        headers = _about_the_client(self._credentials.for_seller(request.headers, runner.origin))
        exchange.answer(await self._seller_routes.answer(request, runner, headers))

    async def _require_safe(self, runner: RemoteRunner) -> None:
        try:
            await self._plain_http.require_safe(runner.url)
        except ConfigError as error:
            raise Unsuitable(502, str(error), reason="plain_http") from None

    async def _call(
        self,
        exchange: Exchange,
        upload: Upload,
        runner: RemoteRunner,
        runners: Sequence[RemoteRunner],
    ) -> None:
        """`runners` are all that may be tried, in order."""
        has_spare = runner is not runners[-1]
        call = _RunnerCall(exchange, upload, runner, has_spare)
        with closing(Order(self._buyer, runner, call.ask)) as order:
            answer = await order.place()
            if answer.refusal in _UNKNOWN_IDS and len(runners) > 1 and not order.sent_proof:
                raise _NotHere(404, answer.error, reason=answer.refusal)
            if order.names_a_job and not answer.refusal:
                self._runners.polled = runner.url
            if has_spare and not order.sent_proof and _is_down(answer, runner, order.is_priced):
                raise Unsuitable(answer.status, answer.error, reason="runner_down")
            if answer.has_no_room:
                self._runners.shun(runner)  # The client's next try then goes to another seller.
            try:
                await self._relay(exchange, call.response, runner)
            except BaseException:
                order.broke_off()
                raise
            if grpc.has_failed(exchange.trailers):
                order.broke_off()

    async def _start_session(
        self, exchange: Exchange, upload: Upload, runner: RemoteRunner
    ) -> None:
        # The operator's policy sees the reservation first, so it gets the client's headers.
        session = await self._sessions.reserve(runner, _about_the_client(exchange.request.headers))
        await self._try_session(exchange, upload, session, new=True)

    async def _try_session(
        self, exchange: Exchange, upload: Upload, session: Session, new: bool = False
    ) -> bool:
        """False if the session is of no more use, and the request did not reach its app."""
        session.requests += 1
        try:
            try:
                response = await exchange.ask(session.target, "", upload.body(KEPT_PAID))
            except UpstreamFailed:
                # With nowhere else to go, keep the session: it outlives a restart.
                if new or exchange.delivered or not await self._leave(session):
                    raise
                return False
            if response.status_code in (404, 502) or grpc.has_failed(response.headers):
                answer = await _peek(exchange, response)
                if await self._sessions.is_over(session, answer):
                    await self._sessions.stop(session)
                    if not new:
                        upload.hold()
                        return False
                elif not new and answer.runner_down and await self._leave(session):
                    return False
            await self._relay(exchange, response, session.runner)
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

    def _address(self, exchange: Exchange, sent: MultiMapping[str], runner: RemoteRunner) -> None:
        exchange.request.headers = self._credentials.for_seller(sent, runner.origin)

    async def _relay(self, exchange: Exchange, response: Response, runner: RemoteRunner) -> None:
        # A balance token would let the client spend outside the budget.
        response.headers.popall(TOKEN, None)
        self._credentials.note_cookies(response.headers, runner.origin)
        if response.content is None:
            await exchange.relay(response)
        else:
            exchange.answer(response)

    async def _log_total(self) -> None:
        if self._reported != self.budget.spent:
            self._reported = self.budget.spent
            log.info("%s", self.budget)


class _RunnerCall:
    """A client's request to one runner. An order sends it unpaid, and then with each payment."""

    #: The last try's.
    response: Response

    def __init__(
        self, exchange: Exchange, upload: Upload, runner: RemoteRunner, has_spare: bool
    ) -> None:
        self._exchange = exchange
        self._upload = upload
        self._runner = runner
        may_move_on = has_spare and runner.priced and upload.has_arrived
        self._timeout = CHALLENGE_SECONDS if may_move_on else None

    async def ask(self, headers: Mapping[str, str], pays: bool) -> Answer:
        self._exchange.start_over()
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        if pays:
            self.response = await self._send(lines, KEPT_PAID)
            return await _peek(self._exchange, self.response)
        try:
            async with asyncio.timeout(self._timeout):
                self.response = await self._send_unpaid(lines)
        except (UpstreamFailed, TimeoutError) as error:
            if self._exchange.delivered and not self._runner.priced:
                raise  # A free app may have acted on the request.
            cause = str(error) or "it did not answer"
            text = f"the runner at {self._runner.origin} failed: {cause}"
            raise Unsuitable(502, text, reason="runner_down") from None
        answer = await _peek(self._exchange, self.response)
        may_repeat = answer.status == 402 or answer.refusal in FOR_KNOWN_PAYERS + _UNKNOWN_IDS
        if may_repeat and self._upload.repeatable:
            self._upload.hold()
        return answer

    async def _send_unpaid(self, lines: str) -> Response:
        request = self._exchange.request
        response = await self._send(lines, KEPT_UNPAID)
        if response.status_code != 402 or request.method != "HEAD":
            return response
        # The challenge is in the body, which an answer to HEAD lacks.
        request.method = "GET"
        try:
            return await self._send(lines, KEPT_UNPAID)
        finally:
            request.method = "HEAD"

    def _send(self, lines: str, keep: int) -> Awaitable[Response]:
        return self._exchange.ask(self._runner.target, lines, self._upload.body(keep))


def _is_down(answer: Answer, runner: RemoteRunner, was_paid: bool) -> bool:
    """Whether another runner may have the request, since this one's app has not acted on it."""
    if answer.refusal or was_paid:
        return answer.runner_down or answer.has_no_room
    # An older seller gives no reason, but a priced app there gets no request without a proof.
    return answer.status == 503 or (answer.status in (404, 502) and runner.priced)


def _about_the_client(headers: MultiMapping[str]) -> dict[str, str]:
    return {n: value for n, value in headers.items() if not n.lower().startswith(_ABOUT_THE_CALL)}


async def _peek(exchange: Exchange, response: Response) -> Answer:
    """Read what may be the orchestrator's own refusal. It can still be relayed afterwards."""
    if grpc.has_failed(response.headers):
        return grpc.as_http(response.headers)
    headers = response.headers
    length = response.headers.get("Content-Length", "")
    small = int(length) <= MAX_ANSWER if length.isdecimal() else response.status_code == 402
    described = exchange.client.method == "HEAD" and response.status_code != 402
    if (
        response.status_code in _WORTH_READING
        and small
        and not described
        and "json" in headers.get("Content-Type", "")
    ):
        response.content = await exchange.read(MAX_ANSWER)
    return Answer(response.status_code, headers, response.content or b"")
