"""There is no way round a count."""

import asyncio
import email
import gzip
import hashlib
import json
import logging
import random
import re
import struct
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import ConfigError, Refusal, hookimpl
from ce_gateway.gateway import load_config
from ce_gateway_pricing.counting import spool
from ce_gateway_pricing.counting.forms import read_multipart
from tests.pricing.conftest import FREE, recipe
from tests.pricing.speech import falsified, recordings, wav  # noqa: F401
from tests.support.admin import Operator
from tests.support.books import Rail, paying
from tests.support.orchestrator import metric
from tests.support.programs import EXAMPLES
from tests.support.waiting import eventually

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
SPEECH = {"price": "0.01", "unit": "character", "count": "characters(request.input)"}
AUDIO = {"price": "0.01", "unit": "second", "count": "upload.audio_seconds", "max_count": 60}
IMAGES = {"price": "0.01", "unit": "image", "count": "length(response.data)", "max_count": 10}
FRAMES = {"price": "0.01", "unit": "frame", "count": "reported.frames", "max_count": 100}


def fixed(usd, **rule):
    return {"price": usd, "unit": "fixed", **rule}


def parts(*fields):
    """Each is the end of a Content-Disposition line, and the part's bytes."""
    head = b"--b\r\nContent-Disposition: form-data; "
    return b"".join(head + each + b"\r\n\r\n" + body + b"\r\n" for each, body in fields) + b"--b--"


def file(data, name=b"file"):
    return b'name="%b"; filename="a"' % name, data


@pytest.fixture
def priced(selling, app):
    """Its app answers as `app.answer` does, and keeps each body that it gets."""

    async def handle(request):
        app.bodies.append((request.headers.get("Content-Type"), await request.content.read()))
        return await app.answer(request)

    async def nothing(request):
        return web.json_response({})

    async def priced(*rules, own=None, plugins=(), **sections):
        app.bodies, app.answer, app.handlers["/"] = [], nothing, handle
        pricing = {"rules": rules, **sections.pop("pricing", {})}
        sidecar = {"app": app.url, **(own or {})}
        seller = await selling({"sidecar": sidecar, "pricing": pricing, **sections}, *plugins)

        async def post(body, kind=JSON, path="/", **headers):
            """The refusal, or else what it was charged."""
            body = json.dumps(body) if isinstance(body, dict) else body
            answer = await seller.send(path, data=body, headers={"Content-Type": kind, **headers})
            return answer.refusal or (await seller.entries())[-1]["usd"]

        seller.post = post
        return seller

    return priced


def answering(value=None, usage=None):
    async def answer(request):
        return web.json_response(value, headers=usage and {"Gateway-Usage": usage})

    return answer


async def test_a_request_that_could_be_read_in_two_ways_never_reaches_the_app(priced, app):
    seller, long = await priced(SPEECH | {"max_count": 20}), '"' + "x" * 99 + '"'
    cases = {
        "bad_field": [
            (f'{{"input": {long}, "input": "a"}}',),
            (f'{{"input": "a", "\\u0069nput": {long}}}',),
            (f'{{"input": "a", "INPUT": {long}}}',),
            (f'{{"input": "a"}}{{"input": {long}}}',),
            ('[{"input": "a"}]',),
            ('{"input": "a"}'.encode("utf-16"),),
            ('{"input": ' + "[" * 5000 + "]" * 5000 + "}",),
            ({"input": "a"}, JSON, "/?a=1;Input=xxx"),
            ("input=a&input=xxx", FORM),
            ("input=a&input[]=xxx", FORM),
            ("input[x]=xxx&input=a", FORM),
            (parts((b'name="input"', b"a"), (b'name="Input"', b"xxx")), MULTIPART),
            (parts((b'name="input"', b"a"), file(b"xxx", b"input")), MULTIPART),
            (parts((b'name="input"\r\nContent-Transfer-Encoding: base64', b"YQ==")), MULTIPART),
            (parts((b'name="input"', b"a"))[:-7], MULTIPART),
            ("", "multipart/form-data"),
        ],
        "bad_count": [
            *(({"input": each},) for each in (None, 7, "", [], ["a", 1], {"a": "b"}, True)),
            ({"text": "xxx"},),
            ("",),
        ],
        "over_max_count": [({"input": "x" * 21},), ({"input": ["x" * 11] * 2},)],
        "bad_content_type": [
            ({"input": "a"}, "text/plain"),
            ({"input": "a"}, f"{JSON}; charset=utf-7"),
            (f'{{"input": {long}, "": "&input=a&"}}', FORM),
        ],
    }
    for reason, some in cases.items():
        assert [await seller.post(*each) for each in some] == [reason] * len(some)
    squeezed = await seller.post(gzip.compress(b'{"input": "a"}'), **{"Content-Encoding": "gzip"})
    assert (squeezed, app.bodies, await seller.entries()) == ("bad_content_type", [], [])


