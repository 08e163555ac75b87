"""Lets pages on other origins call the gateway, and read what they have to pay."""

from collections.abc import Container

from multidict import CIMultiDict, MultiMapping

from ce_gateway.flow import Response
from ce_gateway.proxy.headers import REQUEST_ID
from ce_gateway.proxy.sides import ClientSide
from ce_gateway.settings.core import CorsSettings

ALLOW_ORIGIN = "Access-Control-Allow-Origin"
ASKED_METHOD, ASKED_HEADERS = "Access-Control-Request-Method", "Access-Control-Request-Headers"
_ALLOW_HEADERS, _EXPOSE = "Access-Control-Allow-Headers", "Access-Control-Expose-Headers"
_ALLOW_CREDENTIALS = "Access-Control-Allow-Credentials"


def is_preflight(client: ClientSide) -> bool:
    headers = client.headers
    return client.method == "OPTIONS" and "Origin" in headers and ASKED_METHOD in headers


class Cors:
    def configure(self, settings: CorsSettings | None) -> None:
        self._origins = frozenset(settings.origins if settings else ())
        self._credentials = settings is not None and settings.credentials

    def screen(self, client: ClientSide) -> Response | None:
        """For a request with an Origin. Returns the answer to a preflight that `[cors]` allows."""
        origin = client.headers["Origin"]
        if origin.lower() not in self._origins and "*" not in self._origins:
            return None

        def allow(headers: CIMultiDict[str]) -> None:
            headers[ALLOW_ORIGIN] = origin
            headers.popall(_ALLOW_CREDENTIALS, None)
            if self._credentials:
                headers[_ALLOW_CREDENTIALS] = "true"
            if "origin" not in _listed(headers, "Vary"):
                headers.add("Vary", "Origin")
            expose(headers, *headers)

        client.header_edits += (allow,)
        if not is_preflight(client):
            return None
        permission = {
            "Access-Control-Allow-Methods": client.headers[ASKED_METHOD],
            _ALLOW_HEADERS: ", ".join(_listed(client.headers, ASKED_HEADERS)),
            "Access-Control-Max-Age": "600",
        }
        return Response.make(204, b"", {name: text for name, text in permission.items() if text})


def expose(headers: CIMultiDict[str], *names: str) -> None:
    """Let a page that may read the answer read these of its headers too."""
    if ALLOW_ORIGIN in headers:
        every = (*_listed(headers, _EXPOSE), *map(str.lower, (*names, REQUEST_ID)))
        shown = (name for name in every if not name.startswith(("access-control-", "set-cookie")))
        headers[_EXPOSE] = ", ".join(dict.fromkeys(shown))


def open_to_all(headers: CIMultiDict[str]) -> None:
    """For a challenge, which says only what anyone could ask for."""
    headers.setdefault(ALLOW_ORIGIN, "*")
    expose(headers, *headers)


def set_aside(headers: CIMultiDict[str], ours: Container[str]) -> list[str]:
    """Take the names that the app never sees out of a preflight, since it might refuse them."""
    asked = _listed(headers, ASKED_HEADERS)
    headers.popall(ASKED_HEADERS, None)
    if theirs := [name for name in asked if name not in ours]:
        headers[ASKED_HEADERS] = ", ".join(theirs)
    return [name for name in asked if name in ours]


def verdict_only(answer: Response, also_allowed: list[str]) -> Response:
    """What an app says to a preflight, with nothing else in it: nobody has paid for more."""
    kept = CIMultiDict(
        (name, value)
        for name, value in answer.headers.items()
        if name.lower().startswith("access-control-") or name.lower() == "vary"
    )
    if ALLOW_ORIGIN in kept and also_allowed:
        kept[_ALLOW_HEADERS] = ", ".join((*_listed(kept, _ALLOW_HEADERS), *also_allowed))
    return Response(answer.status_code, kept, b"")


def _listed(headers: MultiMapping[str], name: str) -> list[str]:
    items = ",".join(headers.getall(name, ())).lower().split(",")
    return [item.strip() for item in items if item.strip()]
