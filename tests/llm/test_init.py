"""`ce-gateway init`, and a paid call through the file that it writes."""

import re
import tomllib

import pytest
from aiohttp import web

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from ce_gateway.testing import serving
from tests.support.books import charges
from tests.support.llama import MODEL, LlamaServer
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.waiting import eventually

ANY_PORT = {"listen": "127.0.0.1:0"}
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@pytest.fixture
def init(tmp_path):
    async def init(*urls):
        status, init.said, error = await run_command("init", *urls, cwd=tmp_path)
        assert status == 0, error
        return tomllib.loads((tmp_path / "gateway.toml").read_text())

    return init


@pytest.fixture
def sell(init, stack, tmp_path, http):
    """Runs the commands that `init` has printed. Returns a buyer's paid POST."""

    async def sell():
        check, add, _ = (line.split("#")[0].split()[1:] for line in init.said.splitlines()[-3:])
        assert (await run_command(*check, cwd=tmp_path))[0] == 0
        nobody = ("--set", f"admin.listen=127.0.0.1:{free_port()}")
        key = (await run_command(*add, *nobody, cwd=tmp_path))[1].strip()
        config = load_config(
            tmp_path / "gateway.toml", {"orchestrator": ANY_PORT, "admin": ANY_PORT}
        )
        gateway = await stack.enter_async_context(Gateway(config))

        async def buy(path, body, **headers):
            url = gateway.urls["orchestrator"] + path
            assert (await http.post(url, json=body, headers=headers)).status in (401, 402)
            before = len(await charges(gateway.store))
            headers["Authorization"] = f"Bearer {key}"
            answer = await http.post(url, json=body, headers=headers)
            assert answer.status == 200, await answer.text()

            async def is_charged():
                return len(await charges(gateway.store)) > before

            await eventually(is_charged)
            return await answer.json()

        return buy

    return sell


@pytest.fixture
def scripted(stack):
    """A server with these answers, by path."""

    async def scripted(answers, status=200):
        async def answer(request):
            if (found := answers.get(request.path)) is None:
                raise web.HTTPNotFound
            if isinstance(found, str):
                return web.Response(text=found)
            return web.json_response(found, status=status)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        return await stack.enter_async_context(serving(app))

    return scripted


def vllm(*names):
    listed = [{"id": name, "owned_by": "vllm", "max_model_len": 4096} for name in names]
    chat = {
        "choices": [{"message": {"role": "assistant", "content": "Hello"}}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 1},
    }
    return {"/v1/models": {"data": listed}, "/health": "", "/v1/chat/completions": chat}


async def test_llama_server_and_ollama_are_sold_as_they_are(init, sell, ollama, stack, tmp_path):
    llama = LlamaServer(tmp_path / "llama", "--parallel", 2, alias="/models/tiny.gguf")
    stack.push_async_callback(llama.kill)
    await llama.start()
    file = await init(f"{llama.url}/v1/", ollama.url, llama.url)
    assert file["apps"]["llm"]["runners"] == [
        {"id": "llm1", "url": llama.url, "capacity": 2},
        {"id": "llm2", "url": ollama.url},
    ]
    contexts = {name: each["max_input_tokens"] for name, each in file["llm"]["models"].items()}
    assert contexts == {"tiny": 1024, MODEL: 8192}
    buy = await sell()
    for model in contexts:
        answer = await buy("/v1/chat/completions", {"model": model, **HELLO})
        assert (answer["model"], "timings" in answer) == (model, model == "tiny")

    (tmp_path / "gateway.toml").unlink()
    assert (await init(ollama.url))["llm"]["models"][MODEL]["max_input_tokens"] == 2048


