"""The manual against the product."""

import re
import subprocess
import sys
from typing import get_args

import pytest

from ce_gateway import hookspecs
from ce_gateway.gateway import load_config
from ce_gateway.runners.static import static_runners
from ce_gateway.settings import Section
from tests.support.programs import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def keys(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield name
            yield from keys(field.annotation)
    for inner in get_args(annotation):
        yield from keys(inner)


def test_every_setting_hook_and_example_is_in_the_manual():
    names = {*keys(type(load_config().core)), *(file.name for file in EXAMPLES.glob("*.py"))}
    names |= {name for name, each in vars(hookspecs).items() if hasattr(each, "ce_gateway_spec")}
    assert {"session_idle_timeout", "requestheaders", "api_keys.py"} <= names
    assert [name for name in names if not re.search(rf"\b{name}(_file)?\b", MANUAL)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_first_plugin_passes_its_five_line_test(tmp_path):
    plugin, test, *_ = blocks("docs/plugins.md", "python")
    (tmp_path / "keys.py").write_text(plugin)
    (tmp_path / "test_keys.py").write_text(test)
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, text=True
    )
    assert "1 passed" in output


def test_the_configuration_pages_examples_load(tmp_path):
    pools, runners, edge = blocks("docs/configuration.md", "toml")
    (tmp_path / "gateway.toml").write_text(pools + edge)
    (tmp_path / "vendor.headers").write_text("Authorization: Bearer key")
    (tmp_path / "runners.toml").write_text(runners)
    (tmp_path / "runners.json").write_text(blocks("docs/configuration.md", "json")[0])
    for file, runner_id in (("runners.toml", "chat"), ("runners.json", "llama-3.1")):
        config = load_config(tmp_path / "gateway.toml", {"orchestrator": {"runners_file": file}})
        assert [runner.id for runner in static_runners(config.core)] == [runner_id]
