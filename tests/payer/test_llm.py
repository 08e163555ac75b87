"""The `openai` client buys from a real llama-server, which fails, stalls, dies and comes back."""

import asyncio
import signal
from fractions import Fraction
from types import SimpleNamespace

import openai
import pytest

from tests.payer.money import earned, paid_in, settles, without_luck
from tests.support.llama import MODEL, llama  # noqa: F401

HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 4}


@pytest.mark.timeout(240)
async def test_only_answers_are_paid_for(rail, llama, start, pay):  # noqa: F811
    without_luck(rail)
    gateway = await start(
        {
            **rail.sections,
            "orchestrator": {"listen": "127.0.0.1:0"},
            "sidecar": {"app": llama.url, "price": "0.001", "unit": "fixed"},
            "proxy": {"response_header_timeout": "8s"},
        }
    )
    seller = SimpleNamespace(gateway=gateway)
    process, url = await pay(rail, "--url", gateway.urls["orchestrator"], "--budget", rail.fees(20))
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        chat, once = client.chat.completions, client.with_options(max_retries=0).chat.completions
        assert (await chat.create(**HELLO)).choices[0].message.content
        stream = await chat.create(**HELLO, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

        too_long = [{"role": "user", "content": "word " * 5000}]
        with pytest.raises(openai.BadRequestError):
            await chat.create(**HELLO | {"messages": too_long})

        llama.process.send_signal(signal.SIGSTOP)
        with pytest.raises(openai.InternalServerError):
            await once.create(**HELLO)
        llama.process.send_signal(signal.SIGCONT)

        endless = HELLO | {"max_tokens": 1500, "extra_body": {"ignore_eos": True}}
        stream = await chat.create(**endless, stream=True)
        await anext(stream)
        await llama.kill()
        with pytest.raises(Exception, match=r"(?i)incomplete|connection"):
            async for _ in stream:
                pass
        with pytest.raises(openai.InternalServerError):
            await chat.create(**HELLO)
        assert (await earned(seller), int(await paid_in(seller))) == (2 * rail.fee, 3 * rail.fee)

        await llama.start()
        assert (await chat.create(**HELLO)).choices[0].message.content

    process.send_signal(signal.SIGINT)
    total = Fraction((await process.communicate())[0].decode().split()[3]) * 10**18
    assert total == await earned(seller) == 3 * rail.fee
    await settles(rail, seller, 3 * rail.fee)


async def test_tokens_are_paid_for_as_the_server_counts_them(rail, llama, start):  # noqa: F811
    prices = {"usd_per_million_input": "1", "usd_per_million_output": "10"}
    limits = {"max_input_tokens": 1000, "max_output_tokens": 100}
    gateway = await start(
        {
            **rail.sections,
            "orchestrator": {"listen": "127.0.0.1:0"},
            "sidecar": {"app": llama.url},
            "llm": {"models": {MODEL: prices | limits}},
        }
    )
    proxy = await rail.proxy(gateway.urls["orchestrator"])
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="x", max_retries=0) as client:
        assert [model.id async for model in client.models.list()] == [MODEL]
        assert proxy.budget.spent == 0
        answers = [await client.chat.completions.create(**HELLO)]
        hold = await paid_in(seller := SimpleNamespace(gateway=gateway))
        answers += await asyncio.gather(*(client.chat.completions.create(**HELLO) for _ in "abcd"))
    millionths = sum(a.usage.prompt_tokens + 10 * a.usage.completion_tokens for a in answers)
    charged = await earned(seller)
    assert charged == millionths * rail.fee // 1000
    assert charged <= proxy.budget.spent == await paid_in(seller) <= charged + 4 * hold
