"""What the gateway asks of a card processor, and the fields of Stripe's objects that it reads."""

from typing import Protocol

from msgspec import Struct

from ce_gateway import Refusal


class Session(Struct, frozen=True):
    """A Checkout Session."""

    id: str
    status: str | None
    payment_status: str
    livemode: bool
    client_reference_id: str | None = None
    currency: str | None = None
    amount_subtotal: int | None = None
    payment_intent: str | None = None
    url: str | None = None


class Refund(Struct, frozen=True):
    """Money that the seller has paid back."""

    id: str
    amount: int
    currency: str
    status: str | None = None
    payment_intent: str | None = None

    @property
    def took_money(self) -> bool:
        """A status that is new to us counts as money gone."""
        return self.status not in ("failed", "canceled")


class BalanceChange(Struct, frozen=True):
    """Money that a dispute has moved, in cents."""

    amount: int


class Dispute(Struct, frozen=True):
    """A card holder's claim against a payment, or its bank's inquiry."""

    id: str
    amount: int
    currency: str
    status: str
    payment_intent: str | None = None
    balance_transactions: tuple[BalanceChange, ...] = ()

    @property
    def took_money(self) -> bool:
        """A status that is new to us counts as money gone."""
        if self.status == "prevented":  # With or without paying the buyer back.
            return sum(each.amount for each in self.balance_transactions) < 0
        return not (self.is_inquiry or self.is_cleared)

    @property
    def is_inquiry(self) -> bool:
        return self.status.startswith("warning_")

    @property
    def is_cleared(self) -> bool:
        """It has ended, and the seller keeps the money."""
        return self.status in ("won", "warning_closed")


class Subject(Struct, frozen=True):
    """The object of an event. Only its ids are read, which every API version has."""

    id: str = ""
    payment_intent: str | None = None


class EventData(Struct, frozen=True):
    object: Subject


class Event(Struct, frozen=True):
    """News of a change at Stripe."""

    id: str
    type: str
    data: EventData
    created: int = 0


FRAUD_WARNING = "radar.early_fraud_warning.created"
EVENT_TYPES = (
    "checkout.session.completed",
    "checkout.session.async_payment_succeeded",
    "checkout.session.async_payment_failed",
    "checkout.session.expired",
    "refund.created",
    "refund.updated",
    "refund.failed",
    "charge.refunded",
    "charge.dispute.created",
    "charge.dispute.updated",
    "charge.dispute.closed",
    "charge.dispute.funds_withdrawn",
    "charge.dispute.funds_reinstated",
    FRAUD_WARNING,
)


class ProcessorFailed(Refusal):
    """A call has failed. A buyer gets the plain message, and the operator gets `cause`."""

    def __init__(self, cause: str, answered: int | None = None) -> None:
        text = "the card processor is unavailable; try again"
        super().__init__(503, text, reason="stripe_unavailable", headers={"Retry-After": "5"})
        self.cause = cause
        #: The status of the processor's answer, if there was one.
        self.answered = answered


class Processor(Protocol):
    """Stripe, or the built-in stand-in. Each method may raise `ProcessorFailed`."""

    async def create_session(
        self, order_id: str, cents: int, expires: int, success_url: str, cancel_url: str
    ) -> Session: ...

    async def session(self, session_id: str) -> Session: ...

    async def session_of(self, intent: str) -> str | None:
        """The id of the session that made a payment."""

    async def has_failed(self, intent: str) -> bool:
        """Whether a payment by a slow method has ended with no money."""

    async def refunds(self, intent: str) -> list[Refund]: ...

    async def disputes(self, intent: str) -> list[Dispute]: ...

    async def refund(self, intent: str, cents: int | None, idempotency_key: str) -> None:
        """With no `cents`, all that is left."""
