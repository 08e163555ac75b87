"""Asks an Ethereum node what became of an authorization."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp

from ce_gateway import Refusal
from ce_gateway.payments import CLOCK_MARGIN
from ce_gateway.routing import parse_json, read_answer
from ce_gateway_tickets.protocol.keys import keccak
from ce_gateway_x402.protocol.authorization import Authorization, word

RPC_SECONDS = 10
#: How many blocks one request for logs may cover, in the order tried. Free plans allow 10 or 5.
SPANS = (500, 50, 10, 5, 1)
#: The most requests for logs in one look at an authorization. The next look goes on from there.
MAX_SEARCHES = 20
#: For the difference between our clock and the chain's, and for short reorganisations.
MARGIN = 60
#: A nonce can also be used while the app works. The search goes back no further than this, since
#: before that the gateway may have been paid with the same nonce, and have forgotten it since.
FURTHEST_BACK = CLOCK_MARGIN - MARGIN
_USED = f"0x{keccak(b'AuthorizationUsed(address,bytes32)').hex()}"
_CANCELED = f"0x{keccak(b'AuthorizationCanceled(address,bytes32)').hex()}"
_TRANSFER = f"0x{keccak(b'Transfer(address,address,uint256)').hex()}"
_STATE = keccak(b"authorizationState(address,bytes32)")[:4]


class ChainError(Exception):
    """A failed call to the node. Its text never has the node's URL, which may hold a key."""


class Outcome(NamedTuple):
    """What became of an authorization. With no transaction, the money never came and never will."""

    transaction: str | None
    #: Whether the payer cancelled the authorization, or spent its nonce on another transfer.
    was_withdrawn: bool = False


@dataclass
class Search:
    """How far the search for one authorization has come, so that a node's limits only slow it."""

    looked_at: float = 0
    blocks_left: range = range(0)
    #: How long before settling began the next pass starts. The first is short, and mostly enough.
    seconds_back: int = MARGIN


class ChainReader:
    """A client of the node at `rpc_url`."""

    def __init__(self, http: aiohttp.ClientSession, url: str, chain_id: int) -> None:
        self._http, self._url, self.id = http, url, chain_id

    async def outcome(self, asset: str, signed: Authorization, search: Search) -> Outcome | None:
        """None while it is open. `valid_after` is when settling began. Raises `ChainError`."""
        try:
            return await self._outcome(asset, signed, search)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ChainError("the node's answer has the wrong shape") from None

    async def _outcome(self, asset: str, signed: Authorization, search: Search) -> Outcome | None:
        if (found := int(await self._call("eth_chainId"), 16)) != self.id:
            raise ChainError(f"the node is on chain {found}, not {self.id}")
        if not search.blocks_left:
            head, now = await self._block("latest")
            call = {"to": asset, "data": f"0x{(_STATE + word(signed.payer) + signed.nonce).hex()}"}
            if not int(await self._call("eth_call", call, hex(head)), 16):
                return Outcome(None) if now > signed.valid_before + MARGIN else None
            first = await self._last_block_before(signed.valid_after - search.seconds_back, head)
            last = await self._last_block_before(signed.valid_before + MARGIN, head)
            search.blocks_left = range(first, last + 1)
            search.seconds_back = FURTHEST_BACK
        if (event := await self._find_use(asset, signed, search)) is None:
            return None
        transaction = event["transactionHash"].lower()
        receipt = await self._call("eth_getTransactionReceipt", transaction)
        own = [each for each in receipt["logs"] if each["address"].lower() == asset]
        return Outcome(transaction) if _paid(own, event, signed) else Outcome(None, True)

    async def _find_use(self, asset: str, signed: Authorization, search: Search) -> Any:
        """The event that used up the nonce, or None if this look does not reach it."""
        topics = [[_USED, _CANCELED], _topic(signed.payer), _topic(signed.nonce)]
        span, *narrower = SPANS
        for _ in range(MAX_SEARCHES):
            if not (blocks := search.blocks_left[:span]):
                break
            wanted = {"fromBlock": hex(blocks[0]), "toBlock": hex(blocks[-1]), "topics": topics}
            try:
                events = await self._call("eth_getLogs", {"address": asset, **wanted})
            except ChainError:
                # Nodes word their limits in many ways, so any failure may mean too wide a span.
                if not narrower:
                    raise
                span, *narrower = narrower
                continue
            if events:
                return events[0]
            search.blocks_left = search.blocks_left[span:]
        return None

    async def _last_block_before(self, moment: int, head: int) -> int:
        """Searches back from the head, so that a node with little history can answer."""
        low = head
        past = head + 1
        step = 64
        while low and (await self._block(hex(low)))[1] >= moment:
            low, past, step = max(low - step, 0), low, step * 4
        while past - low > 1:
            middle = (low + past) // 2
            is_before = (await self._block(hex(middle)))[1] < moment
            low, past = (middle, past) if is_before else (low, middle)
        return low

    async def _block(self, which: str) -> tuple[int, int]:
        block = await self._call("eth_getBlockByNumber", which, False)
        return int(block["number"], 16), int(block["timestamp"], 16)

    async def _call(self, method: str, *params: object) -> Any:
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        timeout = aiohttp.ClientTimeout(total=RPC_SECONDS)
        try:
            async with self._http.post(
                self._url, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                answer = parse_json(await read_answer(response, 8 << 20))
        except (aiohttp.ClientError, TimeoutError, Refusal) as error:
            raise ChainError(f"the node did not answer {method}: {type(error).__name__}") from None
        if answer.get("error") is not None:
            raise ChainError(f"the node refused {method}")
        return answer["result"]


def _paid(events: list[Any], used: Any, signed: Authorization) -> bool:
    """The payer may have spent the nonce on another transfer, so the event alone is not enough."""
    if used["topics"][0] != _USED:
        return False
    if sum(each["topics"][:1] == [_USED] for each in events) > 1:
        # In a batch, each authorization's own transfer comes right after it.
        events = [e for e in events if int(e["logIndex"], 16) > int(used["logIndex"], 16)][:1]
    topics = [_TRANSFER, _topic(signed.payer), _topic(signed.to)]
    return any(e["topics"] == topics and int(e["data"], 16) == signed.value for e in events)


def _topic(value: bytes) -> str:
    return f"0x{word(value).hex()}"
