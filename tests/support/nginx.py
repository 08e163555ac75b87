"""A real nginx as a round-robin load balancer, configured as docs/cluster.md shows."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress

from tests.support.programs import ROOT, need
from tests.support.waiting import eventually


@asynccontextmanager
async def balancer(folder, port, upstream_ports):
    (shown,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.S)
    first, *rest = re.findall(r" *server 10\..*\n", shown)
    servers = [re.sub(r"10\S+", f"127.0.0.1:{each}", first, count=1) for each in upstream_ports]
    site = shown.replace("".join([first, *rest]), "".join(servers))
    site = site.replace("listen 80;", f"listen 127.0.0.1:{port};")
    assert "10.0." not in site and f":{port};" in site
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (file := folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; error_log {folder}/nginx.log;
        events {{ worker_connections 1000; }}
        http {{
            {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            access_log off;
            {site}
        }}""")
    process = await asyncio.create_subprocess_exec(need("nginx"), "-e", "stderr", "-c", file)
    try:
        await eventually((folder / "nginx.pid").exists)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
