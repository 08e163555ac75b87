"""What a plugin author imports."""

from ce_gateway.addresses.destination import Destination
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.flow import Flow, Request, Response, ServerView, SseEvent, WebSocketMessage
from ce_gateway.hookspecs import hookimpl, hookspec
from ce_gateway.money import Price

__all__ = [
    "ConfigError",
    "Destination",
    "Flow",
    "Price",
    "Refusal",
    "Request",
    "Response",
    "ServerView",
    "SseEvent",
    "WebSocketMessage",
    "hookimpl",
    "hookspec",
]