async def test_json_and_forms_are_counted_alike(priced, app):
    seller, sent = await priced(SPEECH), '{"seed": 1e400, "input": "n\\u00e9 😀"}'
    assert await seller.post(sent, "application/ld+json; charset=UTF-8") == "0.04"
    assert await seller.post({"input": ["ab", "c"], "other": {"Input": 1}}) == "0.03"
    assert await seller.post("input=n%C3%A9+a;input=b", FORM) == "0.12"
    assert await seller.post("input[]=ab&input[]=c", FORM) == "0.03"
    hiding = b'{"input": "much longer"}\r\n' + parts((b"name=input", "né".encode())) + b"\r\nmore"
    assert await seller.post(hiding, MULTIPART) == "0.02"
    assert await seller.post({"input": "a", "padding": "x" * 500_000}) == "0.01"
    bodies = [body for _, body in app.bodies]
    assert (bodies[0], bodies[2]) == (sent.encode(), b"input=n%C3%A9+a%3Binput%3Db")
    boundary = app.bodies[4][0].partition("=")[2]
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="input"'
    assert bodies[4].decode() == f"{head}\r\n\r\nné\r\n--{boundary}--\r\n"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_form_is_read_or_refused():
    whole = parts(
        (b'name="_charset_"', b"utf-8"), (b"name=a; filename*=utf-8''a", b"x"), file(b"y" * 40)
    )
    marks = [b"", b"\r\n", b"\n", b"--b", b"--", b'"', b";", b"\xff", b"\0", b"*0=", b"%", b"\\"]
    marks += [b"\r\nContent-Type: multipart/mixed; boundary=b", b"\r\nContent-Length: 3"]
    rng, outcomes = random.Random(1), set()
    for _ in range(3000):
        body = bytearray(whole[rng.choice([0, whole.index(b"--b", 1)]) :])
        for _ in range(rng.choice([1, 3])):
            at = rng.randrange(len(body))
            body[at : at + rng.choice([0, 1, 9])] = rng.choice(marks)
        try:
            form = read_multipart(MULTIPART, lambda at, n, b=bytes(body): b[at : at + n], len(body))
        except Refusal as refusal:
            outcomes.add(refusal.status)
            continue
        sent = b"".join(p if type(p) is bytes else body[p.start : p.stop] for p in form.pieces)
        head = f"Content-Type: {form.content_type}\r\n\r\n".encode()
        found = email.message_from_bytes(head + sent).get_payload() if form.pieces[1:] else []
        outcomes.add(len(found) == len(form.fields) + len(form.files))
    assert outcomes == {True, 400}


