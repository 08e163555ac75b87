import asyncio

import pytest

from tests.support.waiting import eventually


class Upload:
    """A POST whose chunks the test writes one by one."""

    def __init__(self, http, url, **options):
        self._chunks = asyncio.Queue()
        self.answer = asyncio.ensure_future(http.post(url, data=self._body(), **options))

    async def _body(self):
        while chunk := await self._chunks.get():
            yield chunk

    def write(self, chunk):
        self._chunks.put_nowait(chunk)

    async def end(self):
        self.write(b"")
        return await self.answer


@pytest.fixture
def channel(orchestrator):
    async def channel(**trickle):
        orch = await orchestrator(sections={"trickle": trickle}, heartbeat_ttl="10h")
        await orch.register()
        session = await orch.reserve()
        return orch, session, await session.channel()

    return channel


def position(response):
    return tuple(int(response.headers[f"Lp-Trickle-{name}"]) for name in ("Seq", "Latest"))


async def waiting_readers(orch, count):
    async def counted():
        return await orch.metric("http_requests_in_flight", operation="trickle") == count

    await eventually(counted)


async def test_readers_get_each_chunk_as_it_is_written(channel, http):
    orch, _, url = await channel()
    early = asyncio.ensure_future(http.get(f"{url}/-2"))
    await waiting_readers(orch, 1)
    assert not early.done()
    upload = Upload(http, f"{url}/0")
    upload.write(b"one")
    reader = await early
    assert (position(reader), reader.content_type) == ((0, 1), "application/octet-stream")
    assert await reader.content.readexactly(3) == b"one"
    late = await http.get(f"{url}/-2")
    upload.write(b"two")
    assert (await upload.end()).headers["Lp-Trickle-Seq"] == "0"
    assert [await reader.read(), await late.read()] == [b"two", b"onetwo"]
    head = await http.get(f"{url}/next")
    assert (await head.text(), head.headers["Lp-Trickle-Latest"]) == ("1", "1")


async def test_the_routes_and_their_refusals(channel, http):
    _, _, url = await channel()
    for method, path, status in (
        ("POST", "", 200),
        ("GET", "", 405),
        ("GET", "/x", 400),
        ("GET", "/-3", 400),
        ("POST", "/-2", 400),
        ("GET", "/2", 470),
        ("DELETE", "/0", 400),
        ("POST", "/-1", 200),
        ("DELETE", "/0", 200),
        ("GET", "x/0", 404),
        ("POST", "x", 404),
        ("DELETE", "x", 400),
        ("DELETE", "", 200),
        ("DELETE", "", 400),
        ("POST", "/1", 404),
    ):
        assert (await http.request(method, url + path)).status == status, (method, path)


async def test_an_empty_segment_moves_head_and_a_second_post_is_discarded(channel, http):
    _, _, url = await channel()
    assert [(await http.post(f"{url}/0", data=d)).status for d in (b"", b"late")] == [200, 200]
    response = await http.get(f"{url}/0")
    assert (await response.read(), position(response)) == (b"", (0, 1))
    assert "Lp-Trickle-Closed" not in response.headers


async def test_retention_is_configurable_and_missed_segments_are_counted(channel, http):
    orch, _, url = await channel(segments=3)
    for index in range(6):
        await http.post(f"{url}/{index}", data=b"%d" % index)
    waiting = asyncio.ensure_future(http.get(f"{url}/6"))
    await waiting_readers(orch, 1)
    assert [await (await http.get(f"{url}/{n}")).read() for n in (3, 4, 5)] == [b"3", b"4", b"5"]
    missed = await http.get(f"{url}/2")
    assert (missed.status, position(missed)) == (470, (2, 6))
    assert await orch.metric("trickle_missed_segments_total") == 4
    waiting.cancel()


async def test_a_reset_frees_readers_and_the_old_publisher(channel, http):
    _, _, url = await channel()
    stuck = Upload(http, f"{url}/0")
    stuck.write(b"half")
    reader = await http.get(f"{url}/0")
    await http.post(f"{url}/1", data=b"new", headers={"Lp-Trickle-Reset": "1"})
    assert (await reader.read(), (await stuck.answer).status) == (b"half", 200)


async def test_a_broken_upload_frees_its_readers(channel, http):
    orch, _, url = await channel()
    upload = Upload(http, f"{url}/0")
    upload.write(b"half")
    reader = await http.get(f"{url}/0")
    upload.answer.cancel()
    assert await reader.read() == b"half"
    assert await orch.metric("trickle_broken_uploads_total") == 1


async def test_two_publishers_cannot_mix_their_bytes(channel, http):
    _, _, url = await channel()
    first = Upload(http, f"{url}/0")
    first.write(b"first")
    reader = await http.get(f"{url}/0")
    assert (await http.post(f"{url}/0", data=b"second")).status == 409
    await first.end()
    assert await reader.read() == b"first"


async def test_a_closed_channel_can_be_drained_for_a_while(channel, http):
    orch, session, url = await channel(drain="3s")
    await http.post(f"{url}/0", data=b"last words")
    waiting = asyncio.ensure_future(http.get(f"{url}/1"))
    await waiting_readers(orch, 1)
    await session.stop()
    for response in (await waiting, await http.get(f"{url}/1")):
        assert (response.status, response.headers["Lp-Trickle-Closed"]) == (200, "terminated")
    held = await http.get(f"{url}/0")
    assert await held.read() == b"last words" and "Lp-Trickle-Closed" not in held.headers

    async def gone():
        return (await http.get(f"{url}/0")).status == 404

    await eventually(gone)
    assert await orch.metric("trickle_buffered_bytes") == 0


async def test_an_oversized_segment_gets_413(channel, http):
    _, _, url = await channel(max_segment=1000)
    assert (await http.post(f"{url}/0", data=bytes(1000))).status == 200
    assert (await http.post(f"{url}/1", data=bytes(1001))).status == 413


async def test_the_memory_cap_drops_the_oldest_segments_of_any_channel(channel, http):
    orch, session, url = await channel(max_memory=3500)
    other = await session.channel("other")
    await http.post(f"{other}/0", data=bytes(1000))
    for index in range(3):
        await http.post(f"{url}/{index}", data=bytes(1000))
    assert [(await http.get(f"{each}/0")).status for each in (other, url)] == [470, 200]
    assert 3000 <= await orch.metric("trickle_buffered_bytes") <= 3500
    assert (await http.post(f"{url}/3", data=bytes(4000))).status == 503
    assert (await http.get(f"{url}/2")).status == 200


async def test_a_stalled_reader_never_blocks_the_writer(channel, http):
    orch, _, url = await channel(segments=2, max_memory="20MB")
    await http.post(f"{url}/0", data=stream_of(9_000_000))
    stalled = await http.get(f"{url}/0")
    for index in range(1, 5):
        assert (await http.post(f"{url}/{index}", data=stream_of(9_000_000))).status == 200
    assert await orch.metric("trickle_buffered_bytes") <= 20_000_000
    assert len(await (await http.get(f"{url}/4")).read()) == 9_000_000
    stalled.close()


async def stream_of(size):
    for _ in range(size // 100_000):
        yield bytes(100_000)


async def test_trickle_traffic_keeps_a_session_from_going_idle(channel, http):
    orch, session, url = await channel()
    for index in range(3):
        await orch.skip(400)
        await http.post(f"{url}/{index}", data=b"frame")
    assert await session.end_reason() is None
