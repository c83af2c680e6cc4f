"""How the ranks' scans and first inputs are put together, on hand-built facts."""

import random

import pytest

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.preflight import coverage, scan_of
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import Origin, Value
from torchmedic.probe.schema.duplicates import EpochStart, FirstInputs, WorkerSamples
from torchmedic.probe.schema.error_context import (
    Batch,
    ErrorContext,
    FieldStats,
    Loader,
    OutOfRange,
)
from torchmedic.probe.schema.preflight import BadSampleGroup, ScannedLoader
from torchmedic.rules.training import _repeated_samples

LOADER = Loader(dataset="Pets")


def findings(*facts):
    return judge(Evidence(facts), Settings()).findings


def bad_labels(*samples, **details):
    seen = FieldStats(samples=100, low=0, high=9, distinct=4, bad_samples=len(samples))
    violation = OutOfRange(kind="label", operand=Value(name="y"), limit=3, values=(9,), seen=seen)
    context = ErrorContext(
        out_of_range=violation, batch=Batch(loader=LOADER, number=0), bad_samples=samples
    )
    return BadSampleGroup(kind="label", context=context, samples=len(samples), **details)


def scanned(rank, *groups, **details):
    usual = {"loader": LOADER, "read": 100, "total": 100, "ending": "whole", "tested": ("label",)}
    return ScannedLoader(origin=Origin(ranks=(rank,)), bad_groups=groups, **usual | details)


def test_ranks_with_the_same_data_count_a_bad_sample_once():
    (finding,) = findings(scanned(0, bad_labels(5, 6)), scanned(1, bad_labels(5, 6)))
    assert (finding.samples, finding.ranks) == ((5, 6), ())
    assert finding.title.startswith("2 samples of Pets")


def test_a_rank_with_data_of_its_own_is_named():
    (finding,) = findings(scanned(0), scanned(1, bad_labels(5)))
    assert (finding.samples, finding.rank) == ((5,), 1)


def test_a_limit_from_another_loader_is_never_an_error():
    (few,) = findings(scanned(0, bad_labels(5, assumed=True)))
    (all_of_them,) = findings(scanned(0, bad_labels(*range(100), assumed=True)))
    assert (few.severity, all_of_them.severity, all_of_them.samples) == ("warning", "note", ())


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ([ScannedLoader(ending="whole")], "no data: the job made no DataLoader"),
        ([scanned(0, parts=2), scanned(1, parts=2)], "all 200 samples on 2 ranks. Tested"),
        ([scanned(0, parts=2)], "all 100 samples on this node"),
        (
            [scanned(0, read_all_parts=True), scanned(1, read_all_parts=True)],
            "all 100 samples. Tested",
        ),
        ([scanned(0, read=40, ending="budget")], "40 of 100 samples; the time ran out"),
        ([scanned(0, tested=())], "No limit of the model could be traced"),
    ],
)
def test_coverage(facts, words):
    assert words in coverage(scan_of(facts))


def inputs(rank, digests=(1, 2, 3, 4, 5, 6), group=(0, 1), **details):
    return FirstInputs(origin=Origin(ranks=(rank,)), group=group, inputs=digests, **details)


def test_ranks_are_compared_only_within_their_group():
    assert findings(inputs(0), inputs(1))[0].code == "duplicate-samples"
    assert not findings(inputs(0, group=(0, 2)), inputs(1, group=(1, 3)))


def test_equal_inputs_are_not_always_a_fault():
    assert not findings(inputs(0, (7,) * 6), inputs(1, (7,) * 6))  # one whole graph in each step
    assert not findings(inputs(0, losses=(1.0,)), inputs(1, losses=(2.0,)))  # each does a part
    assert findings(inputs(0, losses=(1.0,), has_dropout=True), inputs(1, losses=(2.0,)))


def test_ranks_that_each_shuffle_a_whole_stream():
    def stream(rank, rows):
        return EpochStart(
            origin=Origin(ranks=(rank,)),
            loader=Loader(dataset="Logs", iterable=True),
            name=0,
            epoch=0,
            trained=True,
            exhausted=True,
            readers=(WorkerSamples(worker=0, samples=100, rows=tuple(rows)),),
        )

    ranks = inputs(0), inputs(1, (9, 8, 7, 6, 5, 4))
    (finding,) = findings(*ranks, stream(0, range(100)), stream(1, range(99, -1, -1)))
    assert finding.title == "every rank reads all of Logs, each in another order"
    assert not findings(*ranks, stream(0, range(100)), stream(1, range(100, 200)))


@pytest.mark.parametrize("pool", [50, 500, 5_000, 30_000])
def test_overlap_tells_a_reshuffle_from_sampling_with_replacement(pool):
    draw, kept = random.Random(pool), min(pool, 1024)
    for _ in range(20):
        assert not _repeated_samples.reshuffled(
            *(draw.choices(range(pool), k=kept) for _ in "ab"), pool
        )
    assert _repeated_samples.reshuffled(*(draw.sample(range(pool), kept) for _ in "ab"), pool)
