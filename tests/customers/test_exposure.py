"""What is refused before a gateway goes public. Only the decision is tested: nothing listens."""

import pytest
import trustme

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from tests.support.process import run_command

SIDECAR = {"app": "http://127.0.0.1:9", "price": "0.01", "unit": "fixed"}
PUBLIC = {"listen": "0.0.0.0:8935"}
EDGE = {"listen": "0.0.0.0:80", "routes": [{"upstream": "http://127.0.0.1:8935"}]}
OWN_EDGE, BALANCER = {"trusted_proxies": ["127.0.0.1"]}, {"trusted_proxies": ["10.0.0.1"]}
ACME = {"names": ["gpu.test"], "agree_to_terms": True, "directory_url": "https://127.0.0.1:9/dir"}
HTTPS, HTTP = {"service_url": "https://gpu.test"}, {"service_url": "http://gpu.test"}
PLAY_MONEY = {
    "x402": {"x402": {"network": "dev"}},
    "stripe": {"stripe": {"mode": "dev"}, "customers": {}},
    "chain": {"chain": {"network": "dev"}, "tickets": {}},
}


def load(sections):
    return load_config(None, {"sidecar": SIDECAR} | sections)


@pytest.mark.parametrize(
    ("sections", "setting"),
    [
        ({"orchestrator": PUBLIC}, "orchestrator.listen"),
        ({"orchestrator": {"listen": "[::]:8935"}}, "orchestrator.listen"),
        ({"orchestrator": PUBLIC | HTTPS}, "orchestrator.listen"),
        ({"edge": EDGE}, "edge.listen"),
        ({"edge": EDGE, "proxy": OWN_EDGE}, "edge.listen"),
        ({"orchestrator": HTTP, "proxy": BALANCER}, "orchestrator.service_url"),
        ({"orchestrator": {"api_origin_url": "http://api.test"}}, "orchestrator.api_origin_url"),
        ({"shop": {"url": "http://shop.test"}}, "shop.url"),
    ],
)
def test_api_keys_do_not_cross_a_network_unencrypted_unless_the_seller_insists(sections, setting):
    with pytest.raises(ConfigError, match=f"^{setting}: .*customers.allow_plain_http = true"):
        load(sections | {"customers": {}})
    load(sections | {"customers": {"allow_plain_http": True}})


@pytest.mark.parametrize(
    "sections",
    [
        {"orchestrator": PUBLIC, "certificates": ACME},
        {"orchestrator": PUBLIC | HTTPS, "proxy": BALANCER},
        {"orchestrator": HTTPS},
        {"orchestrator": {"service_url": "http://api.localhost:8935"}},
        {"orchestrator": {"service_url": "http://[::1]:8935"}},
        {"edge": EDGE, "proxy": BALANCER},
        {"edge": EDGE | {"routes": [{"upstream": "http://127.0.0.1:9"}]}},
    ],
)
def test_api_keys_may_come_by_tls_or_on_loopback(sections):
    assert load(sections | {"customers": {}}).may_take_payments()


def test_a_certificate_of_the_sellers_own_will_do(tmp_path):
    issued = trustme.CA().issue_cert("gpu.test")
    issued.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "tls.pem")
    config = load({"edge": EDGE | {"tls_cert_file": str(pem)}, "customers": {}})
    assert config.is_public(config.core.orchestrator)


@pytest.mark.parametrize("rail", PLAY_MONEY)
@pytest.mark.parametrize(
    "urls",
    [HTTPS, {"api_origin_url": "https://api.test"}, {"proxy_url_template": "https://{proxy}.test"}],
)
def test_play_money_is_not_sold_at_a_public_url_unless_the_seller_insists(rail, urls):
    sections = PLAY_MONEY[rail]
    with pytest.raises(ConfigError, match=f"play money.*{rail}.allow_public_dev = true"):
        load(sections | {"orchestrator": urls})
    load(sections | {"orchestrator": urls, rail: sections[rail] | {"allow_public_dev": True}})
    load(sections | {"orchestrator": {"service_url": "http://localhost:8080"}})


FILE = """\
[sidecar]
app = "http://127.0.0.1:9"
price = "0.01"
unit = "fixed"
[admin]
listen = "127.0.0.1:0"
{section}
[orchestrator]
listen = "127.0.0.1:0"
"""


@pytest.mark.parametrize(
    ("section", "said"), [("[customers]", "unencrypted"), ('[x402]\nnetwork = "dev"', "play money")]
)
async def test_check_run_and_reload_all_refuse(section, said, tmp_path, stack):
    (file := tmp_path / "gateway.toml").write_text(text := FILE.format(section=section))
    gateway = await stack.enter_async_context(Gateway(load_config(file)))
    file.write_text(f'{text}service_url = "http://gpu.test"\n')
    assert said in (await gateway.reload()).error
    for command in ("check", "run"):
        status, _, err = await run_command(command, "--config", file)
        assert status == 2 and said in err
