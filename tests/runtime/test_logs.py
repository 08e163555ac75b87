import logging

import pytest

from ce_gateway.runtime.logs import Formatter, without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://127.0.0.1:8935 now", "at http://127.0.0.1:8935 now"),
        ("https://rpc.test/v2/KEY failed", "https://rpc.test/... failed"),
        ("HTTPS://rpc.test/KEY", "HTTPS://rpc.test/..."),
        ("valkey://:KEY@[::1]:6379", "valkey://[::1]:6379"),
        ("https://me:K'E@Y@rpc.test", "https://rpc.test"),
        ("https://rpc.test?user=me@KEY", "https://rpc.test/..."),
        ("url=URL('wss://rpc.test/a'KEY'), more", "url=URL('wss://rpc.test/...'), more"),
        ('{"a": "http://a.test/KEY","b": "http://b.test#KEY"}', None),
    ],
)
def test_a_url_is_cut_to_its_origin(text, shown):
    assert without_secrets(text) == (shown or '{"a": "http://a.test/...","b": "http://b.test/..."}')


def test_a_peers_text_cannot_forge_a_line_or_drive_the_terminal():
    record = logging.makeLogRecord(
        {"msg": "app %s", "args": ("a\nERROR \x1b[2J",), "levelname": ""}
    )
    assert Formatter(as_json=False).format(record).endswith(r"app a\x0aERROR \x1b[2J")
