"""Stragglers and weight drift, on facts that two ranks on one machine cannot produce."""

import pytest

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import Origin
from torchmedic.probe.schema.replicas import (
    RankTiming,
    Replica,
    SampledParameter,
    TimingWindow,
    WeightSums,
)


def findings(facts):
    return judge(Evidence(facts), Settings()).findings


def timing(rank, working=0.1, loading=0.0, queued=0.0, on_device=False, slow_windows=9, stacks=200):
    """Build the timing of a rank whose steps take one second."""
    waiting = 1 - working - loading
    usual = TimingWindow(steps=1, seconds=1, working=0.1, loading=0, waiting=0.9)
    own = TimingWindow(
        steps=1, seconds=1, working=working, loading=loading, waiting=waiting, queued=queued
    )
    windows = (own,) * slow_windows + (usual,) * (9 - slow_windows)
    origin = Origin(ranks=(rank,))
    return RankTiming(
        world=1000, stack_samples=stacks, on_device=on_device, windows=windows, origin=origin
    )


def copy(rank, sums, launch="first"):
    readings = (WeightSums(updates=n, step=n, sums=((s, 100.0),)) for n, s in enumerate(sums))
    return Replica(
        launch=launch,
        ordinal=0,
        first_rank=0,
        copies=4,
        parameters=(SampledParameter(name="weight", kind="managed"),),
        readings=tuple(readings),
        origin=Origin(ranks=(rank,)),
    )


def test_one_slow_rank_among_a_thousand_is_named():
    (finding,) = findings(timing(rank, working=0.8 if rank == 617 else 0.1) for rank in range(1000))
    assert (finding.code, finding.rank) == ("straggler", 617)
    assert "70% of each step" in finding.title


def test_most_ranks_may_be_slow():
    (finding,) = findings([timing(0), timing(1, loading=0.7), timing(2, loading=0.8)])
    assert finding.ranks == (1, 2)
    assert finding.title.startswith("rank 2 ")


@pytest.mark.parametrize(
    "other",
    [
        timing(1, working=0.8, queued=0.6),
        timing(1, working=0.8, slow_windows=3),
        timing(1, working=0.8, on_device=True),
        timing(1, working=0.5, stacks=20),
    ],
    ids=[
        "a busy machine",
        "briefly slow",
        "a host that may wait for its device",
        "few stack samples",
    ],
)
def test_no_straggler_is_reported_for(other):
    assert findings([timing(0), other]) == ()


def test_with_devices_slow_loading_still_counts():
    waits_in_item = timing(0, working=0.95, on_device=True)
    (finding,) = findings([waits_in_item, timing(1, loading=0.7, on_device=True)])
    assert finding.rank == 1


def test_the_rank_that_differs_from_the_majority_is_named():
    (finding,) = findings(copy(n, [0, 1, 9, 9] if n == 2 else [0, 1, 2, 3]) for n in range(4))
    assert (finding.code, finding.rank, finding.step) == ("ranks-diverged", 2, 2)


@pytest.mark.parametrize(
    "other",
    [copy(1, [0, 1.001, 2.001, 3.001]), copy(1, [0, 5, 2, 7]), copy(1, [0, 5, 6, 7], "second")],
    ids=["rounding", "averaged now and then", "another launch"],
)
def test_no_drift_is_seen_in(other):
    assert findings([copy(0, [0, 1, 2, 3]), other]) == ()
