"""An SDK client that knows only the signer's URL, and holds a paid session until told to go on."""

import asyncio
import json
import sys

from livepeer_gateway.live_runner import call_runner
from livepeer_gateway.selection import reserve_session


async def main():
    async with await reserve_session(**json.loads(sys.argv[1]), timeout=30) as session:
        print(json.dumps({"app_url": session.app_url}))
        await asyncio.to_thread(sys.stdin.readline)
        answer = await call_runner(f"{session.app_url}/after", timeout=30)
        print(json.dumps({"path": answer.data["path"], "released": session.released}))
    print(json.dumps({"stopped": True}))


asyncio.run(main())
