"""An SDK client that pays through a remote signer."""

import asyncio
import json
import sys
from dataclasses import replace

from livepeer_gateway import remote_signer
from livepeer_gateway.errors import LivepeerHTTPError
from livepeer_gateway.live_runner import call_runner
from livepeer_gateway.selection import reserve_session, runner_selector

arguments = json.loads(sys.argv[1])
signer = {"signer_url": arguments["signer"], "timeout": 30}
# With no orchestrator named, the SDK asks the signer for runners.
where = {"orchestrators": arguments.get("orchestrator"), **signer}


async def hold(app, seconds):
    """Keep a live session for a time, and then use it."""
    async with await reserve_session(app=app, **where) as session:
        await asyncio.sleep(seconds)
        answer = await call_runner(f"{session.app_url}/late", timeout=30)
        return {"session": session.session_id, "path": answer.data["path"]}


async def hurried():
    """Pay without the usual three seconds between, until there is a line on stdin."""
    remote_signer.PAYMENT_INTERVAL_S = 0.05
    async with await reserve_session(app="live", **where) as session:
        await asyncio.to_thread(sys.stdin.readline)
        return (await call_runner(f"{session.app_url}/late", timeout=30)).data


async def fixed():
    return (await (await runner_selector(app="fixed", body={"prompt": "hi"}, **where)).next()).data


async def with_change():
    """Fail a call, which leaves its price as change. Then call under each ceiling."""
    (runner,) = (await runner_selector(app="fixed", **where)).candidates

    async def status(path, share):
        price = replace(runner.price_info, price=runner.price_info.price * share)
        try:
            await call_runner(runner.url + path, runner=replace(runner, price_info=price), **signer)
        except LivepeerHTTPError as error:
            return error.status_code
        return 200

    return [await status(*each) for each in (("/fails", 1), ("/", 0.5), ("/", 1))]


async def fixed_and_live():
    return {"fixed": await fixed(), "live": await hold("live", 12)}


async def many_sessions():
    return await asyncio.gather(*(hold(app, 16) for app in arguments["apps"]))


async def slow_stream():
    (runner,) = (await runner_selector(app="slow", **where)).candidates
    async with await call_runner(
        f"{runner.url}/slow", runner=runner, stream=True, **signer
    ) as stream:
        return [line async for line in stream.aiter_lines() if line]


print(json.dumps(asyncio.run(globals()[arguments["scene"]]())))
