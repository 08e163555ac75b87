"""Between HTTP/2's fields and the headers that the rest of the proxy knows."""

from multidict import CIMultiDict

from ce_gateway.proxy.headers import SPELLINGS, spelled
from ce_gateway.proxy.http2.link import Fields


def decoded(fields: Fields) -> CIMultiDict[str]:
    """Pseudo-headers too. libnghttp2 has refused bad names, line breaks and hop-by-hop fields."""
    return CIMultiDict(
        [
            (SPELLINGS.get(name) or spelled(name), value.decode("utf-8", "surrogateescape"))
            for name, value in fields
        ]
    )


def encoded(lines: str) -> list[tuple[bytes, bytes]]:
    """From `Name: value` lines. libnghttp2 lowers the names; peers refuse padded values."""
    fields = []
    for line in lines.encode("utf-8", "surrogateescape").splitlines():
        name, _, value = line.partition(b": ")
        fields.append((name, value.strip()))
    return fields
