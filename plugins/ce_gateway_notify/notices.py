"""What a notice says."""

import socket
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ce_gateway_notify.troubles import Trouble

#: Of what has broken, and again of what is mended.
MOST_NAMED = 5


class Notice(NamedTuple):
    """One message to the seller."""

    title: str
    body: str
    kind: Literal["info", "failure", "success"]


def trial() -> Notice:
    return Notice(_title("a test"), "Notices will reach you here.", "info")


def news(broken: Sequence[Trouble], mended: Sequence[Trouble]) -> Notice:
    lines, counts = [], []
    for word, troubles in (("broken", broken), ("mended", mended)):
        # A crowd of runners must not hide the one disputed payment.
        for each in sorted(troubles, key=_is_of_a_runner)[:MOST_NAMED]:
            detail = f": {each.detail}" if word == "broken" else ""
            lines.append(f"{word.title()}: {each.name}{detail}")
        if len(troubles) > MOST_NAMED:
            lines.append(f"And {len(troubles) - MOST_NAMED} more {word}.")
        if troubles:
            counts.append(f"{len(troubles)} {word}")
    return Notice(_title(", ".join(counts)), "\n".join(lines), "failure" if broken else "success")


def _is_of_a_runner(trouble: Trouble) -> bool:
    return trouble.name.startswith("runner ")


def _title(text: str) -> str:
    return f"ce-gateway on {socket.gethostname()}: {text}"
