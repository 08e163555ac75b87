"""Who is at fault for each cause of failure, and what the operator can do about it."""

from typing import Literal, NamedTuple

from ce_gateway.routing.recent import FlowRecord


class Advice(NamedTuple):
    fault: Literal["app", "gateway", "client", "operator"]
    text: str


#: The causes that end when a runner is up again.
OF_OUTAGES = ("runner_down", "upstream_unreachable", "upstream_tls", "upstream_lost")
_START = Advice("app", "Start the app, or correct its address.")
_BROKE = Advice("app", "The app broke off. Look in its log for the request id.")
_FULL = Advice("gateway", "Every slot was taken. Add a runner, or raise its capacity or max_wait.")
_ON_PURPOSE = Advice("operator", "Nothing, if that was meant.")
_BY_REASON = {
    **dict.fromkeys(("runner_down", "upstream_unreachable"), _START),
    **dict.fromkeys(("runner_unhealthy", "runner_expired"), _BROKE),
    **dict.fromkeys(("capacity_exhausted", "queue_full", "queue_timeout"), _FULL),
    **dict.fromkeys(
        ("operator_cut", "operator_stop", "shutdown", "draining", "plugin"), _ON_PURPOSE
    ),
    "upstream_timeout": Advice("app", "Look at the app, or raise proxy.response_header_timeout."),
    "upstream_tls": Advice("app", "Check the app's certificate, and proxy.ca_file."),
    "upstream_denied": Advice("gateway", "Add the app's address to the grants. The log names it."),
    "unknown_runner": Advice("client", "If that runner should be there, see why it is not ready."),
    "too_many_streams": Advice("gateway", "Raise proxy.max_streams, or the limit on open files."),
    "buffers_full": Advice("gateway", "Raise proxy.max_buffered_total."),
    "store_unavailable": Advice("gateway", "Check the disk, or the connection to Valkey."),
    "plugin_error": Advice("gateway", "The list of plugins has the message, and the line to mend."),
    "wrong_key": Advice("client", "A client has an old or mistyped key. Give it a new one."),
    "underpaid": Advice("client", "A payer's balance is too low. It must pay, or be credited."),
    "insufficient_funds": Advice("client", "A payer's money ran out during its call."),
    "bad_credential": Advice("client", "A runner has a wrong secret. Compare bootstrap_secret."),
    "session_ended": Advice("client", "Nothing, if the session was meant to end."),
    "blocked": Advice("operator", "Nothing, unless the block should be lifted."),
}


def advice_for(flow: FlowRecord) -> Advice:
    """Of one that has failed."""
    reason = flow.reason or ""
    if reason in _BY_REASON:
        return _BY_REASON[reason]
    if reason.startswith("upstream_"):
        return _BROKE
    if reason == "app_error":
        is_apps = flow.status >= 500 or flow.status == 429
        text = "Look in the app's log for the request id."
        return Advice("app", text) if is_apps else Advice("client", "The app refused the request.")
    if flow.status >= 500:
        return Advice("gateway", "Look in the gateway's log for the request id.")
    return Advice("client", "Nothing, unless the client is yours. The flow shows who sent it.")
