"""Each kind of server gets a request that it takes, and that cannot steer it."""

import json

import pytest

from tests.customers.shop import bearer
from tests.llm.events import DONE, FINISH, JSON, SSE, USAGE, asking, counts, delta, wire
from tests.llm.prices import CHAT, PRICES, used

KINDS = ("llamacpp", "ollama", "vllm", "sglang", "other")
OWN_FIELDS = {"llamacpp": "grammar", "ollama": "think", "vllm": "bad_words", "sglang": "ebnf"}
STEERING = {"priority": -9, "id_slot": 0, "stream_interval": 4000, "keep_alive": 0, "rid": "a"}
HEADERS = ("X-Vllm-Priority", "X-Conversation-Id", "x-override-priority", "X-Data-Parallel-Rank")


@pytest.mark.parametrize("kind", KINDS)
async def test_a_server_gets_its_own_fields_and_none_that_steers_it(selling, script, kind):
    script.is_a(kind)
    seller = await selling()
    asked = STEERING | dict.fromkeys(OWN_FIELDS.values(), "a") | {"top_p": 1, "unset": None}
    headers = bearer(seller.secret) | dict.fromkeys((*HEADERS, "X-Trace"), "1")
    answer = await seller.post(CHAT, asked, headers)
    passed = {"top_p", OWN_FIELDS.get(kind, "top_p")}
    assert script.last.keys() - {"model", "max_tokens", "cache_salt"} == passed
    assert answer.headers["Gateway-Dropped"].split(", ") == sorted(
        asked.keys() - passed - {"unset"}
    )
    assert [name for name in headers if name in script.requests[0][0]] == ["X-Trace"]


async def test_a_setting_names_a_server_that_does_not_say_what_it_is(selling, script):
    seller = await selling(models={"m": PRICES | {"server": "llama.cpp"}})
    await seller.post(CHAT, {"grammar": "a", "stream": True})
    assert (script.last["grammar"], script.last["timings_per_token"]) == ("a", True)


async def test_the_seller_may_allow_a_field_a_header_a_tool_or_addresses(selling, script):
    allow = ["priority", "X-Vllm-Priority", "web_search", "urls", "top_logprobs", "lora", "num_ctx"]
    seller = await selling(llm={"allow": allow})
    image = [{"type": "image_url", "image_url": {"url": "http://a.example/cat.png"}}]
    for path, asked, is_held_in_full in [
        (CHAT, {"priority": 1, "top_logprobs": 99, "lora": [1]}, False),
        (CHAT, {"tools": [{"type": "web_search"}]}, True),
        (CHAT, asking(image), True),
        ("/api/chat", {"options": {"num_ctx": 9, "num_predict": 100}}, False),
    ]:
        answer = await seller.post(path, asked, bearer(seller.secret) | {"X-Vllm-Priority": "1"})
        assert asked.items() <= script.last.items()
        assert "X-Vllm-Priority" in script.requests[-1][0]
        assert (int(answer.headers["Gateway-Hold"]) > 2048 * 13 * 10**10) == is_held_in_full


async def test_tools_that_the_server_would_run_are_dropped(selling, script):
    seller, own = await selling(), [{"type": "function"}, {"name": "a"}, {"type": "bash_20250124"}]
    hosted = [{"type": "web_search_20250305"}, {"type": "mcp"}, {"type": "custom", "Type": "web"}]
    await seller.post("/v1/messages", {"tools": own + hosted})
    assert script.last["tools"] == own
    await seller.post("/v1/responses", {"tools": hosted, "tool_choice": "required"})
    assert script.last.keys() == {"model", "max_output_tokens"}
    assert (await seller.post(CHAT, {"messages": [{"tools": hosted}]})).status == 400


async def test_what_would_multiply_an_answer_is_capped(selling, script):
    script.is_a("vllm")
    seller = await selling()
    for asked, sent in [
        ({"logprobs": True, "top_logprobs": 49152}, {"logprobs": True, "top_logprobs": 20}),
        ({"top_logprobs": -1}, {"top_logprobs": 20}),
        ({"top_logprobs": 3, "logprobs": False}, {"top_logprobs": 3, "logprobs": False}),
        ({"logprobs": 20, "echo": True}, {"logprobs": 5}),
        ({"min_tokens": 999}, {"min_tokens": 100}),
    ]:
        await seller.post(CHAT, asked)
        assert sent.items() <= script.last.items()


ADDRESS = "http://127.0.0.1:9/a"


@pytest.mark.parametrize(
    "part",
    [
        *({"type": f"{kind}_url", f"{kind}_url": {"url": ADDRESS}} for kind in ("image", "video")),
        {"audio_url": ADDRESS},
        {"image": "/srv/cat"},
        {"image_url": {"url": "/srv/cat"}},
        {"Image_URL": {"URL": "file:///srv/cat.png"}},
        {"type": "input_audio", "input_audio": {"data": ADDRESS}},
        {"type": "input_file", "file_url": ADDRESS},
        {"type": "image", "url": ADDRESS},
        {"type": "document", "source": {"type": "url", "url": ADDRESS}},
        {"type": "tool_result", "content": [{"source": {"type": "url", "url": ADDRESS}}]},
        {"type": "function_call_output", "output": [{"image_url": ADDRESS}]},
    ],
    ids=lambda part: json.dumps(part)[:50],
)
async def test_no_address_reaches_a_server_that_would_fetch_it(selling, script, part):
    seller = await selling()
    for path, field, value in [
        (CHAT, "messages", [{"role": "user", "content": [part]}]),
        ("/v1/messages/count_tokens", "messages", [{"role": "user", "content": [part]}]),
        ("/v1/responses", "input", [part]),
        ("/v1/rerank", "documents", [{"content": [part]}]),
    ]:
        answer = await seller.post(path, {field: value})
        assert (await answer.json())["error"]["message"].startswith(f"{field}: an attachment must")
    assert script.requests == []


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_each_buyer_has_a_prompt_cache_of_its_own(selling, script, kind):
    script.is_a(kind)
    seller, salts = await selling(), []
    other = await seller.key(name="bob")
    for key in (seller.secret, seller.secret, other):
        await seller.post(CHAT, {}, bearer(key))
        salts.append(script.last["cache_salt"])
    await seller.post(CHAT, {"cache_salt": salts[0]}, bearer(other))
    assert salts[0] == salts[1] != salts[2]
    assert script.last["cache_salt"] not in salts


