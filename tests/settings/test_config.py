import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway.settings.core import OrchestratorSettings

FILE = """
data_dir = "state"
[orchestrator]
listen = "[::1]:9999"
bootstrap_secret_file = "secret"
session_idle_timeout = "1h30m"
runner_grants = ["127.0.0.1:9000"]
[trickle]
max_memory = "1.5 GiB"
[log]
format = "JSON"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf  s3cret\r\n")
        (tmp_path / "gateway.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "gateway.toml", overrides)

    return load


@pytest.mark.parametrize(
    "text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")], ids=["lf", "windows"]
)
def test_a_file_is_read_as_people_save_it(load, tmp_path, text):
    config = load(text)
    settings = config.section(OrchestratorSettings)
    assert settings.bootstrap_secret.get_secret_value() == "s3cret"
    assert (settings.listen, settings.session_idle_timeout) == (("::1", 9999), 5400)
    assert (config.core.trickle.max_memory, config.core.log.format) == (3 << 29, "json")
    assert config.core.data_dir == tmp_path / "state" and not config.core.data_dir.exists()


def test_the_environment_beats_the_file_and_flags_beat_both(load, monkeypatch):
    for name, value in {
        "ORCHESTRATOR__LISTEN": "127.0.0.1:1",
        "ORCHESTRATOR__BOOTSTRAP_SECRET": "12345",
        "ORCHESTRATOR__HEALTH_GRANTS": '["10.0.0.0/8"]',
        "ORCHESTRATOR__MAX_RUNNERS": "7",
        "ADMIN__LISTEN": "127.0.0.1:2",
        # Kubernetes sets these for services named ce-gateway and ce-gateway-node-api.
        "PORT": "tcp://10.0.0.1:80",
        "SERVICE_HOST": "10.0.0.1",
        "NODE_API_PORT": "tcp://10.0.0.2:8844",
    }.items():
        monkeypatch.setenv(f"CE_GATEWAY_{name}", value)
    core = load(FILE).core
    settings = core.orchestrator
    assert (settings.listen.port, core.admin.listen.port, settings.max_runners) == (1, 2, 7)
    assert settings.bootstrap_secret.get_secret_value() == "12345"
    assert list(map(str, settings.health_grants + settings.runner_grants)) == [
        "10.0.0.0/8",
        "127.0.0.1:9000",
    ]
    assert load(FILE, orchestrator={"listen": "127.0.0.1:3"}).core.orchestrator.listen.port == 3


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ORCHESTRATR__LISTEN", "x", 'did you mean "orchestrator"'),
        ("ORCHESTRATOR__LISEN", "x", 'did you mean "listen"'),
        ("ORCHESTRATOR__RUNNER_GRANTS", "10.0.0.1,10.0.0.2", "list"),
        ("SIGNER_MAX_FIXED_PRICE", "1", "two underscores.*CE_GATEWAY_SIGNER__MAX_FIXED_PRICE"),
        ("CHAIN_RPC_URL_FILE", "rpc", "two underscores.*CE_GATEWAY_CHAIN__RPC_URL_FILE"),
    ],
)
def test_a_bad_variable_is_named(load, monkeypatch, name, value, message):
    monkeypatch.setenv(f"CE_GATEWAY_{name}", value)
    with pytest.raises(ConfigError, match=message):
        load(FILE)


FAULTS = [
    ("[orchestrater]", 'unknown key "orchestrater"; did you mean "orchestrator"'),
    ('Listen = "127.0.0.1:1"', r'"Listen" belongs under a section.*\[orchestrator\]'),
    ("[Orchestrator]", 'did you mean "orchestrator"'),
    ('[orchestrator]\nServiceURL = "http://a"', 'orchestrator: .* did you mean "service_url"'),
    ("[orchestrator]\nlisten = 8935", "orchestrator.listen: must be HOST:PORT"),
    ("[orchestrator]\nheartbeat_ttl = 30", "heartbeat_ttl: must be a duration with a unit"),
    ('[orchestrator]\nheartbeat_ttl = "5s"', "must be longer than heartbeat_interval"),
    ('[orchestrator]\nrunner_grants = "10.0.0.1"', "runner_grants: must be a list"),
    ('[orchestrator]\nrunner_grants = ["localhost"]', "host names cannot be granted"),
    ('[orchestrator]\nservice_url = "http://u:p@a"', "no user name"),
    ('[orchestrator]\nbootstrap_secret = "inline"', "use bootstrap_secret_file"),
    ('[orchestrator]\nbootstrap_secret_file = "none"', "bootstrap_secret_file: cannot read"),
    ('[orchestrator]\ntls_cert_file = "secret"', "must be a PEM certificate"),
    ("[edge]", "edge.routes: is required"),
    ('[edge]\nroutes = [{prefix = "a", upstream = "http://a"}]', "edge.routes.0.prefix"),
    ('[edge]\nroutes = [{upstream = "http://a"}, {upstream = "http://b"}]', "twice"),
    ('[plugins]\ndisable = ["destination"]', 'did you mean "destinations"'),
    ('[plugins]\npaths = ["none"]', "does not exist"),
    ("plugins = 1", "plugins: must be a table"),
    ("[orchestrator", "not valid TOML"),
    ("a = " + "[" * 5000, "not valid TOML"),
    (FILE.encode("utf-16"), "save it as UTF-8"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_bad_setting_says_what_to_change(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("listen", "edge", "public"),
    [
        ("127.0.0.1:1", "127.0.0.1:2", False),
        (":1", "127.0.0.1:2", True),
        ("localhost:1", ":2", True),
    ],
)
def test_behind_our_own_public_edge_counts_as_public(load, listen, edge, public):
    routes = [{"upstream": "http://127.0.0.1:1/lp"}]
    config = load("", orchestrator={"listen": listen}, edge={"listen": edge, "routes": routes})
    assert config.is_public(config.core.orchestrator) == public
