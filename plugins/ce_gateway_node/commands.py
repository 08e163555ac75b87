"""`ce-gateway node ...`. Amounts are base units, as in the API."""

import json
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from pydantic import TypeAdapter, ValidationError

from ce_gateway import ConfigError
from ce_gateway.commands import config_flags, read_config, run_async
from ce_gateway.gateway import Gateway
from ce_gateway.settings import Address, Interval, write_secret
from ce_gateway_credits.values import parse_amount, parse_hex
from ce_gateway_node.settings import NodeSettings

if TYPE_CHECKING:
    from ce_gateway_node.grants import Link, SignedLinks

_U32, _U64 = click.IntRange(0, (1 << 32) - 1), click.IntRange(0, (1 << 64) - 1)


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    """A parameter that a function reads. Its ValueError is the usage error."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip())
        except ValidationError as error:
            self.fail(error.errors()[0]["msg"].removeprefix("Value error, "), param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


_ID = _Parsed("id", lambda text: parse_hex(text, 32).hex())
_AMOUNT = _Parsed("amount", parse_amount)
_INTERVAL = _Parsed("duration", lambda text: TypeAdapter(Interval).validate_python(text))


@click.group()
def node() -> None:
    """Act as a CE node: grants, settlements, the bond and the key."""


@node.command("id")
@config_flags
def show_id() -> None:
    """Print this node's id."""
    from ce_gateway_node.identity import read_identity

    click.echo(read_identity(read_config().core.data_dir).id)


@node.command()
@config_flags
@click.argument("audience", type=_ID)
@click.option(
    "--can",
    "abilities",
    multiple=True,
    required=True,
    type=click.Choice(["deploy", "kill", "tunnel"], case_sensitive=False),
    help="Repeat for each ability.",
)
@click.option("--host", type=_ID, help="Only on this node.")
@click.option("--tag", "tags", multiple=True, help="Only on nodes with every such tag.")
@click.option("--expires", type=_INTERVAL, help='From now, such as "12h" or "30d".')
@click.option("--max-cpu", type=_U32, metavar="CORES", help="The most cores for one job.")
@click.option("--max-mem-mb", type=_U32, metavar="MIB", help="The most memory for one job.")
@click.option("--max-credits", type=_U64, metavar="AMOUNT", help="The largest bid, in base units.")
@click.option(
    "--port",
    "ports",
    multiple=True,
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="A port that tunnels may reach. Repeat for each.",
)
@click.option("--nonce", type=_U64, metavar="N", help="What revokes it.  [default: random]")
@click.option("--parent", metavar="GRANT", help="Pass on part of a grant that this node holds.")
def grant(
    audience: str,
    abilities: tuple[str, ...],
    host: str | None,
    tags: tuple[str, ...],
    expires: float | None,
    ports: tuple[int, ...],
    nonce: int | None,
    parent: str | None,
    **ceilings: int | None,
) -> None:
    """Print a grant for the node AUDIENCE. With --parent, limits not given are the parent's."""
    from ce_gateway_node import grants
    from ce_gateway_node.identity import read_identity

    identity = read_identity(read_config().core.data_dir)
    if host and tags:
        raise click.UsageError("give --host or --tag, not both")
    # Below 2^53, so that a JavaScript client can revoke it.
    nonce = secrets.randbits(53) if nonce is None else nonce
    terms: dict[str, Any] = {name: most for name, most in ceilings.items() if most is not None}
    terms |= {"issuer": identity.id, "audience": audience, "abilities": abilities, "nonce": nonce}
    if host:
        terms["resource"] = grants.Resource(grants.NODE, (host,))
    if tags:
        terms["resource"] = grants.Resource(grants.ALL_TAGS if tags[1:] else grants.TAG, tags)
    if expires:
        terms["not_after"] = min(int(time.time() + expires), (1 << 64) - 1)
    if ports:
        terms["ports"] = ports
    link, chain = (grants.Link(**terms), []) if parent is None else _passed_on(parent, terms)
    if "tunnel" in link.abilities and not link.ports:
        raise click.UsageError("--can tunnel needs a --port for each port that it may reach")
    click.echo(grants.issue(identity, link, chain))
    click.echo(f'To revoke it, POST {{"nonce": {nonce}}} to /capabilities/revoke.', err=True)


@node.command()
@config_flags
@click.argument("job_id", type=_ID)
@click.option("--cost", type=_AMOUNT, required=True, help="In base units.")
@click.option("--host", type=_ID, help="[default: ask the running node]")
def cosign(job_id: str, cost: int, host: str | None) -> None:
    """Sign for a job's cost, as its payer. POST the output to the host's /jobs/JOB_ID/settle."""
    from ce_gateway_node.identity import read_identity, settlement_message

    identity = read_identity(read_config().core.data_dir)
    if host is None:
        job = _ask("GET", f"/jobs/{job_id}")
        if job["payer"] != identity.id:
            raise click.ClickException(f"the job's payer is {job['payer']}; co-sign there")
        if (host := job["host"]) is None:
            raise click.ClickException("no host has taken the job")
        if cost > int(job["bid"]):
            raise click.ClickException(f"--cost is more than the bid of {job['bid']}")
    signature = identity.sign(settlement_message(job_id, host, cost))
    click.echo(json.dumps({"cost": str(cost), "payer_sig": signature.hex()}))


