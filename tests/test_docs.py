"""The manual against the product."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from typing import get_args

import pytest

from ce_gateway.apps.configured.static import static_runners
from ce_gateway.gateway import load_config
from ce_gateway.settings import Section
from ce_gateway.testing import Sandbox
from tests.support.manual import PAGES, blocks
from tests.support.programs import EXAMPLES, ROOT
from tools import settings_page

MANUAL = "\n".join(page.read_text() for page in PAGES)
CHANGELOG = ROOT / "CHANGELOG.md"
SETTINGS = type(load_config().core)


def fields(annotation, place=()):
    """Each setting's path and field, plugins' included."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield (*place, name), field
            yield from fields(field.annotation, (*place, name))
    for inner in get_args(annotation):
        yield from fields(inner, place)


def test_the_manual_is_short_enough_to_read():
    pages = [page for page in (*PAGES, CHANGELOG) if page != settings_page.PAGE]
    assert sum(len(page.read_text().split()) for page in pages) <= 40_000


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in PAGES} - linked == {"README.md"}


def test_every_page_that_the_product_names_exists():
    folders = ("ce_gateway", "plugins", "config", "benchmarks")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".toml", ".service")]
    named = set(re.findall(r"docs/[\w/-]+\.md", "".join(texts)))
    assert "docs/llm.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_page_of_settings_is_what_the_models_say():
    assert settings_page.PAGE.read_text() == settings_page.render(SETTINGS), (
        "run python -m tools.settings_page"
    )


class Unexplained(Section):
    """A section."""

    explained: int = 1
    """A setting."""
    forgotten: int = 2


def test_a_setting_with_no_description_gets_no_page():
    with pytest.raises(settings_page.Undescribed, match=r"Unexplained\.forgotten"):
        settings_page.render(Unexplained)


def test_every_setting_hook_and_example_is_in_the_manual():
    names = {path[-1] for path, _ in fields(SETTINGS)} | {f.name for f in EXAMPLES.glob("*.py")}
    names |= load_config().plugins.specs.keys()
    assert {"session_idle_timeout", "requestheaders", "api_keys.py"} <= names
    assert [name for name in names if not re.search(rf"\b{name}(_file)?\b", MANUAL)] == []


def test_every_setting_that_the_guides_name_exists():
    known = {".".join(path) for path, _ in fields(SETTINGS)}
    text = "".join(
        (ROOT / "docs" / f"{page}.md").read_text() for page in ("livepeer/switching", "deploy")
    )
    named = set(re.findall(r"`([a-z]+\.(?!toml`)\w+)`", text))
    assert len(named) > 50
    assert [name for name in named if not {name, name.removesuffix("_file")} & known] == []


def test_only_the_generated_page_has_a_table_of_defaults():
    assert [page for page in PAGES if "| Default |" in page.read_text()] == [settings_page.PAGE]


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_first_plugin_passes_its_five_line_test(tmp_path):
    plugin, test, *_ = blocks("docs/plugins/writing.md", "python")
    (tmp_path / "keys.py").write_text(plugin)
    (tmp_path / "test_keys.py").write_text(test)
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, text=True
    )
    assert "1 passed" in output


async def test_the_plugin_that_keeps_state_counts_each_payers_calls(tmp_path):
    (plugin := tmp_path / "counter.py").write_text(blocks("docs/plugins/writing.md", "python")[2])
    settings = {
        "customers": {},
        "admin": {"listen": "127.0.0.1:0"},
        "sidecar": {"price": "0.01", "unit": "fixed"},
    }
    async with Sandbox(plugin, settings=settings) as sandbox:
        token = (sandbox.gateway.data_dir / "admin.token").read_text().strip()
        keys = {}
        for name in ("Ada", "Bob"):
            added = await sandbox.http.post(
                f"{sandbox.gateway.urls['admin']}/api/customers",
                json={"name": name, "credit_usd": "1"},
                headers={"Authorization": f"Bearer {token}"},
            )
            keys[name] = {"X-Api-Key": (await added.json())["key"]}
        callers = ("Ada", "Ada", "Bob")
        answers = [await sandbox.request("GET", "/", headers=keys[name]) for name in callers]
    assert [answer.headers["X-Calls"] for answer in answers] == ["1", "2", "1"]


