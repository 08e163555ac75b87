"""Asking a runner what it is."""

from ce_gateway import hookimpl
from tests.support.apps import raw_app


class AsksTwice:
    @hookimpl
    async def inspect_runner(self, fetch):
        return {path: (await fetch(path))[0] for path in ("/first", "/second")}


async def test_a_server_that_drops_kept_connections_is_not_taken_for_down(start, stack, http):
    async def answer_one_request(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        await reader.read(1)

    url = await stack.enter_async_context(raw_app(answer_one_request))
    settings = {"sidecar": {"app": url}, "orchestrator": {"listen": "127.0.0.1:0"}}
    gateway = await start(settings, [AsksTwice()])
    assert (await http.get(gateway.urls["orchestrator"])).status == 200
    assert gateway.orchestrator.fleet.runners["app"].facts == {"/first": 200, "/second": 200}
