"""Answers in the forms that other servers give, and streams that end badly."""

import asyncio
import itertools
import json
import random

import aiohttp
import pytest

from ce_gateway_llm import readers, tallies
from ce_gateway_llm.catalog import Catalog
from ce_gateway_llm.orders import read_order
from ce_gateway_llm.routes import METERED
from ce_gateway_llm.settings import LlmSettings
from tests.llm.prices import CHAT, PRICES, used
from tests.support.orchestrator import metric
from tests.support.waiting import eventually

SSE, LINES, JSON = "text/event-stream", "application/x-ndjson", "application/json"
DONE = b"data: [DONE]\n\n"


def wire(kind, value):
    text = json.dumps(value).encode()
    return {SSE: b"data: %s\n\n", LINES: b"%s\n", JSON: b"%s"}[kind] % text


def delta(text, **more):
    return {"choices": [{"delta": {"content": text}}], "usage": None, **more}


def counts(prompt, output, **more):
    return {"prompt_tokens": prompt, "completion_tokens": output, **more}


FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": counts(10, 7, prompt_tokens_details={"cached_tokens": 4})}
START = {
    "type": "message_start",
    "message": {
        "usage": {
            "input_tokens": 3,
            "cache_creation_input_tokens": 2,
            "cache_read_input_tokens": 4,
            "output_tokens": 1,
        }
    },
}
TEXT = {"type": "content_block_delta", "delta": {"text": "a"}}
ERROR = {"error": {"message": "no memory"}}
#: The request of these tests comes to about this much, and the exact figure is not the point.
GUESS = pytest.approx(15, abs=10)

ANSWERS = {
    "cached tokens are part of OpenAI's input": (CHAT, JSON, [USAGE], (6, 4, 7), False),
    "and the same in a stream": (CHAT, SSE, [delta("a"), FINISH, USAGE], (6, 4, 7), False),
    "a reported zero": (CHAT, JSON, [delta("abc", usage=counts(0, 0))], (0, 0, 0), False),
    "usage that the model wrote": (
        CHAT,
        SSE,
        [USAGE, delta("\n\n" + json.dumps(USAGE)), USAGE],
        (6, 4, 7),
        False,
    ),
    "running totals": (
        CHAT,
        SSE,
        [delta("a", usage=counts(9, n)) for n in (2, 5)],
        (9, 0, 5),
        True,
    ),
    "Ollama's zeros": (
        "/v1/completions",
        SSE,
        [{"choices": [{"text": "a", "finish_reason": "stop"}], "usage": counts(0, 0)}],
        (GUESS, 0, 1),
        True,
    ),
    "only timings": (
        CHAT,
        SSE,
        [delta("a"), FINISH | {"timings": {"prompt_n": 2, "cache_n": 3, "predicted_n": 4}}],
        (2, 3, 4),
        False,
    ),
    "no usage in a stream": (
        CHAT,
        SSE,
        [delta(""), delta("a"), delta("b"), FINISH],
        (GUESS, 0, 2),
        True,
    ),
    "no usage in an answer": (CHAT, JSON, [delta("a" * 40)], (GUESS, 0, 10), True),
    "negative usage": (CHAT, JSON, [delta("a", usage=counts(-9, -9))], (GUESS, 0, 1), True),
    "an error before any output": (CHAT, SSE, [delta(""), ERROR], (0, 0, 0), False),
    "an error after some": (CHAT, SSE, [delta("a"), ERROR], (GUESS, 0, 1), True),
    "an error with the status 200": (CHAT, JSON, [ERROR], (0, 0, 0), False),
    "cached tokens are on top of Anthropic's input": (
        "/v1/messages",
        SSE,
        [
            START,
            TEXT,
            {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 6}},
        ],
        (5, 4, 6),
        False,
    ),
    "Anthropic's error": (
        "/v1/messages",
        SSE,
        [START, {"type": "error", **ERROR}],
        (0, 0, 0),
        False,
    ),
    "a failed response": (
        "/v1/responses",
        SSE,
        [
            {"type": "response.output_text.delta"},
            {"type": "response.failed", "response": {"usage": None}},
        ],
        (GUESS, 0, 1),
        True,
    ),
    "Ollama's chat": (
        "/api/chat",
        LINES,
        [{"message": {"content": "a"}}, {"done": True, "prompt_eval_count": 8, "eval_count": 2}],
        (8, 0, 2),
        False,
    ),
    "a zero that Ollama leaves out": (
        "/api/generate",
        JSON,
        [{"response": "a", "done": True, "eval_count": 2}],
        (0, 0, 2),
        False,
    ),
    "Ollama's embeddings": ("/api/embed", JSON, [{"prompt_eval_count": 8}], (8, 0, 0), False),
    "Ollama's error": ("/api/chat", LINES, [{"error": "no memory"}], (0, 0, 0), False),
}


