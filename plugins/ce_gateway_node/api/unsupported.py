"""Routes of the public CE node that its SDKs use, and that this node lacks."""

from ce_gateway import Refusal

#: Each with everything under it.
ROUTES = (
    "/blobs",
    "/bootstrap",
    "/capabilities/revoked",
    "/chain/save",
    "/data/fetch",
    "/discovery",
    "/mesh",
    "/mesh-app-install",
    "/mesh-update",
    "/names",
    "/netgraph",
    "/relay/pay",
)


def unsupported(path: str) -> Refusal | None:
    """501, which no SDK retries, and which cannot be taken for a missing blob or name."""
    for route in ROUTES:
        if path == route or path.startswith(f"{route}/"):
            text = f"ce-gateway's node does not support {route}; use a public CE node for it"
            return Refusal(501, text, reason="unsupported_route")
    return None
