"""WebSocket frames (RFC 6455), for when a plugin wants whole messages."""

import os
from collections.abc import Iterator

TEXT, BINARY, CLOSE = 1, 2, 8
PROTOCOL_ERROR, TOO_BIG, INTERNAL_ERROR = 1002, 1009, 1011


class BadFrame(Exception):
    def __init__(self, close_code: int) -> None:
        super().__init__(close_code)
        self.close_code = close_code


class MessageReader:
    """Yields (opcode, payload) for each control frame and each reassembled message."""

    def __init__(self, masked: bool, limit: int) -> None:
        self._masked = masked
        self._limit = limit
        self._buffer = bytearray()
        self._opcode = 0
        self._message = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        self._buffer += data
        while (frame := self._frame()) is not None:
            final, opcode, payload = frame
            if opcode >= CLOSE:
                yield opcode, payload
                continue
            if bool(opcode) == bool(self._opcode):
                raise BadFrame(PROTOCOL_ERROR)
            self._opcode = self._opcode or opcode
            self._message += payload
            if final:
                message = self._opcode, bytes(self._message)
                self._opcode, self._message = 0, bytearray()
                yield message

    def _frame(self) -> tuple[bool, int, bytes] | None:
        buffer = self._buffer
        if len(buffer) < 2:
            return None
        final, opcode, size = bool(buffer[0] & 0x80), buffer[0] & 0x0F, buffer[1] & 0x7F
        if buffer[0] & 0x70 or opcode & 7 > 2 or bool(buffer[1] & 0x80) != self._masked:
            raise BadFrame(PROTOCOL_ERROR)
        if opcode >= CLOSE and (size > 125 or not final):
            raise BadFrame(PROTOCOL_ERROR)
        start = {126: 4, 127: 10}.get(size, 2)
        if len(buffer) < start:
            return None
        if start > 2:
            size = int.from_bytes(buffer[2:start])
        if opcode < CLOSE and size + len(self._message) > self._limit:
            raise BadFrame(TOO_BIG)
        body = start + 4 * self._masked
        if len(buffer) < body + size:
            return None
        key, payload = bytes(buffer[start:body]), bytes(buffer[body : body + size])
        del buffer[: body + size]
        return final, opcode, _mask(payload, key) if key else payload


def frame(opcode: int, payload: bytes, masked: bool) -> bytes:
    size, flag = len(payload), 0x80 * masked
    if size < 126:
        head = bytes([0x80 | opcode, flag | size])
    elif size < 1 << 16:
        head = bytes([0x80 | opcode, flag | 126]) + size.to_bytes(2)
    else:
        head = bytes([0x80 | opcode, flag | 127]) + size.to_bytes(8)
    if not masked:
        return head + payload
    key = os.urandom(4)
    return head + key + _mask(payload, key)


def _mask(payload: bytes, key: bytes) -> bytes:
    size = len(payload)
    return (int.from_bytes(payload) ^ int.from_bytes((key * (size // 4 + 1))[:size])).to_bytes(size)
