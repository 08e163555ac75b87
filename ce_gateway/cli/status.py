"""`ce-gateway status`: fetches the admin listener's report and draws it."""

from collections.abc import Sequence
from typing import Any

import aiohttp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ce_gateway.errors import ConfigError
from ce_gateway.runtime.logs import printable
from ce_gateway.settings import Address
from ce_gateway.settings.core import AdminSettings, CoreSettings

MAX_ROWS = 50


async def fetch(settings: CoreSettings, url: str | None) -> dict[str, Any]:
    admin = settings.admin or AdminSettings.model_validate({})
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(admin.listen.host, admin.listen.host)
    url = (url or f"{admin.scheme}://{Address(host, admin.listen.port)}").rstrip("/")
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), raise_for_status=True) as http,
            http.get(f"{url}/status", ssl=settings.proxy.client_tls()) as response,
        ):
            report: dict[str, Any] = await response.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        raise ConfigError(
            f"no gateway status at {url} ({cause}); is it running, with an [admin] section?"
        ) from None
    if not isinstance(report, dict) or "listeners" not in report:
        raise ConfigError(f"{url} is not a gateway's admin listener")
    return report


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"ce-gateway {report['version']}: {'NOT READY' if report['failing'] else 'ready'}"
    )
    for name, text in (*report["failing"].items(), *report["listeners"].items()):
        console.print(printable(f"  {name}: {text}"))
    if "runners" not in report:
        return
    _table(console, f"Runners ({len(report['runners'])})", report["runners"])
    _table(console, f"Sessions ({report['session_count']})", report["sessions"])
    if report["earnings"] is None:
        console.print("\nEarnings: unknown while the store is unavailable")
    else:
        _table(console, "Earnings, in each rail's smallest unit", report["earnings"])


def _table(console: Console, title: str, rows: Sequence[dict[str, object]]) -> None:
    console.print(f"\n{title}{'' if rows else ': none'}")
    if not rows:
        return
    table = Table(box=None, caption="more with --json" if len(rows) > MAX_ROWS else None)
    for name in rows[0]:
        table.add_column(name.replace("_", " "), no_wrap=True)
    for row in rows[:MAX_ROWS]:
        table.add_row(*(Text(_cell(value)) for value in row.values()))
    # At its full width, since an amount that is folded or cut reads as another.
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else printable(str(value))