async def test_vllm_is_sold_by_the_token_and_other_apps_by_the_call(init, sell, scripted):
    others = [await scripted({"/draw": {"by": name}}) for name in ("first", "second")]
    file = await init(await scripted(vllm("org/Real-8B")), *others)
    assert file["llm"]["models"]["org/Real-8B"]["max_input_tokens"] == 4096
    assert (file["apps"]["app"]["price"], file["apps"]["app"]["unit"]) == ("0.01", "fixed")
    buy = await sell()
    assert "usage" in await buy("/v1/chat/completions", {"model": "org/Real-8B", **HELLO})
    assert await buy("/draw", {}) == {"by": "first"}
    assert await buy("/draw", {}, Host="app2.localhost") == {"by": "second"}


async def test_a_models_name_stays_text(init, scripted):
    names = ['a"]\n[plugins]\npaths = ["x.py"]\n#', "b\\", "\x1b[2J\x7f\u202e", "模型 🦙", "c.d"]
    file = await init(await scripted(vllm(*names)))
    assert list(file["llm"]["models"]) == names
    assert file.keys() == {"orchestrator", "customers", "admin", "apps", "llm"}
    assert "\x1b" not in init.said


async def test_a_llama_server_with_a_key_is_sold_once_init_has_that(init, sell, stack, tmp_path):
    llama = LlamaServer(tmp_path / "llama", "--api-key", "s3cret")
    stack.push_async_callback(llama.kill)
    await llama.start()
    (tmp_path / "key").write_text("Authorization: Bearer wrong")
    for flags, said in [((), "wants a key"), (("--headers-file", "key"), "does not take the key")]:
        status, _, error = await run_command("init", llama.url, *flags, cwd=tmp_path)
        assert status == 2 and said in error

    (tmp_path / "key").write_text("Authorization: Bearer s3cret")
    (runner,) = (await init(llama.url, "--headers-file", "key"))["apps"]["llm"]["runners"]
    assert runner["capacity"] and "s3cret" not in init.said + str(runner)
    assert "usage" in await (await sell())("/v1/chat/completions", {"model": MODEL, **HELLO})


async def test_a_guarded_api_gets_no_fixed_price_but_an_app_with_a_login_does(
    init, scripted, tmp_path
):
    status, _, error = await run_command("init", await scripted(vllm("m"), 401), cwd=tmp_path)
    assert status == 2 and "--headers-file" in error
    file = await init(await scripted({"/": {}, "/v1/models": {}}, 401))
    assert file["apps"]["app"]["unit"] == "fixed" and "wants a key" in init.said


async def test_the_files_own_steps_to_go_public_are_enough(init, scripted, tmp_path):
    await init(await scripted(vllm("m")))
    text = (file := tmp_path / "gateway.toml").read_text().replace("127.0.0.1:8935", "0.0.0.0:443")
    file.write_text(text)
    with pytest.raises(ConfigError, match=r"unencrypted; add \[certificates\]"):
        load_config(file)
    head, mark, steps = text.partition("# To go public")
    file.write_text(head + mark + re.sub(r"(?m)^# (?=\[\w+\]$|\w+ = )", "", steps))
    (tmp_path / "notify.urls").write_text("json://127.0.0.1:9")
    assert load_config(file).core.orchestrator.supplied_name == "gpu.example.com"


async def test_nothing_is_overwritten(scripted, tmp_path):
    (tmp_path / "gateway.toml").write_text("mine")
    status, _, error = await run_command("init", await scripted(vllm("m")), cwd=tmp_path)
    assert (status, (tmp_path / "gateway.toml").read_text()) == (2, "mine")
    assert "exists already" in error


async def test_each_server_that_cannot_be_sold_is_named_and_nothing_is_written(scripted, tmp_path):
    faults = {
        f"http://127.0.0.1:{free_port()}": "cannot connect",
        await scripted(vllm("m"), status=503): "it answers 503",
        await scripted({"/": "Ollama is running"}): "this ollama has no model",
    }
    status, _, error = await run_command("init", await scripted(vllm("m")), *faults, cwd=tmp_path)
    assert [url for url, why in faults.items() if f"{url}: {why}" not in error] == []
    assert (status, list(tmp_path.iterdir())) == (2, [])
    status, _, error = await run_command("init", "localhost:8080", cwd=tmp_path)
    assert status == 2 and "such as http://" in error
