"""What is let through to the app, in what form, and what is refused."""

import asyncio
import io
import json
import re
from fractions import Fraction

import anthropic
import openai
import pytest
from yarl import URL

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from tests.customers.shop import bearer
from tests.llm.prices import CHAT, PRICES, used
from tests.support.books import Rail, paying, settled_books

LARGEST = Fraction(2048 * 13 + 100 * 41, 10**8)


def held(answer):
    return Fraction(int(answer.headers["Gateway-Hold"]), 10**18)


async def test_every_name_of_the_output_limit_is_clamped(selling, script):
    reasoner = PRICES | {"chat_limit_name": "max_completion_tokens"}
    seller = await selling(models={"m": PRICES, "o": reasoner})
    for path, sent, forwarded in [
        (CHAT, {}, {"max_tokens": 100}),
        (CHAT, {"max_tokens": None}, {"max_tokens": 100}),
        (CHAT, {"max_completion_tokens": 5}, {"max_tokens": 5}),
        (CHAT, {"max_tokens": 5.0}, {"max_tokens": 5}),
        (CHAT, {"max_tokens": 0}, {"max_tokens": 1}),
        ("/v1/messages", {"max_tokens": 0}, {"max_tokens": 0}),
        ("/v1/completions", {"prompt": [1, "Hi", 2]}, {"prompt": [1, "Hi", 2], "max_tokens": 16}),
        ("/v1/completions", {"max_tokens": -1}, {"max_tokens": 100}),
        ("/v1/responses/compact", {}, {}),
        ("/api/chat", {"options": {"num_predict": 0}}, {"options": {"num_predict": 100}}),
        (CHAT, b'{"model": "dear", "mod\\u0065l": "m", "Max_Tokens": 999}', {"max_tokens": 100}),
        (CHAT, {"max_tokens": 5, "n_predict": -1}, {"max_tokens": 5}),
        (CHAT, {"model": "o", "max_tokens": 999}, {"model": "o", "max_completion_tokens": 100}),
        (CHAT, {"model": "m:latest", "top_p": 0.1}, {"top_p": 0.1, "max_tokens": 100}),
        ("/v1/responses", {"stream": True}, {"stream": True, "max_output_tokens": 100}),
        ("/api/chat", {"options": {"seed": 1}}, {"options": {"seed": 1, "num_predict": 100}}),
        ("/api/generate", {"options": {"num_predict": -2}}, {"options": {"num_predict": 100}}),
        ("/infill", {"n_predict": 10**6}, {"n_predict": 100}),
        ("/v1/embeddings", {"input": ["a", "b"]}, {"input": ["a", "b"]}),
    ]:
        assert (await seller.post(path, sent)).status == 200
        headers, body = script.requests[-1]
        assert json.loads(body) == {"model": "m", **forwarded}
        assert (headers["Accept-Encoding"], "Authorization" in headers) == ("identity", False)


