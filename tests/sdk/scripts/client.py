"""An SDK client of runner.py, or of any app behind a sidecar."""

import asyncio
import json
import sys
from fractions import Fraction

import av
from livepeer_gateway.live_runner import call_runner
from livepeer_gateway.media_output import MediaOutput
from livepeer_gateway.media_publish import MediaPublish, MediaPublishConfig, VideoOutputConfig
from livepeer_gateway.selection import reserve_session, runner_selector

arguments = json.loads(sys.argv[1])
where = {"orchestrators": arguments["orchestrator"], "app": arguments["app"], "timeout": 30}


def say(**fields):
    print(json.dumps(fields))


async def call(url, **payload):
    return (await call_runner(url, payload=payload, timeout=30)).data


async def single_shot():
    result = await (await runner_selector(body={"prompt": "hi"}, **where)).next()
    async with await call_runner(f"{result.runner_url}/events?data=0", stream=True) as stream:
        say(answer=result.data, events=[line async for line in stream.aiter_lines() if line])


async def stopped_by_runner():
    async with await reserve_session(**where) as session:
        answers = [await call(session.app_url, n=1), await call(f"{session.app_url}/quit")]
    say(session=session.session_id, answers=answers)


async def publish(url):
    tracks = [VideoOutputConfig(fps=30, queue_size=1000, keyframe_interval_s=0.5)]
    publisher = MediaPublish(
        url, config=MediaPublishConfig(tracks=tracks, min_segment_wallclock_s=0.2)
    )
    for number in range(90):
        frame = av.VideoFrame(128, 96, "yuv420p")
        for plane in frame.planes:
            plane.update(bytes([30 + number * 2]) * plane.buffer_size)
        frame.pts, frame.time_base = number, Fraction(1, 30)
        await publisher.write_frame(frame)
        await asyncio.sleep(1 / 30)
    await publisher.close()


async def video():
    async with await reserve_session(**where) as session:
        urls = await call(f"{session.app_url}/video")
        publishing = asyncio.create_task(publish(urls["in"]))
        async with MediaOutput(urls["out"], start_seq=0, max_segments=100) as output:
            brightness = [bytes(each.frame.planes[0])[0] async for each in output.frames()]
        await publishing
        proxied = await call(f"{urls['proxy']}/ui")
    say(session=session.session_id, brightness=brightness, deleted=urls["deleted"], proxied=proxied)


asyncio.run(globals()[arguments["scene"]]())
