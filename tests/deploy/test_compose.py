"""compose.yaml, as Compose reads it. No container runs."""

import json
import os
import subprocess

import pytest

from tests.support.programs import ROOT, need


def grafana(**variables):
    """Every command of Compose, `down` too, first reads the file as `config` does."""
    command = [need("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    text = subprocess.check_output(command, cwd=ROOT, env=variables)
    return json.loads(text.replace(b"$$", b"$"))["services"]["grafana"]


def enter(service):
    """Runs the entry point, with a line of output in place of the image's own script."""
    command = [part.replace("/run.sh", "echo started") for part in service["entrypoint"]]
    environment = service["environment"] | {"PATH": os.defpath}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("variables", [{}, {"GRAFANA_PASSWORD": ""}], ids=["unset", "empty"])
def test_without_a_password_the_file_is_read_and_grafana_does_not_start(variables):
    result = enter(grafana(**variables))
    assert result.returncode != 0 and result.stdout == ""
    assert "set GRAFANA_PASSWORD" in result.stderr


def test_with_a_password_grafana_starts_on_loopback_and_reports_to_nobody():
    service = grafana(GRAFANA_PASSWORD="it's $ecret")
    assert enter(service).stdout == "started\n"
    settings = service["environment"]
    assert settings["GF_SECURITY_ADMIN_PASSWORD"] == "it's $ecret"
    assert settings["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    for name in ("REPORTING_ENABLED", "CHECK_FOR_UPDATES", "CHECK_FOR_PLUGIN_UPDATES"):
        assert settings[f"GF_ANALYTICS_{name}"] == "false"
