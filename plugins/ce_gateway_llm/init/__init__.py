"""`ce-gateway init`."""

import os
import shlex
import tomllib
from pathlib import Path

import click

from ce_gateway import ConfigError
from ce_gateway.commands import run_async
from ce_gateway.gateway import load_config
from ce_gateway.settings import base_url

MAX_URLS = 100


def _bases(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    if len(given) > MAX_URLS:
        raise click.UsageError(f"give at most {MAX_URLS} URLs, and add the others to the file")
    try:
        # Clients are given a server's URL with /v1, so that is the one which people have at hand.
        return list(dict.fromkeys(base_url(each).removesuffix("/v1") for each in given))
    except ValueError as error:
        raise click.UsageError(f"each URL {error}") from None


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True, callback=_bases)
@click.option(
    "--config",
    "file",
    type=click.Path(path_type=Path),
    default="gateway.toml",
    metavar="FILE",
    help="The file to write.  [default: gateway.toml]",
)
@click.option(
    "--headers-file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help='Headers for servers that want a key, such as "Authorization: Bearer KEY". All get them.',
)
def init(urls: list[str], file: Path, headers_file: Path | None) -> None:
    """Write a configuration that sells your servers. It asks each what it is."""
    from ce_gateway_llm.init.draft import draft, summary
    from ce_gateway_llm.init.survey import survey

    if os.path.lexists(file):
        raise ConfigError(f"{file} exists already; move it, or name another with --config FILE")
    servers = run_async(survey(urls, headers_file))
    text = draft(servers)
    load_config(None, tomllib.loads(text))  # No file is written that `check` would refuse.
    try:
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None
    for server in servers:
        click.echo(summary(server))
    flag = f"--config {shlex.quote(str(file))}"
    click.echo(
        f"\nWrote {file}. Its prices are examples, so edit them. Then:\n\n"
        f"  ce-gateway check {flag}\n"
        f"  ce-gateway customer add Ada --credit 5 {flag}  # prints a buyer's API key\n"
        f"  ce-gateway run {flag}"
    )
