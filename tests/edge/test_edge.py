import pytest
from aiohttp import web

from ce_gateway import ConfigError, hookimpl
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.programs import free_port


@pytest.fixture
def edge(start):
    async def edge(*routes):
        return (await start({"edge": {"listen": "127.0.0.1:0", "routes": routes}})).urls["edge"]

    return edge


async def test_the_longest_prefix_wins_and_is_stripped_by_whole_segments(edge, app, http):
    url = await edge(
        {"prefix": "/a", "upstream": f"{app.url}/one"},
        {"prefix": "/a/b/", "upstream": f"{app.url}/two/"},
    )
    for path, arrives in (
        ("/a", "/one"),
        ("/a/", "/one/"),
        ("/a/bc?x", "/one/bc?x"),
        ("/a/b/c", "/two/c"),
    ):
        assert (await (await http.get(url + path)).json())["path"] == arrives
    assert [(await http.get(url + path)).status for path in ("/ab", "/")] == [404, 404]


async def test_hosts_are_matched_before_prefixes(edge, app, http):
    url = await edge(
        {"prefix": "/x", "upstream": f"{app.url}/any"},
        {"host": "*.gw.example", "upstream": f"{app.url}/wild", "preserve_host": True},
        {"host": "API.gw.example", "upstream": f"{app.url}/api"},
    )
    for host, path, seen_host in (
        ("Api.Gw.Example:8443", "/api/x", app.address),
        ("a.gw.example", "/wild/x", "a.gw.example"),
        ("agw.example", "/any", app.address),
    ):
        seen = await (await http.get(f"{url}/x", headers={"Host": host})).json()
        assert (seen["path"], seen["headers"]["Host"]) == (path, seen_host)


async def test_redirects_stay_inside_the_prefix(edge, app, http):
    async def redirect(request):
        return web.Response(status=302, headers={"Location": request.query["to"]})

    app.handlers |= {"/go": redirect, "/base/go": redirect}
    url = await edge(
        {"prefix": "/p", "upstream": app.url},
        {"prefix": "/q", "upstream": f"{app.url}/base"},
        {"upstream": app.url},
    )
    for prefix, location, expected in (
        ("/p", "/login?next=/a#b", "/p/login?next=/a#b"),
        ("/p", "/p/login", "/p/login"),
        ("/p", f"{app.url}/login", "/p/login"),
        ("/p", f"//{app.address}", "/p/"),
        ("/p", "login", "login"),
        ("/p", "http://[::1]@/a", "http://[::1]@/a"),
        ("/p", "?page=2", "?page=2"),
        ("/p", "https://other.example/login", "https://other.example/login"),
        ("/q", "/base/login", "/q/login"),
        ("/q", "/outside", "/q/outside"),
        ("", f"{app.url}//other.example", "/other.example"),
    ):
        response = await http.get(
            f"{url}{prefix}/go", params={"to": location}, allow_redirects=False
        )
        assert response.headers["Location"] == expected


async def test_a_client_cannot_send_an_identity_or_session_header(edge, app, http):
    names = ("Signer-Auth-Id", "signer_auth_id", "Livepeer-Session-Id", "Livepeer-Session-Token")
    headers = dict.fromkeys(names, "forged") | {"Livepeer-Payment": "kept"}
    seen = await (await http.get(await edge({"upstream": app.url}), headers=headers)).text()
    assert "forged" not in seen and "kept" in seen


async def test_runners_and_clients_use_an_orchestrator_through_the_edge(start, app, http):
    class Kinds:
        seen = set()

        @hookimpl
        def requestheaders(self, flow):
            self.seen.add(flow.kind)

    outer, inner = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    settings = {
        "proxy": {"trusted_proxies": ["127.0.0.1"]},
        "edge": {"listen": outer, "routes": [{"prefix": "/lp", "upstream": f"http://{inner}/lp"}]},
        "orchestrator": {
            "listen": inner,
            "service_url": f"http://{outer}/lp",
            "bootstrap_secret": BOOTSTRAP,
            "runner_grants": [app.address],
        },
    }
    await start(settings, [Kinds()])
    orch = Orchestrator({"orchestrator": f"http://{outer}/lp"}, http, app)
    await orch.register()
    session = await orch.reserve()
    channel = await session.channel()
    await http.post(f"{channel}/0", data=b"frame")
    assert await (await http.get(f"{channel}/0")).read() == b"frame"
    assert session.seen["X-Forwarded-Prefix"] == session.app_url.removeprefix(f"http://{outer}")
    assert session.seen["X-Forwarded-Host"] == outer
    assert Kinds.seen == {"relay", "reservation", "call", "trickle"}


async def test_a_route_to_the_edge_itself_stops_start_up(start):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ConfigError, match="the edge itself"):
        await start({"edge": {"listen": address, "routes": [{"upstream": f"http://{address}"}]}})
