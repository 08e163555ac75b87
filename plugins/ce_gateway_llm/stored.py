"""What a server stores for the Responses API belongs to one payer, and lies on one runner."""

import asyncio
import logging
from collections.abc import Awaitable, Iterator

import msgspec
from msgspec import Raw

from ce_gateway import Flow, Refusal, Response
from ce_gateway.forwarding import chained
from ce_gateway_llm.orders import Order
from ce_gateway_llm.servers import LLAMA_CPP, OLLAMA
from ce_gateway_pricing.jobs.ids import Claim, Ids, owner_of, pin
from ce_gateway_pricing.reading.answers import Tap, json_texts
from ce_gateway_pricing.reading.fields import UNREADABLE, bad_field, decoded, is_empty

log = logging.getLogger(__name__)

SCOPE = "responses"
KEEP_SECONDS = 7 * 86400
#: Of one request, and of one answer.
MAX_IDS = 1000


class _Item(msgspec.Struct):
    """An item of a response's input or output."""

    id: str | None = None
    type: str | None = None
    role: str | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or not (self.type or self.role)


class _Answer(msgspec.Struct):
    """A whole answer, or an event. Its other objects may echo ids of the client's choosing."""

    id: str | None = None
    output: list[_Item] | None = None
    item: _Item | None = None
    response: "_Answer | None" = None

    def ids(self) -> Iterator[str | None]:
        yield self.id
        yield from (each.id for each in (*(self.output or ()), self.item) if each)
        yield from self.response.ids() if self.response else ()


_decode_answer = msgspec.json.Decoder(_Answer).decode
_decode_input = msgspec.json.Decoder(list[_Item | str | None]).decode


class StoredResponses:
    """The owner and the runner of each id that the Responses API has given out."""

    def __init__(self, ids: Ids) -> None:
        self._ids = ids

    async def find(self, flow: Flow, order: Order) -> None:
        """Send the call to the runner that has what it names."""
        named = dict(_named_by(order))
        if len(named) > MAX_IDS:
            raise bad_field("input", f"may refer to {MAX_IDS} stored items at most")
        found = await asyncio.gather(*(self._ids.claims(SCOPE, name) for name in named))
        needed = []
        owner = owner_of(flow)
        for field, claims in zip(named.values(), found, strict=True):
            claim = next((each for each in claims if each.owner == owner), None)
            # A wallet has not shown itself yet, so `require_owner` looks again.
            claim = claim or next((each for each in claims if not (owner and each.owner)), None)
            if claim is None or flow.pinned not in (None, claim.runner) or not pin(flow, claim):
                raise _unknown(field)
            needed.append((field, claim))
        if needed:
            flow.notes[Claim] = needed

    def require_owner(self, flow: Flow) -> None:
        for field, claim in flow.notes[Claim]:
            if claim.owner not in ("", owner_of(flow)):
                raise _unknown(field)

    def note_ids(self, flow: Flow, order: Order, response: Response) -> None:
        if (tap := self._tap(flow, order, response)) is not None:
            earlier = response.stream
            response.stream = chained(tap, earlier) if callable(earlier) else earlier and tap

    def _tap(self, flow: Flow, order: Order, response: Response) -> Tap | None:
        """It gives each id of the answer to the store, before the client has it."""
        if order.server in (LLAMA_CPP, OLLAMA) or order.values.get("store") == Raw(b"false"):
            return None
        seen: set[str | None] = {None}

        def take(text: bytes) -> None:
            try:
                ids = _decode_answer(text).ids() if b'"id"' in text else ()
                new = [each for each in dict.fromkeys(ids) if each and each not in seen]
                if new := new[: max(MAX_IDS - len(seen), 0)]:
                    seen.update(new)
                    _unawaited(self._ids.keep(flow, SCOPE, new, KEEP_SECONDS))
            except (*UNREADABLE, Refusal):
                return

        return json_texts(response, flow.keep, take)


def _named_by(order: Order) -> Iterator[tuple[str, str]]:
    """Each id, with the field that has it."""
    values = order.values
    for field in ("previous_response_id", "conversation"):
        if field in values and not is_empty(values[field]) and field not in order.model.allowed:
            name = decoded(values[field], field)
            if not isinstance(name := name.get("id") if isinstance(name, dict) else name, str):
                raise bad_field(field, "must be an id")
            yield name, field
    if "input" in values and memoryview(values["input"])[0] == ord("["):
        try:
            items = _decode_input(values["input"])
        except UNREADABLE:
            raise bad_field("input", "must be a text, or a list of items") from None
        for item in items:
            if isinstance(item, _Item) and item.id and item.is_reference:
                yield item.id, "input"


def _unknown(field: str) -> Refusal:
    return Refusal(404, f"{field}: nothing of yours is stored under this id", reason="unknown_id")


def _unawaited(storing: Awaitable[None]) -> None:
    def done(task: asyncio.Future[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            log.warning("a response's id was not kept: %s", error)

    asyncio.ensure_future(storing).add_done_callback(done)
