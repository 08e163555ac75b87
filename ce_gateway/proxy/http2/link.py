"""One HTTP/2 connection, in either role. Everything that uses ngh2 is in this file."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar, cast

import ngh2

from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.writes import Writes, close_soon

Fields = Sequence[tuple[bytes, bytes]]

NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR = 0, 1, 2
REFUSED_STREAM, CANCEL, ENHANCE_YOUR_CALM = 7, 8, 11
MAX_STREAMS = 256
#: What peers are told. Twice as much is still read, so that its request alone can be refused.
MAX_HEAD = 64 << 10
#: A burst, and then so many a second.
MAX_RESETS = 1000, 100
#: How much an app may send on a stream before any is taken. A client has HTTP/2's own 64 KiB.
APPS_WINDOW = 256 << 10
#: A stream's writer waits once this much is queued, until a quarter of it is left.
MAX_QUEUED = 256 << 10
#: Only streams' windows hold data back, or stalled streams could use up the connection's.
_CONNECTION_WINDOW = 2**31 - 1
_ONE_WRITE = 256 << 10
_LIMITS: dict[str, Any] = {
    "auto_window_update": False,
    "max_inbound_header_list_size": 2 * MAX_HEAD,
    "max_inbound_header_count": 1024,
    "max_send_header_block_length": 512 << 10,
    # Behind our own count, for resets of streams that are over already.
    "stream_reset_rate_limit": (2 * MAX_RESETS[0], 2 * MAX_RESETS[1]),
}
_AS_SERVER = ngh2.Configuration(**_LIMITS)
# Clients share this connection, and one could guess another's secrets by how well its own compress.
_AS_CLIENT = ngh2.Configuration(**_LIMITS, max_deflate_dynamic_table_size=0)


class Listener(Protocol):
    """A stream, as its connection uses it."""

    id: int
    #: Its writer goes on when no more than this is queued.
    low_water: int

    def on_head(self, fields: Fields, is_last: bool) -> None: ...
    def on_data(self, data: bytes, is_last: bool) -> None: ...
    def on_trailers(self, fields: Fields) -> None: ...
    def on_closed(self, code: int) -> None: ...
    def on_room(self) -> None: ...


S = TypeVar("S", bound=Listener)


class Link(asyncio.Protocol, Generic[S]):
    """What is sent on a stream or a connection that has ended is dropped."""

    transport: asyncio.Transport

    def __init__(self, writes: Writes, buffers: Buffers, is_server: bool) -> None:
        role, config = (
            (ngh2.Role.SERVER, _AS_SERVER) if is_server else (ngh2.Role.CLIENT, _AS_CLIENT)
        )
        settings: dict[int, int] = {ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEAD}
        if is_server:
            settings[ngh2.Setting.MAX_CONCURRENT_STREAMS] = MAX_STREAMS
        else:
            settings[ngh2.Setting.ENABLE_PUSH] = 0
            settings[ngh2.Setting.INITIAL_WINDOW_SIZE] = APPS_WINDOW
        self._engine = ngh2.Connection(role, config)
        self._engine.initiate_connection(settings)
        self._engine.set_local_window_size(_CONNECTION_WINDOW)
        self._writes = writes
        self.buffers = buffers
        self._due = False
        self.streams: dict[int, S] = {}
        #: Streams whose writers wait.
        self.congested: set[S] = set()
        #: Whether the socket takes no more.
        self.blocked = False
        self.closed = False

    def on_request(self, stream: int, fields: Fields, is_last: bool) -> None:
        """A client has opened a stream."""

    def on_settings(self, max_streams: int | None) -> None:
        """The peer's settings are in."""

    def on_closed(self, stream: S, code: int) -> None:
        stream.on_closed(code)

    def request(self, fields: Fields, is_last: bool) -> int:
        """The new stream's id, or 0 if the connection takes no more."""
        self.flush_soon()
        try:
            return self._engine.send_request(fields, end_stream=is_last)
        except ngh2.NGH2Error:
            return 0

    @property
    def takes_requests(self) -> bool:
        try:
            return not self.closed and self._engine.can_send_request
        except ngh2.NGH2Error:
            return False

    def respond(self, stream: int, fields: Fields, is_last: bool) -> None:
        # This and `send` spell `_do` out, since every request pays for them.
        try:
            self._engine.send_response(stream, fields, end_stream=is_last)
        except ngh2.NGH2Error:
            return
        self.flush_soon()

    def inform(self, stream: int, fields: Fields) -> None:
        self._do(self._engine.send_informational_response, stream, fields)

    def send(self, stream: int, data: bytes, is_last: bool = False) -> None:
        try:
            self._engine.send_data(stream, data, end_stream=is_last)
        except ngh2.NGH2Error:
            return
        self.flush_soon()

    def end(self, stream: int, trailers: Fields) -> None:
        if trailers:
            self._do(self._engine.send_trailers, stream, trailers)
        else:
            self._do(self._engine.end_stream, stream)

    def reset(self, stream: int, code: int) -> None:
        self._do(self._engine.reset_stream, stream, code)

    def drop(self, stream: int) -> None:
        """End a stream and all that is queued for it, as if its peer had."""
        self.reset(stream, CANCEL)
        with suppress(ngh2.NGH2Error):
            self._write_out()  # Its queue is freed only once the reset has gone.
        if (listener := self.streams.get(stream)) is not None:
            listener.on_closed(CANCEL)

    def acknowledge(self, stream: int, size: int) -> None:
        """Let the peer send this much more."""
        self._do(self._engine.acknowledge_received_data, size, stream)

    def widen(self, stream: int, window: int) -> None:
        self._do(self._engine.set_local_window_size, window, stream_id=stream)

    def queued(self, stream: int | None = None) -> int:
        """Body bytes that wait for the peer's window or for the socket."""
        return 0 if self.closed else self._engine.queued_body_size(stream)

    def announce_end(self) -> None:
        """A GOAWAY that refuses nothing, since requests may be on their way."""
        self._do(self._engine.send_shutdown_notice)

    def go_away(self, last_stream: int) -> None:
        """The connection closes once the streams up to this one have ended."""
        self._do(self._engine.send_goaway, last_stream_id=last_stream)

    def terminate(self, code: int = NO_ERROR) -> None:
        self.flush()
        self._do(self._engine.terminate_connection, code)
        self.flush()
        self._close()

    def flush_soon(self) -> None:
        if not self._due:
            self._due = True
            self._writes.soon(self.flush)

    def flush(self) -> None:
        self._due = False
        if self.closed or self.transport.is_closing():
            return
        try:
            self._write_out()
        except ngh2.NGH2Error:
            return self._close()
        self._dispatch()
        if self.congested:
            for stream in [s for s in self.congested if self.queued(s.id) <= s.low_water]:
                stream.on_room()

    def _write_out(self) -> None:
        """What the socket cannot take stays queued, where each stream's share is known."""
        while not (self.blocked or self.closed or self.transport.is_closing()):
            if data := self._engine.data_to_send(_ONE_WRITE):
                self.transport.write(data)
            if len(data) < _ONE_WRITE:
                return

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop_streams()

    def data_received(self, data: bytes) -> None:
        if self.closed:
            return
        try:
            self._engine.receive_data(data)
        except ngh2.NGH2Error:
            self.flush()
            return self._close()
        self._dispatch()
        self.flush_soon()

    def pause_writing(self) -> None:
        self.blocked = True

    def resume_writing(self) -> None:
        self.blocked = False
        self.flush_soon()

    def _do(self, action: Callable[..., object], *arguments: object, **options: object) -> None:
        try:
            action(*arguments, **options)
        except ngh2.NGH2Error:
            return  # The stream or the connection is over, and an event says so.
        self.flush_soon()

    def _dispatch(self) -> None:
        streams = self.streams
        event: Any
        for event in self._engine.events():
            kind = type(event)
            if kind is ngh2.RequestReceived:
                self.on_request(event.stream_id, event.headers, event.end_stream)
            elif kind is ngh2.StreamClosed:
                if (stream := streams.pop(event.stream_id, None)) is not None:
                    self.on_closed(stream, event.error_code)
            elif kind is ngh2.DataReceived:
                if (stream := streams.get(event.stream_id)) is not None:
                    stream.on_data(event.data, event.end_stream)
                else:
                    self.acknowledge(event.stream_id, len(event.data))
            elif kind is ngh2.SettingsReceived:
                self.on_settings(event.settings.get(ngh2.Setting.MAX_CONCURRENT_STREAMS))
            elif kind is ngh2.ConnectionClosed:
                self._close()
            elif (stream := streams.get(getattr(event, "stream_id", 0))) is None:
                continue
            elif kind is ngh2.ResponseReceived:
                stream.on_head(event.headers, event.end_stream)
            elif kind is ngh2.InformationalResponseReceived:
                stream.on_head(event.headers, False)
            elif kind is ngh2.TrailersReceived:
                stream.on_trailers(event.headers)

    def _close(self) -> None:
        close_soon(self.transport)
        self._drop_streams()

    def _drop_streams(self) -> None:
        self.closed = True
        while self.streams:
            self.streams.popitem()[1].on_closed(CANCEL)
