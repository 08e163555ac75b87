"""A web page must not spend, by a cross-site request or a name that resolves to us."""

import re
from collections.abc import Mapping

from ce_gateway import Refusal
from ce_gateway.settings import Address


def require_local(headers: Mapping[str, str]) -> None:
    host = headers.get("Host", "").lower()
    name = re.sub(r":\d*$", "", host).strip("[]")
    # An IPv4-mapped address reaches us too, but browsers send it no Sec-Fetch-Site.
    if not Address(name, 0).is_loopback or (":" in name and name != "::1"):
        raise Refusal(403, "the Host header must be a loopback address", reason="foreign_host")
    ours = f"http://{host}"
    # A browser sends no Origin for an image or a link, but it does say where they came from.
    site = headers.get("Sec-Fetch-Site", "none")
    if (
        headers.get("Origin", ours).lower() != ours
        or not f"{headers.get('Referer', ours).lower()}/".startswith(f"{ours}/")
        or site not in ("none", "same-origin")
    ):
        raise Refusal(403, "requests from another Origin are refused", reason="foreign_origin")
    # A page can ask for a prefetch, which may then look like the user's own request.
    if "Sec-Purpose" in headers:
        raise Refusal(403, "a browser's prefetch is not paid for", reason="prefetch")
