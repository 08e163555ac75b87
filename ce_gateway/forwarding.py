"""The data path, for a plugin that proxies requests itself or dials URLs that peers supply."""

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.paths import decodings, split_target
from ce_gateway.addresses.target import Target
from ce_gateway.proxy.bodies import apply_whole, chained
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.shared import NOT_SENT
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.routing.incoming import invite_body, read_some

__all__ = [
    "NOT_SENT",
    "Exchange",
    "Front",
    "Purpose",
    "Target",
    "UpstreamFailed",
    "apply_whole",
    "chained",
    "decodings",
    "invite_body",
    "read_some",
    "split_target",
]
