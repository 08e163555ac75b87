"""The operator's plugin in the proxy benchmarks: it reads one header and sets another."""

from ce_gateway import Flow, Response, hookimpl


@hookimpl
def requestheaders(flow: Flow) -> None:
    if flow.request.headers.get("X-Api-Key") == "revoked":
        flow.response = Response.make(401)


@hookimpl
def responseheaders(flow: Flow) -> None:
    if flow.response is not None:
        flow.response.headers["X-Served-By"] = "gpu0"
