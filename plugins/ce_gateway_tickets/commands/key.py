"""`ce-gateway key`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from ce_gateway import ConfigError
from ce_gateway.settings import read_text

_FILE = click.Path(dir_okay=False, path_type=Path)
_keystore = click.argument("keystore", type=_FILE)
_password_file = click.option(
    "--password-file", type=_FILE, help="The keystore's password.  [default: ask]"
)
_light = click.option("--light", is_flag=True, help="Quicker to open, and to guess at.")


@click.group("key")
def key() -> None:
    """Make, import and check geth keystores. Each command prints the key's address."""


@key.command()
@_keystore
@_password_file
@_light
def new(keystore: Path, password_file: Path | None, light: bool) -> None:
    """Make a key, and save it as KEYSTORE."""
    from ce_gateway_tickets.keystore import write_keystore
    from ce_gateway_tickets.protocol.keys import Key, checksummed

    with _explained():
        made = Key.generate()
        write_keystore(keystore, made, _new_password(keystore, password_file), light)
    click.echo(checksummed(made.address))


@key.command("import")
@_keystore
@click.option(
    "--from", "source", type=_FILE, required=True, help="A geth keystore, or 64 hex digits."
)
@click.option("--from-password-file", type=_FILE, help="The password of --from.  [default: ask]")
@_password_file
@_light
def import_(
    keystore: Path,
    source: Path,
    from_password_file: Path | None,
    password_file: Path | None,
    light: bool,
) -> None:
    """Save an existing key as KEYSTORE."""
    from ce_gateway_tickets.keystore import read_keystore, read_private_key, write_keystore
    from ce_gateway_tickets.protocol.keys import checksummed

    with _explained():
        if read_text(source).lstrip().startswith("{"):
            # geth keeps spaces around a password, so this one is taken as it stands.
            found = read_keystore(source, _password(source, from_password_file).rstrip("\n"))
        else:
            found = read_private_key(source)
        write_keystore(keystore, found, _new_password(keystore, password_file), light)
    click.echo(checksummed(found.address))


@key.command()
@click.argument("keystore", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_password_file
def show(keystore: Path, password_file: Path | None) -> None:
    """Check that the password opens KEYSTORE."""
    from ce_gateway_tickets.keystore import read_keystore
    from ce_gateway_tickets.protocol.keys import checksummed

    with _explained():
        found = read_keystore(keystore, _password(keystore, password_file).strip())
    click.echo(checksummed(found.address))


def _password(keystore: Path, file: Path | None, twice: bool = False) -> str:
    if file is not None:
        return read_text(file)
    question = f"Password for {keystore}"
    typed = click.prompt(
        question, "", show_default=False, hide_input=True, confirmation_prompt=twice, err=True
    )
    return str(typed)


def _new_password(keystore: Path, file: Path | None) -> str:
    if keystore.exists():
        raise ValueError(f"{keystore} exists, and a key is never replaced; choose another name")
    # Trimmed as the gateway trims every secret that it reads.
    if not (password := _password(keystore, file, twice=True).strip()):
        raise ValueError("the password is empty")
    return password


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(str(error)) from None
