"""An operator's own transactions, from outside the gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from fractions import Fraction

import aiohttp
import click

from ce_gateway import ConfigError
from ce_gateway.gateway import Config, Gateway
from ce_gateway.money import decimal_text
from ce_gateway_tickets.chain.interface import (
    Call,
    CancelUnlock,
    Chain,
    ChainUnavailable,
    Fund,
    Reverted,
    Signed,
    Unlock,
    Withdraw,
    WithdrawFees,
)
from ce_gateway_tickets.chain.network import Network, open_network
from ce_gateway_tickets.chain.rpc import NodeRefused
from ce_gateway_tickets.keystore import key_path, open_key
from ce_gateway_tickets.protocol.keys import Key, checksummed
from ce_gateway_tickets.settings import KeySettings, require_chain

RECEIPT_TIMEOUT = 120


def ether(wei: int) -> str:
    return f"{decimal_text(Fraction(wei, 10**18), 18)} ETH"


def keys_of(config: Config) -> dict[str, Key]:
    """By section. A dev key that the gateway has not made yet is left out."""
    is_dev, data_dir = require_chain(config, "chain").is_dev, config.core.data_dir
    return {
        name: open_key(section, name, data_dir, make=False)
        for name, section in config.core
        if isinstance(section, KeySettings)
        and (key_path(section, name, data_dir).exists() or (section.keystore_file and not is_dev))
    }


@asynccontextmanager
async def connected(config: Config, *watched: bytes) -> AsyncIterator[Network]:
    """The chain, without the lock on `data_dir`, so that the gateway can be running."""
    settings, data_dir = require_chain(config, "chain"), config.core.data_dir
    if settings.is_dev and not data_dir.is_dir():
        raise ConfigError(f"there is no dev chain in {data_dir} yet; run the gateway once")
    connector = aiohttp.TCPConnector(ssl=config.core.proxy.client_tls())
    async with aiohttp.ClientSession(connector=connector) as http, AsyncExitStack() as stack:
        network = await open_network(settings, data_dir, lambda: http)
        stack.push_async_callback(network.chain.close)
        network.chain.watched.update(watched)
        try:
            await network.chain.refresh()
            yield network
        except ChainUnavailable as error:
            raise click.ClickException(error.cause) from None


async def transact(
    config: Config, call: Call, role: str | None, submit: bool, beside_redeemer: bool
) -> None:
    keys = keys_of(config)
    if not keys:
        raise ConfigError(
            "there is no key: give [signer] or [tickets] a keystore_file, "
            'or on "dev" run the gateway once'
        )
    usual = "tickets" if isinstance(call, WithdrawFees) else "signer"
    role = role.strip().lower() if role else next(iter(keys)) if len(keys) == 1 else usual
    if role not in keys:
        raise ConfigError(f"[{role}] has no key; choose --role from {', '.join(keys)}")
    key = keys[role]
    redeems = "tickets" in keys and keys["tickets"].address == key.address
    if submit and redeems and not beside_redeemer:
        _keep_redeemer_out(config)
    async with connected(config) as (chain, _):
        if call == WithdrawFees(0):
            call = WithdrawFees(await chain.earned_fees(key.address))
            if not call.amount:
                raise click.ClickException(f"{checksummed(key.address)} has no fees to withdraw")
        click.echo(f"{checksummed(key.address)} ({role}) on chain {chain.name}: {_describe(call)}")
        nonce = await chain.nonce(key.address, "pending")
        if nonce > await chain.nonce(key.address):
            raise click.ClickException("this key has a transaction pending; wait until it is mined")
        try:
            signed = await chain.prepare(key, call, nonce)
        except Reverted as reason:
            raise click.ClickException(f"it would fail: {reason}") from None
        click.echo(f"Gas costs at most {ether(signed.gas * signed.max_fee)}.")
        if submit:
            await _submit(chain, signed)
        else:
            click.echo("Nothing was sent. Add --submit to send it.")


def _keep_redeemer_out(config: Config) -> None:
    """Hold the lock on `data_dir` until this process ends, or refuse."""
    with suppress(ConfigError):
        if not dict(config.core).get("cluster") and Gateway(config).data_dir:
            return
    raise ConfigError(
        "a gateway may be redeeming with this key, and two transactions cannot share a nonce; "
        "stop it, or add --beside-redeemer (a displaced redemption is sent again)"
    )


async def _submit(chain: Chain, signed: Signed) -> None:
    click.echo(f"Sending 0x{signed.hash.hex()}")
    unsure = "it may still be mined, so look it up before you send another"
    is_sent, cause = False, ""
    try:
        async with asyncio.timeout(RECEIPT_TIMEOUT):
            while True:
                try:
                    if not is_sent:
                        await chain.send(signed)
                    is_sent, cause = True, ""
                    if (receipt := await chain.receipt(signed.hash)) is not None:
                        break
                except ChainUnavailable as error:
                    if isinstance(error, NodeRefused) and not is_sent:
                        raise click.ClickException(f"{error.cause}; {unsure}") from None
                    cause = f" ({error.cause})"
                await asyncio.sleep(0.5)
    except TimeoutError:
        raise click.ClickException(f"no receipt in {RECEIPT_TIMEOUT} s{cause}; {unsure}") from None
    if not receipt.succeeded:
        raise click.ClickException("it was mined, and reverted")
    click.echo("Mined.")


def _describe(call: Call) -> str:
    match call:
        case Fund(deposit, reserve):
            return f"add {ether(deposit)} to the deposit and {ether(reserve)} to the reserve"
        case WithdrawFees(amount):
            return f"withdraw {ether(amount)} of fees"
    return {
        Unlock: "unlock the deposit and reserve",
        CancelUnlock: "cancel the unlock",
        Withdraw: "withdraw the deposit and reserve",
    }[type(call)]
