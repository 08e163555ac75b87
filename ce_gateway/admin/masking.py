"""Takes credentials out of paths and messages."""

import re

from ce_gateway.routing.recent import MASK

#: Session ids, generated proxies and channels are the gateway's own credentials. None is shorter,
#: so an app's own `/run/predict` is shown.
_OURS = re.compile(r"(?<=/)(session|run|proxy|trickle)/[^/]{16,}")
_WORD = re.compile(r"[A-Za-z0-9_%+=~-]{10,}")
_RANDOM = re.compile(
    r"[A-Za-z0-9]{20}|[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-|(?:session|sk|key|token)[_-][\w-]*\d"
    r"|(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{10}|session_[a-z]{12}"
)
_PARAMETER = re.compile(r"([^&;=]*=)?[^&;]+")


def masked_text(text: str) -> str:
    """Whatever looks random is taken for a secret."""
    text = text.encode(errors="replace").decode()
    return _WORD.sub(lambda word: MASK if _RANDOM.search(word[0]) else word[0], text)


def masked_path(target: str, is_channel: bool) -> str:
    """A query keeps its names, and loses all its values."""
    path, mark, query = target.partition("?")
    path = _OURS.sub(rf"\1/{MASK}", path)
    if is_channel:
        path = re.sub("^/[^/]+", f"/{MASK}", path)
    return masked_text(path + mark + _PARAMETER.sub(rf"\1{MASK}", query))
