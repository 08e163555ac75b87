"""Fuzzes the reading of LLM requests, and of the usage in their answers.

    pip install atheris && python tests/fuzz/usage.py -max_total_time=60

An input is four bytes of choices, a request, a zero byte, and the app's answer.
"""

import itertools
import json
import logging
import random
import re
import sys
import tempfile
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import atheris
from multidict import CIMultiDict

with atheris.instrument_imports(include=["ce_gateway_llm"]):
    from ce_gateway import Flow, Refusal, Request, Response
    from ce_gateway.payments.tariffs import ByUsage, Served
    from ce_gateway_llm.answers.meter import TokenMeter
    from ce_gateway_llm.catalog import Catalog
    from ce_gateway_llm.fitting import fit
    from ce_gateway_llm.orders import read_order
    from ce_gateway_llm.routes import COMPACT, METERED
    from ce_gateway_llm.servers import OLLAMA_OPTIONS, SERVERS
    from ce_gateway_llm.settings import LlmSettings

PRICES = {"usd_per_million_input": "1", "usd_per_million_cached_input": "0.5"}
LIMITS = {"max_output_tokens": 50, "max_input_tokens": 2000, "max_choices": 3}
CATALOG = Catalog(
    LlmSettings(models={"m": PRICES | LIMITS | {"usd_per_million_output": "4"}}),
)
PATHS = [path for path, route in METERED.items() if route.tally]
SSE, LINES, JSON = KINDS = "text/event-stream", "application/x-ndjson", "application/json"
LIMIT_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
#: What the model reads must reach it unchanged.
PROMPTS = ("messages", "prompt", "input", "system", "query", "documents")
logging.disable()


def ordered(body, route, server):
    """A request is refused, or else the app gets it with limits that the hold covers."""
    flow = Flow("call", Request("POST", "/", CIMultiDict(), body), "", serial=1)
    flow.runner = SimpleNamespace(facts={"server": server})
    try:
        order = read_order(body, route, CATALOG, "app")
    except Refusal as refusal:
        assert refusal.status in (400, 404)
        return None
    fit(order, flow)
    first = flow.request.content
    fit(order, flow)
    assert order.guessed_input() > 0
    with suppress(RecursionError):
        given, sent = parsed(body), parsed(first)
        assert parsed(flow.request.content) == sent
        assert all(sent.get(name) == given.get(name) for name in PROMPTS)
        check_request(sent, order)
    return order, flow


class Number(str):
    """A number of JSON's. It stays text, since some are too long for Python."""


def parsed(body):
    return json.loads(body.decode(errors="surrogateescape"), parse_float=Number, parse_int=Number)


def check_request(sent, order):
    route = order.route
    assert sent["model"] == "m"
    assert sent.keys() <= order.server.fields | {*LIMIT_NAMES}
    assert sent.get("options", {}).keys() <= OLLAMA_OPTIONS | {"num_predict"}
    for message in sent["messages"] if isinstance(sent.get("messages"), list) else ():
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict) and isinstance(image := part.get("image_url"), dict):
                url = image.get("url")
                assert type(url) is not str or not url or url.startswith("data:")
                assert order.is_unbounded or not image
    if route.limit and route is not COMPACT:
        holder = sent["options"] if route.limit == "num_predict" else sent
        assert sent.keys() & LIMIT_NAMES <= {route.limit}
        choices = max(int(float(sent.get(name) or 1)) for name in ("n", "n_cmpl", "best_of"))
        assert 0 <= int(holder[route.limit]) * choices * prompts_in(sent, route) <= order.max_output
        if route.asks_for_usage and sent.get("stream"):
            assert sent.get("timings_per_token") or sent["stream_options"]["include_usage"]


def prompts_in(sent, route):
    """A list with numbers in it is one prompt, in tokens."""
    prompt = sent.get("prompt") if route.batches else None
    is_batch = isinstance(prompt, list) and not any(isinstance(each, Number) for each in prompt)
    return len(prompt) if is_batch else 1


def metered(order, flow, kind, chunks, is_whole):
    """What the client gets, and what it is charged."""
    meter = TokenMeter(order, flow, lambda name: None)
    tariff = ByUsage(int(meter.ceiling * 10**18), meter.ceiling, meter, may_grow=False)
    feed = meter.read(Response.make(200, b"", {"Content-Type": kind}))
    passed = b"".join(map(feed, chunks))
    if is_whole:
        passed += feed(b"")
    else:
        meter.client_left()
        meter.awaits_counts()
    cost, charge = meter.cost(), tariff.charge(Served.ALL, 0, tariff.price)
    assert charge.amount == min(cost.usd, meter.ceiling) * 10**18
    assert min(cost.usage.values(), default=0) >= 0
    rates = {"input_tokens": 1, "cached_input_tokens": Fraction(1, 2), "output_tokens": 4}
    assert cost.usd * 10**6 == sum(rates[name] * count for name, count in cost.usage.items())
    return passed if is_whole else None, charge


