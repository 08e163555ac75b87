"""A seller's own `/balance` and `/top-up`, which need credentials that no app may get."""

import re
from collections.abc import Mapping
from contextlib import closing
from math import ceil

from multidict import CIMultiDict

from ce_gateway import Refusal, Request, Response
from ce_gateway.money import exact
from ce_gateway_payer.answers import API_BASE, TOKEN, Answer, apis_of, call
from ce_gateway_payer.runners import RemoteRunner, TopUpTarget
from ce_gateway_payer.spending.buying import Buyer, Order
from ce_gateway_payer.wallet import Currency

#: A seller gives its facilitator 90 seconds to settle.
TOP_UP_SECONDS = 110
_CUSTOMER_KEY = re.compile(r"sk-ce-[^\s,]*")


def is_for_seller(request: Request) -> bool:
    route = request.method, request.path.partition("?")[0]
    if route in (("GET", f"{API_BASE}/balance"), ("POST", f"{API_BASE}/top-up")):
        return True
    # Where `--url` is the API's own base, dropping the key would give its money to a stranger.
    return route == ("POST", "/top-up") and "usd" in request.query and bool(_own_key(request))


class SellerRoutes:
    """The proxy's answers to `/balance` and `/top-up`, which it gets from the seller."""

    def __init__(self, buyer: Buyer, currency: Currency) -> None:
        self._buyer, self._currency = buyer, currency

    async def answer(
        self, request: Request, runner: RemoteRunner, headers: Mapping[str, str]
    ) -> Response:
        """`headers` are those of the request that any seller may have."""
        api = await self._find_api(runner, headers)
        key = _own_key(request)
        sent = CIMultiDict(headers)
        sent.update(key)
        if request.method == "POST":
            answer = await self._top_up(request, runner, api, sent)
        elif key:
            answer = await call(self._buyer.http, "GET", f"{api}/balance", headers=sent)
        else:
            answer = await self._wallets_balance(runner, api, sent)
        relayed = CIMultiDict(answer.headers)
        # A token would let the client spend outside the budget, and `call` has decoded the body.
        for name in (TOKEN, "Content-Encoding"):
            relayed.popall(name, None)
        return Response(answer.status, relayed, answer.body)

    async def _find_api(self, runner: RemoteRunner, headers: Mapping[str, str]) -> str:
        """Asked with no key, so that only a gateway's own route ever gets one."""
        for base in apis_of(runner.url, runner.origin):
            answer = await call(self._buyer.http, "GET", f"{base}/balance", headers=headers)
            if answer.refusal == "unknown_payer":
                return base
        text = f"{runner.origin} is not a gateway that keeps balances"
        raise Refusal(404, text, reason="no_balance")

    async def _wallets_balance(
        self, runner: RemoteRunner, api: str, headers: Mapping[str, str]
    ) -> Answer:
        """That of the key which the wallet has bought, or else its change."""
        buyer = self._buyer
        url = f"{api}/balance"
        if key := await buyer.wallet.key_at(api):
            answer = await call(buyer.http, "GET", url, headers={**headers, **key})
            if answer.refusal != "wrong_key":
                return answer
        if token := (await buyer.account(runner)).token:
            return await call(buyer.http, "GET", url, headers={**headers, TOKEN: token})
        raise Refusal(404, "the proxy has not paid this seller yet", reason="no_balance")

    async def _top_up(
        self, request: Request, runner: RemoteRunner, api: str, headers: Mapping[str, str]
    ) -> Answer:
        try:
            usd = exact(request.query.get("usd"))
        except ValueError as error:
            raise Refusal(400, f"usd {error}", reason="bad_amount") from None
        currency = self._currency
        url = f"{api}/top-up?{request.path.partition('?')[2]}"
        worth = ceil(usd * 10**currency.decimals) if currency.name == "USD" else None

        async def post(more: Mapping[str, str], pays: bool) -> Answer:
            sent = {**headers, **more}
            return await call(self._buyer.http, "POST", url, headers=sent, seconds=TOP_UP_SECONDS)

        with closing(Order(self._buyer, TopUpTarget(runner, worth), post)) as order:
            return await order.place()


def _own_key(request: Request) -> dict[str, str]:
    """Also one that is mistyped, which the seller must refuse."""
    values = (
        *request.headers.getall("Authorization", ()),
        *request.headers.getall("X-Api-Key", ()),
    )
    keys = _CUSTOMER_KEY.findall(" ".join(values))
    return {"X-Api-Key": ", ".join(keys)} if keys else {}
