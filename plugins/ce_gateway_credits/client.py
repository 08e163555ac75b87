"""The part of the CE HTTP API that payment needs. Ids and signatures are lowercase hex."""

from typing import Annotated, TypeVar

import aiohttp
import msgspec

from ce_gateway import Refusal
from ce_gateway.routing import parse_json, read_answer
from ce_gateway_credits.values import Digits, Id, Signature

T = TypeVar("T")
PAGE = 500
MAX_ANSWER_BYTES = 64 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=10)


class NodeError(Exception):
    """A call to the node that failed.

    `status` is the node's, or None if there was no usable answer.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Status(msgspec.Struct):
    """A node's answer to `/status`."""

    node_id: Id
    height: int
    free: Digits
    #: Only our own node reports these two.
    burn_bps: Annotated[int, msgspec.Meta(ge=0, le=10_000)] | None = None
    block_ms: Annotated[int, msgspec.Meta(ge=1, le=10**15)] = 10_000


class _Economy(msgspec.Struct):
    economy: bool = True


class Channel(msgspec.Struct, frozen=True):
    """An open channel on the ledger.

    Checked once, as `_Listed`, because a stored one is decoded with every payment.
    """

    channel_id: str
    payer: str
    host: str
    capacity: str
    expiry_height: int


class _Listed(msgspec.Struct):
    channel_id: Id
    payer: Id
    host: Id
    capacity: Digits
    expiry_height: int


class Row(msgspec.Struct, frozen=True):
    """A confirmed transaction, as one node sees it."""

    tx_id: str
    height: int
    kind: str
    amount: Digits
    direction: str


class _Opened(msgspec.Struct):
    channel_id: Id


class _Signed(msgspec.Struct):
    payer_sig: Signature


class NodeClient:
    """A client of one CE node.

    A write that returns has been queued. Only a later read shows that it took effect.
    """

    def __init__(self, http: aiohttp.ClientSession, url: str, token: str) -> None:
        self._http = http
        self.url = url
        self._authorization = {"Authorization": f"Bearer {token}"}

    async def status(self) -> Status:
        content = await self._call("/status", None)
        if not self._parse(_Economy, "/status", content).economy:
            raise NodeError(
                f"the CE node at {self.url} has no ledger, like the public node since July 2026; "
                "use the built-in [node], or a public node of June 2026"
            )
        return self._parse(Status, "/status", content)

    async def channels(self) -> list[Channel]:
        """The confirmed open channels of every node."""
        listed = await self._read(list[_Listed], "/channels")
        return [Channel(*msgspec.structs.astuple(each)) for each in listed]

    async def transactions(self, node_id: str, since: int) -> list[Row]:
        """A node's transactions from the height `since` on."""
        rows: dict[str, Row] = {}
        cursor = ""
        while True:
            page = await self._read(list[Row], f"/transactions/{node_id}?limit={PAGE}{cursor}")
            rows.update((row.tx_id, row) for row in page if row.height >= since)
            if len(page) < PAGE or page[-1].height < since:
                return list(rows.values())
            # A page may end inside a block, so read that block again unless it filled the page.
            cursor = f"&before={page[-1].height + (page[0].height > page[-1].height)}"

    async def open_channel(self, host: str, capacity: int, expiry_height: int = 0) -> str:
        body = {"host": host, "capacity": str(capacity), "expiry_height": expiry_height}
        return (await self._read(_Opened, "/channels/open", body)).channel_id

    async def sign_receipt(self, channel_id: str, host: str, cumulative: int) -> str:
        body = {"channel_id": channel_id, "host": host, "cumulative": str(cumulative)}
        return (await self._read(_Signed, "/channels/receipt", body)).payer_sig

    async def close_channel(self, channel_id: str, cumulative: int, payer_sig: str) -> None:
        body = {"cumulative": str(cumulative), "payer_sig": payer_sig}
        await self._call(f"/channels/{channel_id}/close", body)

    async def expire_channel(self, channel_id: str) -> None:
        await self._call(f"/channels/{channel_id}/expire", {})

    async def _read(self, kind: type[T], path: str, body: object = None) -> T:
        return self._parse(kind, path, await self._call(path, body))

    def _parse(self, kind: type[T], path: str, content: bytes) -> T:
        try:
            answer: T = parse_json(content, kind)
        except Refusal as error:
            raise NodeError(f"{self.url}{path} is not a CE node with a ledger: {error}") from None
        return answer

    async def _call(self, path: str, body: object) -> bytes:
        try:
            async with self._http.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers=None if body is None else self._authorization,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as answer:
                content = await read_answer(answer, MAX_ANSWER_BYTES)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__
            raise NodeError(f"cannot reach the CE node at {self.url} ({cause})") from None
        except ValueError as error:
            raise NodeError(f"the CE node, at {path}: {error}") from None
        if answer.status == 401:
            raise NodeError(f"the CE node at {self.url} refuses the API token", 401)
        if answer.status >= 300:
            said = content[:200].decode(errors="replace")
            text = f"the CE node answered {answer.status} to {path}: {said!r}"
            raise NodeError(text, answer.status)
        return content