@pytest.mark.parametrize("name", ANSWERS)
async def test_an_answer_passes_unchanged_and_is_charged_for_its_usage(selling, script, name):
    path, kind, events, expected, estimated = ANSWERS[name]
    script.answers(kind, *(chunks := [wire(kind, each) for each in events]))
    seller = await selling()
    assert await (await seller.post(path, {})).read() == b"".join(chunks)
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == (expected, estimated)
    admin = seller.http, seller.urls["admin"]
    assert (await metric(*admin, "estimated_charges_total") or 0) == estimated
    assert (await metric(*admin, "llm_tokens_total") or 0) == sum(used(entry))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_the_usage_event_is_taken_out_wherever_the_chunks_are_cut(newline):
    kept = [
        b": ping\n\n",
        wire(SSE, delta("é")),
        b'event: x\ndata: {"choices":\ndata: [{"text": "a"}]}\n\n',
    ]
    whole = b"".join([*kept, wire(SSE, USAGE), DONE]).replace(b"\n", newline)
    rng = random.Random(1)
    for count in [0, len(whole) - 1, *[3] * 1000]:
        cuts = [0, *sorted(rng.sample(range(1, len(whole)), count)), len(whole), len(whole)]
        reader = readers.Events(tally := tallies.OpenAI(), uncounted, drops_usage=True)
        passed = b"".join(reader.feed(whole[a:b]) for a, b in itertools.pairwise(cuts))
        assert passed == b"".join([*kept, DONE]).replace(b"\n", newline)
        assert (tally.input, tally.output, tally.deltas, tally.is_final) == (10, 7, 2, True)


async def test_the_client_gets_only_the_events_that_it_asked_for(selling, script):
    script.answers(SSE, first := wire(SSE, delta("a")), wire(SSE, USAGE), DONE)
    seller = await selling()
    assert await (await seller.post(CHAT, {"stream": True})).read() == first + DONE
    assert json.loads(script.requests[0][1])["stream_options"] == {"include_usage": True}
    assert used((await seller.charges())[0]) == (6, 4, 7)


@pytest.mark.parametrize(
    ("events", "then", "expected"),
    [
        ([START, TEXT, TEXT], "hang", (5, 4, 2)),
        ([START], "hang", (5, 4, 1)),
        ([START, TEXT, TEXT], "break", (5, 4, 2)),
        ([START], "break", (0, 0, 0)),
    ],
)
async def test_a_stream_that_is_cut_short(selling, script, events, then, expected):
    script.answers(SSE, *(chunks := [wire(SSE, each) for each in events]), then=then)
    seller = await selling()
    answer = await seller.post("/v1/messages", {"stream": True})
    assert await answer.content.readexactly(len(b"".join(chunks))) == b"".join(chunks)
    if then == "break":
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
    answer.close()
    await script.gone.wait()
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == (expected, any(expected))


async def test_stopping_ones_own_stream_costs_the_same_as_leaving(selling, script, http):
    script.answers(SSE, wire(SSE, START), then="hang")
    seller = await selling()
    answer = await seller.post("/_ce/apps/app/app/v1/messages", {"stream": True})
    await answer.content.readany()
    control = script.requests[0][0]["Livepeer-Session-Control"]
    assert (await http.post(control.replace("/runner/", "/apps/") + "/stop")).ok
    (entry,) = await seller.charges()
    assert (entry["outcome"], used(entry)) == ("client_stop", (5, 4, 1))


@pytest.mark.parametrize(("always", "tokens"), [(False, 0), (True, 115)])
async def test_leaving_before_the_answer_is_free_unless_the_seller_says_otherwise(
    selling, script, always, tokens
):
    script.answers(JSON, then="hang")
    seller = await selling(pricing={"charge_abandoned": always})
    call = asyncio.ensure_future(seller.post(CHAT, {"messages": [{"content": "a" * 400}]}))
    await eventually(lambda: script.requests)
    call.cancel()
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == ((pytest.approx(tokens, rel=0.05), 0, 0), always)


