"""Whole WebSocket messages, for when a plugin wants them."""

from collections.abc import Iterator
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
                    whole, self._message = bytes(self._message), bytearray()
                    yield WebSocketMessage(whole, self._from_client, is_text)

    def framed(self, message: WebSocketMessage) -> bytes:
        content = b"" + message.content
        return bytes(self._writer.send_data(content.decode() if message.is_text else content))

    def close(self, code: int, reason: str = "") -> bytes:
        return bytes(self._writer.close(code, reason or None))
