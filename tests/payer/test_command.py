"""`ce-gateway pay` as a process, with clients that know nothing of it."""

import asyncio
import json
import signal

import openai
import pytest
from aiohttp import web
from click.testing import CliRunner

from ce_gateway import hookimpl
from ce_gateway.cli.main import main
from ce_gateway.gateway import Gateway
from ce_gateway.testing import serving
from ce_gateway_tickets.chain.network import network_of
from tests.payer.money import paid_out
from tests.support.credits import payouts
from tests.support.programs import need
from tests.support.waiting import eventually

PIPE = asyncio.subprocess.PIPE
RECIPIENT = bytes(range(1, 21))


async def chat(request):
    """Streams the last message back, a word at a time, as the OpenAI API would."""
    asked = await request.json()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for word in asked["messages"][-1]["content"].split():
        choice = {"index": 0, "delta": {"content": word}}
        chunk = {"id": "1", "object": "chat.completion.chunk", "choices": [choice]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


async def test_curl_and_openai_use_a_priced_app_and_the_money_arrives(rail, pay, app):
    app.handlers["/v1/chat/completions"] = chat
    # Every ticket all but surely wins.
    worth = str(rail.fee + 1)
    if rail.name == "tickets":
        rail.sections["tickets"] = {
            "face_value": worth,
            "ticket_ev": worth,
            "recipient": f"0x{RECIPIENT.hex()}",
        }
    seller = await rail.seller()
    found = ("--app", "echo", "--discovery", seller.url)
    process, url = await pay(rail, *found, "--budget", rail.fees(2))

    curl = await asyncio.create_subprocess_exec(
        need("curl"), "-sS", "--noproxy", "*", "-d", "hello", url, stdout=PIPE
    )
    assert json.loads((await curl.communicate())[0])["body"] == "hello"
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        asked = {"model": "echo", "messages": [{"role": "user", "content": "paid by the call"}]}
        stream = await client.chat.completions.create(**asked, stream=True)
        words = [chunk.choices[0].delta.content async for chunk in stream]
        assert words == ["paid", "by", "the", "call"]
        with pytest.raises(openai.APIStatusError, match="budget"):
            await client.chat.completions.create(**asked)

    process.send_signal(signal.SIGINT)
    total = "0.000001 ETH" if rail.name == "tickets" else "0.2 credits"
    assert (await process.communicate())[0].decode() == f"In all, spent {total} of {total}\n"
    assert process.returncode == 0
    if rail.name == "credits":
        await paid_out(rail.host, 2 * rail.fee)
        return
    chain = (await network_of(seller.gateway)).chain
    chain.advance(50)

    async def redeemed():
        return await chain.earned_fees(RECIPIENT) == 2 * int(worth)

    await eventually(redeemed, within=30)


async def test_its_session_is_stopped_when_it_exits(tickets, pay, http):
    seller = await tickets.seller(mode="persistent", unit="hour")
    process, url = await pay(tickets, "--url", seller.runner_url, "--budget", "0.001")
    session = (await (await http.get(url)).json())["headers"]["Livepeer-Session-Id"]
    process.terminate()
    assert await process.wait() == 0
    ended = await (await http.get(f"{seller.runner_url}/{session}/app")).json()
    assert ended["reason"] == "client_stop"


async def test_a_channel_locks_its_capacity_and_the_next_takes_over(credits, pay, http):
    seller = await credits.seller()
    limits = ("--budget", credits.fees(10), "--channel-capacity", credits.fees(2))
    _, url = await pay(credits, "--url", seller.runner_url, *limits)
    assert (await http.get(url)).status == 200
    assert await credits.buyer.amount("locked_channels") == 2 * credits.fee
    assert [(await http.get(url)).status for _ in range(2)] == [200, 200]
    assert await eventually(lambda: payouts(credits.host)) == [2 * credits.fee]


async def test_the_signers_authorization_goes_to_the_signer_alone(
    tickets, pay, http, stack, monkeypatch
):
    class Watch:
        @hookimpl
        def quote_price(self, flow):
            at_seller.append(flow.request.headers.get("Authorization"))

    async def guarded_signer(request):
        at_signer[request.path] = request.headers.get("Authorization")
        if request.path == "/discover-orchestrators":
            return web.json_response([{"runners": runners}])
        answer = await http.post(
            tickets.signer.urls["signer"] + request.path, json=await request.json()
        )
        return web.json_response(await answer.json(), status=answer.status)

    at_signer, at_seller, front = {}, [], web.Application()
    front.router.add_route("*", "/{path:.*}", guarded_signer)
    signer = tickets.flags["signer"] = await stack.enter_async_context(serving(front))
    seller = await tickets.seller(Watch())
    runners = await seller.runners()
    monkeypatch.setenv("CE_SIGNER_AUTHORIZATION", "Bearer k\r\n")
    for discovery in (signer, seller.url):
        _, url = await pay(tickets, "--app", "echo", "--discovery", discovery, "--budget", "1")
        assert (await http.get(url)).status == 200
    routes = ("/discover-orchestrators", "/sign-orchestrator-info", "/generate-live-payment")
    assert (at_signer, set(at_seller)) == (dict.fromkeys(routes, "Bearer k"), {None})


async def test_a_listed_private_address_needs_a_grant(tickets, http, app, monkeypatch):
    # As if discovery were on another machine, so that loopback is not granted with it.
    monkeypatch.setattr("ce_gateway_payer.runners._own_grants", lambda url: ())
    configs, seller = [], await tickets.seller()
    monkeypatch.setattr("ce_gateway_payer.command.serve", lambda made, ready: configs.append(made))
    flags = f"pay --app echo --discovery {seller.url} --signer {tickets.flags['signer']} --budget 1"
    for grants, served in (("", 0), ("10.0.0.0/8", 0), ("127.0.0.0/8 10.0.0.0/8", 1)):
        words = [*flags.split(), "--listen=127.0.0.1:0", *(f"--grant={g}" for g in grants.split())]
        assert CliRunner().invoke(main, words).exit_code == 0
        async with Gateway(configs[-1]) as gateway:
            answer = await http.get(gateway.urls["pay"])
        assert (answer.status, len(app.requests)) == (200 if served else 502, served)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--url U --signer U", "--budget"),
        ("--url U --signer U --budget lots", "--budget: must be a decimal"),
        ("--url U --signer U --budget 1 --max-price 0", "--max-price: must be at least"),
        ("--url U --signer U --budget 1 --listen 0.0.0.0:0", "--listen: whoever reaches it"),
        ("--url runner --signer U --budget 1", "--url: must be an absolute"),
        ("--url U --signer U --budget 1 --grant gpu.lan", "--grant: "),
        ("--url U --signer U --budget 1 --channel-capacity 1", "is for --node"),
        ("--url U --budget 1", "or --signer URL, for tickets"),
        ("--url U --signer U --budget 1 --pass-header a:b", "--pass-header: must be the name"),
        ("--app a --signer U --budget 1", "--discovery"),
        ("--url U --node U --budget 1", "CE_API_TOKEN"),
    ],
)
def test_a_bad_flag_says_what_to_change(flags, message):
    words = flags.replace("U", "http://127.0.0.1:1").split()
    result = CliRunner().invoke(main, ["pay", *words], env={"CE_API_TOKEN": None})
    assert (result.exit_code, message in result.output) == (2, True), result.output