async def test_a_key_is_guarded_at_any_depth_and_a_number_is_rounded_up(priced):
    seller = await priced(SPEECH | {"count": "request.video.num_frames || `8`"})
    cases = [
        ({"video": {"num_frames": 2.5}}, "0.03"),
        ({}, "0.08"),
        ({"video": {"numFrames": 900}}, "bad_field"),
        ('{"video": {"num_frames": 900, "num_frames": 1}}', "bad_field"),
        ('{"video": {"num_frames": NaN}}', "bad_field"),
        *(({"video": {"num_frames": each}}, "bad_count") for each in ("900", -1, 0, True)),
        ({"video": {"num_frames": 10**30}}, "over_max_count"),
    ]
    assert [await seller.post(body) for body, _ in cases] == [said for _, said in cases]


async def test_a_quote_for_a_short_text_does_not_buy_a_long_one(priced):
    seller = await priced(SPEECH, plugins=[Rail()])
    quote = json.loads((await seller.send("/", key={}, json={"input": "ab"})).said)
    assert (quote["unit"], quote["price_usd"]) == ("fixed", "0.02")
    proof = paying(900, manifest=quote["manifest"])
    assert (await seller.send("/", key=proof, json={"input": "abc"})).refusal == "wrong_price"
    assert (await seller.send("/", key=proof, json={"input": "cd"})).status == 200


async def test_a_doubtful_when_pays_the_dearer_rule(priced):
    hd = fixed("0.5", when="request.quality == 'hd'")
    small = fixed("0.01", when="request.size <= `256`")
    seller = await priced(hd, small, fixed("0.1"))
    cases = [
        ({"quality": "hd", "size": 256}, "0.5"),
        ({"quality": "low", "size": 256}, "0.01"),
        ({"quality": "low", "size": 512}, "0.1"),
        ({"quality": "low", "size": "256"}, "0.1"),
        ({"quality": "low"}, "0.1"),
        *(({"quality": each, "size": 256}, "0.5") for each in (" HD", ["hd"], None)),
    ]
    assert [await seller.post(body) for body, _ in cases] == [said for _, said in cases]


@pytest.mark.parametrize(
    "when",
    [
        "(request.quality || 'low') == 'hd'",
        """contains(`["hd", "high"]`, not_null(request.quality, 'low'))""",
    ],
)
async def test_a_default_takes_away_only_the_doubt_of_a_missing_field(priced, when):
    seller = await priced(fixed("0.5", when=when), fixed("0.1"))
    bodies = {}, *({"quality": each} for each in ("low", "hd", "HD", ["hd"], 1))
    assert [await seller.post(each) for each in bodies] == ["0.1"] * 2 + ["0.5"] * 4


async def test_what_fits_no_when_costs_the_runners_price_and_is_never_free(priced):
    rule = fixed("0.01", when="(request.size || 'small') == 'small'", paths=["/"])
    seller = await priced(rule)
    assert [await seller.post(each) for each in ({}, {"size": "big"})] == ["0.01", "not_for_sale"]
    seller = await priced(rule, own=fixed("0.3"))
    assert await seller.post({"size": "big"}) == "0.3"


async def test_an_odd_spelling_of_a_counted_path_is_refused(priced, app):
    seller = await priced(SPEECH | {"paths": ["/speak"], "methods": ["POST"]})
    for path in ("/SPEAK", "/speak;a", "//speak/", "/speak?_method=put"):
        assert await seller.post({"input": "a"}, path=path) == "ambiguous_price"
    override = {"X-Original-URL": "/speak"}
    assert await seller.post({"input": "a"}, **override) == "ambiguous_price"
    assert ((await seller.send("/other", data=b"{")).status, len(app.requests)) == (200, 1)


async def test_no_false_rate_or_time_shortens_a_file(priced, recordings):  # noqa: F811
    seller, files = await priced(AUDIO), falsified(recordings)
    paid = {name: await seller.post(parts(file(data)), MULTIPART) for name, data in files.items()}
    refused = dict.fromkeys(("rate.flac", "hidden.ogg"), "unreadable_audio")
    assert paid == dict.fromkeys(files, "0.08") | refused


