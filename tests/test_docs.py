"""The manual against the product."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from typing import get_args

import pytest
from pydantic import TypeAdapter

from ce_gateway.apps.configured.static import static_runners
from ce_gateway.gateway import load_config
from ce_gateway.settings import Section
from tests.support.manual import PAGES, blocks
from tests.support.programs import EXAMPLES, ROOT
from tools import settings_page

MANUAL = "\n".join(page.read_text() for page in PAGES)
SETTINGS = type(load_config().core)


def fields(annotation, place=()):
    """Each setting's path and field, plugins' included."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield (*place, name), field
            yield from fields(field.annotation, (*place, name))
    for inner in get_args(annotation):
        yield from fields(inner, place)


def stated_defaults(page):
    """The rows of settings tables whose default is one literal value."""
    for header, rows in re.findall(r"(?m)^(\|.* Default \|.*)\n((?:\|.*\n)+)", page.read_text()):
        column = [cell.strip() for cell in header.split("|")].index("Default")
        for cells in (row.split("|") for row in rows.splitlines()):
            names = re.findall(r"`([\w.]+)`", cells[1])
            literal = re.fullmatch(r' `"?([^`"]+)"?` | ([\d,]+) ', cells[column])
            if header.split("|")[1].strip() != "Field" and len(names) == 1 and literal:
                yield tuple(names[0].split(".")), literal[1] or literal[2].replace(",", "")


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
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("switching", "deploy"))
    named = set(re.findall(r"`([a-z]+\.(?!toml`)\w+)`", text))
    assert len(named) > 50
    assert [name for name in named if not {name, name.removesuffix("_file")} & known] == []


def test_every_stated_default_is_the_products():
    def is_default(field, text):
        if field.is_required() or field.default is None:
            return False
        read = TypeAdapter(field.rebuild_annotation()).validate_python
        return read([] if text == "[]" else text) == read(field.default)

    derived = re.compile("data_dir|service_url")
    stated = [
        row
        for page in PAGES
        if page != settings_page.PAGE
        for row in stated_defaults(page)
        if not derived.search(row[1])
    ]
    assert len(stated) > 70
    for name, text in stated:
        alike = [field for path, field in fields(SETTINGS) if path[-len(name) :] == name]
        assert any(is_default(field, text) for field in alike), (name, text)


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
        (tmp_path / secret).write_text("https://secret.test/\n")
    (tmp_path / "plugins").mkdir()
    core = load_config(tmp_path / "gateway.toml").core
    assert core.model_fields_set >= tomllib.loads(text).keys()


def test_the_examples_of_static_runners_load(tmp_path):
    (runners,) = (text for text in blocks("docs/configuration.md", "toml") if "[[runners]]" in text)
    (tmp_path / "vendor.headers").write_text("Authorization: Bearer key")
    (tmp_path / "runners.toml").write_text(runners)
    (tmp_path / "runners.json").write_text(blocks("docs/configuration.md", "json")[0])
    for file, runner_id in (("runners.toml", "chat"), ("runners.json", "llama-3.1")):
        config = load_config(None, {"orchestrator": {"runners_file": tmp_path / file}})
        assert [runner.id for runner in static_runners(config.core)] == [runner_id]


def public_names():
    table = (ROOT / "docs" / "plugins.md").read_text().partition("## Public names")[2]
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
