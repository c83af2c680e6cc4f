"""The replay of allocation events, and what a profile makes of a GPU's trace."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchmedic.probe.schema.profile import CATEGORIES, SourceLine, Time, TimeSpent
from torchmedic.sources.allocations import FREE, UNKNOWN, Label, replay
from torchmedic.sources.run_folder.profiled import with_gpu_figures


def totals(timeline):
    return [sum(point) for point in zip(*timeline.sizes.values(), strict=True)]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9), st.sampled_from(CATEGORIES))))
def test_any_events_give_the_sum_of_the_live_blocks(changes):
    live, expected = {0: 7}, [7]
    for address, size, _ in changes:
        live[address] = size
        expected.append(sum(live.values()))
    events = [(n, at, size, Label(category)) for n, (at, size, category) in enumerate(changes)]
    timeline = replay(events, [(0, 7, UNKNOWN)])
    assert totals(timeline) == expected
    memory = timeline.memory
    assert memory.peak_bytes == max(expected) == sum(memory.at_peak.values())
    assert sum(held.bytes for held in memory.largest) == memory.peak_bytes


def test_thinning_keeps_every_steps_peak():
    chance, events, spikes = random.Random(0), [], []
    for step in range(40):
        for _ in range(1000):
            events.append((len(events), 1, chance.randrange(100), UNKNOWN))
        spikes.append(10_000 + step)
        events += [(len(events), 1, spikes[-1], UNKNOWN), (len(events) + 1, 1, FREE, UNKNOWN)]
    timeline = replay(events)
    assert len(timeline.moments) < 4000
    assert list(timeline.moments) == sorted(timeline.moments)
    assert [total for total in totals(timeline) if total > 100] == spikes


def test_the_largest_are_grouped_by_module_and_line():
    site = SourceLine(file="train.py", line=3)
    labels = [Label("activations", name, "block", site) for name in ("aten::relu", "aten::mm")]
    events = [(0, 1, 10, labels[0]), (1, 2, 30, labels[1]), (2, 3, 35, UNKNOWN)]
    first, second = replay(events).memory.largest
    assert (first.bytes, first.blocks, first.name, first.site) == (40, 2, "aten::mm", site)
    assert second.bytes == 35


def test_a_gpu_is_not_called_idle_for_the_time_that_recording_took():
    timed = Time(step_seconds=0.1, shares={}, modules=(TimeSpent(seconds=0.1, name="body.fc_1"),))
    kernel = TimeSpent(seconds=0.06, name="gemm", module="Net.body.body_fc_1")
    gpu = {"idle": 0.6, "compute": 0.3, "non_compute": 0.1, "overlap": 0.5}
    merged = with_gpu_figures(timed, Time(step_seconds=0.2, shares={}, gpu=gpu, kernels=(kernel,)))
    assert merged.step_seconds == 0.1
    assert merged.gpu == pytest.approx({**gpu, "idle": 0.2, "compute": 0.6, "non_compute": 0.2})
    assert merged.kernels[0].module == "body.fc_1"
