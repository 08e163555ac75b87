"""The console in Chromium, among 100,000 customers, a million entries and 1,000 busy runners."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import uvloop

from benchmarks import peers
from benchmarks.bench_customers import KEY, fill
from benchmarks.measure import LOAD_CORE, Result, free_port, gateway, running
from benchmarks.peers import HERE
from ce_gateway.runtime import passes

CUSTOMERS, CALLS_EACH, RUNNERS = 100_000, 9, 1000
SCREENS = (
    *("overview", "apps", "runners", "runners?order=-usd_per_hour", "flows", "flows?q=buyer+0"),
    *("sessions", "earnings", "earnings?by=runner", "earnings?by=entry", "earnings?payer=buyer+7"),
    *("earnings?by=payer", "customers", "customers?q=buyer+77", "customers?order=-spent_usd"),
    *("customers/buyer%200", "blocks", "plugins"),
)


def run(folder: Path) -> Iterator[Result]:
    python = HERE.parent / ".tools/apps/bin/python3"
    if not python.exists():
        raise SystemExit("this needs Chromium and Playwright, which .ci/run installs")
    uvloop.run(fill(folder / "data", CUSTOMERS, CALLS_EACH))
    with peers.app(folder) as app:
        runners = [{"id": f"box{number}", "url": app} for number in range(RUNNERS)]
        settings = {
            "orchestrator": {"listen": "127.0.0.1:0"},
            "admin": {"listen": f"127.0.0.1:{free_port()}"},
            "apps": {"app": {"runners": runners, "price": "0.000001", "unit": "fixed"}},
            "customers": {},
            "plugins": {"paths": [str(HERE / "loop_waits.py")]},
        }
        with gateway(folder, settings) as seller:
            url, token = seller.urls["orchestrator"], (folder / "data/admin.token").read_text()
            link = f"{seller.urls['admin']}/console/#/blocks?pass={passes.issue(token.strip())}"
            load = [peers.program("h2load"), "--h1", "-c10", "--rps=100", "-D600"]
            with running([*load, "-H", f"X-Api-Key: {KEY}", url], folder / "load", LOAD_CORE):
                out = subprocess.check_output(
                    [python, HERE / "open_screens.py", link, f"{url}/_ce/longest-wait", *SCREENS],
                    env=os.environ | {"PYTHONPATH": str(HERE.parent / "tests/support/pages")},
                )
    measured = json.loads(out)
    yield Result("flows a second", measured.pop("rate"), "", at_least=950)
    yield Result("the loop's longest wait with no console open", measured.pop("idle") * 1000, "ms")
    for screen, (seconds, wait) in measured.items():
        yield Result(f"{screen}: time to open", seconds, "s", at_most=1)
        yield Result(f"{screen}: the loop's longest wait", wait * 1000, "ms", at_most=20)
