"""URLs as operators and peers write them."""

import re

from yarl import URL


def http_url(text: str) -> URL:
    """Parse an absolute http(s) URL, keeping its encoding. Raises ValueError."""
    try:
        url = URL(text.strip(), encoded=True)
        valid = url.scheme in ("http", "https") and url.raw_host and url.port
    except (ValueError, IndexError):  # yarl raises the second for "http://[]@/".
        valid = False
    if valid and not re.fullmatch(r"[\w.:%-]+", url.raw_host or ""):
        raise ValueError(f'has "{url.raw_host}" for its host, which is no name or address')
    if not valid or not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
        raise ValueError("must be an absolute http(s) URL in ASCII, such as http://127.0.0.1:9000")
    return url


def base_url(text: str) -> str:
    """An http(s) URL that paths can be added to, without its trailing slashes."""
    http_url(text)
    if re.search(r"[?#]|://[^/]*@", text):
        raise ValueError("must have no user name, query or fragment")
    return text.strip().rstrip("/")


def as_http(text: str) -> str:
    """An app's `h2c://` URL, which asks for HTTP/2 without TLS, as the `http://` one that it is."""
    return re.sub(r"(?i)^\s*h2c://", "http://", text)


def socket_path(text: str) -> str:
    """The path in `unix:///run/app.sock`, or "" for any other URL. Raises ValueError."""
    scheme, _, path = text.strip().partition(":")
    if scheme.lower() != "unix":
        return ""
    if not re.fullmatch(r"(//)?/[^/\0][^\0]{0,105}", path):
        raise ValueError('must name a socket by its whole path, such as "unix:///run/app.sock"')
    return path.removeprefix("//")
