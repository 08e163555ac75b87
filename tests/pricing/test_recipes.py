"""The manual's recipes for rules, with real apps and clients, on a key and through `pay`."""

import asyncio
import base64
import io
import json
import os
import wave
from contextlib import suppress

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.pricing.conftest import recipe
from tests.pricing.speech import SAMPLES, VOICE, python, recordings  # noqa: F401
from tests.support.apps import raw_app
from tests.support.browser import running, script
from tests.support.programs import TOOLS, free_port, need
from tests.support.waiting import eventually

SENTENCE = "Sold by the character, naïvely. " * 2
PICTURE = base64.b64encode(b"\x89PNG" + bytes(100_000)).decode()


@pytest.fixture
async def piper(stack, http, tmp_path):
    port = free_port()
    options = ("--host", "127.0.0.1", "--port", str(port), "-m", VOICE, "--data-dir", VOICE.parent)
    process = await asyncio.create_subprocess_exec(
        python(),
        "-m",
        "piper.http_server",
        *options,
        cwd=tmp_path,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    stack.push_async_callback(process.wait)
    stack.callback(process.kill)

    async def is_up():
        with suppress(aiohttp.ClientConnectionError):
            return (await http.get(f"http://127.0.0.1:{port}/voices")).ok

    await eventually(is_up, within=60)
    return f"http://127.0.0.1:{port}"


def client_of(seller):
    buyer = seller.buyer
    return openai.AsyncOpenAI(base_url=f"{buyer.url}/v1", api_key=buyer.key, max_retries=0)


async def test_piper_is_sold_by_the_character(market, piper, http):
    seller = await market(recipe("Text to speech", piper))
    url, headers = seller.buyer.url, seller.buyer.headers
    for text in (SENTENCE, "Hi."):
        answer = await http.post(f"{url}/synthesize", json={"text": text}, headers=headers)
        with wave.open(io.BytesIO(await answer.read())) as spoken:
            assert spoken.getnframes() > 1000
    failed = await http.post(f"{url}/synthesize", json={"text": "   "}, headers=headers)
    assert failed.status == 500
    assert VOICE.stem in await (await http.get(f"{url}/voices", headers=headers)).json()
    assert (await http.get(f"{seller.url}/voices")).status == 401
    assert await seller.paid() == [("0.00128", {"character": 64}), ("0.00006", {"character": 3})]


async def test_a_stock_x402_client_pays_the_exact_price_of_a_text(selling, app, facilitator, payer):
    program = need("python", TOOLS / "x402" / "python" / "bin", only_there=True)
    seller = await selling(recipe("Text to speech", app.url) | {"x402": facilitator.section()})
    process = await asyncio.create_subprocess_exec(
        *(program, SAMPLES / "x402_client.py", payer.account.key.to_0x_hex()),
        *(f"{seller.url}/synthesize", json.dumps({"text": "a" * 617})),
        stdout=asyncio.subprocess.PIPE,
    )
    assert (await process.communicate())[0].split() == [b"200"]
    assert await seller.paid() == [("0.01234", {"character": 617})]
    assert [each["usd"] for each in await seller.entries("payment")] == ["0.01234"]


async def test_speech_is_sold_by_the_second_in_any_format(market, app, recordings):  # noqa: F811
    heard = []

    async def transcribe(request):
        form = {}
        async for part in await request.multipart():
            form[part.name] = b""
            while chunk := await part.read_chunk():
                form[part.name] += chunk
        heard.append(form["file"])
        is_json = b"json" in form["response_format"]
        return web.json_response({"text": "la"}) if is_json else web.Response(text="la")

    app.handlers["/v1/audio/transcriptions"] = transcribe
    seller = await market(recipe("Speech to text", app.url))
    names = [name for name in recordings if name.startswith("a.")]
    forms = ("json", "text", "srt", "vtt", "verbose_json", "text")
    async with client_of(seller) as client:
        for name, form in zip(names, forms, strict=True):
            file = name, recordings[name]
            await client.audio.transcriptions.create(model="m", file=file, response_format=form)
        with pytest.raises(openai.BadRequestError, match="length cannot be read"):
            await client.audio.transcriptions.create(model="m", file=("a.mp3", b"not audio" * 50))
    assert heard == [recordings[name] for name in names]
    assert await seller.paid() == [("0.0008", {"second": 8})] * 6


async def test_images_are_sold_as_they_come_and_by_size(market, app):
    async def paint(request):
        is_json = request.content_type == "application/json"
        asked = await (request.json() if is_json else request.post())
        count = int(asked.get("n", 1)) - (asked["prompt"] == "one is filtered out")
        return web.json_response({"created": 1, "data": [{"b64_json": PICTURE}] * count})

    app.handlers |= {"/v1/images/generations": paint, "/v1/images/edits": paint}
    seller = await market(recipe("Images", app.url))
    async with client_of(seller) as client:
        images = client.images
        assert len((await images.generate(prompt="cat", n=3, size="256x256")).data) == 3
        await images.generate(prompt="one is filtered out", n=3, size="1024x1024")
        await images.generate(prompt="with no size")
        await images.edit(image=("a.png", bytes(400_000)), prompt="a hat", n=2, size="256x256")
        with pytest.raises(openai.BadRequestError, match="10 at most"):
            await images.generate(prompt="cat", n=11)
    paid = [(usd, usage["image"]) for usd, usage in await seller.paid()]
    assert (paid, len(app.requests)) == ([("0.03", 3), ("0.08", 2), ("0.04", 1), ("0.02", 2)], 4)


async def test_an_app_reports_its_usage_in_a_header_or_a_trailer(market, stack, http):
    heads = []

    async def film(reader, writer):
        while head := (await reader.readuntil(b"\r\n\r\n")).lower():
            heads.append(head)
            writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n")
            if head.startswith(b"get /header"):
                writer.write(b"Gateway-Usage: seconds=8.5, frames=240\r\n\r\n0\r\n\r\n")
                continue
            writer.write(b"Content-Type: text/event-stream\r\n\r\n9\r\ndata: a\n\n\r\n")
            await asyncio.sleep(0.05)
            writer.write(b"0\r\nGateway-Usage: frames=30\r\n\r\n")

    url = await stack.enter_async_context(raw_app(film))
    seller = await market(recipe("What the app reports", url))
    forged = seller.buyer.headers | {"Gateway-Usage": "frames=0", "Gateway_Usage": "frames=0"}
    for path, body in (("/header", ""), ("/trailer", "data: a\n\n")):
        assert await (await http.get(seller.buyer.url + path, headers=forged)).text() == body
    assert await seller.paid() == [("0.12", {"frame": 240}), ("0.015", {"frame": 30})]
    assert [b"usage" in head for head in heads] == [False, False]


async def test_a_grpc_service_reports_its_usage_in_metadata(market, stack):
    service = running(SAMPLES / "frames.py", stdout=asyncio.subprocess.PIPE)
    port = int(await (await stack.enter_async_context(service)).stdout.readline())
    seller = await market(recipe("What the app reports", f"http://127.0.0.1:{port}"))
    said = await script(SAMPLES / "frames.py", seller.buyer.url[7:], seller.buyer.key)
    assert said == [24, "nothing", "UNKNOWN"]
    assert await seller.paid() == [("0.012", {"frame": 24}), ("0.0005", {"frame": 1})]
    assert await seller.failures() == {}
