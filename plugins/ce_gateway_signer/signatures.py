"""Signing through the `sign_ticket` hook, and the keystore that answers it by default."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar

from ce_gateway import ConfigError, Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway_signer.settings import SignerSettings
from ce_gateway_tickets.keystore import load_key
from ce_gateway_tickets.protocol.keys import Key, checksummed, recover

log = logging.getLogger(__name__)
T = TypeVar("T")

PROBE = b"ce-gateway: which account signs here?"
SLICE = 8


class Slicer:
    """Runs a long batch in slices between other requests, and one such batch at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def map(self, work: Callable[..., T], *columns: Sequence[bytes]) -> list[T]:
        results: list[T] = []
        async with self._lock:
            for result in map(work, *columns):
                results.append(result)
                if len(results) % SLICE == 0:
                    await asyncio.sleep(0)
        return results


class KeystoreSigner:
    """The `sign_ticket` hook for a key in a keystore."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._turns = Slicer()

    @hookimpl
    def sign_ticket(self, messages: Sequence[bytes]) -> list[bytes] | Awaitable[list[bytes]]:
        if len(messages) <= SLICE:
            return list(map(self._key.sign, messages))
        return self._turns.map(self._key.sign, messages)


class Signatures:
    """The signer's account. It signs through the hook, and checks what a plugin signs."""

    address: bytes

    def __init__(self, gateway: Gateway) -> None:
        self._hook = gateway.hooks.sign_ticket
        self._from_plugin = bool(self._hook.implementations)
        self._turns = Slicer()

    @classmethod
    async def open(cls, gateway: Gateway, settings: SignerSettings) -> Self:
        self = cls(gateway)
        if settings.keystore_file or not self._from_plugin:
            gateway.register(KeystoreSigner(await load_key(gateway, settings, "signer")))
        try:
            address = recover(PROBE, (await self._ask([PROBE]))[0])
        except Refusal as refusal:
            raise ConfigError(f"signer: sign_ticket cannot sign: {refusal.message}") from None
        if address is None:
            raise ConfigError("signer: sign_ticket must give r, a low s, and a v of 27 or 28")
        if settings.account not in (None, address):
            raise ConfigError(f"signer.account: the key is that of {checksummed(address)}")
        self.address = address
        return self

    async def sign(self, messages: Sequence[bytes]) -> Sequence[bytes]:
        signatures = await self._ask(messages)
        # A payment is billed once it is recorded, whether or not the orchestrator can verify it.
        if self._from_plugin:
            signers = await self._turns.map(recover, messages, signatures)
            if set(signers) != {self.address}:
                raise _unsigned(f"a signature is not that of {checksummed(self.address)}")
        return signatures

    async def _ask(self, messages: Sequence[bytes]) -> Sequence[bytes]:
        signatures = await self._hook.first(messages=tuple(messages))
        if not (
            isinstance(signatures, list | tuple)
            and len(signatures) == len(messages)
            and all(isinstance(signature, bytes) for signature in signatures)
        ):
            raise _unsigned("it must return a list with the bytes of one signature a message")
        return signatures


def _unsigned(fault: str) -> Refusal:
    log.error("sign_ticket: %s", fault)
    return Refusal(500, fault, reason="signing_failed")
