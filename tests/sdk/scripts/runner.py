"""An SDK runner: echoes JSON, streams events, and inverts video from one channel to another."""

import asyncio
import json
import sys

import av
from aiohttp import web
from livepeer_gateway.live_runner import (
    create_proxy,
    create_trickle_channels,
    register_runner,
    remove_trickle_channels,
    stop_runner_session,
)
from livepeer_gateway.media_output import MediaOutput
from livepeer_gateway.media_publish import MediaPublish, MediaPublishConfig, VideoOutputConfig

arguments = json.loads(sys.argv[1])
tasks = set()


def say(**fields):
    print(json.dumps(fields))


async def echo(request):
    return web.json_response({"path": request.path, "got": await request.json()})


async def events(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for number in range(3):
        await response.write(b"data: %d\n\n" % number)
    return response


async def invert(source, sink):
    tracks = [VideoOutputConfig(queue_size=1000, keyframe_interval_s=0.5)]
    publisher = MediaPublish(
        sink, config=MediaPublishConfig(tracks=tracks, min_segment_wallclock_s=0.2)
    )
    async with MediaOutput(source, start_seq=0, max_segments=100) as output:
        async for decoded in output.frames():
            frame = av.VideoFrame(decoded.frame.width, decoded.frame.height, "yuv420p")
            for new, old in zip(frame.planes, decoded.frame.planes, strict=True):
                new.update(bytes([255 - bytes(old)[0]]) * new.buffer_size)
            frame.pts, frame.time_base = decoded.frame.pts, decoded.frame.time_base
            await publisher.write_frame(frame)
    await publisher.close()


async def video(request):
    wanted = [{"name": name, "mime_type": "video/mp2t"} for name in ("in", "out", "spare")]
    source, sink, _ = await create_trickle_channels(request, wanted)
    tasks.add(asyncio.create_task(invert(source["internal_url"], sink["internal_url"])))
    return web.json_response(
        {
            "in": source["url"],
            "out": sink["url"],
            "deleted": await remove_trickle_channels(request, ["spare"]),
            "proxy": (await create_proxy(request)).url,
        }
    )


async def quit_session(request):
    await stop_runner_session(request)
    return web.json_response({"stopped": True})


async def main():
    app = web.Application()
    for path, handler in (("/events", events), ("/video", video), ("/quit", quit_session)):
        app.router.add_post(path, handler)
    app.router.add_route("*", "/{path:.*}", echo)
    server = web.AppRunner(app)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    async with await register_runner(
        arguments.pop("orchestrator"),
        runner_url=f"http://127.0.0.1:{server.addresses[0][1]}",
        auto_detect_gpu=False,
        on_session_reserve=lambda event: say(reserved=event.session_id),
        on_session_release=lambda event: say(released=event.session_id, reason=event.raw["reason"]),
        **arguments,
    ) as registration:
        say(runner_id=registration.runner_id, interval=registration.heartbeat_interval_s)
        await asyncio.to_thread(sys.stdin.readline)
    say(unregistered=True)


asyncio.run(main())
