"""A chunked request's trailers, which aiohttp's parser reads and drops."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from multidict import CIMultiDict

from ce_gateway.proxy.headers import spelled

_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


class TrailerReader:
    """Reads the body a second time, to fill `fields`. It decides nothing about framing."""

    def __init__(self) -> None:
        self.fields: CIMultiDict[str] = CIMultiDict()
        self._done = False
        self._parser = HttpRequestParser(self)
        self._parser.feed_data(_HEAD)
        self.fields.clear()

    def feed(self, data: bytes) -> bool:
        """Says whether it wants more."""
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            return False
        return not self._done

    def on_message_begin(self) -> None:
        if self._done:
            raise ValueError("the next request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.add(spelled(name), value.decode("utf-8", "surrogateescape"))

    def on_message_complete(self) -> None:
        self._done = True
