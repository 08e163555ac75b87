"""What `check` says. Loading a configuration dials nothing."""

import pytest
import trustme

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from tests.support.process import run_command, toml

SECTION = {"names": ["gpu.test"], "agree_to_terms": True, "directory_url": "https://127.0.0.1:9/d"}
PUBLIC = {"listen": "0.0.0.0:8935"}
EDGE = {"listen": "0.0.0.0:443", "routes": [{"upstream": "http://127.0.0.1:8935"}]}


def load(sections=None, **settings):
    everything = {"orchestrator": PUBLIC, "certificates": SECTION | settings, **(sections or {})}
    return load_config(None, everything)


def with_https(config):
    return {role for role, each in config.listeners().items() if each.scheme == "https"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"agree_to_terms": False}, "set agree_to_terms = true"),
        ({"names": []}, "certificates.names"),
        ({"names": [f"n{n}.test" for n in range(26)]}, "25"),
        ({"names": ["*.gpu.test"]}, "wildcard"),
        ({"names": ["https://gpu.test"]}, "no scheme or port"),
        ({"names": ["gpu.test:443"]}, "no scheme or port"),
        ({"names": ["localhost"]}, "a whole name"),
        ({"names": ["127.0.0.256"]}, "a whole name"),
        ({"names": ["bücher.test"]}, "xn--"),
        ({"names": ["gpu.test", "GPU.test."]}, "is there twice"),
        ({"directory_url": "http://127.0.0.1:9/d"}, "must start with https://"),
        ({"ca_file": __file__}, "ca_file must hold PEM"),
        ({"listeners": ["orchestrater"]}, 'did you mean "orchestrator"'),
        ({"listeners": ["certificates"]}, 'no section "certificates" listens'),
        ({"listen": "0.0.0.0:8935"}, "choose another port"),
    ],
)
def test_a_bad_setting_is_explained(settings, said):
    with pytest.raises(ConfigError, match=said):
        load(**settings)


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"orchestrator": {}}, "no listener would use the certificate"),
        ({"orchestrator": PUBLIC | {"service_url": "http://gpu.test"}}, "start it with https"),
        ({"edge": EDGE}, "has no TLS"),
    ],
)
def test_sections_that_do_not_fit_are_explained(sections, said):
    with pytest.raises(ConfigError, match=said):
        load(sections)


def test_public_listeners_get_it_by_default_but_not_the_admins():
    assert with_https(load({"admin": {"listen": "0.0.0.0:8936"}})) == {"orchestrator"}
    assert with_https(load({"orchestrator": {}, "edge": EDGE})) == {"edge"}


def test_a_listener_keeps_a_certificate_of_its_own(tmp_path):
    file = tmp_path / "own.pem"
    trustme.CA().issue_cert("own.test").private_key_and_cert_chain_pem.write_to_path(file)
    sections = {"edge": EDGE | {"routes": [{"upstream": "http://127.0.0.1:9"}]}}
    sections["edge"]["tls_cert_file"] = str(file)
    assert load(sections).core.edge.tls_cert_file == file
    with pytest.raises(ConfigError, match="of its own"):
        load(sections, listeners=["edge"])


async def test_check_shows_which_listener_gets_it_and_makes_no_file(tmp_path):
    (file := tmp_path / "gateway.toml").write_text(
        toml({"orchestrator": PUBLIC, "certificates": SECTION})
    )
    status, out, _ = await run_command("check", "--config", file)
    assert status == 0 and f'tls_cert_file = "{tmp_path}/data/certificate.pem"' in out
    assert list(tmp_path.iterdir()) == [file]
