"""Valkey, and orchestrators that take prepaid keys, for the soak and the cluster benchmark."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import aiohttp

from benchmarks.measure import LOAD_CORE, GatewayUnderTest, free_port, gateway, running

ROOT = Path(__file__).parents[1]
VALKEY = shutil.which("valkey-server", path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")
BOOTSTRAP = {"Authorization": "bootstrap"}
PREPAID = {"X-Prepaid-Key": "key"}


@contextmanager
def valkey(folder: Path) -> Iterator[str]:
    """With the persistence that payments need. Gives its URL."""
    if VALKEY is None:
        raise SystemExit("valkey-server is not installed; run .ci/install.d/cluster.sh")
    port, log = free_port(), folder / "valkey.log"
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    options += ["--appendonly", "yes", "--appendfsync", "always"]
    with running([VALKEY, *options], log, LOAD_CORE) as process:
        while "Ready to accept" not in log.read_text():
            if process.poll() is not None:
                raise RuntimeError(f"Valkey did not start:\n{log.read_text()}")
            time.sleep(0.01)
        yield f"valkey://127.0.0.1:{port}"


def orchestrator(
    folder: Path, sections: Mapping[str, object], **settings: object
) -> AbstractContextManager[GatewayUnderTest]:
    plugins = [ROOT / "plugins/examples/prepaid.py", ROOT / "benchmarks/task_count.py"]
    defaults = {"listen": "127.0.0.1:0", "runner_grants": ["127.0.0.1"]}
    env = {
        "CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP["Authorization"],
        "CE_GATEWAY_PREPAID__BALANCES": f"{PREPAID['X-Prepaid-Key']} {10**12}",
    }
    table = {"plugins": {"paths": plugins}, "orchestrator": defaults | settings, **sections}
    return gateway(folder, table, env)


async def series(http: aiohttp.ClientSession, process: GatewayUnderTest) -> dict[str, float]:
    async with http.get(f"{process.urls['admin']}/metrics") as response:
        lines = (await response.text()).splitlines()
    pairs = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name: float(value) for name, _, value in pairs}
