"""Which records a collector keeps, and in what form."""

import json
import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from ce_gateway import hookimpl
from tests.discovery.conftest import ago, entry, names, runner


class Passive:
    @hookimpl
    def discover(self, runners):
        return runners


@pytest.mark.parametrize("plugins", [(), (Passive(),)], ids=["no hook", "hook"])
async def test_unknown_fields_and_number_text_are_kept(source, discovery, plugins):
    record = (
        '{"url":"https://o.test/a","app":"é","observed_at":"NOW","price_info":'
        '{"price":123456789012345678901234567890,"price_usd":0.0002777777777777777777777777778}'
        ',"x":[1e-05,1.10,2E+3,{"y":null}]}'
    ).replace("NOW", ago(0).replace("Z", "123+00:00"))
    body = f'[{{"address":"https://o.test","runners":[{record}]}}]'.encode()
    service = await discovery(source(body), plugins=plugins)
    await service.shows("a")
    assert record in await (await service.get()).text()


async def test_the_newest_duplicate_wins_with_its_address_and_ties_keep_the_first(
    source, discovery
):
    tie = ago(5)[:19]
    one = source(
        [
            entry(
                runner("moved", 9),
                runner("tie", observed_at=f"{tie}Z", version="first"),
                runner("fine", observed_at=f"{tie}.000000001Z"),
                address="https://one.test",
            ),
            entry(runner("lost", 9), address="https://emptied.test"),
        ]
    )
    two = source(
        [
            entry(
                runner("moved", 1),
                runner("tie", observed_at=f"{tie}.0+00:00"),
                runner("fine", observed_at=f"{tie}.000000002Z"),
                runner("lost", 1),
                address="https://two.test",
            ),
            entry(runner("more"), address="https://one.test"),
        ]
    )
    _, *entries = await (await discovery(one, two)).shows("tie", "more", "moved", "fine", "lost")
    assert [each["address"] for each in entries] == ["https://one.test", "https://two.test"]
    assert entries[0]["runners"][0]["version"] == "first"


async def test_invalid_records_and_entries_are_skipped_one_by_one(source, discovery):
    bad = [
        *(runner("t", observed_at=t) for t in (None, "", 5, ago(0)[:19], "2026-13-01T00:00:00Z")),
        *(runner("u", url=url) for url in ("/apps", "ftp://o.test/u", " https://o.test/u", 1)),
        runner("future", -120),
        runner("no-app", app=""),
        runner("typed", capacity="3"),
        runner("gpu", gpu={"name": 7}),
        runner("deep", x=json.loads("[" * 40 + "]" * 40)),
        *(runner("poison", x=mark) for mark in ("@utf8", "@digits", "@exponent")),
        None,
        7,
    ]
    entries = [
        "text",
        {"address": "https://o.test", "runners": 3},
        *(entry(runner("e"), address=a) for a in ("o.test", "https://u@o.test", "https://o?q", 5)),
        entry(*bad, runner("soon", -20), runner("good", gpu=None)),
    ]
    body = json.dumps(entries).encode().replace(b"@utf8", b"\xff")
    body = body.replace(b'"@digits"', b"9" * 5000).replace(b'"@exponent"', b"1e" + b"9" * 30)
    assert names(await (await discovery(source(body))).shows("soon", "good")) == ["soon", "good"]


async def test_undated_records_are_stamped_only_on_request(source, discovery, caplog):
    legacy = source([entry({"url": "https://o.test/a", "app": "e"}, runner("b", observed_at="x"))])
    strict = await discovery(legacy)
    await legacy.polled()
    assert await strict.read() == []
    assert "go-livepeer" in caplog.text
    nodes, listed = await (await discovery(legacy, accept_undated=True)).shows("a")
    assert listed["runners"][0]["observed_at"] == nodes["nodes"][0]["queried_at"]


@pytest.fixture(params=["discovery", "finder"])
def collector(request):
    return request.getfixturevalue(request.param)


async def test_a_timestamp_must_be_valid_and_at_most_30_seconds_ahead(
    source, collector, monkeypatch
):
    now = datetime.fromisoformat(ago(0)[:19] + "Z")
    clock = SimpleNamespace(time=now.timestamp, thread_time=time.thread_time)
    monkeypatch.setattr("ce_gateway_discovery.collector.time", clock)
    limit = (now + timedelta(seconds=30)).isoformat()[:19]
    stamps = {"at": f"{limit}Z", "past": f"{limit}.001Z", "none": None, "bad": limit}
    only = source([entry(*(runner(name, observed_at=stamp) for name, stamp in stamps.items()))])
    assert (await (await collector(only)).shows("at"))[-1]["runners"][0]["observed_at"] == stamps[
        "at"
    ]


async def test_within_a_source_a_tie_keeps_the_first_entry_and_the_first_runner(source, collector):
    first = runner("a", version="first")
    later = first | {"version": "later"}
    only = source([entry(first, later, address="https://z.test"), entry(later)])
    kept = (await (await collector(only)).shows("a"))[-1]
    assert (kept["address"], kept["runners"][0]["version"]) == ("https://z.test", "first")
