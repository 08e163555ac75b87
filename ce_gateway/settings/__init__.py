"""Building blocks for configuration sections."""

from ce_gateway.addresses.hosts import names_loopback
from ce_gateway.addresses.urls import base_url, http_url
from ce_gateway.settings.fields import (
    Address,
    Amount,
    AnyCase,
    BaseUrl,
    Duration,
    Grants,
    Interval,
    ListenAddress,
    LocalPath,
    Size,
    written,
)
from ce_gateway.settings.files import read_text, write_secret
from ce_gateway.settings.header_files import parse_header, parse_header_lines
from ce_gateway.settings.section import Listener, Section, SuppliedCertificate, suggestion

__all__ = [
    "Address",
    "Amount",
    "AnyCase",
    "BaseUrl",
    "Duration",
    "Grants",
    "Interval",
    "ListenAddress",
    "Listener",
    "LocalPath",
    "Section",
    "Size",
    "SuppliedCertificate",
    "base_url",
    "http_url",
    "names_loopback",
    "parse_header",
    "parse_header_lines",
    "read_text",
    "suggestion",
    "write_secret",
    "written",
]
