"""Keeps keys from the app, wherever in a request's head a client has put them."""

import base64
import re
from urllib.parse import unquote

from multidict import CIMultiDict

from ce_gateway import Request
from ce_gateway_customers.keys import HEADERS
from ce_gateway_customers.records import KEY_FORM, KEY_PREFIX

#: Headers that hold a list, with its separator. Their other items still reach the app.
_LISTS = {"cookie": ";", "sec-websocket-protocol": ","}
#: Takes the place of a path segment, since the path would mean something else without one.
_HIDDEN_SEGMENT = "hidden"
_BASIC = re.compile(r"basic +([A-Za-z0-9+/]+)", re.IGNORECASE)


def hide_keys(request: Request) -> None:
    headers = request.headers
    # Not with `withhold`, which would take the app's own credentials as well.
    for name in HEADERS:
        for value in headers.popall(name, ()):
            if KEY_PREFIX not in value and not _is_login_with_key(value):
                headers.add(name, value)
    # One search of the whole head, since nearly every request has no key left by now.
    if _has_key(request.path + " ".join(headers.values())):
        request.path = _target_without_keys(request.path)
        _remove_from_headers(headers)


def _has_key(text: str) -> bool:
    """A whole key, since an ordinary word such as `task-ce-1` has the prefix in it."""
    return KEY_FORM.search(unquote(text) if "%" in text else text) is not None


def _is_login_with_key(value: str) -> bool:
    """A client encodes `https://user:KEY@host` as Basic credentials."""
    if (login := _BASIC.match(value)) is None or len(login[1]) % 4 == 1:
        return False
    return KEY_PREFIX.encode() in base64.b64decode(login[1] + "==")


def _target_without_keys(target: str) -> str:
    path, mark, query = target.partition("?")
    path = "/".join(_HIDDEN_SEGMENT if _has_key(each) else each for each in path.split("/"))
    kept = _items_without_keys(query, "&")
    return path if query and not kept else path + mark + kept


def _remove_from_headers(headers: CIMultiDict[str]) -> None:
    sent = list(headers.items())
    headers.clear()
    for name, value in sent:
        separator = _LISTS.get(name.lower())
        if not _has_key(value):
            headers.add(name, value)
        elif separator and (kept := _items_without_keys(value, separator).strip()):
            headers.add(name, kept)


def _items_without_keys(text: str, separator: str) -> str:
    return separator.join(item for item in text.split(separator) if not _has_key(item))
