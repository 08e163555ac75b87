"""How a call can end, and what each ending costs."""

from enum import StrEnum

from multidict import MultiMapping

from ce_gateway.payments.tariffs import Served

#: At a fixed price, how long an app may still answer after its client has left.
GRACE_SECONDS = 2
#: The outcomes that are the client's own doing.
BY_CLIENT = ("client_left", "client_stop", "insufficient_funds")
GRPC_DEADLINE_EXCEEDED = "4"


class Ending(StrEnum):
    #: A whole good answer, an opened WebSocket, or a reservation.
    SERVED = "served"
    #: After a good answer began, the client left, stalled, stopped paying or made the app fail.
    CUT_BY_CLIENT = "cut by the client"
    #: The client left before any answer.
    ABANDONED = "abandoned"
    #: The gateway or a plugin refused it, or the app gave an error or a redirect.
    REFUSED = "refused"
    #: The app or the gateway broke off.
    BROKEN = "broken"


#: What its tariff is asked to charge for.
CHARGED_FOR = {
    Ending.SERVED: Served.ALL,
    Ending.CUT_BY_CLIENT: Served.ALL,
    Ending.ABANDONED: Served.NOTHING,
    Ending.REFUSED: Served.NOTHING,
    Ending.BROKEN: Served.PART,
}


def grpc_error(fields: MultiMapping[str] | None) -> str:
    """The status in these headers or trailers, unless it says that all is well."""
    status = fields.get("grpc-status", "0").strip() if fields else "0"
    return "" if status == "0" else status or "2"
