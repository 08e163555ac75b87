"""TCP tunnels between nodes: one direct WebSocket a connection, never the log.

Each side signs both ephemeral keys with its node key, so each knows who the other is, and the bytes
are sealed against whatever carries them. An empty message is a half-close.
"""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import closing, suppress
from itertools import count
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web
from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey

from ce_gateway import Refusal
from ce_gateway.routing import parse_json
from ce_gateway.settings import base_url
from ce_gateway_credits.values import Id, Signature
from ce_gateway_node.grants import Denied, Use
from ce_gateway_node.identity import signed_by
from ce_gateway_node.ledger.records import Token, Unknown
from ce_gateway_node.node import Node

log = logging.getLogger(__name__)

PATH = "/tunnel/v1"
MAX_TUNNELS = 256
MAX_CONNECTIONS = 1024
HANDSHAKE_SECONDS = 10
_CHUNK = 64 << 10
_SOCKET: dict[str, Any] = {"max_msg_size": 2 * _CHUNK}
_BROKEN = (aiohttp.ClientError, OSError, CryptoError, ValueError, Refusal)

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _Request(msgspec.Struct):
    caller: Id
    signature: Signature
    port: Port
    grant: Token | None


class _Answer(msgspec.Struct):
    refusal: str | None


async def _receive(socket: _Socket) -> bytes:
    message = await socket.receive()
    if message.type != aiohttp.WSMsgType.BINARY:
        raise ConnectionResetError("the other node closed the tunnel")
    data: bytes = message.data
    return data


class _Link:
    """One connection's sealed messages. They are numbered, so none can be dropped or repeated."""

    def __init__(self, socket: _Socket, own: PrivateKey, theirs: bytes, calling: bool) -> None:
        self._socket = socket
        self._box = Box(own, PublicKey(theirs))
        self._sent, self._received = count(calling, 2), count(not calling, 2)

    async def send(self, data: bytes) -> None:
        sealed = self._box.encrypt(data, next(self._sent).to_bytes(Box.NONCE_SIZE))
        await self._socket.send_bytes(sealed.ciphertext)

    async def receive(self) -> bytes:
        nonce = next(self._received).to_bytes(Box.NONCE_SIZE)
        return self._box.decrypt(await _receive(self._socket), nonce)

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def outward() -> None:
            while data := await reader.read(_CHUNK):
                await self.send(data)
            await self.send(b"")

        async def inward() -> None:
            while data := await self.receive():
                writer.write(data)
                await writer.drain()
            writer.write_eof()

        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(outward())
                both.create_task(inward())
        except* (*_BROKEN, RuntimeError):  # uvloop's error for a write to a closed socket.
            writer.transport.abort()


class Tunnels:
    """The tunnels that this node opens, and those that it answers."""

    def __init__(self, node: Node, http: aiohttp.ClientSession) -> None:
        self._node = node
        self._http = http
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def open(self, local_port: int, host: str, port: int, grant: str, url: str | None) -> int:
        """Listen on loopback until the node stops. Returns the port."""
        if url is None and self._node.state.peers.view(host).tunnel_url is None:
            raise Unknown("node_id: that node announces no [node.tunnel]; give its URL as hint")
        if len(self._servers) >= MAX_TUNNELS:
            raise Refusal(400, f"a node has at most {MAX_TUNNELS} tunnels", reason="busy")

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._connections) >= MAX_CONNECTIONS:
                writer.close()
            else:
                self._track(self._call(reader, writer, host, port, grant, url))

        try:
            server = await asyncio.start_server(accept, "127.0.0.1", local_port)
        except OSError:
            raise Refusal(500, f"cannot listen on local_port {local_port}", reason="bind") from None
        self._servers.append(server)
        return int(server.sockets[0].getsockname()[1])

    async def answer_tunnel(self, request: web.BaseRequest) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False, **_SOCKET)
        if not socket.can_prepare(request):
            raise Refusal(400, "this port takes tunnels from CE nodes", reason="bad_framing")
        await socket.prepare(request)
        with suppress(*_BROKEN):
            await self._answer(socket)
        return socket

    async def _answer(self, socket: web.WebSocketResponse) -> None:
        node = self._node
        own = PrivateKey.generate()
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            theirs = await _receive(socket)
            link, keys = _Link(socket, own, theirs, False), theirs + bytes(own.public_key)
            proof = node.identity.sign(self._transcript("host", node.id, keys))
            await socket.send_bytes(bytes(own.public_key) + proof)
            asked: _Request = parse_json(await link.receive(), _Request)
            try:
                message = self._transcript("caller", node.id, keys)
                if not signed_by(asked.caller, message, bytes.fromhex(asked.signature)):
                    raise Denied("the caller's signature is wrong")
                node.authorize(Use(asked.caller, "tunnel", port=asked.port), asked.grant)
                reader, writer = await asyncio.open_connection("127.0.0.1", asked.port)
            except (Denied, OSError) as error:
                why = str(error) if isinstance(error, Denied) else "nothing listens on that port"
                await link.send(msgspec.json.encode(_Answer(why)))
                return
        with closing(writer):
            await link.send(msgspec.json.encode(_Answer(None)))
            await link.carry(reader, writer)

    async def _call(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        host: str,
        port: int,
        grant: str,
        url: str | None,
    ) -> None:
        try:
            with closing(writer):
                url = url or self._announced(host)
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    socket = await self._http.ws_connect(url + PATH, **_SOCKET)
                async with socket:
                    async with asyncio.timeout(HANDSHAKE_SECONDS):
                        link = await self._greet(socket, host, port, grant)
                    await link.carry(reader, writer)
        except (Denied, *_BROKEN) as error:
            # Quoted, since it may be the other node's text.
            cause = str(error) or type(error).__name__
            log.warning("the tunnel to port %d of %s failed: %r", port, host, cause)

    def _announced(self, host: str) -> str:
        try:
            return base_url(self._node.state.peers.view(host).tunnel_url or "")
        except ValueError as error:
            raise Denied(f"the tunnel address that it announces {error}") from None

    async def _greet(self, socket: _Socket, host: str, port: int, grant: str) -> _Link:
        node = self._node
        own = PrivateKey.generate()
        await socket.send_bytes(bytes(own.public_key))
        greeting = await _receive(socket)
        keys = bytes(own.public_key) + greeting[:32]
        if not signed_by(host, self._transcript("host", host, keys), greeting[32:]):
            raise Denied("another node answers at its address")
        link = _Link(socket, own, greeting[:32], True)
        signature = node.identity.sign(self._transcript("caller", host, keys)).hex()
        await link.send(msgspec.json.encode(_Request(node.id, signature, port, grant)))
        if refusal := parse_json(await link.receive(), _Answer).refusal:
            raise Denied(refusal[:512])
        return link

    def _transcript(self, role: str, host: str, keys: bytes) -> bytes:
        return (
            f"ce-gateway-tunnel-v1 {role} {self._node.state.chain.network} {host}".encode() + keys
        )

    def _track(self, connection: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(connection)
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
