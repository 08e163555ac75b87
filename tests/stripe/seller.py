"""A sidecar that takes cards, as its buyers, its operator and Stripe use it."""

import json
import secrets
from fractions import Fraction

import stripe

from tests.support.books import charges

HOOK_SECRET = "whsec_test"


def new_key():
    return f"sk-ce-{secrets.token_hex(24)}"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def sign(body, secret=HOOK_SECRET, time=None):
    return stripe.WebhookSignature.generate_signature_header(body, secret, time)


class Seller:
    def __init__(self, http, urls, data_dir, fake=None, gateway=None):
        self.http, self.urls, self.fake, self.gateway = http, urls, fake, gateway
        self.url, self.data_dir = urls["orchestrator"], data_dir

    async def checkout(self, key, usd="10", new=True, **headers):
        url = f"{self.url}/_ce/checkout{'?new=true' * new}"
        answer = await self.http.post(url, json={"usd": usd}, headers=bearer(key) | headers)
        await answer.read()
        return answer

    async def page_of(self, key, usd="10", **headers):
        answer = await self.checkout(key, usd, **headers)
        assert answer.status == 200, await answer.text()
        return (await answer.json())["url"]

    async def session(self, key, usd="10", **headers):
        """Starts a checkout, and returns its session at the fake."""
        return self.fake.sessions[(await self.page_of(key, usd, **headers)).rpartition("/")[2]]

    async def bought(self, key, usd="10"):
        session = await self.session(key, usd)
        assert await self.notify(self.fake.pay(session)) == 200
        return session

    async def come_back(self, session):
        """To this replica, whichever made the session."""
        path = self.fake.forms[session["id"]]["success_url"].partition("/_ce")[2]
        answer = await self.http.get(f"{self.url}/_ce{path}", allow_redirects=False)
        await answer.read()
        return answer

    async def notify(self, event):
        return await self.webhook(body := json.dumps(event), sign(body))

    async def webhook(self, body, signature):
        headers = {"Stripe-Signature": signature} if signature else {}
        url = f"{self.url}/_ce/stripe/webhook"
        async with self.http.post(url, data=body, headers=headers) as answer:
            return answer.status

    async def call(self, key):
        async with self.http.get(f"{self.url}/work", headers=bearer(key)) as answer:
            return answer.status

    async def balance(self, key):
        """None for a key that does not work."""
        answer = await self.http.get(f"{self.url}/_ce/balance", headers=bearer(key))
        body = await answer.json()
        return None if answer.status == 401 else Fraction(body["balance_usd"])

    async def admin(self, method, path, body=None):
        headers = bearer((self.data_dir / "admin.token").read_text().strip())
        url = f"{self.urls['admin']}/api{path}"
        answer = await self.http.request(method, url, json=body, headers=headers)
        return answer.status, await answer.json()

    async def payments(self, query=""):
        return (await self.admin("GET", f"/stripe/payments{query}"))[1]["payments"]

    async def refund(self, name, **body):
        return await self.admin("POST", f"/stripe/payments/{name}/refund", body)

    async def balances(self):
        """Of every customer, as the operator sees them."""
        customers = (await self.admin("GET", "/customers"))[1]["customers"]
        return [Fraction(each["balance_usd"]) for each in customers]

    async def status(self):
        return (await (await self.http.get(f"{self.urls['admin']}/status")).json())["stripe"]

    async def metrics(self):
        url = f"{self.urls['admin']}/metrics"
        return (await (await self.http.get(url, auto_decompress=True)).text()).splitlines()

    async def entries(self, kind):
        """The USD of each, oldest first."""
        found = await charges(self.gateway.store, kind)
        return [Fraction(int(each["amount"]), 10**18) for each in found]

    async def traces(self):
        """What the store holds about checkouts and buyers."""
        spaces = (
            *("stripe_checkout", "stripe_checkouts", "stripe_order_of", "stripe_buyer"),
            *("sorted_stripe_payment", "sorted_stripe_review", "sorted_customer", "customer_key"),
        )
        return [space for space in spaces if await self.gateway.store.scan(space)]
