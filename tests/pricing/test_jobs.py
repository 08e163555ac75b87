"""Jobs on three runners that answer as ComfyUI does."""

import asyncio
import csv
import json
import re
import uuid

import pytest
from aiohttp import web
from yarl import URL

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from tests.pricing.conftest import FREE, recipe
from tests.support.admin import Operator
from tests.support.books import Rail, paying, settled_books, token_of
from tests.support.process import toml
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually


class Comfy:
    """A job's history is empty until its second poll. Each machine numbers its files from 1."""

    def __init__(self, box):
        self.name, self.history, self.polled, self.files = box.name, {}, set(), {}
        box.handler = self.handle

    async def handle(self, request):
        match request.method, *request.path.removeprefix("/api").split("/")[1:]:
            case "POST", "prompt":
                return self.queue(await request.json())
            case "GET", "history":
                return web.json_response(self.history)
            case "GET", "history", job:
                is_done = job in self.polled and job in self.history
                self.polled.add(job)
                return web.json_response({job: self.history[job]} if is_done else {})
            case "GET", "view":
                found = self.files.get(
                    (request.query.get("subfolder", ""), request.query["filename"])
                )
                return web.Response(text=found, status=200 if found else 404)
        return web.Response(status=404)

    def queue(self, body):
        if "prompt" not in body:
            return web.json_response({"error": "no prompt", "node_errors": {}}, status=400)
        job, prompt = body.get("prompt_id", str(uuid.uuid4())), body["prompt"]
        folder = prompt.get("folder", "")
        name = f"ComfyUI_{sum(each == folder for each, _ in self.files) + 1:05}_.png"
        outputs = {"9": {"images": [{"filename": name, "subfolder": folder, "type": "output"}]}}
        if has_failed := prompt["text"] == "fail":
            outputs = {}
        else:
            self.files[folder, name] = f"{prompt['text']} by {self.name}"
        status = {"status_str": "error" if has_failed else "success", "completed": not has_failed}
        self.history[job] = {"prompt": [0, job, prompt], "outputs": outputs, "status": status}
        return web.json_response({"prompt_id": job, "number": 0, "node_errors": {}})


class Artist:
    def __init__(self, http, url, headers):
        self.http, self.url, self.headers = http, url, headers

    async def get(self, path, method="GET", **headers):
        url = URL(self.url + path, encoded=True)
        answer = await self.http.request(method, url, headers=self.headers | headers)
        return await answer.text() if answer.ok else answer.status

    async def start(self, text, folder="", **fields):
        body = {"prompt": {"text": text, "folder": folder}, **fields}
        answer = await self.http.post(f"{self.url}/prompt", json=body, headers=self.headers)
        return (await answer.json())["prompt_id"] if answer.ok else answer.status

    async def history(self, job):
        async def done():
            return json.loads(await self.get(f"/history/{job}")).get(job)

        return await eventually(done)

    async def picture(self, job):
        (image,) = (await self.history(job))["outputs"]["9"]["images"]
        return await self.get(f"/view?{URL.build(query=image).raw_query_string}")


@pytest.fixture
async def settings(boxes):
    fleet = await boxes(["gpu1", "gpu2", "gpu3"])
    settings = type("Settings", (dict,), {"fleet": fleet, "machines": list(map(Comfy, fleet))})
    return settings(recipe("Jobs", *(box.url for box in fleet)))


@pytest.fixture
async def studio(selling, settings, http):
    seller = await selling(settings, Rail())
    _, bob = await seller.operator.customer("bob")
    keys = seller.ada, bob, {}
    return seller, *(Artist(http, seller.url, each) for each in keys)


