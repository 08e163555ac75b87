"""Ethereum JSON-RPC. The node's URL may hold an API key, so no error repeats it."""

import asyncio
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic
from typing import Any, TypeVar

import aiohttp
import msgspec
from eth_abi import abi
from eth_abi.exceptions import DecodingError

from ce_gateway.routing import read_answer
from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.protocol.keys import keccak

T = TypeVar("T")

#: Seconds for a call, with all of its tries.
DEADLINE = 10
#: Between tries. A provider's machines differ by a block or so, which passes within these.
PAUSES = (0.05, 0.1, 0.2, 0.4)
MAX_RETRY_AFTER = 60
MAX_REPLY = 16 << 20
#: A block's tag, or the hash that pins several reads to one block.
At = str | dict[str, object]

_LIMIT_CODES = (429, -32005)
#: How providers say that they are busy or behind, which is no verdict on the call.
_NO_VERDICT = re.compile(
    r"rate.?limit|too many requests|capacity|quota|time(d )?out|unavailable"
    r"|(header|block).* not found|unknown block|not currently canonical",
    re.IGNORECASE,
)


class NodeRefused(ChainUnavailable):
    """The node has answered a call with an error."""

    def __init__(self, method: str, said: str) -> None:
        super().__init__(f"the node refused {method}: {said}")
        self.said = said


class _Passing(ChainUnavailable):
    """Another try may do better."""


class Quantity(int):
    """A number that travels as hex."""


class Data(bytes):
    """Bytes that travel as hex."""


class _Error(msgspec.Struct):
    message: str = ""
    code: Any = None


class _Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"")
    error: _Error | None = None


def _from_hex(shape: type, text: Any) -> Quantity | Data:
    if not isinstance(text, str) or not text.startswith("0x"):
        raise ValueError("expected hex")
    return Quantity(text, 16) if shape is Quantity else Data(bytes.fromhex(text[2:]))


def _seconds(retry_after: str) -> float:
    with suppress(ValueError, OverflowError):
        if retry_after.isdecimal():
            return int(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def to_hex(data: bytes) -> str:
    return f"0x{data.hex()}"


def calldata(signature: str, *arguments: object) -> bytes:
    """`signature` is canonical, such as `claimableReserve(address,address)`."""
    types = re.findall(r"\([^()]*\)|\w+", signature[signature.index("(") + 1 : -1])
    return keccak(signature.encode())[:4] + abi.encode(types, arguments)


class RpcNode:
    """A client of one node, which retries and obeys its rate limit."""

    def __init__(self, url: str, http: aiohttp.ClientSession) -> None:
        self._url = url
        self._http = http
        self._quiet_until = 0.0

    async def ask(self, shape: type[T], method: str, *params: object) -> T:
        """Every method is safe to repeat: a transaction runs once, however often it is sent."""
        deadline = monotonic() + DEADLINE
        try:
            async with asyncio.timeout(DEADLINE):
                for pause in PAUSES:
                    try:
                        return await self._ask_once(shape, method, params, deadline)
                    except _Passing:
                        pass
                    except NodeRefused as error:
                        if "revert" in error.said.lower() or method == "eth_sendRawTransaction":
                            raise
                    await asyncio.sleep(pause)
                return await self._ask_once(shape, method, params, deadline)
        except TimeoutError:
            raise ChainUnavailable("cannot reach the node (TimeoutError)") from None

    async def _ask_once(self, shape: type[T], method: str, params: object, deadline: float) -> T:
        if self._quiet_until >= deadline:
            raise ChainUnavailable("the node limits our rate, and has asked us to wait")
        if (wait := self._quiet_until - monotonic()) > 0:
            await asyncio.sleep(wait)
        body = await self._post({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        try:
            reply = msgspec.json.decode(body, type=_Reply)
            if reply.error is None:
                return msgspec.json.decode(reply.result, type=shape, dec_hook=_from_hex)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise _Passing(f"the node's answer to {method} is not understood") from None
        said = re.sub(r"[^ -~]", "?", reply.error.message[:200])
        is_busy = reply.error.code in _LIMIT_CODES or _NO_VERDICT.search(said)
        if is_busy and "revert" not in said.lower():
            raise _Passing(f"the node could not answer {method}: {said}")
        raise NodeRefused(method, said)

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
            async with self._http.post(self._url, json=request, allow_redirects=False) as response:
                if (status := response.status) == 200:
                    return await read_answer(response, MAX_REPLY)
                text = f"the node answered HTTP {status}"
                if status not in (408, 429) and status < 500:
                    raise ChainUnavailable(text)
                wait = min(_seconds(response.headers.get("Retry-After", "")), MAX_RETRY_AFTER)
                self._quiet_until = max(self._quiet_until, monotonic() + wait)
                raise _Passing(text)
        except aiohttp.ClientError as error:
            is_down = isinstance(error, aiohttp.ClientConnectorError)
            text = f"cannot reach the node ({type(error).__name__})"
            raise (ChainUnavailable if is_down else _Passing)(text) from None
        except ValueError as error:
            raise ChainUnavailable(f"the node: {error}") from None
