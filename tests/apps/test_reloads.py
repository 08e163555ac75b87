"""Changing runners and apps under load."""

import asyncio

import pytest

from tests.apps.conftest import KeepsVipOut
from tests.support.process import run_command
from tests.support.waiting import eventually


def chat_on(*runners):
    return {"apps": {"chat": {"runners": list(runners)}}}


async def test_a_new_or_a_larger_runner_takes_the_calls_that_wait(reloading, boxes):
    a, b = await boxes("ab")
    chat = await reloading(chat_on(a.listed()))
    calls = [chat.send("/hold") for _ in range(4)]
    await eventually(lambda: chat.waiting == 3)
    await chat.reload(chat_on(a.listed(2), b.listed()))
    await eventually(lambda: (len(a.held), len(b.held), chat.waiting) == (2, 1, 1))
    await chat.reload(chat_on(a.listed(1), b.listed()))
    a.let_go(1)
    await eventually(lambda: sum(each.done() for each in calls) == 1)
    assert chat.waiting == 1
    a.let_go()
    await eventually(lambda: a.held and not chat.waiting)


async def test_a_removed_runner_finishes_its_work_and_gets_no_more(reloading, boxes):
    a, b = await boxes("ab")
    chat = await reloading(chat_on(a.listed()))
    working = chat.send("/hold")
    await eventually(lambda: a.held)
    waiting = await chat.queued()
    await chat.reload(chat_on(b.listed()))
    assert ((await waiting).said, (await chat.runner("a"))["state"]) == ("b", "removed")
    a.let_go()
    assert (await working).said == "a"
    await eventually(lambda: "a" not in chat.gateway.orchestrator.fleet.runners)


async def test_a_removed_app_serves_the_calls_that_wait_for_it(reloading, boxes):
    a, b = await boxes("ab")
    rest = {"runners": [b.listed()], "paths": ["/rest"]}
    chat = await reloading({"apps": {"chat": {"runners": [a.listed()]}, "rest": rest}})
    working = chat.send("/hold")
    await eventually(lambda: a.held)
    waiting = [await chat.queued() for _ in range(2)]
    await chat.reload({"apps": {"rest": rest}})
    assert (await chat.send()).status == 404
    await chat.gateway.orchestrator.sweep()
    a.let_go()
    assert [each.said for each in await asyncio.gather(working, *waiting)] == ["a"] * 3
    await eventually(lambda: "a" not in chat.gateway.orchestrator.fleet.runners)


async def test_a_runner_with_no_id_keeps_its_slots_when_others_come_and_go(reloading, boxes):
    a, b = await boxes("ab")
    first, second = ({"url": box.url, "capacity": 1} for box in (a, b))
    chat = await reloading(chat_on(first))
    chat.send("/hold")
    await eventually(lambda: a.held)
    await chat.reload(chat_on(second, first))
    assert await chat.served_by(3) == {"b": 3}


async def test_no_call_is_dropped_while_reloads_churn_the_runners(reloading, boxes):
    fleet = await boxes("abc")
    chat, statuses = await reloading(chat_on(fleet[0].listed(2))), []

    async def keep_calling():
        while True:
            statuses.append((await chat.send("/?sleep=0.005", method="POST")).status)

    callers = [asyncio.create_task(keep_calling()) for _ in range(8)]
    for step in range(15):
        listed = [fleet[(step + n) % 3].listed(1 + step % 3) for n in range(1 + step % 2)]
        await chat.reload(chat_on(*listed))
        await asyncio.sleep(0.02)
    for caller in callers:
        caller.cancel()
    assert (set(statuses), len(statuses) > 30) == ({200}, True)


async def test_a_waiter_does_not_get_a_new_runner_that_the_plugin_refuses(reloading, boxes):
    a, vip = await boxes(["a", "vip"])
    chat = await reloading({"apps": {"chat": {"runners": [a.listed()]}}}, KeepsVipOut())
    chat.send("/hold")
    await eventually(lambda: a.held)
    await chat.queued()
    await chat.reload({"apps": {"chat": {"runners": [a.listed(), vip.listed()]}}})
    await asyncio.sleep(0.3)
    assert vip.seen == []


ONE, TWO = (f'{{ url = "http://127.0.0.1:{port}", id = "box" }}' for port in (1, 2))
PRICES = 'usd_per_million_input = "0"\nusd_per_million_output = "0"'


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        (f"[apps.a]\nrunners = [\n  {ONE},\n  {TWO},\n]", 4, 'another runner has the id "box"'),
        (f"[apps.a]\nrunners = [{ONE}]\n[apps.b]\npaths = ['/b']\nrunners = [{TWO}]", 5, '"box"'),
        (f"[apps.a]\nrunners = [{ONE}]\n\n[apps.b]\npaths = ['/b']\nrunners = []", 6, "no runner"),
        (f"[apps.a]\nrunners = [{ONE}]\n\n[apps.b]\npaths = ['/b']", 4, "no runner"),
        (
            f"[apps.a]\npaths = ['/x']\nrunners = [{ONE}]\n[apps.b]\npaths = ['/y', '/x/']\n"
            "runners = [{ url = 'http://127.0.0.1:2' }]",
            5,
            '[apps.a] gets "/x" too',
        ),
        (
            f'[apps.chat]\nrunners = [{ONE}]\n[llm.models."m-3.1"]\n{PRICES}\napps = ["caht"]',
            6,
            'there is no app "caht"; did you mean "chat"?',
        ),
        (
            f"[apps.chat]\nrunners = [{ONE}]\n[[pricing.rules]]\nprice = '0'\napps = ['Chat']",
            5,
            'there is no app "Chat"',
        ),
    ],
)
async def test_check_refuses_a_fleet_that_cannot_work_and_gives_the_line(
    tmp_path, text, line, says
):
    (file := tmp_path / "gateway.toml").write_text(text)
    status, _, error = await run_command("check", "--config", file)
    assert (status, f"gateway.toml, line {line}: " in error, says in error) == (2, True, True), (
        error
    )