async def test_a_job_is_paid_for_once_and_given_back_if_it_fails(market, settings, http):
    seller = await market(settings)
    artist = Artist(http, seller.buyer.url, seller.buyer.headers)
    jobs = [await artist.start(text) for text in ("cat", "dog", "owl", "fail")]
    pictures = [await artist.picture(job) for job in jobs[:3]]
    assert [each[:3] for each in pictures] == ["cat", "dog", "owl"]
    assert {each[-4:] for each in pictures} == {"gpu1", "gpu2", "gpu3"}
    await asyncio.gather(*(artist.history(jobs[3]) for _ in range(5)))
    assert await artist.get("/history") == await artist.get("/history/unknown") == 404
    charges, (refund,) = await seller.entries(), await seller.entries("refund")
    assert [each["usd"] for each in charges] == ["0.04"] * 4
    same = ("request_id", "amount", "usd", "payer", "rail", "runner")
    assert [refund[name] for name in same] == [charges[3][name] for name in same]
    (row,) = (await seller.operator.get("earnings", by="app"))["rows"]
    assert (row["usd"], await seller.failures()) == ("0.12", {})
    sheet = await (await seller.operator.send("GET", "earnings.csv")).text()
    assert [line["usd"] for line in csv.DictReader(sheet.splitlines())] == ["-0.04", *["0.04"] * 4]


async def test_pay_finds_a_jobs_runner_by_discovery(selling, settings, http, buyer, facilitator):
    seller = await selling({**settings, "x402": facilitator.section()})
    proxy = await buyer(None, app="comfy", discovery=seller.url)
    artist, jobs = Artist(http, proxy.url, {}), []
    for number in range(3):
        jobs.append(await artist.start(f"cat {number}"))
        await settings.fleet[number].kill()  # So that the next job goes to the next runner.
        await artist.get(f"/history/{jobs[-1]}")
    for box in settings.fleet:
        await box.start()

    async def are_back():
        return all([isinstance(await artist.get(f"/history/{job}"), str) for job in jobs])

    await eventually(are_back)
    pictures = [await artist.picture(job) for job in jobs]
    assert pictures == [f"cat {number} by gpu{number + 1}" for number in range(3)]
    assert (await artist.get("/history/unknown"), len(await seller.paid())) == (404, 3)


async def test_no_spelling_shows_another_payers_job(studio, settings):
    seller, ada, bob, stranger = studio
    job, own = await ada.start("secret"), await bob.start("fail")
    assert "secret" in await ada.picture(job)
    home = (await seller.entries())[0]["runner"]
    seen, file = sum(len(box.seen) for box in settings.fleet), "ComfyUI_00001_.png"
    paths = f"""
        /history /history/ /history?max_items=9 /history// /history/. /history/;a /history/%20
        /history/{job} /history/{job}/ /history//{job} /history/{job};{own} /history/{own};/{job}
        /history/{own}%2F..%2F{job} /history/{own}/x /history/%00 /HISTORY /%68istory /history;a
        /history%2F{job} //history /api/history /api/history/{job} /queue /prompt/..;/history
        /view /view?filename={file} /view/?filename={file} /VIEW?filename={file}
        /view?filename={own} /view?FILENAME={file}
    """.split()
    for caller in (bob, stranger):
        for base in ("", f"/_ce/apps/{home}/app"):
            found = {path: await caller.get(base + path) for path in paths}
            assert {path: each for path, each in found.items() if each not in (400, 404)} == {}
    assert await bob.get("/history", "POST") == await bob.get("/history", "HEAD") == 404
    for path in ("/prompt", f"/history/{own}"):
        assert await bob.get(path, **{"X-Original-URL": f"/history/{job}"}) in (400, 404)
    assert sum(len(box.seen) for box in settings.fleet) == seen
    assert job in await ada.get(f"/_ce/apps/{home}/app/history/{job}")
    other = next(box.name for box in settings.fleet if box.name != home)
    assert await ada.get(f"/_ce/apps/{other}/app/history/{job}") == 404


async def test_a_file_name_gives_only_its_own_file(studio):
    _, ada, bob, _ = studio
    for _ in range(3):
        await ada.picture(await ada.start("secret"))
    await bob.history(await bob.start("twin", folder="mine"))
    theirs = "filename=ComfyUI_00001_.png"
    assert await bob.get(f"/view?{theirs}") == 404
    assert "own" in await bob.picture(await bob.start("own"))
    ours = "/view?filename=ComfyUI_00002_.png"
    assert "own" in await bob.get(f"{ours}&preview=webp")
    for more in (
        theirs,
        f"a=b;{theirs}",
        "Filename=x",
        "filename[]=x",
        "subfolder=x",
        "type=input",
    ):
        assert await bob.get(f"{ours}&{more}") == 404


