"""Control routes, and JSON in and out."""

from ce_gateway.routing.json_bodies import (
    encode_json,
    json_response,
    parse_json,
    read_answer,
    read_body,
    read_json,
)
from ce_gateway.routing.router import Router
from ce_gateway.runtime.tasks import shielded

__all__ = [
    "Router",
    "encode_json",
    "json_response",
    "parse_json",
    "read_answer",
    "read_body",
    "read_json",
    "shielded",
]