def cuttings(answer, seed):
    yield [answer]
    for end in b"\n", b"\n\n":
        *pieces, rest = answer.split(end)
        yield [*(piece + end for piece in pieces), rest]
    cuts = sorted(random.Random(seed).choices(range(len(answer) + 1), k=8))
    yield [answer[a:b] for a, b in itertools.pairwise([0, *cuts, len(answer)])]


def is_regular(answer, kind, order):
    """Text events are counted by their look, and running counts stand for all before them.

    So how an answer is cut may matter if such an event is not what it looks like.
    """
    if kind == JSON:
        return b'"error"' not in answer
    usual = rb'\{"choices":\[\{"finish_reason":null,"delta":\{"content":"[ a-z]+"\}\}\]\}'
    if b',"done":false}' in answer:
        return False
    for line in answer.splitlines():
        is_skimmed = b'"delta":{' in line and b'"content":"' in line
        is_ongoing = order.hidden_counts and (b":null" in line or b":false" in line)
        if (is_skimmed or is_ongoing) and not re.fullmatch(b"data: " + usual, line):
            return False
    return b"\r" not in answer and (b'"delta":{' not in answer or is_framed(answer, kind))


def is_framed(answer, kind):
    return kind == SSE and all(each and b"\n" not in each for each in answer.split(b"\n\n")[:-1])


def read(data):
    path, kind, is_whole, seed = data[:4].ljust(4)
    body, _, answer = data[4:].partition(b"\0")
    route, kind = METERED[PATHS[path % len(PATHS)]], KINDS[kind % len(KINDS)]
    server = list(SERVERS)[seed % len(SERVERS)]
    usual = b'{"model": "m", "stream": true}'
    order, flow = ordered(body, route, server) or ordered(usual, route, server)
    ways = {tuple(filter(None, chunks)) for chunks in cuttings(answer, seed)}
    first, *others = (metered(order, flow, kind, chunks, is_whole % 2) for chunks in ways)
    if is_regular(answer, kind, order):
        # A spare blank line may go with an event that is taken out.
        results = [((sent or b"").replace(b"\n", b""), cost) for sent, cost in (first, *others)]
        assert all(each == results[0] for each in results), results
    is_edited = order.hides_usage or order.hidden_counts or re.search(rb"error|failed|\\u", answer)
    assert first[0] in (answer, None) or is_edited


def seeds():
    def text(value):
        return json.dumps(value, separators=(",", ":")).encode()

    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    typed = {"input_tokens": 9, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
    cached = {"cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
    timings = {"timings": {"prompt_n": 5, "cache_n": 4, "predicted_n": 3}}
    openai = [{"choices": [{"finish_reason": None, "delta": {"content": "a"}}]}] * 3
    running = [each | timings | {"usage": usage} for each in openai]
    call = {"delta": {"tool_calls": [{"function": {"arguments": "{}"}}]}, "logprobs": {}}
    answers = {
        "/v1/chat/completions": [*openai, {"choices": [], "usage": usage}],
        "/chat/completions": [*running, {"choices": [call | {"finish_reason": "stop"}], **timings}],
        "/v1/completions": [{"choices": [{"text": "a"}]}, {"error": {"message": "no"}}],
        "/v1/embeddings": [{"usage": usage}],
        "/v1/responses": [
            {"type": "response.output_text.delta", "delta": "a"},
            {"type": "response.output_item.done", "item": {"arguments": "{}"}},
            {"type": "response.completed", "response": {"usage": typed}},
        ],
        "/v1/messages": [
            {"type": "message_start", "message": {"usage": typed | cached}},
            {"type": "content_block_delta", "delta": {"text": "a"}},
            {"type": "message_delta", "usage": typed | {"iterations": [typed]}},
        ],
        "/api/chat": [
            {"message": {"content": "a"}},
            {"done": True, "prompt_eval_count": 9, "eval_count": 3},
        ],
        "/completion": [
            {"content": "a"},
            {"stop": True, "tokens_evaluated": 9, "tokens_predicted": 3, **timings},
        ],
    }
    requests = [
        {"stream": True, "messages": [{"content": "hi"}], "max_tokens": 7, "n": 2},
        {"prompt": ["a", [1]], "input": ["a", "b"], "n_predict": -1, "options": {"num_predict": 9}},
        {"stream": True, "stream_options": {"include_usage": True}, "images": ["QUJD" * 9]},
        {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "data:a"}}]}]},
        {"tools": [{"type": "function"}, {"type": "mcp"}], "top_logprobs": 99, "cache_salt": "a"},
        {"max_tokens": 99.0, "thinking": {"budget_tokens": 70}, "format": "json", "min_tokens": 1},
    ]
    for (path, events), request in itertools.product(answers.items(), requests):
        forms = {
            SSE: b"".join(b"data: %s\n\n" % text(each) for each in events) + b"data: [DONE]\n\n",
            LINES: b"".join(text(each) + b"\n" for each in events),
            JSON: text(events[-1]),
        }
        for kind, answer in forms.items():
            choices = bytes([PATHS.index(path), KINDS.index(kind), 1, random.randrange(256)])
            yield choices + text({"model": "m", **request}) + b"\0" + answer


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, corpus], read)
    atheris.Fuzz()
