import asyncio
import random

import pytest
from prometheus_client import Counter, Gauge
from prometheus_client.parser import text_string_to_metric_families

from ce_gateway.metrics import BUCKETS, Metrics


@pytest.mark.parametrize("seed", range(5))
async def test_a_bucket_counts_every_value_up_to_its_bound(seed):
    rng, metrics, values = random.Random(seed), Metrics(), []
    histogram = metrics.histogram("wait_seconds", "Waits.").labels()
    for _ in range(300):
        values.append(rng.choice([0, rng.choice(BUCKETS), 10 ** rng.uniform(-4, 5)]))
        histogram.observe(values[-1])
        if rng.random() < 0.3:
            metrics.fold(at_least=rng.choice([1, 5, 1000]))
    *_, family = text_string_to_metric_families((await metrics.render()).decode())
    *buckets, count, total = family.samples
    assert [(float(each.labels["le"]), each.value) for each in buckets] == [
        (bound, sum(value <= bound for value in values)) for bound in (*BUCKETS, float("inf"))
    ]
    assert (count.value, total.value) == (300, pytest.approx(sum(values)))


async def scraped(metrics):
    families = text_string_to_metric_families((await metrics.render()).decode())
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


async def test_a_label_is_text_whatever_it_was_given_as():
    metrics = Metrics()
    answers = metrics.counter("answers_total", "Answers.", ("status",))
    for status in (200, "200", "\udcff"):
        answers.labels(status).value += 1
    found = await scraped(metrics)
    assert (found["livepeer_answers_total", "200"], found["livepeer_answers_total", "?"]) == (2, 1)


async def test_no_plugin_can_break_a_scrape():
    class Broken:
        def collect(self):
            raise RuntimeError

    metrics = Metrics()
    metrics.gauge("wrong", "Not a number.").labels().value = "many"
    metrics.on_scrape(lambda: 1 / 0)
    metrics.register(Broken())
    metrics.gauge("right", "A number.").labels().value = 3
    metrics.register(Gauge("livepeer_right", "The same name.", registry=None))
    metrics.register(theirs := Counter("theirs", "Of the library.", registry=None))
    theirs.inc(2)
    for name, labels in (("a b", ()), ("ok", ("a-b",)), ("ok", ("a", "a"))):
        with pytest.raises(ValueError, match="distinct names"):
            metrics.gauge(name, "", labels)
    found = await scraped(metrics)
    assert (found["livepeer_right",], found["theirs_total",]) == (3, 2)
    assert ("livepeer_wrong",) not in found


async def test_idle_runners_make_a_small_scrape(orchestrator, http):
    orch = await orchestrator(heartbeat_ttl="1h")
    for first in range(0, 1024, 64):
        await asyncio.gather(
            *(orch.register(runner_id=f"runner_{n:08}") for n in range(first, first + 64))
        )
    scrape = await (await http.get(f"{orch.admin_url}/metrics")).read()
    assert scrape.count(b"livepeer_runner_ready{") == 1024
    assert len(scrape) < 2 << 20
