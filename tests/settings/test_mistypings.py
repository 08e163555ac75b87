"""What people mistype is refused by name, by `check` as by `run`."""

import json

import pytest
from click.testing import CliRunner

from ce_gateway.cli.main import main
from tests.support.process import toml

APP = {"sidecar": {"app": "http://127.0.0.1:9"}}
RUNNER = {"label": "a", "app": "a", "runner_url": "https://runner.example"}


def check(folder, settings, env=None):
    (folder / "gateway.toml").write_text(toml(settings))
    result = CliRunner().invoke(main, ["check", "--config", str(folder / "gateway.toml")], env=env)
    assert result.exit_code == 2, result.output
    return result.output


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prise_info": {"price": 1}}, "prise_info"),
        ({"price_info": {"price": 1, "units": "fixed"}}, "units"),
        ({"capcity": 2}, "capcity"),
        ({"price_info": {"price_per_unit": 1}}, "no pixel prices"),
    ],
)
def test_in_a_runners_file(tmp_path, fields, named):
    (tmp_path / "r.json").write_text(json.dumps({"runners": [RUNNER | fields]}))
    settings = {
        "orchestrator": {"runners_file": "r.json"},
        "chain": {"network": "dev"},
        "tickets": {},
    }
    assert named in check(tmp_path, settings)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"CE_GATEWAY_PRICE": "0.5"}, "CE_GATEWAY_SIDECAR__PRICE"),
        ({"CE_GATEWAY_SIDECAR__NAME": '"chat"'}, "remove the quotes"),
    ],
)
def test_in_the_environment(tmp_path, env, advice):
    assert advice in check(tmp_path, APP, env)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"edge": {"routes": [{"prefix": "/api/*", "upstream": "http://a.example"}]}}, "prefix"),
        ({"orchestrator": {"listen": "127.0.0.1:8935:8935"}}, "listen"),
        ({"orchestrator": {"max_runners": True}}, "max_runners"),
        ({"orchestrator": {"listen": ":8936"}, "admin": {}}, "8936"),
        ({"cors": {"origins": ["https://a.example/app"]}, **APP}, "origins"),
    ],
)
def test_in_the_file(tmp_path, settings, named):
    assert named in check(tmp_path, settings)