async def test_the_plugins_that_set_a_price_and_take_vouchers_do_as_their_page_says(tmp_path):
    price, _, rail, _ = blocks("docs/plugins/money.md", "python")
    (plugin := tmp_path / "shop.py").write_text(price + rail)
    async with Sandbox(plugin, settings={"sidecar": {"price": "0.01", "unit": "fixed"}}) as sandbox:

        async def ask(**headers):
            answer = await sandbox.request("GET", "/", headers={"X-Fast": "1", **headers})
            names = ("Voucher-Price", "Gateway-Refusal", "Gateway-Balance")
            return answer.status_code, next(filter(None, map(answer.headers.get, names)))

        assert await ask() == (402, "5")
        assert await ask(Voucher="mine 7 a") == (200, "2")
        assert await ask(Voucher="mine 3 a") == (403, "replay")
        assert await ask(Voucher="mine 4 b") == (403, "empty_book")
        assert await ask(Voucher="yours 5 b") == (403, "bad_voucher")
        assert await ask(Voucher="mine 3 b") == (200, "0")


EXAMPLE_FILES = {
    f"{page.stem}-{number}": text
    for page in PAGES
    for number, text in enumerate(blocks(page, "toml"))
    if "[[runners]]" not in text
}
#: What the text around an example tells the reader to add it to.
ADDED_TO = {"kafka-0": '[signer]\n[chain]\nnetwork = "dev"'}


@pytest.mark.parametrize("name", EXAMPLE_FILES)
def test_each_example_of_a_configuration_passes_check(name, tmp_path):
    text = EXAMPLE_FILES[name] + ADDED_TO.get(name, "")
    (tmp_path / "gateway.toml").write_text(text)
    for secret in re.findall(r'_file = "(.*?)"', text):
        scheme = "json" if secret == "notify.urls" else "https"
        (tmp_path / secret).write_text(f"{scheme}://secret.test/\n")
    (tmp_path / "plugins").mkdir()
    core = load_config(tmp_path / "gateway.toml").core
    assert core.model_fields_set >= tomllib.loads(text).keys()


def test_the_examples_of_static_runners_load(tmp_path):
    (runners,) = (
        text for text in blocks("docs/livepeer/orchestrator.md", "toml") if "[[runners]]" in text
    )
    (tmp_path / "vendor.headers").write_text("Authorization: Bearer key")
    (tmp_path / "runners.toml").write_text(runners)
    (tmp_path / "runners.json").write_text(blocks("docs/livepeer/orchestrator.md", "json")[0])
    for file, runner_id in (("runners.toml", "chat"), ("runners.json", "llama-3.1")):
        config = load_config(None, {"orchestrator": {"runners_file": tmp_path / file}})
        assert [runner.id for runner in static_runners(config.core)] == [runner_id]


def public_names():
    table = (ROOT / "docs" / "plugins" / "writing.md").read_text().partition("## Public names")[2]
    rows = (re.findall(r"`([\w.]+)`", line) for line in table.splitlines())
    return {row[0]: set(row[1:]) for row in rows if row}


def test_the_list_of_public_names_is_the_codes():
    listed = public_names()
    assert len(listed) > 10
    assert listed == {name: set(importlib.import_module(name).__all__) for name in listed}


def test_built_in_plugins_import_only_public_names_from_the_core():
    listed = public_names()
    private = {
        f"{node.module}.{alias.name}"
        for file in (ROOT / "plugins").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ce_gateway"
        for alias in node.names
        if alias.name not in listed.get(node.module, ())
    }
    assert private == set()
