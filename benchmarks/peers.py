"""The proxies under comparison, each in front of the same app and pinned to one core."""

import json
import os
import shutil
import socket
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import LOAD_CORE, TESTED_CORE, free_port, gateway, running

HERE = Path(__file__).parent
SECRET = "bench"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Peer:
    """`urls` all lead to the app's root."""

    pid: int
    urls: Sequence[str]


def program(name: str) -> str:
    folders = [os.environ["PATH"], "/usr/sbin", str(HERE.parent / ".tools" / "mitmproxy" / "bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return found or sys.exit(f"{name} is not installed; see docs/benchmarks.md")


def post(url: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), dict(headers or {}))
    with DIRECT.open(request, timeout=30) as response:
        return json.load(response)


@contextmanager
def server(
    command: Sequence[object], port: int, folder: Path, core: int = TESTED_CORE
) -> Iterator[Peer]:
    log, homes = folder / f"{port}.log", ("XDG_CONFIG_HOME", "XDG_DATA_HOME")
    with running(command, log, core, dict.fromkeys(homes, str(folder))) as process:
        for _ in range(3000):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield Peer(process.pid, [f"http://127.0.0.1:{port}"])


@contextmanager
def app(folder: Path, script: str = "app.py") -> Iterator[str]:
    port = free_port()
    with server([sys.executable, HERE / script, port], port, folder, LOAD_CORE) as peer:
        yield peer.urls[0]


@contextmanager
def caddy(
    folder: Path, upstream: str, tls: Path | None = None, h2c: bool = False
) -> Iterator[Peer]:
    port = free_port()
    proxy = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": upstream.removeprefix("http://")}],
        # Its default of 32 idle connections would make it dial again and again under this load.
        "transport": {"protocol": "http", "keep_alive": {"max_idle_conns_per_host": 256}},
    }
    site: dict[str, Any] = {"listen": [f"127.0.0.1:{port}"], "routes": [{"handle": [proxy]}]}
    apps: dict[str, Any] = {"http": {"servers": {"bench": site}}}
    if h2c:
        site["protocols"] = ["h1", "h2c"]
    if tls:
        site |= {"tls_connection_policies": [{}], "automatic_https": {"disable": True}}
        apps["tls"] = {"certificates": {"load_files": [{"certificate": str(tls), "key": str(tls)}]}}
    settings = {"admin": {"disabled": True}, "apps": apps}
    (file := folder / f"{port}.json").write_text(json.dumps(settings))
    with server([program("caddy"), "run", "--config", file], port, folder) as peer:
        yield Peer(peer.pid, [f"https://localhost:{port}"]) if tls else peer


@contextmanager
def nginx(folder: Path, upstream: str) -> Iterator[Peer]:
    port = free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (file := folder / f"{port}.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/{port}.pid; error_log stderr;
        events {{ worker_connections 40000; }}
        http {{
            {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            access_log off; keepalive_requests 100000000; client_max_body_size 0;
            map $http_upgrade $connection_kind {{ default upgrade; "" ""; }}
            upstream app {{
                server {upstream.removeprefix("http://")};
                keepalive 256; keepalive_requests 100000000;
            }}
            server {{
                listen 127.0.0.1:{port} backlog=8192;
                location / {{
                    proxy_pass http://app; proxy_http_version 1.1;
                    proxy_buffering off; proxy_request_buffering off; proxy_buffer_size 64k;
                    proxy_buffers 4 64k; client_body_buffer_size 64k; proxy_read_timeout 1h;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection $connection_kind;
                    proxy_set_header X-Forwarded-For $remote_addr;
                }}
            }}
        }}""")
    with server([program("nginx"), "-e", "stderr", "-c", file], port, folder) as peer:
        yield peer


@contextmanager
def mitmproxy(folder: Path, upstream: str) -> Iterator[Peer]:
    port = free_port()
    command = [program("mitmdump"), "-q", "--mode", f"reverse:{upstream}@127.0.0.1:{port}"]
    options = ["--set", f"confdir={folder}/mitmproxy", "--set", "stream_large_bodies=64k"]
    with server([*command, *options], port, folder) as peer:
        yield peer


@contextmanager
def ours(
    folder: Path,
    upstream: str,
    way: str = "sidecar",
    runners: int = 1,
    sessions: int = 1,
    plugins: Sequence[Path] = (),
    tls: Path | None = None,
    **options: Any,
) -> Iterator[Peer]:
    """The gateway with metrics and policy.py. `way` is sidecar, session, edge or single-shot.

    `tls` is a certificate with its key.
    """
    folder = folder / f"gateway{free_port()}"
    folder.mkdir()
    static = {"label": "once", "routing": "label", "runner_url": upstream, "app": "bench"}
    static_runners = {"runners": [{**static, "mode": "single-shot", "capacity": 10_000}]}
    (folder / "runners.json").write_text(json.dumps(static_runners))
    settings: dict[str, dict[str, object]] = {
        "plugins": {"paths": [HERE / "policy.py", *plugins]},
        "edge": {"listen": "127.0.0.1:0", "routes": [{"prefix": "/app", "upstream": upstream}]},
        "orchestrator": {
            "listen": "127.0.0.1:0",
            "runners_file": "runners.json",
            "runner_grants": ["127.0.0.1"],
            "heartbeat_ttl": "1h",
            "session_idle_timeout": "1h",
        },
    }
    if tls:
        settings["orchestrator"]["tls_cert_file"] = tls
    if way == "sidecar":
        settings["sidecar"] = {"app": upstream}
    with gateway(
        folder, settings, {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": SECRET}, **options
    ) as tested:
        root = tested.urls["orchestrator"]
        if way != "session":
            urls = {"edge": f"{tested.urls['edge']}/app", "single-shot": f"{root}/apps/once/app"}
            yield Peer(tested.pid, [urls.get(way, root)])
            return
        for number in range(runners):
            runner = {"runner_id": f"r{number}", "runner_url": upstream, "app": "bench"}
            post(
                f"{root}/runners/heartbeat",
                {**runner, "capacity": 10_000},
                {"Authorization": SECRET},
            )
        reserved = [post(f"{root}/apps/r{n % runners}/session") for n in range(sessions)]
        yield Peer(tested.pid, [session["app_url"] for session in reserved])