async def test_every_file_of_a_form_is_measured_before_the_app_has_it(priced, app):
    seller, hidden = await priced(AUDIO), b"\n--b\nContent-Disposition: form-data; name=file\n\n"
    assert await seller.post(parts(file(wav(2)), file(wav(30))), MULTIPART) == "0.32"
    assert await seller.post(wav(2.1), "audio/wav") == "0.03"
    assert await seller.post(parts(file(wav(1) + hidden)), MULTIPART) == "0.01"
    assert app.bodies.pop()[0] != MULTIPART
    refused = [
        (parts(file(wav(61))), "over_max_count"),
        (parts(file(wav(1)), file(b"junk")), "unreadable_audio"),
        (parts(file(wav(1), b"other"), (b'name="file"', wav(9))), "bad_field"),
        (parts((b'name="model"', b"m")), "bad_field"),
        (parts(*[(b'name="a"', b"")] * 300), "bad_field"),
    ]
    assert [await seller.post(body, MULTIPART) for body, _ in refused] == [r for _, r in refused]
    assert (await seller.post({"url": "a.wav"}), len(app.bodies)) == ("unreadable_audio", 2)


@pytest.mark.parametrize(
    ("answer", "usd"),
    [
        (answering({"usage": {"type": "duration", "seconds": 9}}), "0.09"),
        (answering({"duration": "8.2"}), "0.09"),
        (answering(usage="audio_seconds=9"), "0.09"),
        (answering({"duration": 1, "usage": 3}), "0.04"),
        (answering({"duration": 900}), "0.6"),
    ],
)
async def test_the_apps_own_seconds_stand_if_they_are_more(priced, app, answer, usd):
    seller = await priced(AUDIO)
    app.answer = answer
    assert await seller.post(parts(file(wav(4))), MULTIPART) == usd


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
async def test_a_files_name_and_type_reach_the_app(priced, app):
    seller = await priced(AUDIO)
    for name in ("réunion 1; l'été (2).wav", "a;b;c.wav", "100%22.wav"):
        head = f'name="file"; filename="{name}"\r\nContent-Type: audio/wav'.encode()
        assert await seller.post(parts((head, wav(1))), MULTIPART) == "0.01"
        assert head in app.bodies[-1][1]


async def test_bytes_are_counted_with_a_length_and_without(priced):
    rule = {"price": "0.000001", "unit": "byte", "count": "upload.bytes", "max_count": 500_000}
    seller = await priced(rule, pricing={"max_upload": "1MB"})

    async def chunks(count):
        for _ in range(count):
            yield bytes(100_000)

    assert [await seller.post(each, "a/b") for each in (bytes(300), chunks(4), chunks(6))] == [
        *("0.0003", "0.4", "over_max_count")
    ]
    assert await seller.post(chunks(11), "a/b") == "body_too_large"


async def test_a_stranger_is_told_the_price_before_it_uploads(priced):
    seller = await priced(AUDIO)
    reader, writer = await asyncio.open_connection(*seller.url[7:].split(":"))
    head = f"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: {MULTIPART}\r\n"
    writer.write(f"{head}Content-Length: 90000000\r\n\r\n".encode())
    said = await reader.readuntil(b'"price_usd":"0.6"')
    writer.close()
    assert said.startswith(b"HTTP/1.1 402")


async def test_uploads_share_a_bounded_disk_and_give_it_back(priced, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 1_000_000)
    seller = await priced(AUDIO, proxy={"buffered_body_timeout": "100ms"})

    async def stalling():
        yield b"RIFF"
        await asyncio.sleep(2)

    assert await seller.post(wav(40), "audio/wav") == "buffers_full"
    assert await seller.post(stalling(), "audio/wav") == "body_timeout"
    assert [await seller.post(wav(30), "audio/wav") for _ in range(3)] == ["0.3"] * 3


