"""`ce-gateway status`: fetches the admin listener's report and draws it."""

from contextlib import suppress
from typing import Any

import aiohttp
import click

from ce_gateway.commands.admin import admin_client, admin_url
from ce_gateway.commands.tables import print_table
from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.runtime.logs import printable

MAX_ROWS = 50


async def fetch(config: Config, url: str | None) -> dict[str, Any]:
    url = (url or admin_url(config)).rstrip("/")
    report = None
    async with (
        admin_client(config, url, timeout=aiohttp.ClientTimeout(10), raise_for_status=True) as http,
        http.get(f"{url}/status") as response,
    ):
        with suppress(ValueError):
            report = await response.json()
    if not isinstance(report, dict) or not {"listeners", "ready"} <= report.keys():
        raise ConfigError(f"{url} is not a gateway's admin listener")
    return report


def show(report: dict[str, Any]) -> None:
    click.echo(f"ce-gateway {report['version']}: {'ready' if report['ready'] else 'NOT READY'}")
    for name, text in (*report["failing"].items(), *report["listeners"].items()):
        click.echo(printable(f"  {name}: {text}"))
    if report.get("attention"):
        click.echo(f"  needing a person: {report['attention']}; run `ce-gateway attention`")
    if "runners" not in report:
        return
    if report["apps"]:
        print_table(f"Apps ({len(report['apps'])})", report["apps"], MAX_ROWS)
    print_table(f"Runners ({len(report['runners'])})", report["runners"], MAX_ROWS)
    print_table(f"Sessions ({report['session_count']})", report["sessions"], MAX_ROWS)
    if report["earnings"] is None:
        click.echo("\nEarnings: unknown while the store is unavailable")
    else:
        print_table("Earnings, in each rail's smallest unit", report["earnings"], MAX_ROWS)
