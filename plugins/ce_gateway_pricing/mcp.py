"""Sells an MCP server by the tool call that works. All else in the protocol is free."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from ce_gateway import Flow, Price, Refusal, Response, hookimpl
from ce_gateway.gateway import Config, configured_apps
from ce_gateway.payments import Cost
from ce_gateway.store import StoreUnavailable
from ce_gateway_pricing.failures import Failures
from ce_gateway_pricing.jobs.ids import Ids, pin
from ce_gateway_pricing.policies import Identify, NotForSale, priced_path
from ce_gateway_pricing.reading.answers import json_texts
from ce_gateway_pricing.reading.fields import (
    MAX_SCALAR,
    MAX_SMALL_BODY,
    UNREADABLE,
    Fields,
    bad_field,
    decoded,
    require_few_values,
    said_by,
)
from ce_gateway_pricing.reading.strict import JSON, GuardedKeys, media_type, wrong_type
from ce_gateway_pricing.rules import Paths, Rules, Runner, ambiguous
from ce_gateway_pricing.settings import McpSettings
from ce_gateway_pricing.spellings import is_preflight, meanings_of

SESSION = "Mcp-Session-Id"
SESSION_SECONDS = 86400
TOOL_CALL, ANY_TOOL = "tools/call", "*"
#: What failures are counted under.
NAME = "mcp.tools"
_MESSAGE, _PARAMS = GuardedKeys(("method", "params", "id")), GuardedKeys(("name",))
_FREE = Price.of("0", "fixed")


class _Result(msgspec.Struct, rename="camel"):
    is_error: Any = False
    result_type: Any = "complete"


class _Reply(msgspec.Struct):
    result: _Result | None = None
    error: Raw = Raw(b"null")


_decode_reply = msgspec.json.Decoder(_Reply).decode


class _Asking(NamedTuple):
    """A request in a session. Its `name` stands for its JSON-RPC id."""

    scope: str
    session: str
    name: str


class ToolCall:
    """A tool call's meter. It is free only if a reply says so, as a result can be fetched later."""

    is_exact = True

    def __init__(self, flow: Flow, tool: str, price: Fraction, failures: Failures) -> None:
        self.ceiling = price
        self._flow, self._tool = flow, tool
        self._failures: Failures | None = failures
        self._has_worked: bool | None = None
        self.app_failed = False

    def read(self, response: Response) -> Callable[[bytes], bytes] | None:
        return json_texts(response, self._flow.keep, self._take)

    def client_left(self) -> None:
        self._failures = None

    def awaits_counts(self) -> bool:
        return self._has_worked is None

    def cost(self) -> Cost:
        if self._has_worked is False:
            return Cost(0, {})
        failures = self._failures
        self._failures = None
        if self._has_worked is None and failures is not None:
            failures.note(NAME, self._flow, "the answer had no reply to read, so it was charged")
        return Cost(self.ceiling, {self._tool: 1}, self._has_worked is None)

    def _take(self, text: bytes) -> None:
        try:
            reply = _decode_reply(text)
        except UNREADABLE:
            return
        if self._has_worked or (reply.result is None and bytes(reply.error) == b"null"):
            return
        self.app_failed = reply.result is None or reply.result.is_error is True
        # A call that asks for input is sent again with it, and is charged then.
        is_whole = reply.result is not None and reply.result.result_type != "input_required"
        self._has_worked = is_whole and not self.app_failed


