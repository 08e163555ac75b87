"""Keeps a signer that asks for no authorization to the programs of its own machine.

A loopback port is also reached by any web page that is open there, and by a reverse proxy.
"""

import re
from functools import lru_cache
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from ce_gateway import Refusal


def require_local(request: web.BaseRequest) -> None:
    headers = request.headers
    forwarded = ",".join(headers.getall("Forwarded", ()))
    for header, values in (
        ("Host", headers.getall("Host", ())),
        ("Origin", headers.getall("Origin", ())),
        ("X-Forwarded-For", headers.getall("X-Forwarded-For", ())),
        ("X-Real-IP", headers.getall("X-Real-IP", ())),
        ("Forwarded", re.findall(r'(?i)\bfor="?([^;,"]*)', forwarded)),
    ):
        if not all(_is_loopback(part.strip()) for value in values for part in value.split(",")):
            text = (
                f"this signer asks for no authorization, and {header} is not of its machine; set "
                "signer.auth_webhook_file, load an authorize_signing plugin, or set "
                "signer.allow_unauthorized = true"
            )
            raise Refusal(403, text, reason="not_local")


@lru_cache(64)
def _is_loopback(place: str) -> bool:
    """`place` is an address, a host with or without a port, or an origin."""
    try:
        is_bare = place.count(":") > 1 and "[" not in place and "/" not in place
        host = place if is_bare else URL(place if "//" in place else f"//{place}").host or ""
        return host.removesuffix(".") == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
