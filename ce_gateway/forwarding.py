"""The data path, for a plugin that proxies requests itself or dials URLs that peers supply."""

from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.guard import Purpose
from ce_gateway.proxy.incoming import invite_body, read_some
from ce_gateway.proxy.paths import split_target
from ce_gateway.proxy.pool import Target
from ce_gateway.proxy.upstream import UpstreamFailed

__all__ = [
    "Exchange",
    "Front",
    "Purpose",
    "Target",
    "UpstreamFailed",
    "invite_body",
    "read_some",
    "split_target",
]