class Mcp:
    """The hooks that price an MCP server's messages, and keep each session to its payer."""

    def __init__(
        self, settings: McpSettings, rules: Rules, ids: Ids, identify: Identify, failures: Failures
    ) -> None:
        self._settings, self._rules = settings, rules
        self._ids, self._identify, self._failures = ids, identify, failures
        self._path = Paths([settings.path])
        self._highest = Price(max(settings.tools.values()), "fixed")
        self._by_folded: dict[str, Fraction] = {}
        for name, price in settings.tools.items():
            self._by_folded[_folded(name)] = max(price, self._by_folded.get(_folded(name), price))
        #: Apps with no price of their own. An older transport on another path would be free there.
        self._unpriced: set[str] = set()

    def configure(self, config: Config) -> None:
        apps = configured_apps(config).items()
        self._unpriced = {name for name, app in apps if "price" not in app.model_fields_set}

    # Last, since another plugin may rewrite the path, and `[customers]` must have seen the key.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> Awaitable[None] | None:
        request, runner = flow.request, flow.runner
        if flow.kind != "call" or runner is None or not self._covers(runner.app):
            return None
        if not self._path.may_cover(meanings := meanings_of(request)):
            if runner.app in self._unpriced:
                flow.notes[NotForSale] = f"only {self._settings.path} is for sale here"
            return None
        if flow.session is not None:
            if flow.session.terms is None and self._highest.usd:
                raise priced_path()
            return None
        if is_preflight(request):
            return None
        if not self._path.surely_cover(meanings) or meanings.methods != {request.method}:
            raise ambiguous("a tool call")
        flow.error_body = _json_rpc_error
        flow.notes[Mcp] = True
        _require_streamable_http(flow)
        request.stream, request.unpaid_limit = False, None
        return self._find_session(flow, runner.app)

    # First, so that no rule can take the place of a tool's price.
    @hookimpl(tryfirst=True)
    def quote_price(self, flow: Flow, runner: Runner) -> Price | Awaitable[Price | None] | None:
        if Mcp in flow.notes:
            return self._price(flow)
        if flow.kind == "discovery" and runner.mode != "persistent" and self._covers(runner.app):
            others = self._rules.highest(runner) or runner.price
            return others if others.usd > self._highest.usd else self._highest
        return None

    @hookimpl(tryfirst=True)
    def meter_usage(self, flow: Flow) -> ToolCall | None:
        meter: ToolCall | None = flow.notes.pop(ToolCall, None)
        return meter

    @hookimpl
    def runner_chosen(self, flow: Flow) -> Awaitable[None] | None:
        asking = flow.notes.pop(_Asking, None)
        return None if asking is None else self._await_reply(flow, asking)

    @hookimpl
    def response(self, flow: Flow) -> Awaitable[None] | None:
        return self._replied(flow) if _Reply in flow.notes else None

    @hookimpl
    def error(self, flow: Flow) -> Awaitable[None] | None:
        """A request that the app has may still get its reply, so its id stays in use."""
        is_over = _Reply in flow.notes and not getattr(flow, "delivered", True)
        return self._replied(flow) if is_over else None

    @hookimpl
    def charges_abandoned(self, flow: Flow) -> bool | None:
        """In a session the tool goes on, and another request can be given its result."""
        return SESSION in flow.notes or None

    @hookimpl
    def responseheaders(self, flow: Flow) -> Awaitable[None] | None:
        if Mcp not in flow.notes or flow.response is None or flow.runner is None:
            return None
        given = flow.response.headers.get(SESSION)
        is_new = given and given != flow.request.headers.get(SESSION)
        if given and is_new and flow.response.status_code < 300:
            return self._ids.keep(flow, _scope(flow.runner.app), [given], SESSION_SECONDS)
        return None

    def _covers(self, app: str) -> bool:
        return not self._settings.apps or app in self._settings.apps

    async def _find_session(self, flow: Flow, app: str) -> None:
        await self._identify(flow)
        headers = flow.request.headers
        names = [value for key, value in headers.items() if _folded(key) == _folded(SESSION)]
        if not names:
            return
        claim = await self._ids.find(flow, _scope(app), names[0])
        if len(names) > 1 or not pin(flow, claim):
            raise Refusal(404, "there is no such session of yours", reason="unknown_session")
        flow.notes[SESSION] = _scope(app), names[0]

    async def _await_reply(self, flow: Flow, asking: _Asking) -> None:
        """A server gives a reply to the last request with its id, which a dearer call could be."""
        if not await self._ids.await_reply(*asking):
            text = "this session has a request with this id, or too many, still to be answered"
            raise Refusal(409, text, reason="request_id_in_use")
        flow.notes[_Reply] = asking

    async def _replied(self, flow: Flow) -> None:
        with suppress(StoreUnavailable):  # The id then stays in use until it expires.
            await self._ids.replied(*flow.notes.pop(_Reply))

    async def _price(self, flow: Flow) -> Price | None:
        request = flow.request
        body = flow.request.content or b""
        if request.method != "POST":
            if body:
                raise bad_field("body", "only a POST may have one")
            return _FREE
        if len(body) > MAX_SMALL_BODY:
            await require_few_values(body)
        message = _message_in(body)
        if SESSION in flow.notes and (id_name := _request_id_in(message)) is not None:
            scope, session = flow.notes[SESSION]
            flow.notes[_Asking] = _Asking(scope, session, id_name)
        if (tool := _tool_in(message, flow)) is None:
            return _FREE
        name, price = self._price_of(tool)
        if not price:
            return _FREE
        flow.notes[ToolCall] = ToolCall(flow, name, price, self._failures)
        return None

    def _price_of(self, tool: str) -> tuple[str, Fraction]:
        """The name for its entry, which is never a buyer's text, and its price."""
        tools = self._settings.tools
        if tool in tools and tool != ANY_TOOL:
            return tool, tools[tool]
        if ANY_TOOL not in tools:
            raise Refusal(403, f'the tool "{tool[:100]}" is not for sale', reason="not_for_sale")
        # A server may take another spelling for a dearer tool.
        return "tool", max(tools[ANY_TOOL], self._by_folded.get(_folded(tool), Fraction(0)))