async def test_bad_input_gets_a_400_that_names_the_field_and_costs_nothing(selling, script):
    seller = await selling(llm={"max_request": "1MB"})
    many = {f"k{n}": 0 for n in range(300)}
    for path, body, field in [
        *((CHAT, text, "body") for text in (b"", b"{", b"[]", b'{"model": "m"} x', b'{"\xff": 1}')),
        (CHAT, b'{"model": "m", "a": %s}' % (b"[" * 100_000), "body"),
        (CHAT, {"a": "a" * 10**6}, "body"),
        (CHAT, {"a": "a" * 10**5}, "body"),
        (CHAT, b"{}", "model"),
        (CHAT, {"model": ["m"]}, "model"),
        (CHAT, b'{"model": "m", "prompt": "\xff"}', "prompt"),
        (CHAT, b'{"model": "m", "suffix": "\xff"}', "suffix"),
        (CHAT, b'{"model": "m", "messages": [{"role": "\xff", "content": ""}]}', "messages"),
        (CHAT, {"images": "a.png"}, "images"),
        (CHAT, {"Model": "dear"}, "Model"),
        (CHAT, many, "body"),
        *((CHAT, {"max_tokens": n}, "max_tokens") for n in (-5, 1.5, "9", True, 10**30, 1e300)),
        *((CHAT, {name: 2}, name) for name in ("n", "n_cmpl", "best_of")),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"stream": True, "stream_options": []}, "stream_options"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "prompt"),
        ("/v1/completions", {"prompt": [[1], [2]]}, "prompt"),
        ("/v1/embeddings", {"input": ["a"] * 50_001}, "input"),
        (CHAT, {"messages": [{}] * 50_001}, "messages"),
        (CHAT, {"top_logprobs": "49152"}, "top_logprobs"),
        (CHAT, {"tools": {"type": "web_search"}}, "tools"),
        (CHAT, {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        (CHAT, {"lora_path": "dear"}, "lora_path"),
        ("/v1/completions", {"prompt_embeds": ["QUJD"] * 50}, "prompt_embeds"),
        ("/v1/embeddings", {"input": ["a"] * 100, "padding": "max_length"}, "padding"),
        ("/api/generate", {"template": "{{range 9999}}a{{end}}"}, "template"),
        ("/v1/messages", {"mcp_servers": [{"url": "a"}]}, "mcp_servers"),
        ("/v1/responses", {"background": True}, "background"),
        ("/completion", {"response_fields": ["content"]}, "response_fields"),
        ("/api/chat", {"options": {"num_predict": -3}}, "options.num_predict"),
    ]:
        answer = await seller.post(path, body)
        error = (await answer.json())["error"]
        text = error if path.startswith("/api/") else error["message"]
        assert (answer.status, text.partition(": ")[0]) == (400, field), text
    assert (script.requests, await seller.charges()) == ([], [])


async def test_the_hold_is_the_worst_case(selling, script):
    seller = await selling(models={"m": PRICES, "n": PRICES | {"max_choices": 4}})
    script.answers("application/json", b'{"id": "a"}')
    await (await seller.post("/v1/responses", {})).read()
    text = b'{"model": "m", "max_tokens": 7}'
    assert held(await seller.post(CHAT, text)) == Fraction((len(text) + 512) * 13 + 7 * 41, 10**8)
    for path, body in [
        (CHAT, {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]}),
        (CHAT, b'{"model": "m", "messages": [{"\\u0049mages": ["a"]}]}'),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("/v1/responses", {"previous_response_id": "a"}),
        ("/v1/responses", {"prompt": {"id": "a"}}),
    ]:
        assert held(await seller.post(path, body)) == LARGEST
    four = {"model": "n", "prompt": ["a" * 2000] * 2, "n": 2, "max_tokens": 100}
    assert held(await seller.post("/v1/completions", four)) == 4 * LARGEST


async def test_a_tool_that_names_a_file_or_an_image_is_only_text(selling):
    schema = {"type": "object", "properties": {"file": {}, "image": {}, "image_url": {}}}
    use = {"type": "tool_use", "input": {"file": "a", "image_url": "http://a.example/b"}}
    body = {
        "tools": [{"name": "look", "input_schema": schema}],
        "messages": [{"role": "assistant", "content": [use]}],
    }
    assert held(await (await selling()).post("/v1/messages", body)) < LARGEST / 2


async def test_a_batch_is_held_for_all_that_the_server_reads(selling, script):
    seller, texts = await selling(), ["word " * 400] * 1000
    size = len(body := json.dumps({"model": "m", "input": texts}).encode())
    answer = await seller.post("/v1/embeddings", io.BytesIO(body))
    assert (script.last["input"], held(answer)) == (texts, Fraction((size + 512) * 13, 10**8))
    unpaid = await (await seller.post("/v1/embeddings", io.BytesIO(body), {})).json()
    assert Fraction(unpaid["price_usd"]) == held(answer)
    answer = await seller.post("/v1/rerank", {"query": "a" * 1000, "documents": ["b"] * 100})
    assert held(answer) > Fraction(100 * 1000 * 13, 10**8)


async def test_a_prompt_beyond_the_usual_context_is_charged_in_full(selling, script):
    script.answers("application/json", b'{"usage": {"prompt_tokens": 300000, "output_tokens": 1}}')
    prices = {name: each for name, each in PRICES.items() if name != "max_input_tokens"}
    seller = await selling(models={"m": prices}, usd="0.1")
    await (await seller.post(CHAT, {"messages": [{"content": "a b " * 150_000}]})).read()
    assert used((await seller.charges())[0]) == (300_000, 0, 1)