@pytest.mark.parametrize(
    ("limit", "budget", "sent"),
    [
        (4096, 16000, {"type": "enabled", "budget_tokens": 2048}),
        (4096, 2000, {"type": "enabled", "budget_tokens": 2000}),
        (1500, 16000, {"type": "enabled", "budget_tokens": 1024}),
        (1000, 16000, {"type": "disabled"}),
    ],
)
async def test_a_thinking_budget_stays_below_a_lowered_limit(selling, script, limit, budget, sent):
    seller = await selling(models={"m": PRICES | {"max_output_tokens": limit}})
    thinking = {"type": "enabled", "budget_tokens": budget}
    await seller.post("/v1/messages", {"max_tokens": 32000, "thinking": thinking})
    assert (script.last["max_tokens"], script.last["thinking"]) == (limit, sent)


@pytest.mark.parametrize(
    ("kind", "words", "asked", "sent"),
    [
        ("sglang", 10, {}, 4096),
        ("sglang", 5000, {}, None),
        ("vllm", 5000, {}, None),
        ("sglang", 5000, {"max_tokens": 2000}, 2000),
        ("llamacpp", 5000, {}, 4096),
    ],
)
async def test_our_own_limit_never_overflows_a_context(selling, script, kind, words, asked, sent):
    script.is_a(kind, context=8192)
    output = sent or 8192 - words
    script.answers(JSON, wire(JSON, {"usage": counts(words, output)}))
    seller = await selling(models={"m": {k: v for k, v in PRICES.items() if "usd" in k}})
    await (await seller.post(CHAT, asking(" word" * words, **asked))).read()
    assert script.last.get("max_tokens") == sent
    assert used((await seller.charges())[0]) == (words, 0, output)


@pytest.mark.parametrize(
    ("kind", "details", "expected", "estimated"),
    [
        ("sglang", {"prompt_tokens_details": {"cached_tokens": 4}}, (6, 4, 90), False),
        ("sglang", {}, (10, 0, 90), False),
        ("vllm", {}, (0, 10, 90), True),
    ],
)
async def test_a_stopped_stream_costs_its_running_counts_which_the_client_never_sees(
    selling, script, kind, details, expected, estimated
):
    script.is_a(kind)
    events = [delta("a", usage=counts(10, output, **details)) for output in (1, 2, 3, 90)]
    script.answers(SSE, *(wire(SSE, each) for each in events), then="hang")
    seller, seen = await selling(), wire(SSE, delta("a")) * 4
    answer = await seller.post(CHAT, {"stream": True})
    assert await answer.content.readexactly(len(seen)) == seen
    answer.close()
    assert script.last["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}
    (entry,) = await seller.charges()
    assert (used(entry), entry["estimated"]) == (expected, estimated)


@pytest.mark.parametrize(
    ("options", "has_usage", "has_counts"),
    [
        ({}, False, False),
        ({"include_usage": True}, True, False),
        ({"include_usage": True, "continuous_usage_stats": True}, True, True),
    ],
)
async def test_a_client_gets_the_counts_that_it_asked_for(
    selling, script, options, has_usage, has_counts
):
    script.is_a("vllm")
    plain = [delta("a"), delta('"usage":{}'), delta("c"), FINISH]
    counted = [each | {"usage": counts(10, n)} for n, each in enumerate(plain, 1)]
    script.answers(SSE, *(wire(SSE, each) for each in (*counted, USAGE)), DONE)
    seller = await selling()
    answer = await seller.post(CHAT, {"stream": True, "stream_options": options})
    expected = (counted if has_counts else plain) + [USAGE] * has_usage
    assert await answer.read() == b"".join(wire(SSE, each) for each in expected) + DONE
    assert used((await seller.charges())[0]) == (6, 4, 7)


async def test_every_choice_is_charged_though_llama_cpp_counts_one(selling, script):
    script.is_a("llamacpp")
    choices = [{"message": {"content": "one two three"}}] * 2
    script.answers(JSON, wire(JSON, {"choices": choices, "usage": counts(9, 3)}))
    seller = await selling(models={"m": PRICES | {"max_choices": 2}})
    await (await seller.post(CHAT, {"n": 2})).read()
    assert used((await seller.charges())[0]) == (9, 0, 6)


async def test_a_guess_leaves_out_what_ollama_cuts_from_a_prompt(selling, script):
    script.is_a("ollama", context=300)
    script.answers(SSE, wire(SSE, delta("a")))
    seller = await selling()
    await (await seller.post(CHAT, asking(" word" * 1000))).read()
    assert used((await seller.charges())[0]) == (0, 300, 1)
