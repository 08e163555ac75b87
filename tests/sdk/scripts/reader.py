"""An SDK trickle reader that prints each segment, and null at the channel's end."""

import asyncio
import json
import sys

from livepeer_gateway.trickle_subscriber import TrickleSubscriber


async def main():
    async with TrickleSubscriber(**json.loads(sys.argv[1])) as subscriber:
        print(json.dumps("subscribed"))
        while segment := await subscriber.next():
            data, reader = b"", segment.make_reader()
            while chunk := await reader.read():
                data += chunk
            print(json.dumps([segment.seq(), data.decode()]))
    print(json.dumps(None))


asyncio.run(main())
