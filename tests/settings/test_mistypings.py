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
        ({"price_usd": 1}, "price_usd"),
        ({"runner_url": "http://$HOST:9000"}, '"$HOST" for its host'),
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
        ({"orchestrator": {"max_runners": "1.000"}}, "max_runners must be a whole number"),
        ({"sidecar": {"app": "http://${HOST}:9000"}}, "app: ${HOST} looks like a variable"),
        ({"sidecar": {"app": "http://<your-host>:9"}}, 'sidecar.app: has "<your-host>" for its'),
        ({"proxy": {"hosts": ["{{ domain }}"]}, **APP}, "hosts: {{ domain }} looks like"),
        ({"sidecar": APP["sidecar"] | {"price": "0.015"}}, '"fixed" for each call, or "hour"'),
        ({"sidecar": APP["sidecar"] | {"price": "0,015"}}, "with a point and no comma"),
        ({"trickle": {"max_segment": "1.500"}, **APP}, "max_segment must be a whole number"),
        ({"trickle": {"max_segment": "1.500MB"}, **APP}, "may mean 1500 or 1.5;"),
        ({"trickle": {"max_segment": "1.5"}, **APP}, "max_segment: must be a size"),
        ({"trickle": {"drain": "2.000s"}, **APP}, 'drain: "2.000" may mean 2000 or 2;'),
        ({"data_dir": "~nobody-here/x", **APP}, 'data_dir: there is no user "nobody-here"'),
        ({"data_dir": "$HOME/data", **APP}, "data_dir: $HOME looks like a variable"),
        ({"node": {"mem_mb": "8.000"}}, "mem_mb must be a whole number"),
        ({"orchestrator": {"pools": {"a": {"capacity": 1, "apps": ["App"]}}}, **APP}, 'mean "app"'),
        ({"data_dir": "", **APP}, "data_dir: must be a path"),
        ({"orchestrator": {"listen": ":8936"}, "admin": {}}, "8936"),
        ({"cors": {"origins": ["https://a.example/app"]}, **APP}, "origins"),
    ],
)
def test_in_the_file(tmp_path, settings, named):
    assert named in check(tmp_path, settings)
