"""How often the supervisor reads the heartbeats, and whom it takes to be overdue."""

import json
from pathlib import Path

import pytest

from torchmedic import probe
from torchmedic.supervisor.stalls.heartbeats import SLOW_INTERVAL, Heartbeats


def read(*idle_seconds, hang_after=60, **group):
    for rank, idle in enumerate(idle_seconds):
        heartbeat = {"beats": 1, "moves": 1, "events": 1, "idle": idle, "rank": rank, "size": 2}
        Path(f"node-{rank + 1}.{probe.HEARTBEAT_FILE}").write_text(
            json.dumps({**heartbeat, **group})
        )
    heartbeats = Heartbeats(Path(), hang_after)
    heartbeats.read()
    return heartbeats


def test_readings_are_rare_while_every_rank_moves():
    assert read(0, 5).interval() == SLOW_INTERVAL


@pytest.mark.parametrize(
    ("idle", "settings"),
    [
        pytest.param((0, 55), {}, id="one is near its limit"),
        pytest.param((0, 0), {"hang_after": 2}, id="the limit is short"),
        pytest.param((0, 0), {"timeout": 20}, id="the group's timeout is short"),
        pytest.param((0, 0), {"size": 4}, id="another node may need an answer"),
        pytest.param((), {}, id="none has started"),
    ],
)
def test_otherwise_they_keep_up_with_the_heartbeats(idle, settings):
    assert read(*idle, **settings).interval() == probe.HEARTBEAT_SECONDS


def test_one_rank_is_overdue_by_itself_and_other_processes_only_together():
    assert [each.heartbeat.rank for each in read(0, 61).overdue()] == [1]
    assert read(0, 61, size=0).overdue() == set()
    assert len(read(61, 61, size=0).overdue()) == 2
