"""An SDK client that keeps one paid live session, and uses it at each line on stdin."""

import asyncio
import json
import sys

from livepeer_gateway.live_runner import call_runner
from livepeer_gateway.selection import reserve_session


async def main():
    async with await reserve_session(timeout=30, **json.loads(sys.argv[1])) as session:
        print(json.dumps(session.session_id))
        while await asyncio.to_thread(sys.stdin.readline):
            answer = await call_runner(f"{session.app_url}/use", payload={"n": 1}, timeout=30)
            print(json.dumps(answer.data))
    print(json.dumps("stopped"))


asyncio.run(main())
