"""`ce-gateway backup` and `ce-gateway restore`."""

import sys
from contextlib import aclosing
from pathlib import Path

import click

from ce_gateway.commands import config_flags, looking_on, read_config, run_async
from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.store.files import FILE


@click.command()
@config_flags
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Save the gateway's store in a new FILE. The gateway may be running.

    The file holds secrets and private keys, so only its owner can read it.
    """
    config = read_config()
    run_async(_back_up(config, file))
    _say(f"Saved {file}, of {file.stat().st_size:,} bytes.")
    others = sorted(each.name for each in config.core.data_dir.glob("*.sqlite"))
    if others := [name for name in others if name != FILE]:
        click.echo(f"These are no part of the store, and not in it: {', '.join(others)}.")


@click.command()
@config_flags
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--yes", is_flag=True, help="Do not ask first.")
def restore(file: Path, yes: bool) -> None:
    """Replace the store with FILE: a backup, or a state.sqlite.

    Stop the gateway first. It says what would be lost, and asks before it acts.
    """
    run_async(_restore(read_config(), file, yes))


def _say(text: str) -> None:
    """A file's name need not be UTF-8."""
    click.echo(click.format_filename(text))


async def _back_up(config: Config, path: Path) -> None:
    from ce_gateway.backup import file

    async with looking_on(config) as gateway:
        if not gateway.store.exists:
            raise ConfigError(f"{config.core.data_dir} has no store; give the gateway's --config")
        async with aclosing(gateway.store.snapshot()) as pages:
            await file.write(path, pages)


async def _restore(config: Config, path: Path, yes: bool) -> None:
    from ce_gateway.backup.restore import restoration

    async with restoration(config, _say) as work:
        await work.prepare(path)
        if not (yes or (sys.stdin.isatty() and click.confirm("Restore it?"))):
            raise SystemExit("Nothing has changed. To restore it, add --yes.")
        kept = await work.carry_out()
    _say("Restored." + (f" To undo it, restore {kept}." if kept else ""))


COMMANDS = (backup, restore)
