import asyncio
import json
import math
import re
import shutil
import subprocess
from contextlib import suppress

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.customers.shop import Shop, bearer
from tests.llm.prices import PRICES
from tests.support.programs import ROOT, free_port, need
from tests.support.waiting import eventually
from tests.x402.parties import answering

GRAFANA = ROOT / "grafana"
PROMETHEUS = GRAFANA / "prometheus"
BOARDS = {f.stem: json.loads(f.read_text()) for f in (GRAFANA / "dashboards").glob("*.json")}
RULES = [
    rule
    for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]


def documented(page="metrics.md", prefix="livepeer_"):
    """Each metric of the manual, with its type and labels."""
    text = (ROOT / "docs" / page).read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| (counter|gauge|histogram) \|([^|]*)\|", text)
    rows += [(f"signer_{name}", *rest) for name, *rest in rows if name.startswith("discovery_")]
    return {
        prefix + name: (
            kind,
            set(re.findall(r"\w+", labels.replace("R", "app runner_id mode"))),
        )
        for name, kind, labels in rows
    }


async def scraped(http, admin_url):
    """The same from a scrape. Labels are None for a metric that has no series yet."""
    text = await (await http.get(f"{admin_url}/metrics")).text()
    return {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            family.samples[0].labels.keys() - {"le"} if family.samples else None,
        )
        for family in text_string_to_metric_families(text)
        if family.name.startswith("livepeer_")
    }


@pytest.fixture
async def llm(start, http, app):
    """A second gateway, which sells tokens."""
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    app.handlers["/v1/completions"] = answering(choices=[{"text": "Hi"}], usage=usage)
    return await Shop.open(start, http, app.url, llm={"models": {"m": PRICES}})


@pytest.fixture
async def prometheus(busy, llm, http, tmp_path):
    """The shipped configuration, scraping each second. Yields a function for its API."""
    folder = shutil.copytree(PROMETHEUS, tmp_path / "prometheus")
    file, address = folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
    admin = '", "'.join(each.urls["admin"].removeprefix("http://") for each in (busy, llm))
    file.write_text(file.read_text().replace("127.0.0.1:8936", admin).replace("15s", "1s"))
    process = await asyncio.create_subprocess_exec(
        need("prometheus"),
        f"--config.file={file}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--log.level=warn",
    )

    async def ready():
        with suppress(aiohttp.ClientConnectionError):
            return (await http.get(f"http://{address}/-/ready")).status == 200

    async def ask(route, **params):
        url = f"http://{address}/api/v1/{route}"
        answer = await (await http.get(url, params=params, auto_decompress=True)).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    try:
        await eventually(ready, within=60)
        yield ask
    finally:
        process.kill()
        await process.wait()


async def test_every_panel_has_data_under_free_and_paid_load(busy, llm, prometheus, http):
    headers = bearer(await llm.key("1000"))
    waiting = {
        target["expr"]: panel["title"]
        for board in BOARDS.values()
        for panel in board["panels"]
        for target in panel["targets"]
    }
    assert set(BOARDS) == {"traffic", "money", "fleet"}

    async def still_empty():
        await busy.round()
        prompt = {"model": "m", "prompt": "Hi"}
        assert (await http.post(f"{llm.url}/v1/completions", json=prompt, headers=headers)).ok
        for expr, title in list(waiting.items()):
            query = re.sub(r"\$__(rate_interval|range)", "2m", expr).replace("$instance", ".+")
            result = (await prometheus("query", query=query))["result"]
            values = [float(series["value"][1]) for series in result]
            # Money that reads zero after paid calls would be a wrong query too.
            is_money = re.search("ETH|USD|[Tt]okens|Paid", title)
            if any(math.isfinite(v) and (v > 0 or not is_money) for v in values):
                del waiting[expr]
        await asyncio.sleep(0.5)
        return waiting

    deadline = asyncio.get_running_loop().time() + 80
    while await still_empty():
        assert asyncio.get_running_loop().time() < deadline, waiting
    assert await prometheus("label/instance/values", **{"match[]": "livepeer_build_info"})
    loaded = [rule for group in (await prometheus("rules"))["groups"] for rule in group["rules"]]
    assert [rule["health"] for rule in loaded] == ["ok"] * len(RULES)


def test_the_money_board_starts_with_dollars_and_never_adds_one_rails_units_to_anothers():
    panels = BOARDS["money"]["panels"]
    assert panels[0]["fieldConfig"]["defaults"]["unit"] == "currencyUSD"
    for panel in panels:
        queries = " ".join(target["expr"] for target in panel["targets"])
        if re.search(r"livepeer_(revenue_total|unredeemed_value)", queries):
            assert len(re.findall(r'rail="\w+"', queries)) == len(panel["targets"]) == 1
            assert queries.endswith("/ 1e18"), panel["title"]


async def test_the_manual_lists_exactly_the_metrics_of_live_gateways(
    busy, orchestrator, valkey, http
):
    await busy.round()
    await http.get(f"{busy.urls['signer']}/discover-orchestrators")
    await eventually(lambda: busy.orchestrator.metric("runner_health_checks_total"))
    pricing = {"pricing": {"rules": [{"paths": ["/free"], "price": "0"}]}}
    replica = await orchestrator(sections=valkey.sections() | pricing)
    live = await scraped(http, replica.admin_url) | await scraped(http, busy.urls["admin"])
    manual = documented()
    assert live.keys() == manual.keys()
    for name, (kind, labels) in live.items():
        assert (kind, manual[name][1] if labels is None else labels) == manual[name], name


def test_alerts_fire_as_their_unit_tests_say():
    command = [need("promtool"), "test", "rules", PROMETHEUS / "alerts_test.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    cases = yaml.safe_load((PROMETHEUS / "alerts_test.yml").read_text())["tests"]
    tested = {check["alertname"] for case in cases for check in case["alert_rule_test"]}
    assert tested == {rule["alert"] for rule in RULES}


def test_alerts_use_only_metrics_and_labels_that_exist():
    manual = documented() | documented("cards.md", "livepeer_stripe_")
    manual |= documented("certificates.md")
    for rule in RULES:
        for name, selector in re.findall(
            r"(livepeer_\w+?)(?:_sum|_count)?\b(\{.*?\})?", rule["expr"]
        ):
            assert set(re.findall(r"(\w+)=", selector)) <= manual[name][1], rule["alert"]


def test_compose_mounts_what_grafana_and_prometheus_are_told_to_read():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    mounts = {
        target: ROOT / source
        for service in services.values()
        for source, target, *_ in (volume.split(":") for volume in service["volumes"])
        if source.startswith(".")
    }
    assert all(folder.is_dir() for folder in mounts.values())
    provisioning = mounts["/etc/grafana/provisioning"]
    (provider,), (source,) = (
        yaml.safe_load(next((provisioning / folder).glob("*.yml")).read_text())[key]
        for folder, key in (("dashboards", "providers"), ("datasources", "datasources"))
    )
    assert mounts[provider["options"]["path"]] == GRAFANA / "dashboards"
    address = source["url"].removeprefix("http://")
    assert f"--web.listen-address={address}" in services["prometheus"]["command"]
    used = {panel["datasource"]["uid"] for board in BOARDS.values() for panel in board["panels"]}
    assert used == {source["uid"]}