@pytest.mark.parametrize(
    ("kind", "body"),
    [(JSON, b""), (JSON, b'{"choices": []}'), (SSE, b"data: [DONE]\n\n"), ("text/html", b"<p>")],
)
async def test_a_200_with_no_output_costs_nothing(selling, script, kind, body):
    script.answers(kind, body)
    seller = await selling()
    assert await (await seller.post(CHAT, {"messages": [{"content": "a" * 400}]})).read() == body
    (entry,) = await seller.charges()
    assert entry["usd"] == "0"


def uncounted(size, drop):
    pass


BASE64 = b"QUJD" * 25_000


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        (b'"messages": [{"content": "%s"}]' % (b"word\\u0020" * 4000), 10_000),
        (b'"messages": [{"content": "data:image/png;base64,%s"}]' % BASE64, 25_000),
        (b'"a": {"data": "%s %s"}' % (BASE64, b"word " * 8000), 35_000),
        (b'"a": {"image_url": "%s"}, "prompt": "%s"' % (BASE64 * 30, b"word " * 8000), 11_000),
        (b'"messages": [{"images": ["%s", "%s"]}]' % (BASE64, BASE64), 2000),
        (b'"a": {"source": {"data": "%s"}}' % (b"ab\\/" * 25_000), 1000),
    ],
    ids=["escaped", "a prefix", "text after", "padded", "Ollama's images", "Anthropic's image"],
)
def test_text_is_not_estimated_as_an_attachment(fields, tokens):
    catalog = Catalog(LlmSettings(models={"m": PRICES | {"max_input_tokens": 100_000}}))
    order, _ = read_order(b'{"model": "m", %s}' % fields, METERED[CHAT], catalog, "app")
    assert order.estimated_input == pytest.approx(tokens, abs=40)


async def test_a_charge_never_passes_its_hold(selling, script):
    script.answers(JSON, wire(JSON, {"usage": counts(10**9, 10**9)}))
    seller = await selling()
    hold = (await seller.post(CHAT, {})).headers["Gateway-Hold"]
    assert (await seller.charges())[0]["amount"] == hold
    assert await metric(seller.http, seller.urls["admin"], "llm_over_hold_total") == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_long_stream_is_counted_exactly_however_its_events_are_grouped(seed):
    rng, reader = random.Random(seed), readers.Events(tally := tallies.OpenAI(), uncounted)
    texts = rng.choices(["a", '"delta":{"content":"b\n\n', ""], [100, 5, 1], k=500)
    for text in [*texts, *[""] * (seed % 2)]:
        event = b"data: %s\n\n" % json.dumps(delta(text), separators=(",", ":")).encode()
        chunk = event * (2 if text and rng.random() < 0.02 else 1)
        texts += [text] * (chunk != event)
        assert reader.feed(chunk) == chunk
    reader.catch_up()
    assert tally.deltas == sum(map(bool, texts))


TEXTS = [delta("a"), delta("b")]


@pytest.mark.parametrize(
    ("kind", "events"),
    [
        (LINES, [{"choices": [{"text": "a"}]}, FINISH]),
        (SSE, [*TEXTS, delta("c", timings={"prompt_n": 2, "predicted_n": 3}), FINISH]),
        (SSE, [*TEXTS, delta("c", **ERROR), FINISH]),
    ],
    ids=["a line of JSON", "timings beside text", "an error beside text"],
)
def test_events_that_are_read_in_a_group_count_as_they_do_alone(kind, events):
    def counted(alone):
        reader = (readers.Events if kind == SSE else readers.Lines)(
            tally := tallies.OpenAI(), uncounted
        )
        for event in events:
            reader.feed(wire(kind, event).replace(b'": ', b'":'))
            if alone:
                reader.catch_up()
        reader.feed(b"")
        return tally.deltas, tally.input, tally.output, tally.failed

    assert counted(alone=False) == counted(alone=True)


@pytest.mark.parametrize("cut", [0, 9])
def test_usage_with_no_counts_is_passed_on_wherever_it_is_cut(cut):
    event = wire(SSE, {"choices": [], "usage": {}})
    reader = readers.Events(tallies.OpenAI(), uncounted, drops_usage=True)
    assert b"".join(map(reader.feed, filter(None, [event[:cut], event[cut:]]))) == event