async def test_an_image_of_20_mb_arrives_whole(selling, script):
    seller, image = await selling(), "data:image/png;base64," + "A" * (20 * 2**20 * 4 // 3)
    ask = {"model": "m", "messages": [{"content": [{"image_url": {"url": image}}]}]}
    script.answers("application/json", b'{"choices": [{"message": {"content": "A cat"}}]}')
    assert (await seller.post(CHAT, io.BytesIO(json.dumps(ask).encode()))).status == 200
    assert json.loads(script.requests[0][1])["messages"] == ask["messages"]
    assert (await seller.charges())[0]["usage"]["cached_input_tokens"] == 256


@pytest.mark.parametrize(("key", "status"), [("sk-ce-0", 401), ("sk-other", 401), ("", 402)])
async def test_a_stranger_is_refused_before_its_body_is_read(selling, key, status):
    url = URL((await selling()).url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 20000000\r\n"
    writer.write((head + f"X-Api-Key: {key}\r\n" * bool(key) + "\r\n").encode())
    assert int((await reader.readline()).split()[1]) == status
    writer.close()


async def test_only_the_model_list_health_and_priced_routes_are_open(selling, script, http):
    rule = {"paths": ["/v1/images"], "price": "0.5", "unit": "fixed"}
    models = {"m": PRICES, "elsewhere": PRICES | {"apps": ["another"]}}
    seller = await selling(models=models, pricing={"rules": [rule]})
    for method, path in [
        ("POST", "/api/pull"),
        ("DELETE", "/api/delete"),
        ("GET", "/slots"),
        ("POST", "/health"),
        ("GET", CHAT),
        ("POST", f"{CHAT}/"),
        ("POST", CHAT.upper()),
    ]:
        answer = await http.request(method, seller.url + path, headers=bearer(seller.secret))
        assert (answer.status, answer.headers["Gateway-Refusal"]) == (403, "not_for_sale")
    assert (await seller.post(CHAT, {"model": "elsewhere"})).status == 404
    (listed,) = (await (await http.get(f"{seller.url}/v1/models")).json())["data"]
    assert (listed["id"], listed["pricing"]) == ("m", PRICES)
    assert (await (await http.get(f"{seller.url}/api/tags")).json())["models"] == [listed]
    assert await (await http.get(f"{seller.url}/v1/models/m")).json() == listed
    assert (await (await http.get(f"{seller.url}/api/ps")).json())["models"] == [listed]
    assert listed["context_length"] == listed["max_model_len"] == listed["max_input_tokens"] == 2048
    page = await (await http.get(seller.url, headers={"Accept": "text/html"})).text()
    assert ("<td>m<td>0.13<td>0.017<td>0.41" in page, "elsewhere" in page) == (True, False)
    assert script.requests == []
    assert (await http.get(f"{seller.url}/health")).status == 200
    assert (await seller.post("/v1/images", {})).status == 200
    assert [each["usd"] for each in await seller.charges()] == ["0.5"]


async def test_a_key_lists_only_its_own_models(selling, http):
    seller = await selling(models={"m": PRICES, "dear": PRICES})
    limited = await seller.key(name="bob", models=["m"])
    for key, names in ((seller.secret, ["m", "dear"]), (limited, ["m"])):
        listed = await (await seller.get(key, "/v1/models")).json()
        assert [each["id"] for each in listed["data"]] == names
    assert (await seller.get(limited, "/v1/models/dear")).status == 404


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/api/show", "/tokenize"])
async def test_what_does_not_run_the_model_is_free_to_customers_alone(selling, script, path):
    seller = await selling()
    assert (await seller.post(path, {}, {})).status == 402
    assert (await seller.post(path, {"model": "other"})).status == 404
    assert (await seller.post(path, {})).status == 200
    assert (len(script.requests), [each["usd"] for each in await seller.charges()]) == (1, ["0"])


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        (CHAT, {"X-Original-URL": "/tokenize"}),
        ("/api/pull", {"X-Rewrite-URL": "/tokenize"}),
        (CHAT, {"X-HTTP-Method-Override": "PUT"}),
        ("/api/pull?_method=put", {}),
    ],
)
async def test_hinting_at_a_cheap_rule_is_no_way_round_the_meter(selling, script, path, headers):
    cheap = {"price": "0.000001", "unit": "fixed"}
    rules = [cheap | {"paths": ["/tokenize"]}, cheap | {"methods": ["PUT"]}]
    seller = await selling(pricing={"rules": rules})
    answer = await seller.post(path, {}, bearer(seller.secret) | headers)
    assert (answer.headers.get("Gateway-Refusal"), script.requests) == ("ambiguous_price", [])


@pytest.mark.parametrize("path", [CHAT, "/v1/images", "/v1/models", "/other"])
@pytest.mark.parametrize("cors", [{}, {"cors": {"origins": ["https://page.example"]}}])
async def test_a_preflight_is_free_and_answered(selling, script, http, path, cors):
    rule = {"paths": ["/v1/images"], "price": "0.5", "unit": "fixed"}
    seller = await selling(pricing={"rules": [rule]}, **cors)
    headers = {
        "Origin": "https://page.example",
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, content-type",
    }
    answer = await http.options(seller.url + path, headers=headers)
    assert (answer.status, await answer.read()) == (204 if cors else 200, b"")
    assert (len(script.requests), await seller.charges()) == (0 if cors else 1, [])


