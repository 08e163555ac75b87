import json

import pytest

from tests.discovery.conftest import Listing, entry, runner
from tests.support.programs import EXAMPLES
from tests.support.signer import SIGNER
from tests.support.waiting import eventually

ROLES = {
    "discovery": (
        "/discovery",
        {"discovery": {"listen": "127.0.0.1:0", "refresh_interval": "50ms"}},
    ),
    "signer": (
        "/discover-orchestrators",
        SIGNER | {"signer": SIGNER["signer"] | {"discovery_refresh_interval": "50ms"}},
    ),
}


@pytest.mark.parametrize("role", ROLES)
async def test_a_file_can_be_the_only_source(start, http, tmp_path, role):
    (file := tmp_path / "list.json").write_text(json.dumps([entry(runner("a", observed_at=None))]))
    route, sections = ROLES[role]
    plugins = [EXAMPLES / "file_discovery.py"]
    gateway = await start(sections | {"file_discovery": {"file": file}}, plugins)
    listing = Listing(gateway, http, gateway.urls[role] + route)
    assert [each.get("address") for each in await listing.shows("a")] == ["https://o.test"]

    file.write_text("[")
    prefix = "signer_" * (role == "signer")
    await eventually(lambda: listing.metric(f"{prefix}discovery_refreshes_total", outcome="error"))
    file.write_text(json.dumps([entry(runner("b"))]))
    await listing.shows("b")
