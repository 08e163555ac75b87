"""The Host header: whether it is well formed, and whether it is one of ours."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from ce_gateway.addresses.destination import parse_ip

AUTHORITY = re.compile(r"(?:[A-Za-z0-9_.~-]{0,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::[0-9]{0,5})?")


def host_name(authority: str) -> str:
    """In lower case, without a port, brackets or a final dot."""
    return re.sub(r"\.?(?::[0-9]*)?$", "", authority.lower(), count=1).strip("[]")


def same_authority(first: str, second: str) -> bool:
    """Either default port counts as none, since TLS may end in front of us."""
    return _bare(first) == _bare(second)


def names_loopback(host: str) -> bool:
    """Whether a URL's host leads each client to its own machine."""
    try:
        return parse_ip(host).is_loopback
    except ValueError:
        return f".{host_name(host)}".endswith(".localhost")


def is_named(authority: str, names: Collection[str]) -> bool:
    """Whether it is this machine's loopback, or a host that the configuration has."""
    name = host_name(authority)
    is_loopback = name in ("localhost", "127.0.0.1", "::1") or name.endswith(".localhost")
    return is_loopback or any(fnmatchcase(name, pattern) for pattern in names)


def is_ours(authority: str, names: Collection[str]) -> bool:
    """Any other name may be a page's own, made to resolve to this machine."""
    try:
        return parse_ip(host_name(authority)) is not None
    except ValueError:
        return is_named(authority, names)


def _bare(authority: str) -> str:
    return authority.lower().removesuffix(":80").removesuffix(":443")
