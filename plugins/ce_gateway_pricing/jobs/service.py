"""Keeps each job for its payer: notes its id, guards its paths, and refunds it if it fails."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from ce_gateway import Flow, Price, Refusal, Response, hookimpl
from ce_gateway.forwarding import apply_whole
from ce_gateway.gateway import Config, configured_apps
from ce_gateway_pricing.expressions import Expression, ExpressionFailed, kind_of
from ce_gateway_pricing.failures import Failures
from ce_gateway_pricing.jobs.ids import Claim, Ids, IdTaken, pin
from ce_gateway_pricing.jobs.kinds import JobKind, kinds_in
from ce_gateway_pricing.policies import Identify
from ce_gateway_pricing.reading.fields import UNREADABLE
from ce_gateway_pricing.rules import Paths
from ce_gateway_pricing.spellings import Meanings, is_preflight, meanings_of

#: `OrchestratorView.refund`.
Refund = Callable[[str, int, int], Awaitable[bool]]

#: Of one answer.
MAX_IDS, MAX_ID_LENGTH = 1000, 1024
_FREE = Price.of("0", "fixed")


class _App(NamedTuple):
    kinds: list[JobKind]
    private: Paths
    #: The paths that lead to it from the root.
    served: Paths


class _Call(NamedTuple):
    #: The kinds of job whose ids its answer may give.
    gives: Sequence[JobKind]
    #: If it is on one of a job's own paths, that job.
    kind: JobKind | None = None
    claim: Claim | None = None


class Jobs:
    """The hooks for every app that has jobs."""

    def __init__(self, ids: Ids, identify: Identify, refund: Refund, failures: Failures) -> None:
        self._ids, self._identify, self._refund = ids, identify, refund
        self._failures = failures
        self._apps: dict[str, _App] = {}
        self._max_answer = 0

    def configure(self, config: Config) -> None:
        every = kinds_in(config)
        self._apps = {}
        self._max_answer = config.core.proxy.max_buffered_body
        for name, app in configured_apps(config).items():
            if kinds := [each for each in every if each.app == name]:
                private = Paths([each.prefix for kind in kinds for each in kind.templates])
                self._apps[name] = _App(kinds, private, Paths(app.paths or ("/",)))

    # Last, since another plugin may rewrite the path, and `[customers]` must have seen the key.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> Awaitable[None] | None:
        if flow.kind != "call" or flow.session or flow.runner is None:
            return None
        if (app := self._apps.get(flow.runner.app)) is None or is_preflight(flow.request):
            return None
        meanings = meanings_of(flow.request)
        # A runner's own URL would otherwise reach an alias such as ComfyUI's /api/history.
        if not app.served.surely_cover(meanings):
            raise Refusal(404, "no app is served at this path", reason="no_route")
        if app.private.may_cover(meanings) and not any(
            k.surely_starts(meanings) for k in app.kinds
        ):
            return self._admit(flow, app, meanings)
        if gives := [kind for kind in app.kinds if kind.may_start(meanings, is_on_a_job=False)]:
            self._follow(flow, _Call(gives))
            return self._identify_starter(flow)
        return None

    # First, so that no rule can put a price on a job's own paths.
    @hookimpl(tryfirst=True)
    def quote_price(self, flow: Flow) -> Price | None:
        return _FREE if _Call in flow.notes and flow.notes[_Call].claim else None

    # Last, so that no other plugin has the answer streamed after all.
    @hookimpl(trylast=True)
    def responseheaders(self, flow: Flow) -> None:
        call: _Call | None = flow.notes.get(_Call)
        if call is None or (response := flow.response) is None:
            return
        if call.kind is None and response.status_code == 204:
            raise self._no_id(flow, call.gives)
        # An error tells nothing of a job, since a buyer can cause one.
        if 200 <= response.status_code < 300 and self._is_read(call, response):
            flow.notes[Jobs] = response.stream
            response.stream = False

    @hookimpl(tryfirst=True)
    def response(self, flow: Flow) -> Awaitable[None] | None:
        if Jobs not in flow.notes or (response := flow.response) is None:
            return None
        call = flow.notes[_Call]
        body = response.content
        if body is None:
            return None
        if callable(edit := flow.notes.pop(Jobs)):
            response.content = apply_whole(edit, body)
        try:
            values = {"response": msgspec.json.decode(body)}
        except UNREADABLE:
            values = {"response": None}
        if call.kind is not None and call.claim is not None:
            return self._review(flow, call.gives, call.kind, call.claim, values)
        return self._keep(flow, call.gives, values)

    def _is_read(self, call: _Call, response: Response) -> bool:
        if call.kind is None:
            return True
        length, kind = (response.headers.get(n, "") for n in ("Content-Length", "Content-Type"))
        fits = not length.isdecimal() or int(length) <= self._max_answer
        return bool(call.gives or call.kind.failed) and "json" in kind.lower() and fits

    async def _identify_starter(self, flow: Flow) -> None:
        """A payment will name its own payer, so a stale token beside it must not refuse it."""
        try:
            await self._identify(flow)
        except Refusal as refusal:
            if refusal.reason != "balance_token_expired":
                raise

    async def _admit(self, flow: Flow, app: _App, meanings: Meanings) -> None:
        await self._identify(flow)
        for kind, name in _named_jobs(flow, app) if len(meanings.literal) == 1 else ():
            if pin(flow, claim := await self._ids.find(flow, kind.scope, name)):
                gives = [each for each in app.kinds if each.may_start(meanings, is_on_a_job=True)]
                return self._follow(flow, _Call(gives, kind, claim))
        raise Refusal(404, "there is no such job of yours", reason="unknown_job")

    def _follow(self, flow: Flow, call: _Call) -> None:
        flow.notes[_Call] = call
        if call.gives or (call.kind and call.kind.failed):
            flow.request.headers["Accept-Encoding"] = "identity"

    async def _keep(self, flow: Flow, kinds: Sequence[JobKind], values: dict[str, Any]) -> None:
        """Before the client has the answer. If this raises, the call is not charged."""
        given = {kind: self._names(flow, kind, values) for kind in kinds}
        if not any(given.values()):
            raise self._no_id(flow, [each for each, names in given.items() if names is not None])
        # One charge is shared over all kinds, or their refunds could add up to more than it.
        sharing = [kind for kind in kinds if kind.failed] or kinds
        shares = list(dict.fromkeys(name for kind in sharing for name in given[kind] or ()))
        for kind, names in given.items():
            try:
                if names:
                    await self._ids.keep(flow, kind.scope, names, kind.settings.keep, shares)
            except IdTaken:
                self._note(flow, kind, "id", kind.id, "it gives an id that another payer has")
                raise

    async def _review(
        self,
        flow: Flow,
        gives: Sequence[JobKind],
        kind: JobKind,
        claim: Claim,
        values: dict[str, Any],
    ) -> None:
        for further in gives:
            if names := self._names(flow, further, values):
                await self._ids.share(further.scope, names, claim, further.settings.keep)
        if kind.failed is None:
            return
        try:
            has_failed = kind.failed.holds(values)
        except ExpressionFailed as failure:
            return self._note(flow, kind, "failed", kind.failed, str(failure))
        if has_failed and claim.request_id:
            await self._refund(claim.request_id, claim.share, claim.shares)

    def _names(self, flow: Flow, kind: JobKind, values: dict[str, Any]) -> list[str] | None:
        """None if its expression has failed."""
        try:
            names = list(dict.fromkeys(_flattened(kind.id.of(values))))
            if len(names) > MAX_IDS or any(len(name) > MAX_ID_LENGTH for name in names):
                raise ExpressionFailed(
                    f"it gives over {MAX_IDS} ids, or one over {MAX_ID_LENGTH} characters"
                )
        except ExpressionFailed as failure:
            self._note(flow, kind, "id", kind.id, str(failure))
            return None
        return names

    def _no_id(self, flow: Flow, kinds: Sequence[JobKind]) -> Refusal:
        for kind in kinds:
            self._note(flow, kind, "id", kind.id, "it gives no id")
        text = "the app's answer has no job id, so nothing was charged"
        return Refusal(502, text, reason="no_job_id")

    def _note(
        self, flow: Flow, kind: JobKind, key: str, expression: Expression, fault: str
    ) -> None:
        self._failures.note(kind.name, flow, f'{key} = "{expression.text}": {fault}')


def _named_jobs(flow: Flow, app: _App) -> Iterator[tuple[JobKind, str]]:
    for kind in app.kinds:
        for template in kind.templates:
            if name := template.id_in(flow.request):
                yield kind, name


def _flattened(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _flattened(each)
    elif type(value) in (str, int):
        yield from filter(None, [str(value)])
    elif value is not None:
        raise ExpressionFailed(f"it gives {kind_of(value)}, and not an id")
