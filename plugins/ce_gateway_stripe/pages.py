"""The plugin's few pages, which have no script."""

from base64 import b64encode
from hashlib import sha256
from html import escape

from aiohttp import web

_STYLE = """
:root { color-scheme: light dark; font: 1.05rem/1.5 system-ui, sans-serif }
main { max-width: 26rem; margin: 12vh auto 2rem; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; line-height: 1.2 }
button { width: 100%; padding: .8rem; border: 0; border-radius: .4rem; font: inherit;
  font-weight: 600; color: #fff; background: #1d56d8; cursor: pointer }
a { display: inline-block; padding: .6rem 0 }
:focus-visible { outline: 3px solid CanvasText; outline-offset: 2px }
"""
_STYLE_HASH = b64encode(sha256(_STYLE.encode()).digest()).decode()
PRIVATE = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


def page(
    title: str,
    text: str,
    *,
    button: str = "",
    link: tuple[str, str] | None = None,
    status: int = 200,
    leads_to: str = "",
) -> web.Response:
    """`button` posts to the page's own address, which may redirect to the origin `leads_to`."""
    parts = [f"<h1>{escape(title)}</h1><p>{escape(text)}</p>"]
    if button:
        parts.append(f'<form method="post"><button>{escape(button)}</button></form>')
    if link:
        parts.append(f'<p><a href="{escape(link[1])}">{escape(link[0])}</a></p>')
    html = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><main>{''.join(parts)}</main></html>"
    )
    policy = (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; "
        f"frame-ancestors 'none'; form-action 'self' {leads_to}"
    )
    headers = {"Content-Security-Policy": policy.strip(), "X-Content-Type-Options": "nosniff"}
    return web.Response(
        text=html, status=status, content_type="text/html", headers=headers | PRIVATE
    )


def redirect(url: str) -> web.Response:
    return web.Response(status=303, headers={"Location": url} | PRIVATE)


def dollars(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02d}"
