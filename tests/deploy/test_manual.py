import re
from typing import get_args

from ce_gateway.gateway import load_config
from tests.support.programs import ROOT


def test_every_setting_that_the_guides_name_exists():
    known = {}
    for name, field in type(load_config().core).model_fields.items():
        section = next(iter(get_args(field.annotation)), field.annotation)
        if hasattr(section, "secret_names"):
            known[name] = {*section.model_fields, *(f"{s}_file" for s in section.secret_names())}
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("switching", "deploy"))
    named = [pair for pair in re.findall(r"`([a-z]+)\.(\w+)`", text) if pair[1] != "toml"]
    assert len(named) > 80
    assert [(section, key) for section, key in named if key not in known[section]] == []
