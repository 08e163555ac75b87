import pytest

from tests.certificates.seller import NAME, Seller
from tests.support.pebble import Pebble
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
def pebble(stack, tmp_path, http):
    """Not started, so its `directory_url` is a closed port on loopback until then."""
    pebble = Pebble(tmp_path / "pebble", http)
    stack.push_async_callback(pebble.kill)
    return pebble


@pytest.fixture
def seller(start, pebble, app, http, tmp_path):
    """Start a gateway in front of `app`. Keywords are settings of `[certificates]`."""

    async def seller(*names, folder="seller", sections=None, **settings):
        everything = {
            "data_dir": str(tmp_path / folder),
            "orchestrator": {"listen": "127.0.0.1:0"},
            "sidecar": {"app": app.url},
            "certificates": pebble.section(*(names or [NAME]), **settings),
        }
        return Seller(await start(everything | (sections or {})), pebble, http)

    return seller
