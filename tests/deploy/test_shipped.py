import asyncio
import re
import ssl
import tomllib

import pytest
import trustme

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway_payer.settings import PaySettings
from ce_gateway_tickets.protocol.geth import encrypt
from ce_gateway_tickets.protocol.keys import Key
from tests.support.orchestrator import metric
from tests.support.process import run_command
from tests.support.programs import ROOT
from tests.support.sdk import sdk_script
from tests.support.signer import Signer
from tests.support.waiting import eventually

FILES = sorted(set((ROOT / "config").glob("*.toml")) - {ROOT / "config" / "runners.toml"})
TLS = {
    "# tls_cert_file": "tls_cert_file",
    "# tls_key_file": "tls_key_file",
    '\nservice_url = "http:': '\nservice_url = "https:',
}


def add_certificate(folder):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    return trust


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
async def test_each_file_passes_check_and_listens_on_loopback_alone(file):
    status, out, err = await run_command("check", "--config", file)
    assert (status, err) == (0, "")
    listeners = re.findall(r'^listen = "(.*):', out, re.MULTILINE)
    assert len(listeners) > 1 and set(listeners) == {"127.0.0.1"}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_file_is_valid_with_every_suggested_line_switched_on(file, tmp_path):
    add_certificate(tmp_path)
    (tmp_path / "policies").mkdir()
    for each in (file, file.with_name("runners.toml")):
        text = re.sub(r"(?m)^ *# (?=\w+ = |\[\w+\]$|\{)", "", each.read_text())
        assert tomllib.loads(text) != tomllib.loads(each.read_text())
        if "rpc_url_file" in text:
            text = text.replace('network = "dev"', 'network = "arbitrum"')
        (tmp_path / each.name).write_text(text.replace('"0x..."', f'"0x{"12" * 20}"'))
        for secret in re.findall(r"\w+\.secret", text):
            (tmp_path / secret).write_text("https://secret.test/\n")
    (tmp_path / "keystore.secret").write_text(encrypt(Key.generate(), "https://secret.test/", 2))
    assert load_config(tmp_path / file.name).core.admin


@pytest.mark.parametrize(
    ("decided", "advice"),
    [
        ({"signer": {"allow_unauthorized": True}}, "play money"),
        ({"chain": {"allow_public_dev": True}}, "spend its deposit"),
    ],
)
def test_opening_the_edge_to_the_world_takes_two_decisions_about_money(decided, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(ROOT / "config/edge.toml", {"edge": {"listen": "0.0.0.0:443"}, **decided})


def test_files_that_run_side_by_side_share_no_port_with_each_other_or_with_pay():
    ports = [PaySettings.model_fields["listen"].default]
    for name in ("orchestrator", "signer", "discovery"):
        sections = tomllib.loads((ROOT / "config" / f"{name}.toml").read_text())
        ports += [sections[name]["listen"], sections["admin"]["listen"]]
    assert len(set(map(str, ports))) == 7


async def test_the_sidecar_serves_its_app(shipped, http):
    url = (await shipped.run("sidecar")).urls["orchestrator"]
    assert (await (await http.get(f"{url}/any/path")).json())["path"] == "/any/path"


async def test_orchestrator_signer_and_discovery_work_side_by_side(shipped, http):
    _, payer, finder = await asyncio.gather(
        *map(shipped.run, ("orchestrator", "signer", "discovery"))
    )

    async def listed(url):
        entries = await (await http.get(url)).json()
        return isinstance(entries, list) and [
            r["url"] for e in entries for r in e.get("runners", ())
        ]

    signer = Signer(payer, http)
    (url,) = await eventually(lambda: listed(f"{signer.url}/discover-orchestrators"))
    assert await eventually(lambda: listed(f"{finder.urls['discovery']}/discovery")) == [url]
    headers = {"Livepeer-Payer-Address": await signer.address()}
    challenge = await (await http.post(url, headers=headers)).json()
    paid = await signer.pay(challenge["payment_params"], "live")
    session = await (await http.post(url, headers=headers | paid.payment_headers)).json()
    assert (await http.get(session["app_url"])).status == 200


async def test_the_sdk_keeps_a_paid_session_through_a_refresh_behind_the_tls_edge(
    shipped, http, app
):
    edge = shipped.prepare("edge", TLS, {"CE_GATEWAY_TICKETS__PARAMS_LIFETIME_BLOCKS": "8"})
    trust = add_certificate(edge.folder)
    await edge.start()
    url = edge.urls["edge"]

    async def answered(operation):
        labels = {"operation": operation, "status": "200"}
        return await metric(http, edge.urls["admin"], "http_requests_total", **labels) or 0

    async def listed():
        response = await http.get(f"{url}/signer/discover-orchestrators", ssl=trust)
        return response.status == 200 and await response.json()

    await eventually(listed)
    async with sdk_script("edge_client", signer_url=f"{url}/signer", app="my-app") as client:
        assert (await client.next())["app_url"].startswith(f"{url}/lp/apps/my-app/session/")
        await eventually(lambda: answered("refresh_payment"), within=60)
        before = await answered("payment")

        async def paid_again():
            return await answered("payment") > before

        await eventually(paid_again, within=60)
        client.proceed()
        assert await client.next() == {"path": "/after", "released": False}
        assert await client.next() == {"stopped": True}
    assert url.startswith("https://")
    assert app.requests[-1].headers["X-Forwarded-Proto"] == "https"
    assert await metric(http, edge.urls["admin"], "session_releases_total", reason="client_stop")
    nodes, _ = await (await http.get(f"{url}/find/discovery", ssl=trust)).json()
    assert len(nodes["nodes"]) == 1
