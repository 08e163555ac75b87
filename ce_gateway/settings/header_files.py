"""Headers that an operator keeps in a file. They hold secrets, so no message quotes them."""

from ce_gateway.addresses.target import TOKEN

#: A fixed value would not fit the bodies that are sent.
_FRAMING = ("content-length", "transfer-encoding")


def parse_header(text: str) -> tuple[str, str]:
    """One `Name: value`. Raises ValueError, with words that follow the name of its place."""
    name, colon, value = (part.strip() for part in text.partition(":"))
    if not colon or not TOKEN.fullmatch(name):
        raise ValueError('must be "Name: value"')
    if not value.replace("\t", " ").isprintable():
        raise ValueError("has an invisible character; type it again")
    if name.lower() in _FRAMING:
        raise ValueError(f"has {name}, which the gateway sets itself")
    return name, value


def parse_header_lines(text: str) -> tuple[tuple[str, str], ...]:
    """A header to a line, among empty lines and `#` comments. Raises ValueError."""
    headers = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            try:
                headers.append(parse_header(line))
            except ValueError as error:
                raise ValueError(f"line {number} {error}") from None
    if not headers:
        raise ValueError("it has no headers")
    return tuple(headers)
