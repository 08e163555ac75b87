"""gRPC-Web puts its trailers in the body's last frame, so a 200 may yet be an error."""

import binascii
import re

from multidict import CIMultiDict

TYPE = "application/grpc-web"
MAX_TRAILERS = 64 << 10
_PREFIX, _IS_TRAILERS = 5, 0x80
#: In the text form, each frame may be padded by itself.
_BASE64_RUN = re.compile(rb"[^=]+=*")


class GrpcWebReader:
    """Sees each chunk of an answer. It keeps only the frame of trailers."""

    def __init__(self, content_type: str) -> None:
        self._is_text = content_type.lower().startswith(f"{TYPE}-text")
        self._text = self._prefix = self._trailers = b""
        self._left = 0
        self._in_trailers = self.has_messages = False

    @property
    def trailers(self) -> CIMultiDict[str]:
        lines = (line.partition(":") for line in self._trailers.decode("latin-1").splitlines())
        return CIMultiDict((name.strip(), value.strip()) for name, _, value in lines)

    def feed(self, chunk: bytes) -> bytes:
        data = self._decoded(chunk) if self._is_text else chunk
        at = 0
        while at < len(data):
            if self._left:
                end = min(at + self._left, len(data))
                if self._in_trailers and len(self._trailers) < MAX_TRAILERS:
                    self._trailers += data[at:end]
                self._left -= end - at
            else:
                end = at + _PREFIX - len(self._prefix)
                self._read_prefix(self._prefix + data[at:end])
            at = end
        return chunk

    def _read_prefix(self, prefix: bytes) -> None:
        self._prefix = prefix if len(prefix) < _PREFIX else b""
        if not self._prefix:
            self._in_trailers = bool(prefix[0] & _IS_TRAILERS)
            self.has_messages |= not self._in_trailers
            self._left = int.from_bytes(prefix[1:])

    def _decoded(self, chunk: bytes) -> bytes:
        text = self._text + chunk.translate(None, b"\r\n")
        whole = len(text) - len(text) % 4
        self._text = text[whole:]
        try:
            return b"".join(map(binascii.a2b_base64, _BASE64_RUN.findall(text, 0, whole)))
        except binascii.Error:
            return b""
