"""Ethereum JSON-RPC. The node's URL may hold an API key, so no error repeats it."""

import re
from typing import Any, TypeVar

import aiohttp
import msgspec
from eth_abi import abi
from eth_abi.exceptions import DecodingError

from ce_gateway.routing import read_answer
from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.protocol.keys import keccak

T = TypeVar("T")

TIMEOUT = aiohttp.ClientTimeout(total=10)
MAX_REPLY = 16 << 20
#: A block's tag, or the hash that pins several reads to one block.
At = str | dict[str, object]


class NodeRefused(ChainUnavailable):
    def __init__(self, method: str, said: str) -> None:
        super().__init__(f"the node refused {method}: {said}")
        self.said = said


class Quantity(int):
    """A number that travels as hex."""


class Data(bytes):
    """Bytes that travel as hex."""


class _Error(msgspec.Struct):
    message: str = ""


class _Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"")
    error: _Error | None = None


def _from_hex(shape: type, text: Any) -> Quantity | Data:
    if not isinstance(text, str) or not text.startswith("0x"):
        raise ValueError("expected hex")
    return Quantity(text, 16) if shape is Quantity else Data(bytes.fromhex(text[2:]))


def to_hex(data: bytes) -> str:
    return f"0x{data.hex()}"


def calldata(signature: str, *arguments: object) -> bytes:
    """`signature` is canonical, such as `claimableReserve(address,address)`."""
    types = re.findall(r"\([^()]*\)|\w+", signature[signature.index("(") + 1 : -1])
    return keccak(signature.encode())[:4] + abi.encode(types, arguments)


class Node:
    def __init__(self, url: str, http: aiohttp.ClientSession) -> None:
        self._url = url
        self._http = http

    async def ask(self, shape: type[T], method: str, *params: object) -> T:
        body = await self._post({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        try:
            reply = msgspec.json.decode(body, type=_Reply)
            if reply.error is None:
                return msgspec.json.decode(reply.result, type=shape, dec_hook=_from_hex)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise ChainUnavailable(f"the node's answer to {method} is not understood") from None
        raise NodeRefused(method, re.sub(r"[^ -~]", "?", reply.error.message[:200]))

    async def read(
        self, contract: bytes, signature: str, *arguments: object, returns: str, at: At = "latest"
    ) -> tuple[Any, ...]:
        call = {"to": to_hex(contract), "data": to_hex(calldata(signature, *arguments))}
        output = await self.ask(Data, "eth_call", call, at)
        try:
            return abi.decode(returns.split(","), bytes(output))
        except (DecodingError, ValueError, OverflowError):
            raise ChainUnavailable(f"{to_hex(contract)} does not answer {signature}") from None

    async def _post(self, request: object) -> bytes:
        try:
            async with self._http.post(
                self._url, json=request, timeout=TIMEOUT, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise ChainUnavailable(f"the node answered HTTP {response.status}")
                return await read_answer(response, MAX_REPLY)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ChainUnavailable(f"cannot reach the node ({type(error).__name__})") from None
        except ValueError as error:
            raise ChainUnavailable(f"the node: {error}") from None
