"""Answers in the forms that other servers give, and streams that end badly."""

import asyncio
import itertools
import json
import random

import aiohttp
import pytest

from ce_gateway_llm.answers import readers, tallies
from ce_gateway_llm.guesses import SeenOutput
from tests.llm.events import DONE, FINISH, JSON, LINES, SSE, USAGE, asking, counts, delta, wire
from tests.llm.prices import CHAT, PRICES, used
from tests.support.orchestrator import metric
from tests.support.waiting import eventually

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
TEXT = {"type": "content_block_delta", "delta": {"text": " a"}}
ZEROS = {"input_tokens": 0, "output_tokens": 0}
ERROR = {"error": {"message": "no memory"}}
#: The request of these tests, and the guess at it. That goes to the cached price.
ASK, GUESS = asking("one two three four five"), 5
STEPS = [
    {"type": "compaction", "input_tokens": 30, "output_tokens": 5},
    {"type": "message", "input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 6},
]
CALL = {"name": "f", "arguments": "word " * 39 + "word"}


def cached_as(**names):
    return CHAT, JSON, [{"usage": counts(10, 7, **names)}], (6, 4, 7), False


ANSWERS = {
    "cached tokens are part of OpenAI's input": (CHAT, JSON, [USAGE], (6, 4, 7), False),
    "and the same in a stream": (CHAT, SSE, [delta("a"), FINISH, USAGE], (6, 4, 7), False),
    "DeepSeek's cache": cached_as(prompt_cache_hit_tokens=4, prompt_cache_miss_tokens=6),
    "Moonshot's cache": cached_as(cached_tokens=4),
    "Mistral's cache": cached_as(num_cached_tokens=4, prompt_tokens_details={"cached_tokens": 0}),
    "Mistral's other name": cached_as(prompt_token_details={"cached_tokens": 4}),
    "a cache on top of the prompt": (
        CHAT,
        JSON,
        [{"usage": counts(6, 7, total_tokens=17, cache_read_input_tokens=4)}],
        (6, 4, 7),
        False,
    ),
    "reasoning that is counted apart": (
        CHAT,
        JSON,
        [{"usage": counts(100, 10, total_tokens=160)}],
        (100, 0, 60),
        False,
    ),
    "counts with a point": (CHAT, JSON, [{"usage": counts(9.0, 2.0)}], (9, 0, 2), False),
    "Groq's place": (
        CHAT,
        SSE,
        [delta("a"), FINISH | {"x_groq": {"usage": counts(9, 2)}}],
        (9, 0, 2),
        False,
    ),
    "usage in a choice": (
        CHAT,
        SSE,
        [delta("a"), {"choices": [{"finish_reason": "stop", "usage": counts(9, 2)}]}],
        (9, 0, 2),
        False,
    ),
    "zeros are no count": (CHAT, JSON, [delta("a b", usage=counts(0, 0))], (0, GUESS, 2), True),
    "nor in a stream": (
        "/v1/completions",
        SSE,
        [{"choices": [{"text": "a", "finish_reason": "stop"}], "usage": counts(0, 0)}],
        (0, GUESS, 1),
        True,
    ),
    "only the output is a zero": (CHAT, JSON, [delta("a b", usage=counts(9, 0))], (9, 0, 2), True),
    "an empty answer that was counted": (
        CHAT,
        SSE,
        [delta(""), FINISH, {"choices": [], "usage": counts(9, 0)}],
        (9, 0, 0),
        False,
    ),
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
        False,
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
        [delta(""), delta("a"), delta(" b"), FINISH],
        (0, GUESS, 2),
        True,
    ),
    "no usage in an answer": (CHAT, JSON, [delta(" word" * 40)], (0, GUESS, 40), True),
    "a tool call in one event": (
        CHAT,
        SSE,
        [{"choices": [{"delta": {"tool_calls": [{"id": "call_1", "function": CALL}]}}]}],
        (0, GUESS, 40),
        True,
    ),
    "tokens that only logprobs show": (
        CHAT,
        SSE,
        [{"choices": [{"delta": {}, "logprobs": {"content": [{"token": "a"}] * 9}}]}],
        (0, GUESS, 9),
        True,
    ),
    "negative usage": (CHAT, JSON, [delta("a", usage=counts(-9, -9))], (0, GUESS, 1), True),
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
    "Anthropic's steps": (
        "/v1/messages",
        JSON,
        [{"usage": STEPS[1] | {"iterations": STEPS}}],
        (33, 4, 11),
        False,
    ),
    "a response's item with no deltas": (
        "/v1/responses",
        SSE,
        [{"type": "response.output_item.done", "item": {"type": "function_call", **CALL}}],
        (0, GUESS, 40),
        True,
    ),
    "a compaction": (
        "/v1/responses/compact",
        JSON,
        [{"usage": {"input_tokens": 9, "output_tokens": 3}}],
        (9, 0, 3),
        False,
    ),
    "Ollama's chat": (
        "/api/chat",
        LINES,
        [{"message": {"content": "a"}}, {"done": True, "prompt_eval_count": 8, "eval_count": 2}],
        (8, 0, 2),
        False,
    ),
    "Ollama's count of only its second pass": (
        "/api/chat",
        LINES,
        [
            *[{"message": {"thinking": "a"}, "done": False}] * 30,
            {"done": True, "prompt_eval_count": 8, "eval_count": 2},
        ],
        (8, 0, 30),
        True,
    ),
    "a prompt that Ollama leaves out": (
        "/api/generate",
        JSON,
        [{"response": "a", "done": True, "eval_count": 2}],
        (0, GUESS, 2),
        True,
    ),
    "Ollama's loading": ("/api/chat", JSON, [{"done": True}], (0, 0, 0), False),
    "Ollama's embeddings": ("/api/embed", JSON, [{"prompt_eval_count": 8}], (8, 0, 0), False),
    "embeddings with no count": ("/api/embeddings", JSON, [{"embedding": [1]}], (0, 5, 0), True),
    "a reranking": ("/v1/rerank", JSON, [{"usage": {"total_tokens": 8}}], (8, 0, 0), False),
    "SGLang's": ("/v1/rerank", JSON, [[{"meta_info": {"prompt_tokens": 4}}] * 2], (8, 0, 0), False),
}


