"""What a node does while the log or the engine fails it, or a block has no room for its records."""

import asyncio

import pytest

from ce_gateway_node.hosting.engine import Engine, EngineDown
from ce_gateway_node.ledger import records, rules
from ce_gateway_node.replication import follower
from ce_gateway_node.replication.file_log import FileLog
from ce_gateway_node.replication.shared_log import LogUnavailable
from tests.support.node import CREDIT
from tests.support.podman import IMAGE
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("podman")

WORK = {"image": IMAGE, "cmd": ["sleep", "600"], "cpu_cores": 1, "mem_mb": 64}


def withhold(monkeypatch, kind):
    """Fail each append that has a record of this kind. Returns the records, to deliver late."""
    late, append = [], FileLog.append

    async def failing(log, batch):
        if not any(f'"{kind}"'.encode() in record for record in batch):
            return await append(log, batch)
        late.extend(batch)
        raise LogUnavailable("no answer")

    monkeypatch.setattr(FileLog, "append", failing)
    return late


async def test_claims_that_land_late_do_not_overfill_the_host(still, podman, monkeypatch):
    host = await still.node(**podman.hosting, cpu_cores=1, log_timeout="2s")
    late = withhold(monkeypatch, "JobClaim")
    bid = records.JobBid(records.Workload(**WORK, duration_secs=600), 1)
    still.append(still.record(bid), still.record(bid))
    await eventually(lambda: len(late) >= 2, within=60)
    still.append(*late)
    monkeypatch.undo()
    await still.seal()
    assert len(await host.get("/jobs")) == 1


async def test_a_job_whose_start_cannot_be_logged_is_stopped_at_its_duration_and_runs_once(
    still, payer, podman, monkeypatch
):
    await still.node(**podman.hosting, log_timeout="2s")
    late = withhold(monkeypatch, "JobStart")
    job = (await payer.post("/jobs/bid", WORK | {"duration_secs": 1, "bid": 1}))["job_id"]
    await eventually(lambda: late, within=60)
    await podman.gone(job)
    monkeypatch.undo()
    ended = await payer.job(job, "awaiting_settlement")
    assert ended["container_id"] == records.parsed(late[0]).body.container


async def test_a_job_is_stopped_at_its_duration_while_its_start_still_waits_for_the_log(
    still, payer, podman, monkeypatch
):
    await still.node(**podman.hosting, log_timeout="1h")
    late = withhold(monkeypatch, "JobStart")
    job = (await payer.post("/jobs/bid", WORK | {"duration_secs": 1, "bid": 1}))["job_id"]
    await eventually(lambda: late, within=60)
    await podman.gone(job)


async def test_a_full_block_delays_the_last_heartbeat_and_does_not_lose_it(
    still, payer, podman, monkeypatch
):
    host = await still.node(**podman.hosting, roots=[payer.id])
    judged, check = [], rules.check

    def noted(ledger, entry):
        judged.append(type(entry.record.body))
        return check(ledger, entry)

    monkeypatch.setattr(rules, "check", noted)
    monkeypatch.setattr(rules, "MAX_BLOCK_TRANSACTIONS", 2)
    deployment = WORK | {"node_id": host.id, "duration_secs": 1, "bid": CREDIT}
    job = (await payer.post("/mesh-deploy", deployment))["job_id"]
    await podman.gone(job)
    await eventually(lambda: judged.count(records.Heartbeat) > 2 or records.JobEnd in judged)
    await still.seal()
    assert (await payer.job(job, "settled"))["cost"] == str(CREDIT)


async def test_signals_count_against_the_limit_on_waiting_writes(still, monkeypatch):
    node = await still.node(log_timeout="2s")
    monkeypatch.setattr(follower, "MAX_IN_FLIGHT", 2)
    late = withhold(monkeypatch, "Signal")
    calls = (node.call("POST", "/signals/send", {"to": "broadcast"}) for _ in range(5))
    assert [answer.status for answer in await asyncio.gather(*calls)] == [503] * 5
    assert len(late) == 2


async def test_delete_is_refused_only_while_the_engine_really_gives_no_answer(
    still, payer, podman, monkeypatch, caplog
):
    host = await still.node(**podman.hosting)
    job = (await payer.post("/jobs/bid", WORK | {"duration_secs": 600, "bid": 1}))["job_id"]
    await host.job(job, "running")

    async def slow(*arguments):
        raise EngineDown("too slow")

    monkeypatch.setattr(Engine, "jobs", slow)
    await eventually(lambda: "too slow" in caplog.text, within=60)
    with monkeypatch.context() as down:
        down.setattr(Engine, "inspect", slow)
        assert (await host.call("DELETE", f"/jobs/{job}")).status == 503
    assert (await host.call("DELETE", f"/jobs/{job}")).status == 204
    assert await podman.containers(job) == []
