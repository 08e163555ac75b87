"""The status of each named error on the orchestrator's listener."""

from ce_gateway.apps.fleet import UnknownRunner
from ce_gateway.apps.runner import PathNotAllowed
from ce_gateway.apps.slots import CapacityExhausted
from ce_gateway.apps.spec import InvalidRunner
from ce_gateway.livepeer.heartbeats import BadCredential, StaticRunnerId, TooManyRunners
from ce_gateway.livepeer.session import UnknownSession

STATUSES: dict[type[Exception], int] = {
    InvalidRunner: 400,
    BadCredential: 401,
    StaticRunnerId: 403,
    PathNotAllowed: 403,
    UnknownRunner: 404,
    UnknownSession: 404,
    CapacityExhausted: 503,
    TooManyRunners: 503,
}