@pytest.mark.parametrize("name", ANSWERS)
async def test_an_answer_passes_unchanged_and_is_charged_for_its_usage(selling, script, name):
    path, kind, events, expected, estimated = ANSWERS[name]
    script.answers(kind, *(chunks := [wire(kind, each) for each in events]))
    seller = await selling()
    assert await (await seller.post(path, ASK)).read() == b"".join(chunks)
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"], entry["outcome"]) == (expected, estimated, "served")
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
        reader, tally = reading(drops_usage=True)
        passed = b"".join(reader.feed(whole[a:b]) for a, b in itertools.pairwise(cuts))
        assert passed == b"".join([*kept, DONE]).replace(b"\n", newline)
        assert (tally.input, tally.output, tally.seen.events, tally.is_final) == (10, 7, 2, True)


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
        ([{"type": "message_start", "message": {"usage": ZEROS}}, TEXT], "hang", (0, GUESS, 1)),
        ([START], "hang", (5, 4, 1)),
        ([START, TEXT, TEXT], "break", (5, 4, 2)),
        ([START], "break", (0, 0, 0)),
    ],
)
async def test_a_stream_that_is_cut_short(selling, script, events, then, expected):
    script.answers(SSE, *(chunks := [wire(SSE, each) for each in events]), then=then)
    seller = await selling()
    answer = await seller.post("/v1/messages", ASK | {"stream": True})
    assert await answer.content.readexactly(len(b"".join(chunks))) == b"".join(chunks)
    if then == "break":
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
    answer.close()
    await script.gone.wait()
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == (expected, TEXT in events)


async def test_stopping_ones_own_stream_costs_the_same_as_leaving(selling, script, http):
    script.answers(SSE, wire(SSE, START), then="hang")
    seller = await selling()
    answer = await seller.post("/_ce/apps/app/app/v1/messages", {"stream": True})
    await answer.content.readany()
    control = script.requests[0][0]["Livepeer-Session-Control"]
    assert (await http.post(control.replace("/runner/", "/apps/") + "/stop")).ok
    (entry,) = await seller.charges()
    assert (entry["outcome"], used(entry)) == ("client_stop", (5, 4, 1))


@pytest.mark.parametrize(("always", "tokens"), [(False, 0), (True, GUESS)])
async def test_leaving_before_the_answer_is_free_unless_the_seller_says_otherwise(
    selling, script, always, tokens
):
    script.answers(JSON, then="hang")
    seller = await selling(pricing={"charge_abandoned": always})
    call = asyncio.ensure_future(seller.post(CHAT, ASK))
    await eventually(lambda: script.requests)
    call.cancel()
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == ((0, tokens, 0), always)


@pytest.mark.parametrize(
    ("path", "kind", "body"),
    [
        (CHAT, JSON, b""),
        (CHAT, JSON, b'{"choices": []}'),
        (CHAT, SSE, DONE),
        (CHAT, "text/html", b"<p>"),
        (CHAT, SSE, wire(SSE, {"choices": [{"delta": {"role": "assistant"}}]}) + DONE),
        (CHAT, SSE, wire(SSE, delta("", usage=counts(9, 0)))),
        ("/v1/responses", SSE, wire(SSE, {"type": "response.created", "response": {}})),
        ("/v1/messages", SSE, wire(SSE, START)),
        ("/v1/embeddings", "text/html", b"<p>"),
        ("/v1/embeddings", JSON, b'{"data": []}'),
    ],
)
async def test_a_200_with_no_output_costs_nothing(selling, script, path, kind, body):
    script.answers(kind, body)
    seller = await selling()
    assert await (await seller.post(path, ASK)).read() == body
    (entry,) = await seller.charges()
    assert (entry["usd"], entry["outcome"]) == ("0", "app_error")


