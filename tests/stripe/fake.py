"""A stateful Stripe, written from its manual: sessions, refunds, disputes, events and faults."""

import asyncio
import itertools
import time

from aiohttp import web

TEST_KEY, LIVE_KEY = "sk_test_fakeSecret", "sk_live_fakeSecret"


def error(status, message="It failed.", **headers):
    body = {"error": {"type": "invalid_request_error", "message": message}}
    return web.json_response(body, status=status, headers={"Request-Id": "req_7", **headers})


class Pause:
    """Holds an answer back, after its content has been fixed."""

    def __init__(self):
        self.reached, self.released = asyncio.Event(), asyncio.Event()

    async def __call__(self, request, serve):
        answer = await serve(request)
        self.reached.set()
        await self.released.wait()
        return answer


async def lose_the_answer(request, serve):
    answer = await serve(request)
    request.transport.abort()
    return answer


def answer_with(status, message="It failed.", **headers):
    async def fault(request, serve):
        return error(status, message, **headers)

    return fault


class FakeStripe:
    url = None

    def __init__(self):
        self.keys = {TEST_KEY, LIVE_KEY}
        self.sessions, self.intents, self.forms = {}, {}, {}
        self.refunds, self.disputes, self.events = [], [], []
        #: Each request, as "METHOD /path" and its headers.
        self.requests = []
        self._faults, self._answered, self._serial = [], {}, itertools.count(1)
        self.application = web.Application(middlewares=[self._front])
        self.application.add_routes(
            [
                web.post("/v1/checkout/sessions", self._create_session),
                web.get("/v1/checkout/sessions", self._lister(self.sessions.values)),
                web.get("/v1/checkout/sessions/{id}", self._reader(self.sessions)),
                web.get("/v1/payment_intents/{id}", self._reader(self.intents)),
                web.post("/v1/refunds", self._create_refund),
                web.get("/v1/refunds", self._lister(lambda: self.refunds)),
                web.get("/v1/disputes", self._lister(lambda: self.disputes)),
                web.get("/v1/events", self._lister(lambda: self.events)),
            ]
        )

    def fail(self, call, fault, times=1):
        """The next requests that start with `call` get `fault`."""
        self._faults += [(call, fault)] * times
        return fault

    def mend(self):
        self._faults.clear()

    def count(self, call):
        return sum(line.startswith(call) for line, _ in self.requests)

    def new_session(self, cents, reference=None, livemode=False):
        session = self._object(
            "cs",
            "checkout.session",
            status="open",
            payment_status="unpaid",
            livemode=livemode,
            client_reference_id=reference,
            currency="usd",
            amount_subtotal=cents,
            payment_intent=None,
        )
        session["url"] = f"{self.url}/pay/{session['id']}"
        self.sessions[session["id"]] = session
        return session

    def pay(self, session, slowly=False, **changes):
        """The buyer finishes the form. Like what follows, it returns the event."""
        intent = self._object(
            "pi", "payment_intent", status="processing" if slowly else "succeeded"
        )
        self.intents[intent["id"]] = intent
        session.update(status="complete", payment_intent=intent["id"], url=None)
        session.update({"payment_status": "unpaid" if slowly else "paid", **changes})
        return self.emit("checkout.session.completed", session)

    def end_slow_payment(self, session, succeeds):
        intent = self.intents[session["payment_intent"]]
        intent["status"] = "succeeded" if succeeds else "requires_payment_method"
        session["payment_status"] = "paid" if succeeds else "unpaid"
        ending = "succeeded" if succeeds else "failed"
        return self.emit(f"checkout.session.async_payment_{ending}", session)

    def expire(self, session):
        session.update(status="expired", url=None)
        return self.emit("checkout.session.expired", session)

    def refund(self, session, cents, status="succeeded"):
        self.refunds.append(self._reversal("re", "refund", session, cents, status))
        return self.emit("refund.created", self.refunds[-1])

    def dispute(self, session, cents, status="needs_response", **more):
        self.disputes.append(self._reversal("dp", "dispute", session, cents, status) | more)
        return self.emit("charge.dispute.created", self.disputes[-1])

    def decide(self, reversal, status):
        reversal["status"] = status
        kind = "refund.updated" if reversal["object"] == "refund" else "charge.dispute.closed"
        return self.emit(kind, reversal)

    def warn_of_fraud(self, session):
        kind = "radar.early_fraud_warning"
        warning = self._object("issfr", kind, payment_intent=session["payment_intent"])
        return self.emit(f"{kind}.created", warning)

    def emit(self, kind, subject):
        self.events.append(self._object("evt", "event", type=kind, data={"object": dict(subject)}))
        return self.events[-1]

    def _object(self, prefix, kind, **fields):
        name = f"{prefix}_{next(self._serial)}"
        return {"id": name, "object": kind, "created": int(time.time()), **fields}

    def _reversal(self, prefix, kind, session, cents, status):
        fields = {"amount": cents, "currency": "usd", "status": status}
        return self._object(prefix, kind, payment_intent=session["payment_intent"], **fields)

    @web.middleware
    async def _front(self, request, handler):
        async def serve(request):
            if (key := request.headers["Authorization"].removeprefix("Bearer ")) not in self.keys:
                return error(401, f"Invalid API Key provided: {key}")
            if request.method == "GET":
                return await handler(request)
            once, form = request.headers["Idempotency-Key"], dict(await request.post())
            if once not in self._answered:
                if (answer := await handler(request)).status == 400:
                    return answer
                self._answered[once] = form, answer.body
            if self._answered[once][0] != form:
                return error(400, "That idempotency key was used with other parameters.")
            return web.json_response(body=self._answered[once][1])

        line = f"{request.method} {request.path}"
        self.requests.append((line, request.headers))
        for each in self._faults:
            if line.startswith(each[0]):
                self._faults.remove(each)
                return await each[1](request, serve)
        return await serve(request)

    async def _create_session(self, request):
        form = dict(await request.post())
        if not 1800 <= int(form["expires_at"]) - time.time() <= 86400:
            return error(400, "expires_at must be from 30 minutes to 24 hours ahead.")
        cents = int(form["line_items[0][price_data][unit_amount]"])
        is_live = "_live_" in request.headers["Authorization"]
        session = self.new_session(cents, form["client_reference_id"], is_live)
        self.forms[session["id"]] = form
        return web.json_response(session)

    async def _create_refund(self, request):
        form = await request.post()
        intent = form["payment_intent"]
        (session,) = (each for each in self.sessions.values() if each["payment_intent"] == intent)
        earlier = sum(each["amount"] for each in self.refunds if each["payment_intent"] == intent)
        left = session["amount_subtotal"] - earlier
        if not 0 < (cents := int(form.get("amount", left))) <= left:
            return error(400, "The refund is greater than what is left of the charge.")
        return web.json_response(self.refund(session, cents)["data"]["object"])

    def _reader(self, objects):
        async def read(request):
            found = objects.get(request.match_info["id"])
            return web.json_response(found) if found else error(404, "No such object.")

        return read

    def _lister(self, objects):
        async def page(request):
            query = request.query
            types = [value for name, value in query.items() if name.startswith("types[")]
            found = [
                each
                for each in reversed(list(objects()))
                if each["created"] >= int(query.get("created[gte]", 0))
                and query.get("payment_intent") in (None, each.get("payment_intent", ""))
                and (not types or each["type"] in types)
            ]
            if "starting_after" in query:
                found = found[[each["id"] for each in found].index(query["starting_after"]) + 1 :]
            limit = int(query.get("limit", 10))
            body = {"object": "list", "data": found[:limit], "has_more": len(found) > limit}
            return web.json_response(body | {"url": request.path})

        return page
