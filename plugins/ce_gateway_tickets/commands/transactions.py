"""An operator's own transactions, from outside the gateway."""

import asyncio
from contextlib import suppress

import click

from ce_gateway import ConfigError
from ce_gateway.gateway import Config, Gateway
from ce_gateway_tickets.chain.interface import (
    Call,
    CancelUnlock,
    Chain,
    ChainUnavailable,
    Fund,
    Reverted,
    SignedTransaction,
    Unlock,
    Withdraw,
    WithdrawFees,
)
from ce_gateway_tickets.chain.rpc import NodeRefused
from ce_gateway_tickets.commands.connection import connected, ether, keys_of
from ce_gateway_tickets.protocol.keys import checksummed

RECEIPT_TIMEOUT = 120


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


async def _submit(chain: Chain, signed: SignedTransaction) -> None:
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
