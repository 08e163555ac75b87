"""The client sees the public address, and the app its own."""

import asyncio
import json
import logging

import pytest
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from tests.support.wire import connect, read_message, send, status


def answering(app, path, status=200, **headers):
    async def answer(request):
        return web.Response(
            status=status, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )

    app.handlers[path] = answer


async def seen(http, url, **headers):
    return (await (await http.get(url, headers=headers)).json())["headers"]


@pytest.mark.parametrize(
    ("location", "path"),
    [("{app}/items/?a=1", "/items/?a=1"), ("/login", "/login"), ("{public}/once", "/once")],
)
async def test_a_redirect_stays_at_the_public_address(via, app, http, location, path):
    url = await via(app.url)
    answering(app, "/go", 307, Location=location.format(app=app.url, public=url))
    response = await http.get(f"{url}/go", allow_redirects=False)
    assert str(response.url.join(URL(response.headers["Location"]))) == url + path


@pytest.mark.parametrize("location", ["https://login.example/a", "//login.example", "mailto:a@b"])
async def test_a_redirect_elsewhere_is_left_alone(via, app, http, location):
    answering(app, "/go", 302, Location=location)
    response = await http.get(f"{await via(app.url)}/go", allow_redirects=False)
    assert response.headers["Location"] == location


async def test_a_relative_redirect_from_a_bare_prefix_stays_inside(via, app, http):
    url = await via(app.url)
    answering(app, "/", 302, Location="docs")
    response = await http.get(url, allow_redirects=False)
    assert str(response.url.join(URL(response.headers["Location"]))) == f"{url}/docs"


@pytest.mark.parametrize(("path", "rest"), [("/admin", "/admin"), ("/", "")])
async def test_a_cookie_belongs_to_its_app_alone(via, app, http, path, rest):
    url = await via(app.url)
    answering(app, "/in", Set_Cookie=f"s=1; Path={path}; HttpOnly")
    cookie = (await http.get(f"{url}/in")).cookies["s"]
    assert (cookie["path"], cookie["httponly"]) == (URL(url).path.rstrip("/") + rest or "/", True)


async def test_a_cookie_loses_the_apps_private_domain(via, app, http):
    url = await via(app.url)
    answering(app, "/in", Set_Cookie="s=1; Domain=127.0.0.1; Path=/")
    response = await http.get(f"{url}/in", headers={"Host": "localhost"})
    assert response.cookies["s"]["domain"] == ""


async def test_our_own_pages_look_to_the_app_like_its_own(via, app, http):
    url = await via(app.url)
    headers = await seen(http, url, Origin=str(URL(url).origin()), Referer=f"{url}/lab?a=1")
    assert (headers["Host"], headers["Origin"]) == (app.address, app.url)
    assert headers["Referer"] == f"{app.url}/lab?a=1"


async def test_a_foreign_or_rebinding_page_still_looks_foreign(via, app, http):
    url, page = await via(app.url, hosts=["gpu.example"]), "http://other.example"
    assert (await seen(http, url, Origin=page))["Origin"] == page
    assert (await seen(http, url, Origin=page, Host="other.example"))["Origin"] == page
    ours = await seen(http, url, Origin="http://gpu.example", Host="gpu.example")
    assert ours["Origin"] == app.url


async def test_a_sidecar_and_a_runner_can_keep_the_clients_host(start, orchestrator, app, http):
    settings = {"app": app.url, "preserve_host": True}
    sidecar = await start({"sidecar": settings, "orchestrator": {"listen": "127.0.0.1:0"}})
    orch = await orchestrator()
    await orch.register(preserve_host=True)
    for url in (sidecar.urls["orchestrator"], (await orch.reserve()).app_url):
        headers = await seen(http, url, Origin=(origin := str(URL(url).origin())))
        assert (f"http://{headers['Host']}", headers["Origin"]) == (origin, origin)


async def test_an_app_may_be_on_a_unix_socket(start, app, http, stack, tmp_path_factory):
    runner, path = web.AppRunner(app.application), tmp_path_factory.mktemp("u") / "s"
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.UnixSite(runner, str(path)).start()
    free, address = {"listen": "127.0.0.1:0"}, f"unix://{path}"
    edge = free | {"routes": [{"upstream": address}]}
    gateway = await start({"sidecar": {"app": address}, "orchestrator": free, "edge": edge})
    for role in ("orchestrator", "edge"):
        assert (await (await http.get(f"{gateway.urls[role]}/a?b=1")).json())["path"] == "/a?b=1"


async def test_a_runner_cannot_name_a_unix_socket(orchestrator, tmp_path):
    response = await (await orchestrator()).heartbeat(runner_url=f"unix://{tmp_path}/s")
    assert response.status == 400


async def test_the_client_and_the_app_get_one_request_id(via, app, http):
    response = await http.get(await via(app.url), headers={"X-Request-Id": "mine"})
    headers = CIMultiDict((await response.json())["headers"])
    assert headers["X-Request-Id"] == response.headers["X-Request-Id"] != "mine"
    assert headers["X-Client-Request-Id"] == "mine"


async def test_the_gateways_own_answers_have_a_request_id(orchestrator, http):
    orch = await orchestrator()
    paths = {"/healthz": 200, "/discovery": 200, "/nowhere": 404}
    responses = [await http.get(orch.url + path) for path in paths]
    assert [response.status for response in responses] == list(paths.values())
    assert len({response.headers["X-Request-Id"] for response in responses}) == 3


async def test_on_a_sidecar_healthz_is_the_apps(sidecar, app, http):
    assert (await (await http.get(f"{await sidecar(app.url)}/healthz")).json())[
        "path"
    ] == "/healthz"


async def test_the_access_log_names_the_client_and_the_runner(orchestrator, caplog):
    orch = await orchestrator(sections={"log": {"access": True}})
    await orch.register(mode="single-shot")
    with caplog.at_level(logging.INFO):
        await orch.call()
    assert "client=127.0.0.1" in caplog.text and "runner=r1" in caplog.text


async def test_an_absolute_target_names_the_host(sidecar, app):
    request = b"GET http://first.example/x HTTP/1.1\r\nHost: second.example\r\n\r\n"
    _, body = await send(await sidecar(app.url), request)
    assert json.loads(body)["headers"]["X-Forwarded-Host"] == "first.example"


async def test_options_for_the_whole_server_reaches_the_app(sidecar, raw):
    async def echo(reader, writer):
        line = await reader.readline()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(line), line))

    answer = await send(await sidecar(await raw(echo)), b"OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n")
    assert (status(answer[0]), answer[1]) == (200, b"OPTIONS * HTTP/1.1\r\n")


async def test_a_connection_is_not_used_past_the_apps_keep_alive(sidecar, raw):
    async def once(reader, writer):
        await read_message(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nKeep-Alive: timeout=1\r\nContent-Length: 0\r\n\r\n")
        await reader.read(1)

    async with connect(await sidecar(await raw(once))) as (reader, writer):
        for pause in (1.05, 0):
            writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx")
            assert status((await read_message(reader))[0]) == 200
            await asyncio.sleep(pause)


async def test_a_timeout_of_zero_waits_for_ever(sidecar, app, http):
    async def slow(request):
        await asyncio.sleep(1.5)
        return web.Response()

    app.handlers["/"] = slow
    assert (await http.get(await sidecar(app.url, response_header_timeout="0"))).status == 200
