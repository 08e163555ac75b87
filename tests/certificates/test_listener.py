"""What port 80 does besides answering the authority."""

from tests.certificates.seller import NAME


async def test_browsers_are_sent_to_https_and_only_to_our_own_names(seller, http):
    shop = await seller(NAME, "www.gpu.test")
    url, port = shop.gateway.urls["certificates"], shop.gateway.addresses["orchestrator"].port
    for host, name in (("WWW.gpu.test:80", "www.gpu.test"), ("elsewhere.test", NAME)):
        answer = await http.get(f"{url}/a?b=c", headers={"Host": host}, allow_redirects=False)
        assert (answer.status, answer.headers["Location"]) == (308, f"https://{name}:{port}/a?b=c")


async def test_the_redirect_has_the_port_of_the_service_url(seller, http):
    orchestrator = {"listen": "127.0.0.1:0", "service_url": f"https://{NAME}"}
    shop = await seller(sections={"orchestrator": orchestrator})
    answer = await http.get(shop.gateway.urls["certificates"], allow_redirects=False)
    assert answer.headers["Location"] == f"https://{NAME}/"


async def test_calls_and_unknown_challenges_are_refused(seller, http):
    url = (await seller()).gateway.urls["certificates"]
    call = await http.post(f"{url}/v1/chat/completions", allow_redirects=False)
    assert (call.status, await call.json()) == (400, {"error": "use https://"})
    for token in ("a" * 43, "short", "", "a/b"):
        challenge = f"{url}/.well-known/acme-challenge/{token}"
        assert (await http.get(challenge, allow_redirects=False)).status == 404


async def test_buyers_are_sent_to_its_first_name_and_may_come_by_any(seller):
    gateway = (await seller(NAME, "www.gpu.test")).gateway
    port = gateway.addresses["orchestrator"].port
    assert gateway.orchestrator.service_url.startswith(f"https://{NAME}:{port}")
    assert {NAME, "www.gpu.test"} <= gateway.config.core.host_names()
