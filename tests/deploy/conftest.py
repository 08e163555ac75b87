import re
from collections import defaultdict

import pytest

from tests.support.process import GatewayProcess
from tests.support.programs import ROOT, free_port
from tests.support.valkey import valkey  # noqa: F401


class Shipped:
    """A copy of config/ whose ports are moved to free ones, and whose app is the test's."""

    def __init__(self, folder, app, stack):
        self._folder, self._stack = folder, stack
        self.ports = defaultdict(free_port, {9000: int(app.address.rpartition(":")[2])})

    def text(self, name):
        text = (ROOT / "config" / f"{name}.toml").read_text()
        return re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(self.ports[int(port[0])]), text)

    def prepare(self, name, edits=None, env=None):
        process = GatewayProcess(self._folder / name, {}, env=env)
        text = self.text(name)
        for old, new in (edits or {}).items():
            assert old in text
            text = text.replace(old, new)
        process.file.write_text(text)
        (process.folder / "runners.toml").write_text(self.text("runners"))
        self._stack.push_async_callback(process.kill)
        return process

    async def run(self, name):
        process = self.prepare(name)
        await process.start()
        return process


@pytest.fixture
def shipped(tmp_path, app, stack):
    return Shipped(tmp_path, app, stack)
