from pathlib import Path

import pytest

from tests.support.admin import Operator
from tests.support.browser import in_browser
from tests.support.process import run_command
from tests.support.programs import free_port

FREE = {"listen": "127.0.0.1:0"}


async def test_pages_need_no_token_and_run_only_their_own_scripts(orchestrator, http):
    url = (await orchestrator()).admin_url
    page = await http.get(url)
    assert (page.url.path, page.content_type) == ("/console/", "text/html")
    assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
    assert (await http.get(f"{url}/console/..%2Ffiles.py")).status == 404


@pytest.mark.timeout(300)
@pytest.mark.xdist_group("browser")
async def test_an_operators_jobs_in_a_browser(spawn, app, http, tmp_path):
    sidecar = {"app": app.url, "price": "0.02", "unit": "fixed"}
    settings = {"sidecar": sidecar, "orchestrator": FREE, "customers": {}}
    free = {"rules": [{"paths": ["/events"], "price": "0"}]}
    process = await spawn(
        settings | {"pricing": free, "admin": {"listen": f"127.0.0.1:{free_port()}"}}
    )
    url = process.urls["orchestrator"]
    streams = [await http.get(f"{url}/events") for _ in range(2)]
    _, link, _ = await run_command("console", "--config", process.file)
    assert await in_browser(Path(__file__).with_name("jobs.py"), link.strip(), url, tmp_path) == []
    operator = Operator(http, process.urls["admin"], process.folder / "data")
    ended = [await operator.get(f"flows/{each.headers['X-Request-Id']}") for each in streams]
    assert [flow["reason"] for flow in ended] == ["operator_stop", "operator_cut"]