async def test_a_file_name_that_comes_again_is_only_the_later_jobs(studio, settings):
    _, ada, bob, _ = studio
    earlier = [await ada.start("cat") for _ in range(3)]
    await ada.picture(earlier[0])  # She reads the others' histories only afterwards.
    for comfy in settings.machines:
        comfy.files.clear()
    for _ in range(3):
        job = await bob.start("secret")
        assert "secret" in await bob.picture(job)
    assert [await ada.picture(each) for each in earlier] == [404] * 3
    assert "secret" in await bob.picture(job)


async def test_a_file_name_opens_nothing_on_another_runner(studio, settings):
    _, ada, bob, _ = studio
    jobs = [await who.start(text) for who, text in ((ada, "cat"), (bob, "own"), (bob, "own"))]
    pictures = [await who.picture(job) for who, job in zip((ada, bob, bob), jobs, strict=True)]
    view = "/view?filename=ComfyUI_00001_.png"
    found = [await ada.get(f"/_ce/apps/{box.name}/app{view}") for box in settings.fleet]
    assert (set(found), await ada.get(view)) == ({pictures[0], 404}, pictures[0])


async def test_the_recipe_lets_no_buyer_choose_an_id(studio, settings):
    seller, ada, bob, _ = studio
    job = await ada.start("cat")
    for chosen in (job, None):
        assert await bob.start("free", prompt_id=chosen) == 403
    body = json.dumps({"prompt": {"text": "free"}, "prompt_id": job})
    for kind in ("text/plain", "multipart/form-data; boundary=b"):
        assert (await seller.send("/prompt", headers={"Content-Type": kind}, data=body)).refusal
    assert sum(len(comfy.history) for comfy in settings.machines) == 1


async def test_a_wallet_polls_with_its_token(studio, http):
    seller, *_ = studio
    started = await seller.send("/prompt", json={"prompt": {"text": "fail"}}, key=paying(4))
    path = f"/history/{json.loads(started.said)['prompt_id']}"
    await seller.send(path, "GET", key=token_of(started))
    polled = await seller.send(path, "GET", key=token_of(started))
    assert (b"error" in polled.said, polled.headers["Cache-Control"]) == (True, "private")
    assert (await settled_books(seller))["test", "alice"].available == 4
    assert (await seller.send(path, "GET", key=token_of(polled))).status == 200
    assert (await seller.send(path, "GET", key=paying(4, "eve"))).status == 404


async def test_a_refund_goes_back_into_its_keys_budget(studio, http):
    seller, *_ = studio
    made = await seller.send("/_ce/keys", json={"name": "one job", "budget_usd": "0.04"})
    artist = Artist(http, seller.url, {"X-Api-Key": json.loads(made.said)["key"]})
    failed = await artist.start("fail")
    assert await artist.start("cat") == 402
    await artist.history(failed)
    assert "cat" in await artist.picture(await artist.start("cat"))


async def test_replicas_share_jobs_and_give_one_refund(spawn, settings, http, valkey):  # noqa: F811
    shared = {**settings, **valkey.sections(), "orchestrator": FREE}
    first, second = await asyncio.gather(spawn(shared), spawn(shared))
    operator = Operator(http, first.urls["admin"], first.folder / "data")
    _, key = await operator.customer()
    here, there = (Artist(http, each.urls["orchestrator"], key) for each in (first, second))
    assert "cat" in await there.picture(await here.start("cat"))
    failed = await here.start("fail")
    await asyncio.gather(*(each.history(failed) for each in (there, here) * 5))
    assert len((await operator.get("charges", kind="refund"))["charges"]) == 1


