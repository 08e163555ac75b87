"""One GET of a peer's URL, bounded in time, size and redirects."""

import asyncio
import codecs
from collections.abc import Sequence

import aiohttp
from yarl import URL

from ce_gateway.routing import read_answer
from ce_gateway_discovery.parsing import MALFORMED

#: Room for 2,000 runners with the most metadata that each may have, and as much again.
MAX_BODY = 8 << 20
FETCH_ERRORS = (aiohttp.ClientError, OSError, *MALFORMED)


async def fetch(
    http: aiohttp.ClientSession,
    url: str,
    timeout: float,
    redirects: int = 0,
    headers: Sequence[tuple[str, str]] = (),
) -> bytes:
    """The body of a 200, or one of `FETCH_ERRORS`."""
    try:
        async with (
            asyncio.timeout(timeout),
            http.get(
                URL(url, encoded=True),
                allow_redirects=bool(redirects),
                max_redirects=redirects + 1,
                headers=headers,
            ) as response,
        ):
            if response.status != 200:
                raise ValueError(f"it answered {response.status}")
            return (await read_answer(response, MAX_BODY)).removeprefix(codecs.BOM_UTF8)
    except TimeoutError:
        raise TimeoutError(f"it did not answer within {timeout:g} s") from None
    except aiohttp.TooManyRedirects:
        raise ValueError(f"it redirected more than {redirects} times") from None
