"""Whether a record can be read must not depend on the interpreter that reads it."""

import sys

import pytest

from ce_gateway_node.ledger import records

ID = "ab" * 32


def heartbeat(ran_ms="1", extra="0"):
    body = f'{{"type":"Heartbeat","job":"{ID}","ran_ms":{ran_ms},"extra":{extra}}}'
    return records.FORMAT + bytes(64) + f'{{"signer":"{ID}","nonce":1,"body":{body}}}'.encode()


def readable(data, frames=0):
    if frames:
        return readable(data, frames - 1)
    try:
        records.parsed(data)
    except records.Invalid:
        return False
    return True


@pytest.mark.parametrize(("depth", "verdict"), [(14, True), (15, False), (700, False)])
def test_nesting_is_judged_alike_at_any_depth_of_the_stack(depth, verdict):
    data = heartbeat(extra="[" * depth + "]" * depth)
    assert [readable(data), readable(data, frames=400)] == [verdict, verdict]


@pytest.mark.parametrize(("digits", "verdict"), [(600, True), (601, False), (700, False)])
def test_a_long_number_is_judged_alike_under_any_limit_on_digits(digits, verdict):
    usual = sys.get_int_max_str_digits()
    try:
        for limit in (0, 640):
            sys.set_int_max_str_digits(limit)
            assert readable(heartbeat("9" * digits)) == verdict
    finally:
        sys.set_int_max_str_digits(usual)


def test_brackets_and_digits_in_text_are_only_text():
    assert readable(heartbeat(extra='"\\\\\\"' + "[" * 99 + "9" * 999 + '"'))
    assert not readable(heartbeat(extra='["\\\\",' + "[" * 99 + "]" * 100))
    assert not readable(heartbeat(extra='"' + '\\"' * 200_000))