QUOTING = {"message": "could not read: the whole story"}


@pytest.mark.parametrize(
    ("path", "status", "kind", "body"),
    [
        (CHAT, 500, JSON, wire(JSON, {"error": QUOTING})),
        (CHAT, 503, "text/plain", b"the whole story"),
        (CHAT, 400, JSON, b'{"message": "[input_value=the whole story]"}'),
        (CHAT, 400, JSON, b'{"message": "%bthe whole story"}' % (b"a " * 1000)),
        (CHAT, 200, JSON, wire(JSON, {"error": QUOTING})),
        (CHAT, 200, SSE, wire(SSE, delta("")) + wire(SSE, {"error": QUOTING})),
        (CHAT, 200, SSE, wire(SSE, {"object": "error", **QUOTING})),
        (CHAT, 200, SSE, b'data: {"error": "\xff the whole story"}\n\n'),
        (CHAT, 200, SSE, b"error: the whole story\n\n"),
        ("/v1/messages", 200, SSE, wire(SSE, START) + b"event: error\n" + wire(SSE, QUOTING)),
        (
            "/v1/responses",
            200,
            SSE,
            wire(SSE, {"type": "response.failed", "response": {"error": QUOTING}}),
        ),
        ("/api/chat", 200, LINES, wire(LINES, {"error": "the whole story"})),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_an_error_is_free_and_carries_no_output(
    selling, script, caplog, path, status, kind, body
):
    script.answers(kind, body, status=status)
    seller = await selling()
    answer = await seller.post(path, ASK)
    text = await answer.text()
    assert (answer.status, "story" in text, "the model's server has" in text) == (
        status,
        False,
        True,
    )
    assert "the whole story" in caplog.text
    (entry,) = await seller.charges()
    assert (entry["usd"], entry["outcome"]) == ("0", "app_error")


@pytest.mark.parametrize(("status", "kind"), [(400, JSON), (200, SSE)])
async def test_a_servers_complaint_about_the_request_reaches_the_client(
    selling, script, status, kind
):
    body = wire(kind, {"error": {"message": "the prompt is too long", "code": 400}})
    script.answers(kind, body, status=status)
    assert await (await (await selling()).post(CHAT, ASK)).read() == body


async def test_a_failed_response_with_output_costs_what_the_server_counted(selling, script):
    failed = {"type": "response.failed", "response": USAGE}
    text = {"type": "response.output_text.delta", "delta": "a"}
    script.answers(SSE, wire(SSE, text), wire(SSE, failed))
    seller = await selling()
    await (await seller.post("/v1/responses", ASK)).read()
    (entry,) = await seller.charges()
    assert (used(entry), entry["outcome"]) == ((6, 4, 7), "app_error")


async def test_an_error_after_some_output_costs_that_output(selling, script):
    script.answers(SSE, first := wire(SSE, delta("a b")), wire(SSE, ERROR))
    seller = await selling()
    body = await (await seller.post(CHAT, ASK)).read()
    assert json.loads(body.removeprefix(first + b"data:"))["error"]["code"] == "app_error"
    (entry,) = await seller.charges()
    assert (used(entry), entry["outcome"]) == ((0, GUESS, 2), "app_error")


@pytest.mark.parametrize("usd", ["10", "0.001"], ids=["a whole hold", "a growing one"])
@pytest.mark.parametrize(
    ("path", "words", "last"),
    [
        (CHAT, [delta("a"), FINISH], USAGE),
        (
            "/v1/messages",
            [START, TEXT, {"type": "content_block_stop"}],
            {"type": "message_delta", "usage": {"input_tokens": 4, "output_tokens": 7}},
        ),
        (
            "/v1/responses",
            [{"type": "response.output_text.done"}],
            {"type": "response.completed", "response": USAGE},
        ),
    ],
)
async def test_leaving_at_the_last_word_costs_what_the_server_then_counts(
    selling, script, usd, path, words, last
):
    script.answers(SSE, said := b"".join(wire(SSE, each) for each in words), 0.1, wire(SSE, last))
    seller = await selling(usd=usd, models={"m": PRICES | {"max_output_tokens": 1000}})
    answer = await seller.post(path, ASK | {"stream": True})
    await answer.content.readexactly(len(said))
    answer.close()
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == ((6, 4, 7), False)


async def test_a_guess_depends_only_on_the_text(selling, script):
    text, seller = "Déjà vu: 12345 cafés, in 東京.\n  def f(x): return x_1\n", await selling()
    for size, is_ascii in itertools.product((1, 3, 1000), (True, False)):
        pieces = [delta(text[at : at + size]) for at in range(0, len(text), size)]
        events = [json.dumps(each, ensure_ascii=is_ascii, separators=",:") for each in pieces]
        script.answers(SSE, *(f"data: {each}\n\n".encode() for each in events))
        body = json.dumps(asking(text, model="m"), ensure_ascii=is_ascii, indent=size % 100)
        await (await seller.post(CHAT, body.encode())).read()
    ((_, prompt, output),) = set(map(used, await seller.charges()))
    assert 15 < prompt == output < 30


async def test_ollamas_first_pass_is_charged_when_it_is_not_streamed(selling, script):
    answer = {"message": {"thinking": " word" * 150, "content": "1"}, "done": True}
    script.answers(JSON, wire(JSON, answer | {"prompt_eval_count": 8, "eval_count": 2}))
    seller = await selling()
    for asked in ({}, {"format": "json"}):
        await (await seller.post("/api/chat", ASK | asked | {"stream": False})).read()
    assert [used(each)[2] for each in await seller.charges()] == [2, pytest.approx(151, abs=1)]


def reading(kind=readers.EventReader, **options):
    tally = tallies.OpenAI(SeenOutput(by_event=False))
    return kind(tally, lambda size, drop: None, bytes, **options), tally


BASE64 = "QUJD" * 25_000
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}


@pytest.mark.parametrize(
    ("asked", "tokens"),
    [
        (asking(" word" * 10_000), 10_000),
        (asking(f"data:image/png;base64,{BASE64}"), 8_300),
        (asking([IMAGE, {"type": "text", "text": " word" * 8000}]), 8256),
        ({"messages": [{"images": [BASE64, BASE64]}]}, 512),
        (asking([{"type": "image", "source": {"type": "base64", "data": BASE64}}]), 256),
        (asking([{"type": "document", "source": {"type": "text", "data": " word" * 50}}]), 50),
        ({"prompt": list(range(700))}, 700),
    ],
    ids=["text", "not an image", "both", "Ollama's", "Anthropic's", "a document", "token ids"],
)
async def test_the_guess_at_a_prompt(selling, script, asked, tokens):
    script.answers(JSON, wire(JSON, delta("a")))
    seller = await selling(models={"m": PRICES | {"max_input_tokens": 100_000}})
    await (await seller.post(CHAT, asked)).read()
    assert used((await seller.charges())[0])[1] == pytest.approx(tokens, rel=0.05)


async def test_a_charge_never_passes_its_hold(selling, script):
    script.answers(JSON, wire(JSON, {"usage": counts(10**9, 10**9)}))
    seller = await selling()
    hold = (await seller.post(CHAT, {})).headers["Gateway-Hold"]
    assert (await seller.charges())[0]["amount"] == hold
    assert await metric(seller.http, seller.urls["admin"], "llm_over_hold_total") == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_long_stream_is_counted_exactly_however_its_events_are_grouped(seed):
    rng, (reader, tally) = random.Random(seed), reading()
    texts = rng.choices(["a", '"delta":{"content":"b\n\n', ""], [100, 5, 1], k=500)
    for text in [*texts, *[""] * (seed % 2)]:
        event = b"data: %s\n\n" % json.dumps(delta(text), separators=(",", ":")).encode()
        chunk = event * (2 if text and rng.random() < 0.02 else 1)
        texts += [text] * (chunk != event)
        assert reader.feed(chunk) == chunk
    reader.catch_up()
    assert tally.seen.events == sum(map(bool, texts))


TEXTS = [delta("a"), delta("b")]


@pytest.mark.parametrize(
    ("kind", "events"),
    [
        (LINES, [{"choices": [{"text": "a"}]}, FINISH]),
        (SSE, [*TEXTS, delta("c", timings={"prompt_n": 2, "predicted_n": 3})]),
        (SSE, [*TEXTS, delta("c", **ERROR), FINISH]),
    ],
    ids=["a line of JSON", "timings beside text", "an error beside text"],
)
def test_events_that_are_read_in_a_group_count_as_they_do_alone(kind, events):
    def counted(alone):
        reader, tally = reading(readers.EventReader if kind == SSE else readers.LineReader)
        for event in events:
            reader.feed(wire(kind, event))
            if alone:
                reader.catch_up()
        reader.feed(b"")
        return tally.seen.tokens(), tally.input, tally.output, tally.failed

    assert counted(alone=False) == counted(alone=True)
