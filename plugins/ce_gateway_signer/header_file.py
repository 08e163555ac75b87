"""A webhook's header file: one CSV record of `Name: value` entries."""

import csv

from pydantic import SecretStr

from ce_gateway.settings import parse_header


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
        try:
            name, value = parse_header(entry)
        except ValueError as error:
            raise ValueError(f"entry {number} {error}; quote one that has a comma") from None
        # aiohttp keeps a repeated name's values only if it is spelt the same each time.
        headers.append((name.title(), value))
    return headers
