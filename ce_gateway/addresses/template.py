"""`proxy_url_template`: where generated proxies appear."""

import re

from ce_gateway.addresses.urls import base_url

_MARK = "{proxy}"
_RULE = (
    "must hold one {proxy}: as a host label with no path, like https://{proxy}.gw.example, "
    "or as the last segment, like https://gw.example/p/{proxy}"
)


class ProxyTemplate:
    def __init__(self, text: str) -> None:
        self.text = text.strip().rstrip("/")
        if self.text.count(_MARK) != 1:
            raise ValueError(_RULE)
        base_url(self.text.replace(_MARK, "x"))
        scheme, _, rest = self.text.partition("://")
        authority, slash, path = rest.partition("/")
        self.in_host = _MARK in authority
        if self.in_host and (slash or _MARK not in authority.partition(":")[0].split(".")):
            raise ValueError(_RULE)
        if not self.in_host and path.split("/")[-1] != _MARK:
            raise ValueError(_RULE)
        default_port = ":443" if scheme.lower() == "https" else ":80"
        host = re.escape(authority.lower().removesuffix(default_port))
        self._host = re.compile(host.replace(re.escape(_MARK), "([^.]+)") + f"(?:{default_port})?")
        self._prefix = f"/{path}".removesuffix(_MARK)

    def url(self, proxy_id: str) -> str:
        return self.text.replace(_MARK, proxy_id)

    def match(self, host: str, path: str) -> tuple[str, str] | None:
        """The proxy id and the app's path, if the request is for a generated proxy."""
        found = self._host.fullmatch(host.lower())
        if found is None:
            return None
        if self.in_host:
            return found[1], path
        if not path.startswith(self._prefix):
            return None
        proxy_id, slash, rest = path[len(self._prefix) :].partition("/")
        return (proxy_id, slash + rest) if proxy_id else None
