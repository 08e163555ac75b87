"""Control routes, and JSON in and out."""

from ce_gateway.routing.blocks import blocked_payers, is_blocked
from ce_gateway.routing.json_bodies import (
    encode_json,
    json_response,
    parse_json,
    read_answer,
    read_body,
    read_json,
)
from ce_gateway.routing.listing import Listing
from ce_gateway.routing.pages import bad_query, limit_of, require_known
from ce_gateway.routing.router import Router
from ce_gateway.runtime.tasks import shielded

__all__ = [
    "Listing",
    "Router",
    "bad_query",
    "blocked_payers",
    "encode_json",
    "is_blocked",
    "json_response",
    "limit_of",
    "parse_json",
    "read_answer",
    "read_body",
    "read_json",
    "require_known",
    "shielded",
]
