"""A webhook's header file: one CSV record of `Name: value` entries."""

import csv
import re

from pydantic import SecretStr

_ENTRY = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)


def parse_headers(secret: SecretStr | None) -> list[tuple[str, str]]:
    """Raises ValueError, with a message that quotes none of the text."""
    if secret is None:
        return []
    lines = secret.get_secret_value().splitlines()
    if len(lines) > 1:
        raise ValueError("write the headers on one line, with commas between them")
    try:
        (entries,) = csv.reader(lines, skipinitialspace=True, strict=True)
    except csv.Error:
        raise ValueError('quote a whole entry, as in "X-List: a,b",X-Other: c') from None
    headers = []
    for number, entry in enumerate(filter(str.strip, entries), 1):
        if not (found := _ENTRY.fullmatch(entry.strip())):
            raise ValueError(f'entry {number} is not "Name: value"; quote one that has a comma')
        # aiohttp keeps a repeated name's values only if it is spelt the same each time.
        headers.append((found[1].title(), found[2].strip()))
    return headers