def _require_streamable_http(flow: Flow) -> None:
    request = flow.request
    if request.method == "POST":
        if media_type(request.headers) != JSON:
            raise wrong_type(f"must be {JSON}")
        request.headers["Accept-Encoding"] = "identity"
    elif request.method not in ("GET", "DELETE") or getattr(flow, "upgrade", "") == "websocket":
        allow = {"Allow": "GET, POST, DELETE"}
        raise Refusal(405, "use Streamable HTTP", reason="wrong_method", headers=allow)


def _message_in(body: bytes) -> Fields:
    if body[:64].lstrip()[:1] == b"[":
        raise bad_field("body", "send one message in each request, and no batch")
    return _MESSAGE.fields(body)


def _request_id_in(message: Fields) -> str | None:
    """The same for all ids that a server may take for one, such as 7, 7.0 and "7"."""
    if "method" not in message.values or (raw := message.values.get("id")) is None:
        return None
    if len(raw) > MAX_SCALAR:
        raise bad_field("id", "is too long")
    text = str(decoded(raw, "id"))
    with suppress(ValueError):
        text = str(float(text) or 0.0)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _tool_in(message: Fields, flow: Flow) -> str | None:
    """None if the message is no tool call."""
    headers = flow.request.headers
    method = message.get("method", str) or ""
    if any(each != method for each in headers.getall("Mcp-Method", ())):
        raise bad_field("Mcp-Method", "must be the body's method")
    if method != TOOL_CALL:
        if _folded(method) == _folded(TOOL_CALL):
            raise bad_field("method", f'must be written "{TOOL_CALL}"')
        return None
    if bytes(message.values.get("id", b"null")) == b"null":
        raise bad_field("id", "a tool call needs one")
    if not (tool := _PARAMS.fields(message.values.get("params", b"{}"), "params").get("name", str)):
        raise bad_field("params.name", "is missing")
    if any(each != tool and not each.startswith("=?") for each in headers.getall("Mcp-Name", ())):
        raise bad_field("Mcp-Name", "must be the body's tool")
    return tool


def _scope(app: str) -> str:
    return f"mcp\t{app}"


def _folded(name: str) -> str:
    return "".join(filter(str.isalnum, name)).casefold()


def _json_rpc_error(refusal: Refusal) -> object:
    """It keeps the fields of a 402 beside its own, for clients that can pay."""
    error = {"code": -32600 if refusal.status == 400 else -32000, "message": said_by(refusal)}
    return {**(refusal.fields or {}), "jsonrpc": "2.0", "id": None, "error": error}
