import random

import pytest

from ce_gateway.livepeer.deadlines import LOOK_AHEAD_MS, Deadlines
from ce_gateway.livepeer.session import Session, SessionRecord


def session(name):
    return Session(
        SessionRecord(name, "r", "app", "persistent", "t", (), "o"), None, None, None, True
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_agenda_finds_what_a_walk_over_every_session_would(seed):
    rng, stored, now, found = random.Random(seed), {}, 0, 0
    deadlines = Deadlines(stored)
    for _ in range(1000):
        name, action = str(rng.randrange(60)), rng.random()
        if action < 0.3:
            stored[name] = session(name)
            deadlines.hasten(stored[name])
        elif action < 0.4:
            stored.pop(name, None)
        elif action < 0.5 and name in stored:
            deadlines.hasten(stored[name])
        # Service time can leap after an outage, or go back to its last stored reading.
        now = max(0, now + rng.choice([0, 250, 250, 250, 250, -3000, LOOK_AHEAD_MS]))
        due = deadlines.due(now)
        assert len(due) == len(set(due))
        assert set(due) == {each for each in stored.values() if each.due <= now}
        found += len(due)
        for each in due:
            each.due = now + rng.randrange(0, 3 * LOOK_AHEAD_MS, 250)
    assert found > 1000
