from types import SimpleNamespace

import aiohttp
import pytest
import trustme

from tests.support.http2 import connect


@pytest.fixture
async def http():
    """HTTP/1.1 alone: here a test says which version it speaks."""
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def tls(tmp_path):
    """A certificate for loopback, as files, and the settings of a listener that uses it."""
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return SimpleNamespace(ca=ca, pem=pem, listener={"listen": "127.0.0.1:0", "tls_cert_file": pem})


@pytest.fixture
def dial(stack):
    return lambda url: stack.enter_async_context(connect(url))