async def test_the_official_clients_understand_refusals(selling, stack):
    seller = await selling(models={"m": PRICES, "dear": PRICES}, usd="0.00001")
    limited = await seller.key(name="bob", models=["m"], requests_per_minute=1)
    assert (await seller.post(CHAT, {}, bearer(limited))).status == 200
    for key, model, status, kind, words in [
        ("sk-ce-wrong", "m", 401, "authentication_error", "API key"),
        (seller.secret, "m", 402, "billing_error", r"needs 0\.0000\d+ USD, .* is 0\.00001 USD"),
        (limited, "dear", 403, "permission_error", "only for the models m"),
        (limited, "other", 404, "not_found_error", "not for sale"),
        (limited, "m", 429, "rate_limit_error", "1 requests a minute"),
    ]:
        ask, options = (
            {"model": model, "messages": [], "max_tokens": 9},
            {"api_key": key, "max_retries": 0},
        )
        async with openai.AsyncOpenAI(base_url=f"{seller.url}/v1", **options) as client:
            with pytest.raises(openai.APIStatusError) as refused:
                await client.chat.completions.create(**ask)
        error = refused.value
        assert (error.status_code, error.code) == (
            status,
            error.response.headers["Gateway-Refusal"],
        )
        assert re.search(words, error.body["message"])
        async with anthropic.AsyncAnthropic(base_url=seller.url, **options) as client:
            with pytest.raises(anthropic.APIStatusError) as refused:
                await client.messages.create(**ask)
        assert (refused.value.status_code, refused.value.body["error"]["type"]) == (status, kind)


async def test_another_rail_is_asked_for_the_hold_and_keeps_its_change(selling, script, http):
    script.answers("application/json", b'{"usage": {"prompt_tokens": 0, "completion_tokens": 2}}')
    cent = {"usd_per_million_input": 0, "usd_per_million_output": 10**4, "max_output_tokens": 50}
    seller = await selling(Rail(), models={"m": cent})
    ((record,),) = [e["runners"] for e in await (await http.get(f"{seller.url}/discovery")).json()]
    assert (record["cents"], record["llm"]["m"]["usd_per_million_output"]) == (50, "10000")
    ask = {"max_tokens": 20}
    challenge = await (await seller.post(CHAT, ask, bearer("unused"))).json()
    assert (challenge["unit"], challenge["asked"]) == ("usage", 20)
    assert (await seller.post(CHAT, ask, paying(20, manifest=challenge["manifest"]))).status == 200
    assert (await settled_books(seller))["test", "alice"].available == 18


async def test_other_apps_are_left_alone_and_a_free_session_is_no_way_round(orchestrator):
    llm = {"apps": ["chat"], "models": {"m": PRICES}}
    orch = await orchestrator(sections={"customers": {}, "llm": llm})
    await orch.register(mode="single-shot")
    await orch.register(runner_id="r2", app="chat")
    assert (await orch.call("/api/pull")).status == 200
    assert (await orch.try_reserve("r2")).status == 403


@pytest.mark.parametrize(
    ("llm", "advice"),
    [
        ({"models": {"m": PRICES}}, "no payment rail"),
        ({}, "models: is required"),
        ({"allow": ["background"], "models": {"m": PRICES}}, "cannot be metered"),
        ({"models": {"m": {"usd_per_million_input": "1e-13"}}}, "a million tokens"),
        ({"apps": ["a"], "models": {"m": PRICES | {"apps": ["b"]}}}, "to llm.apps"),
    ],
)
def test_a_bad_setting_says_what_to_change(llm, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, {"sidecar": {"app": "http://127.0.0.1:9"}, "llm": llm})


@pytest.mark.parametrize("size", [10, 2 << 20])
@pytest.mark.parametrize("others", [{}, {"dear": PRICES}])
async def test_a_free_model_takes_a_request_of_any_size(selling, script, size, others):
    free = {"usd_per_million_input": "0", "usd_per_million_output": "0"}
    seller = await selling(models={"m": free, **others})
    image = {"image_url": {"url": "data:image/png;base64," + "A" * size}}
    for model, status in (("unlisted", 404), ("m", 200)):
        body = json.dumps({"model": model, "messages": [{"content": [image]}]}).encode()
        assert (await seller.post(CHAT, io.BytesIO(body), {})).status == status
    ((_, sent),) = script.requests
    assert "max_tokens" in json.loads(sent)