async def test_an_upload_moves_whole_to_another_runner(selling, boxes):
    busy, idle = await boxes(["busy", "idle"])

    async def refuse(request):
        return web.Response(status=503)

    busy.handler, runners = refuse, [busy.listed(), idle.listed()]
    apps = {"ear": {"runners": runners, "repeatable": True}}
    seller = await selling({"apps": apps, "pricing": {"rules": [AUDIO]}})
    for _ in range(2):
        assert (await seller.send("/", data=wav(20))).said == b"idle"
    assert {body for _, body in busy.seen} == {body for _, body in idle.seen} == {wav(20)}
    assert await seller.paid() == [("0.2", {"second": 20})] * 2


async def test_a_100_mb_upload_takes_bounded_memory(spawn, app, http, tmp_path):
    async def digest(request):
        found = hashlib.sha256()
        async for part in await request.multipart():
            while chunk := await part.read_chunk(1 << 20):
                found.update(chunk)
        return web.Response(text=found.hexdigest())

    async def upload(data):
        (path := tmp_path / "a.wav").write_bytes(data)
        with path.open("rb") as opened:
            form = aiohttp.FormData({"file": opened})
            answer = await http.post(url, data=form, headers=ada)
            assert await answer.text() == hashlib.sha256(data).hexdigest()
        status = Path(f"/proc/{process.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    app.handlers["/v1/audio/transcriptions"] = digest
    process = await spawn(recipe("Speech to text", app.url) | {"orchestrator": FREE})
    operator = Operator(http, process.urls["admin"], process.folder / "data")
    url, (_, ada) = (
        f"{process.urls['orchestrator']}/v1/audio/transcriptions",
        await operator.customer(),
    )
    before = await upload(wav(10))
    assert await upload(wav(3125)) - before < 15_000_000

    async def usage():
        return [each["usage"] for each in (await operator.get("charges"))["charges"]][:-1]

    assert await eventually(usage) == [{"second": 3125}]


async def test_a_count_that_fails_pays_the_most_and_tells_the_operator(priced, app, http, caplog):
    seller = await priced(fixed("1", paths=["/other"]), IMAGES)
    app.answer = answering({"images": ["a secret"]})
    assert [await seller.post({}) for _ in range(2)] == ["0.1", "0.1"]
    assert (await seller.entries())[0]["estimated"]
    error = 'count = "length(response.data)": length() cannot take nothing, so the call was charged'
    assert await seller.failures() == {"price rule 2": f"{error} for 10"}
    assert len([line for line in caplog.messages if f"price rule 2: {error}" in line]) == 1
    admin = seller.gateway.urls["admin"]
    assert await metric(http, admin, "expression_failures_total", rule="price rule 2") == 2
    (concern,) = (await seller.operator.get("attention"))["attention"]
    assert (concern["subject"], error in concern["what"]) == ("price rule 2", True)
    app.answer = answering({"data": [1] * 12})
    assert await seller.post({}) == "0.1"
    assert "it gives 12" in (await seller.failures())["price rule 2"]
    app.answer = answering({"data": []})
    assert await seller.post({}) == "0"


@pytest.mark.parametrize("said", ["frames=-1", "frames=lots", "frames", "other=1", "frames=nan"])
async def test_a_report_that_cannot_be_read_pays_the_most(priced, app, said):
    seller = await priced(FRAMES)
    app.answer = answering(usage=said)
    assert (await seller.post({}), list(await seller.failures())) == ("1", ["price rule 1"])


def streaming(*chunks, kind=JSON, then=None):
    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": kind})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(0.02)
        if then is not None:
            await then(request)
        return response

    return answer


async def test_a_stream_is_counted_by_its_last_event_that_has_a_count(priced, app):
    seller = await priced(IMAGES | {"count": "response.usage.steps"})
    events = b'data: {"usage": {"steps": 1}}\n\nda', b'ta: {"usage": {"steps": 7}}\r\n\r\n'
    app.answer = streaming(*events, b"data: {}\n\ndata: [DONE]\n\n", kind="text/event-stream")
    assert (await seller.post({}), await seller.failures()) == ("0.07", {})


async def test_a_client_that_leaves_pays_for_what_it_asked_and_a_broken_answer_is_free(priced, app):
    async def hang(request):
        await asyncio.sleep(30)

    async def crash(request):
        request.transport.abort()

    seller = await priced(IMAGES | {"asks_for": "request.n"})
    app.answer = streaming(b'{"data": [1, 2, 3]', then=hang)
    for body in ({"n": 3}, {}):
        answer = await seller.http.post(seller.url, json=body, headers=seller.ada)
        await answer.content.readany()
        answer.close()
        await seller.entries()
    app.answer = streaming(b'{"data": [1, 2, 3]', then=crash)
    with pytest.raises(aiohttp.ClientPayloadError):
        await seller.post({})
    assert [each["usd"] for each in await seller.entries()] == ["0.03", "0.1", "0"]
    assert await seller.failures() == {}


async def test_streamed_images_are_charged_as_they_were_asked_for(priced, app):
    seller = await priced(IMAGES | {"paths": ["/v1/images"]})
    event = b'data: {"type": "image_generation.completed", "b64_json": "AA=="}\n\n'
    app.handlers["/v1/images"] = streaming(event, kind="text/event-stream")
    assert [await seller.post(each, path="/v1/images") for each in ({}, {"n": 2})] == [
        "0.01",
        "0.02",
    ]
    app.handlers["/v1/images"] = answering({})
    assert await seller.post({"n": 2}, path="/v1/images") == "0.1"


async def test_an_exact_count_is_free_if_its_answer_breaks_off(priced, app):
    async def crash(request):
        request.transport.abort()

    seller = await priced(SPEECH)
    app.answer = streaming(b"RIFF", kind="audio/wav", then=crash)
    with pytest.raises(aiohttp.ClientPayloadError):
        await seller.post({"input": "abc"})
    assert [each["usd"] for each in await seller.entries()] == ["0"]


async def test_the_price_is_of_the_body_as_other_plugins_leave_it(priced, app):
    class Doubler:
        @hookimpl
        def requestheaders(self, flow):
            flow.request.stream = lambda chunk: chunk.replace(b"x", b"xx")

    seller = await priced(SPEECH, plugins=[Doubler()])
    assert await seller.post({"input": "xx"}) == "0.04"
    assert app.bodies == [(JSON, b'{"input": "xxxx"}')]


async def test_counts_are_sold_beside_an_llm(priced, app):
    model = {"usd_per_million_input": "1", "usd_per_million_output": "1"}
    seller = await priced(SPEECH | {"paths": ["/speak"]}, llm={"models": {"m": model}})
    assert await seller.post({"input": "ab"}, path="/speak") == "0.02"
    assert await seller.post({"input": "ab"}, path="/other") == "not_for_sale"


async def test_needs_key_takes_a_key_or_a_token_and_charges_nothing(priced, app):
    voices = {"paths": ["/voices"], "price": "0", "needs_key": True}
    seller = await priced(voices, own=fixed("0.01"), plugins=[Rail()])
    token = (await seller.send("/", key=paying(1))).headers["Gateway-Balance-Token"]
    callers = seller.ada, {"Gateway-Balance-Token": token}, {}, {"X-Api-Key": "sk-ce-wrong"}
    answers = [await seller.send("/voices", "GET", key=each) for each in callers]
    assert [each.refusal for each in answers] == [None, None, "unknown_payer", "wrong_key"]
    assert app.requests[-1].headers["Gateway-Payer"] == "test:alice"
    assert answers[0].headers["Cache-Control"] == "private"
    assert (await seller.send("/VOICES;a", "GET", key={})).status == 401
    assert len(await seller.entries()) == 1


async def test_prices_are_said_in_words(priced, caplog):
    caplog.set_level(logging.INFO)
    small = IMAGES | {"paths": ["/images"], "when": "request.size == 's'"}
    voices = {"paths": ["/voices"], "price": "0", "needs_key": True}
    seller = await priced(small, voices, mcp={"tools": {"paint": "0.05", "*": "0.001"}})
    words = [
        "a call to /images, when request.size == 's', costs 0.01 USD for each image, "
        "counted as length(response.data), up to 10",
        "a call to /voices is free for a known payer",
        "a tool call at /mcp that works costs 0.05 USD for paint, 0.001 USD for any other tool",
    ]
    (runner,) = json.loads((await seller.send("/discovery", "GET")).said)[0]["runners"]
    assert (runner["prices"], runner["customers"]["price_usd"]) == (words, "0.1")
    assert [row["words"] for row in (await seller.operator.get("prices"))["prices"]] == words
    assert f"price rule 1: {words[0]}" in caplog.messages


async def test_the_public_list_has_each_rate_and_not_its_ceiling(priced):
    job = {"started_by": "POST /jobs", "id": "response.id", "paths": ["/jobs/{id}"]}
    rules = IMAGES | {"paths": ["/images"]}, FRAMES, fixed("9", paths=["/never"])
    seller = await priced(*rules, own={"jobs": [job]}, mcp={"tools": {"paint": "0.05"}})
    rows = json.loads((await seller.send("/_ce/prices", "GET", key={})).said)["prices"]
    assert [(row["name"], row["words"]) for row in rows] == [
        ("/images", "$0.01 per image"),
        ("app", "$0.01 per frame"),
        ("MCP tool paint", "$0.05 per call"),
        ("/jobs/{id}", "Free"),
    ]
    assert (rows[0]["url"], rows[0]["note"]) == (f"{seller.url}/images", "Up to 10 in one call.")


async def test_the_example_meter_sells_by_the_pixel(priced, app):
    seller = await priced(plugins=[EXAMPLES / "by_pixels.py"])
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 2000, 1000)
    for chunks, usd in (((png[:20], png[20:]), "0.004"), ((b"a JPEG" * 9,), "0.134217728")):
        app.handlers["/upscale"] = streaming(*chunks, kind="image/png")
        assert await seller.post({}, path="/upscale") == usd
    assert await seller.post({}) == "not_for_sale"


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ({"price": "0.015"}, 'price = "0.015" needs a unit: "fixed" for each call, or "hour"'),
        ({"price": "1", "unit": "image"}, "needs a count"),
        (fixed("1", max_count=3), "need a count"),
        (SPEECH | {"unit": "fixed"}, "names what is counted"),
        (SPEECH | {"count": "length(request"}, "count: is not valid JMESPath"),
        (SPEECH | {"count": ""}, "count: is not valid JMESPath"),
        (SPEECH | {"count": "length(reqest.input)"}, 'did you mean "request"'),
        (SPEECH | {"count": "charaters(request.input)"}, 'did you mean "characters"'),
        (SPEECH | {"count": "length(request.a, request.b)"}, "takes 1 argument"),
        (SPEECH | {"count": "sum(request.a[].size(@))"}, "no function size()"),
        (SPEECH | {"count": "length(@)"}, "must begin with a name"),
        (SPEECH | {"count": "`3`"}, "counts nothing"),
        (AUDIO | {"count": "upload.seconds"}, "upload.audio_seconds"),
        (SPEECH | {"count": "reported.frames"}, "needs max_count"),
        (fixed("1", when="response.ok"), 'when: names "response", but can use only request'),
        (fixed("1", when='request.size == "256x256"'), 'names "256x256"'),
        (fixed("1", needs_key=True), 'needs_key goes with price = "0"'),
    ],
)
def test_a_bad_rule_says_what_to_change(rule, advice):
    settings = {"sidecar": {"app": "http://127.0.0.1:9"}, "customers": {}}
    with pytest.raises(ConfigError, match=re.escape(advice)):
        load_config(None, settings | {"pricing": {"rules": [rule]}})