async def test_a_job_waits_for_its_own_runner(studio, settings):
    seller, ada, *_ = studio
    job = await ada.start("cat")
    home = (await seller.entries())[0]["runner"]
    box = next(each for each in settings.fleet if each.name == home)
    await box.kill()
    assert await ada.get(f"/history/{job}") in (502, 503)
    await box.start()

    async def is_back():
        return await ada.get(f"/history/{job}") == "{}"

    await eventually(is_back)
    assert await ada.picture(job) == f"cat by {home}"


async def test_jobs_and_their_refunds_outlast_a_crash(spawn, settings, http):
    process = await spawn({**settings, "orchestrator": FREE})
    _, key = await Operator(http, process.urls["admin"], process.folder / "data").customer()
    artist = Artist(http, process.urls["orchestrator"], key)
    failed = await artist.start("fail")
    await artist.history(failed)
    good = await artist.start("cat")
    await process.kill()
    await process.start()
    artist.url = process.urls["orchestrator"]
    await artist.history(failed)
    assert "cat" in await artist.picture(good)
    operator = Operator(http, process.urls["admin"], process.folder / "data")
    assert len((await operator.get("charges", kind="refund"))["charges"]) == 1


@pytest.fixture
def batches(selling, app):
    """An app whose `POST /jobs` answers with its request, and whose job 2 has failed."""

    async def start(request):
        return web.json_response(await request.json())

    async def failed(request):
        return web.json_response({"state": "failed"})

    async def batches(*others, **keys):
        app.handlers |= {"/jobs": start, "/jobs/2": failed, "/films/a": failed, "/films/b": failed}
        job = {"started_by": "POST /jobs", "id": "response.ids", "paths": ["/jobs/{id}"]}
        job |= {"failed": "starts_with(response.state, 'fail')", **keys}
        jobs = [job, *(job | other for other in others)]
        return await selling(
            {"sidecar": {"app": app.url, "price": "0.09", "unit": "fixed", "jobs": jobs}}
        )

    return batches


async def test_each_job_of_a_batch_has_its_share_of_the_charge(batches):
    seller = await batches()
    await seller.send("/jobs", json={"ids": [1, 2, "c"]})
    statuses = [
        (await seller.send(f"/jobs{p}", "GET")).status for p in ("/2", "/2", "/c", "/4", "")
    ]
    assert statuses == [200, 200, 200, 404, 404]
    assert [each["usd"] for each in await seller.entries("refund")] == ["0.03"]
    assert "starts_with() cannot take nothing" in (await seller.failures())["sidecar.jobs.0"]


async def test_jobs_of_several_kinds_share_one_charge(batches):
    seller = await batches({"id": "response.films", "paths": ["/films/{id}"]})
    await seller.send("/jobs", json={"ids": 2, "films": ["a", "b"]})
    for path in ("/jobs/2", "/films/a", "/films/b"):
        await seller.send(path, "GET")
    assert [each["usd"] for each in await seller.entries("refund")] == ["0.03"] * 3


async def test_an_id_that_two_payers_were_given_is_neithers(batches):
    seller = await batches()
    _, bob = await seller.operator.customer("bob")
    await seller.send("/jobs", json={"ids": 2})
    assert (await seller.send("/jobs", json={"ids": 2}, key=bob)).refusal == "id_taken"
    assert "another payer" in (await seller.failures())["sidecar.jobs.0"]
    for key in (seller.ada, bob, {}):
        assert (await seller.send("/jobs/2", "GET", key=key)).status == 404
    assert (len(await seller.paid()), await seller.entries("refund")) == (1, [])


async def test_a_failure_under_an_id_that_came_twice_refunds_neither_call(batches):
    """The one that worked may be the dearer."""
    seller = await batches()
    for _ in range(2):
        await seller.send("/jobs", json={"ids": 2})
    assert (await seller.send("/jobs/2", "GET")).status == 200
    assert await seller.entries("refund") == []