@node.command()
@config_flags
@click.argument("job_id", type=_ID)
def expire(job_id: str) -> None:
    """Unlock a bid that has failed, or gone unsettled for 1440 blocks."""
    _ask("POST", f"/jobs/{job_id}/expire")
    click.echo("The bid is unlocked.")


@node.command()
@config_flags
@click.argument("amount", type=_AMOUNT)
def bond(amount: int) -> None:
    """Add AMOUNT base units to this node's bond. Prints the transaction's id."""
    click.echo(_ask("POST", "/bond", {"amount": str(amount)})["tx_id"])


@node.command()
@config_flags
def unbond() -> None:
    """Free the bond 2016 blocks from now. Prints the transaction's id."""
    click.echo(_ask("POST", "/unbond")["tx_id"])


@node.group()
def key() -> None:
    """Back up or restore the node's key, at a terminal only."""


@key.command()
@config_flags
def backup() -> None:
    """Show the key, to be written down."""
    from ce_gateway_node.identity import read_identity

    _require_terminal()
    identity = read_identity(read_config().core.data_dir)
    click.confirm("Whoever sees the key can spend this node's credits. Show it?", abort=True)
    click.echo(f"node id: {identity.id}\nkey:     {identity.key.seed.hex()}")


@key.command()
@config_flags
def restore() -> None:
    """Type a key in. The node must be stopped, and a key that it had is kept beside the new one."""
    from ce_gateway_node.identity import KEY_FILE, Identity
    from ce_gateway_node.replication.database import FILE

    _require_terminal()
    # The gateway holds the lock on data_dir until this process ends.
    data_dir = Gateway(read_config()).data_dir
    digits = _Parsed("key", lambda text: parse_hex("".join(text.split()), 32))
    seed: bytes = click.prompt("Key", hide_input=True, type=digits)
    identity = Identity(seed)
    path = data_dir / KEY_FILE
    click.confirm(f"This is the key of node {identity.id}. Use it?", abort=True)
    if path.exists() and (old := path.read_bytes()) != seed:
        write_secret(kept := path.with_name(f"replaced-{time.time_ns()}.key"), old)
        click.echo(f"The earlier key is now {kept}.")
        # The database lists the earlier key's jobs, and is rebuilt from the log.
        for stale in data_dir.glob(f"{FILE}*"):
            stale.unlink()
    write_secret(path, seed)
    click.echo("The key is restored.")


def _passed_on(parent: str, terms: dict[str, Any]) -> "tuple[Link, SignedLinks]":
    """The link that narrows a grant which this node holds, and that grant's own links."""
    from ce_gateway_node import grants

    try:
        chain = grants.parse(parent)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--parent") from None
    held = chain[-1][0]
    if held.audience != terms["issuer"]:
        raise click.BadParameter("it was given to another node", param_hint="--parent")
    link = replace(held, **terms, parent=held.id)
    if widened := link.widens(held):
        raise click.UsageError(f"this would widen the parent's {widened}")
    return link, chain


def _require_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ConfigError("the key is shown and read at a terminal only, never through a pipe")


def _ask(method: str, path: str, body: object = None) -> Any:
    """Call the running node. It alone writes to the log with this key."""
    import ssl

    import aiohttp

    from ce_gateway_node.identity import api_token, read_identity

    config = read_config("node")
    settings = config.section(NodeSettings)
    data_dir = config.core.data_dir
    assert settings is not None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.listen.host, settings.listen.host)
    url = f"{settings.scheme}://{Address(host, settings.listen.port)}"
    headers = {"Authorization": f"Bearer {api_token(data_dir, read_identity(data_dir))}"}
    # The node's own certificate is the one to trust, whatever name it bears.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if settings.tls_cert_file:
        tls.load_verify_locations(settings.tls_cert_file)

    async def call() -> Any:
        async with (
            aiohttp.ClientSession(headers=headers) as http,
            http.request(method, url + path, json=body, ssl=tls) as answer,
        ):
            said = await answer.json()
            if not answer.ok:
                raise click.ClickException(f"the node answered {answer.status}: {said['error']}")
            return said

    try:
        return run_async(call())
    except (aiohttp.ClientError, TimeoutError):
        raise click.ClickException(
            f"no node answers at {url}; start it, or give its --config or --api-port"
        ) from None
