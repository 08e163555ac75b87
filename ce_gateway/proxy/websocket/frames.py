"""WebSocket frames: whole messages for a plugin, or just where each frame ends."""

from collections.abc import Callable, Iterator
from typing import Any

from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, ParseFailed

from ce_gateway.flow import WebSocketMessage


class Direction:
    """Reads what one side sends, and frames it again for the other."""

    def __init__(self, from_client: bool, limit: int) -> None:
        self._from_client = from_client
        self._limit = limit
        self._reader = FrameProtocol(client=not from_client, extensions=[])
        self._writer = FrameProtocol(client=from_client, extensions=[])
        self._message = bytearray()
        self._closed = False

    @property
    def buffered(self) -> int:
        return len(self._message)

    def feed(self, data: bytes) -> Iterator[WebSocketMessage | bytes]:
        """Each whole message, and each control frame ready to be sent on. Raises `ParseFailed`."""
        if self._closed:
            return
        self._reader.receive_bytes(data)
        for frame in self._reader.received_frames():
            payload: Any = frame.payload
            if frame.opcode is Opcode.CLOSE:
                self._closed = True
                yield self.close(*payload)
            elif frame.opcode.iscontrol():
                send = self._writer.ping if frame.opcode is Opcode.PING else self._writer.pong
                yield bytes(send(payload))
            else:
                is_text = frame.opcode is Opcode.TEXT
                self._message += payload.encode() if is_text else payload
                if len(self._message) > self._limit:
                    raise ParseFailed("the message is too big", CloseReason.MESSAGE_TOO_BIG)
                if frame.message_finished:
                    whole = bytes(self._message)
                    self._message = bytearray()
                    yield WebSocketMessage(whole, self._from_client, is_text)

    def framed(self, message: WebSocketMessage) -> bytes:
        content = b"" + message.content
        return bytes(self._writer.send_data(content.decode() if message.is_text else content))

    def close(self, code: int, reason: str = "") -> bytes:
        return bytes(self._writer.close(code, reason or None))


class Boundaries:
    """Passes one direction's bytes on unread, so that a close frame can go between two frames."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        #: What is still to come of the current frame's payload, or what has come of its header.
        self._left, self._head = 0, b""
        self._closing: bytes | None = None
        self.closed = False

    def pass_on(self, data: bytes) -> None:
        if self._closing is None and not self._left and not self._head and len(data) > 1:
            size = data[1]
            # Most often it is one small frame.
            if size & 127 < 126 and len(data) == (size + 2 if size < 128 else size - 122):
                return self._send(data)
        if self.closed:
            return
        at = 0
        while at < len(data) and (self._closing is None or self._left or self._head):
            at = self._advance(data, at)
        self._send(data[:at])
        self._close_if_between()

    def close(self, frame: bytes) -> None:
        self._closing = frame
        self._close_if_between()

    def _close_if_between(self) -> None:
        if self._closing is not None and not (self._left or self._head or self.closed):
            self.closed = True
            self._send(self._closing)

    def _advance(self, data: bytes, at: int) -> int:
        if self._left:
            step = min(self._left, len(data) - at)
            self._left -= step
            return at + step
        head = self._head + data[at : at + 14]
        size = head[1] & 127 if len(head) > 1 else 0
        end = {126: 4, 127: 10}.get(size, 2)
        whole = end + 4 * (len(head) > 1 and head[1] > 127)
        if len(head) < whole:
            self._head = head
            return len(data)
        at += whole - len(self._head)
        self._left = size if end == 2 else int.from_bytes(head[2:end])
        self._head = b""
        return at
