"""The status of each named error on the orchestrator's listener."""

from ce_gateway.runners.registry import (
    BadCredential,
    StaticRunnerId,
    TooManyRunners,
    UnknownRunner,
)
from ce_gateway.runners.runner import PathNotAllowed
from ce_gateway.runners.spec import InvalidRunner
from ce_gateway.sessions.session import UnknownSession
from ce_gateway.sessions.slots import CapacityExhausted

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
