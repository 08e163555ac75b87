import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ce_gateway.metrics import BUCKETS, Metrics


@pytest.mark.parametrize("seed", range(5))
def test_a_bucket_counts_every_value_up_to_its_bound(seed):
    rng, metrics, values = random.Random(seed), Metrics(), []
    histogram = metrics.histogram("wait_seconds", "Waits.").labels()
    for _ in range(300):
        values.append(rng.choice([0, rng.choice(BUCKETS), 10 ** rng.uniform(-4, 5)]))
        histogram.observe(values[-1])
        if rng.random() < 0.3:
            metrics.fold(at_least=rng.choice([1, 5, 1000]))
    *_, family = text_string_to_metric_families(metrics.render().decode())
    *buckets, count, total = family.samples
    assert [(float(each.labels["le"]), each.value) for each in buckets] == [
        (bound, sum(value <= bound for value in values)) for bound in (*BUCKETS, float("inf"))
    ]
    assert (count.value, total.value) == (300, pytest.approx(sum(values)))
