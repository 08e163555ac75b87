"""A wall clock that leaps ahead must not erase the accounts."""

import time
from types import SimpleNamespace

import pytest

from ce_gateway.payments.accounts import journal, retention
from ce_gateway.store import horizon
from ce_gateway.store.horizon import Horizon
from ce_gateway.store.local import LocalStore

YEAR = 365 * 86400


@pytest.fixture
def clocks(monkeypatch):
    clocks = SimpleNamespace(ahead=0, passed=0)
    fake = SimpleNamespace(
        time=lambda: time.time() + clocks.ahead + clocks.passed,
        monotonic=lambda: time.monotonic() + clocks.passed,
    )
    monkeypatch.setattr(horizon, "time", fake)
    return clocks


@pytest.fixture
async def store(stack, tmp_path):
    stack.push_async_callback((store := LocalStore(lambda: tmp_path)).close)
    return store


async def started(store):
    await (made := Horizon(store)).start(time.time())
    await made.save()
    return made


@pytest.mark.parametrize("restarts", [False, True])
async def test_nothing_expires_after_a_leap_until_a_week_has_passed(
    store, clocks, caplog, restarts
):
    async def entries_left():
        await guard.save()
        await retention.sum_old_charges(store)
        return len(await store.scan(journal.ENTRIES))

    charge = journal.Entry("charge", journal.now_ms(), "test", "ada", 5)
    await store.transact(lambda tx: [journal.write(tx, charge) for _ in "12"])
    guard = await started(store)
    clocks.ahead = 2 * YEAR
    guard = await started(store) if restarts else guard
    assert await entries_left() == 2
    assert "the clock is 730.00 days ahead" in caplog.text
    clocks.passed = 6 * 86400
    assert await entries_left() == 2
    clocks.passed = 8 * 86400
    assert await entries_left() == 1


async def test_a_clock_that_is_set_right_again_is_followed(store, clocks):
    guard = await started(store)
    clocks.ahead = 2 * YEAR
    assert guard.now() == pytest.approx(time.time(), abs=5)
    clocks.ahead, clocks.passed = 0, 30 * 86400
    assert guard.now() == pytest.approx(time.time() + 30 * 86400, abs=5)
