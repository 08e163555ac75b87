"""Sells /upscale by the pixels of the PNG that comes back: a meter, for what no rule can count.

It needs a rail, such as [customers].
"""

import struct
from collections.abc import Callable
from decimal import Decimal

from ce_gateway import Flow, Refusal, Response, hookimpl
from ce_gateway.payments import Meter, Rates

RATES = Rates({"pixels": Decimal("0.000000002")})
MOST = {"pixels": 8192 * 8192}
#: A PNG's width and height end this far into it.
HEAD = 24


class Pixels(Meter):
    head = b""

    def read(self, response: Response) -> Callable[[bytes], bytes]:
        # Until the size is known it is the most, so that no other format is free.
        self.counts = dict(MOST)
        self.estimated = True
        return self.look

    def look(self, chunk: bytes) -> bytes:
        self.head += chunk[: HEAD - len(self.head)]
        if self.estimated and len(self.head) == HEAD and self.head.startswith(b"\x89PNG"):
            width, height = struct.unpack(">II", self.head[16:])
            self.counts = {"pixels": width * height}
            self.estimated = False
        return chunk


@hookimpl
def meter_usage(flow: Flow) -> Meter:
    if flow.kind == "call" and flow.request.path_components != ("upscale",):
        raise Refusal(403, "only /upscale is for sale", reason="not_for_sale")
    flow.request.headers["Accept-Encoding"] = "identity"
    return Pixels(RATES, MOST)
