import json
from pathlib import Path

import pytest

from tests.support.node import network, still  # noqa: F401
from tests.support.podman import podman  # noqa: F401


@pytest.fixture
def vectors():
    """CE's own bytes, by kind."""
    table = json.loads(Path(__file__).with_name("vectors.json").read_text())
    kinds = {"api_token": table["api_token"]}
    for vector in table["vectors"]:
        kinds.setdefault(vector["kind"], []).append(vector)
    return kinds


@pytest.fixture
async def payer(still):  # noqa: F811
    """A node with 100 credits."""
    return await still.fund(await still.node())


@pytest.fixture
async def peer(still):  # noqa: F811
    """A node with nothing."""
    return await still.node()