async def test_an_id_from_a_jobs_answer_is_kept_for_its_own_time(batches):
    further = {"started_by": "GET /jobs/{id}", "id": "response.state", "paths": ["/logs/{id}"]}
    seller = await batches(further | {"keep": "2s"})
    await seller.send("/jobs", json={"ids": 2})
    await seller.send("/jobs/2", "GET")
    assert (await seller.send("/logs/failed", "GET")).refusal is None

    async def is_gone():
        return (await seller.send("/logs/failed", "GET")).refusal == "unknown_job"

    assert await eventually(is_gone, within=5)


@pytest.mark.parametrize(
    "ids", [None, [], {"a": 1}, True, list(range(1001))], ids=lambda ids: str(ids)[:9]
)
async def test_an_answer_with_no_id_is_not_charged(batches, ids):
    seller = await batches()
    assert (await seller.send("/jobs", json={"ids": ids})).refusal == "no_job_id"
    assert (await seller.paid(), list(await seller.failures())) == ([], ["sidecar.jobs.0"])


async def test_an_answer_with_no_body_is_not_charged(batches, app):
    async def nothing(request):
        return web.Response(status=204)

    seller = await batches()
    app.handlers["/jobs"] = nothing
    assert ((await seller.send("/jobs")).refusal, await seller.paid()) == ("no_job_id", [])


def test_jobs_cannot_be_left_without_their_plugin():
    settings = recipe("Jobs", *(f"http://127.0.0.1:{port}" for port in (7, 8, 9)))
    del settings["pricing"]
    with pytest.raises(ConfigError, match="do not disable it"):
        load_config(None, settings | {"plugins": {"disable": ["pricing"]}})


async def test_an_id_is_kept_for_its_stated_time(batches):
    seller = await batches(keep="2s")
    await seller.send("/jobs", json={"ids": "a"})
    assert (await seller.send("/jobs/a", "GET")).status == 200

    async def is_gone():
        return (await seller.send("/jobs/a", "GET")).status == 404

    assert await eventually(is_gone)


async def test_a_reload_brings_the_first_job_and_changes_a_count(spawn, app, http):
    settings = {"sidecar": {"app": app.url, "price": "0"}, "customers": {}, "orchestrator": FREE}
    process = await spawn(settings)
    operator = Operator(http, process.urls["admin"], process.folder / "data")

    async def reloaded(path):
        process.file.write_text(toml({"admin": FREE, **settings}))
        assert (await operator.ask("POST", "reload"))["needs_restart"] == []
        status = (await http.get(process.urls["orchestrator"] + path)).status
        return status, [row["rule"] for row in (await operator.get("prices"))["prices"]]

    job = {"started_by": "POST /jobs", "id": "response.id", "paths": ["/jobs/{id}"]}
    settings["sidecar"]["jobs"] = [job]
    assert await reloaded("/jobs/1") == (404, ["sidecar.jobs.0"])
    rule = {"price": "1", "unit": "frame", "count": "reported.frames", "max_count": 2}
    settings["pricing"] = {"rules": [rule | {"paths": ["/film"]}]}
    assert await reloaded("/film") == (402, ["price rule 1", "sidecar.jobs.0"])
    assert (await reloaded("/jobs/1"))[0] == 404
    del settings["sidecar"]["jobs"]
    assert await reloaded("/jobs/1") == (200, ["price rule 1"])


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"started_by": "/prompt"}, "started_by: must be a method and a path"),
        ({"id": "prompt_id"}, 'id: names "prompt_id", but can use only response'),
        ({"failed": "response.["}, "failed: is not valid JMESPath"),
        *(({"paths": [p]}, "must be like") for p in ("/history", "/a/{job}", "/a/{id}?b={id}")),
        ({"paths": ["/{id}"]}, "needs a segment before"),
    ],
)
def test_a_bad_job_says_what_to_change(keys, advice):
    settings = recipe("Jobs", *(f"http://127.0.0.1:{port}" for port in (7, 8, 9)))
    settings["apps"]["comfy"]["jobs"][0] |= keys
    with pytest.raises(ConfigError, match=rf"apps\.comfy\.jobs\.0\..*{re.escape(advice[-20:])}"):
        load_config(None, settings)
