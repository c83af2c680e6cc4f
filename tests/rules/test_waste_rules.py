"""When the waste in a live run is worth a warning, on hand-built facts."""

from dataclasses import replace

import pytest

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Line
from torchmedic.model.findings import Proof, Proved
from torchmedic.model.settings import Settings
from torchmedic.probe.schema import waste
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.errors import Raised

LINE = Frame(file="train.py", line=7, function="main", code="trainer.train()", own=True)
LINES = (waste.LineCost(frame=LINE, seconds=1.0, calls=100, name=".item()"),)


def span(seconds, steps=100, **more):
    given = {"batches": steps, "stack_samples": 200, "ran": seconds, "cores": 8, **more}
    return waste.TrainingSpan(seconds=seconds, steps=steps, **given)


def findings_of(*facts):
    return judge(Evidence(facts), Settings()).findings


def waiting(seconds, during, /, rank=None, **loader):
    origin = Origin(ranks=() if rank is None else (rank,), live=True)
    loaders = (waste.LoaderTiming(built=LINE, **loader),)
    return waste.DataWait(span=during, seconds=seconds, loaders=loaders, origin=origin)


def respawns(seconds, quiet, starts, during, **more):
    return waste.Respawns(
        span=during, seconds=seconds, quiet_seconds=quiet, starts=starts, workers=2, **more
    )


def printing(seconds, cpu, during):
    return waste.Printing(span=during, seconds=seconds, cpu_seconds=cpu, calls=100, lines=LINES)


def reads(calls, on_device=True):
    during = span(60, on_device=on_device)
    return waste.HostReads(
        span=during, seconds=0.1, steps=2, step_seconds=0.2, calls=calls, lines=LINES
    )


def recompiles(times, seconds, during, **more):
    return waste.Recompiles(span=during, seconds=seconds, function=LINE, times=times, **more)


SLOW_WORKERS = {"workers": 2, "batches": 50, "seconds": 20.0}
PROFILED = span(0.05, 10, cut_short=True)
CASES = {
    "a short run that mostly loads": (waiting(1.5, span(2)), "input-bound"),
    "a short run that loads for a third": (waiting(0.7, span(2)), None),
    "a long run that loads for a third": (waiting(70, span(200)), "input-bound"),
    "one stall": (replace(waiting(20, span(22)), longest=19.9), None),
    "tiny steps": (waiting(20, span(30, steps=100_000)), None),
    "tiny steps on a busy machine": (waiting(8, span(10, 1000, ran=2, queued=8)), None),
    "slow workers": (waiting(15, span(20, ran=5), ran=20, **SLOW_WORKERS), "input-bound"),
    "workers without a core": (
        waiting(15, span(20, ran=5), ran=4, queued=16, **SLOW_WORKERS),
        None,
    ),
    "slow starts": (respawns(3, 3, 4, span(4)), "worker-respawn"),
    "forks on a busy machine": (respawns(3, 0.3, 10, span(4)), None),
    "slow starts in a long run": (respawns(30, 30, 10, span(3000)), None),
    "a profile within the first epoch": (
        respawns(0, 0, 1, PROFILED, first_seconds=2, epoch_batches=50),
        "worker-respawn",
    ),
    "a profile within a long first epoch": (
        respawns(0, 0, 1, PROFILED, first_seconds=2, epoch_batches=50_000),
        None,
    ),
    "printing": (printing(1, 1, span(2)), "tensor-printing"),
    "a little printing on a busy machine": (printing(1, 0.1, span(2)), None),
    "many reads": (reads(200), "host-sync"),
    "a few reads": (reads(6), None),
    "reads without a device": (reads(200, on_device=False), None),
    "recompiles": (recompiles(20, 40, span(100)), "recompilation"),
    "a few buckets in a long run": (recompiles(6, 40, span(10_000)), None),
    "the limit in a long run": (recompiles(7, 40, span(10_000), limit=8), "recompilation"),
}


@pytest.mark.parametrize(("fact", "code"), CASES.values(), ids=CASES)
def test_only_waste_that_matters_is_a_warning(fact, code):
    findings = findings_of(fact)
    assert [finding.code for finding in findings] == [code] * bool(code)
    assert all(each.severity == "warning" and 0 < each.share <= 1 for each in findings)


def test_a_rank_is_named_unless_all_wait():
    both = [waiting(15, span(20, world=2), rank) for rank in (0, 1)]
    assert (findings_of(*both)[0].ranks, findings_of(both[1])[0].ranks) == ((), (1,))


def test_advice_fits_the_loader():
    assert "`dataloader_num_workers=3` in" in findings_of(waiting(15, span(20)))[0].fix
    assert "Split the stream" in findings_of(waiting(15, span(20), iterable=True))[0].fix
    assert "mostly waits" in findings_of(waiting(15, span(20, ran=5)))[0].fix
    full = waiting(15, span(20, ran=5, cores=2), ran=20, **SLOW_WORKERS)
    assert "More workers would not help" in findings_of(full)[0].fix


ANOMALY = waste.AnomalyMode(
    span=span(100, stack_samples=900), seconds=30, on_seconds=100, switched=LINE
)


def test_anomaly_mode_that_costs_little_is_a_note_except_on_a_device():
    cheap = replace(ANOMALY, seconds=0.5)
    on_device = replace(cheap, span=replace(cheap.span, on_device=True))
    severities = [findings_of(fact)[0].severity for fact in (ANOMALY, cheap, on_device)]
    assert severities == ["warning", "note", "warning"]


def test_the_cost_of_anomaly_mode_is_a_lower_bound_until_it_is_proven():
    proof = Proof(before=0.4, after=0.1, spread=0.01, unit="s", same_weights=True, proven=True)
    for proven, words in ((False, "at least 30% of the run"), (True, "takes 75% of each step")):
        proved = Proved(code="anomaly-mode-on", proof=replace(proof, proven=proven))
        assert words in findings_of(ANOMALY, proved)[0].title


def test_anomaly_mode_is_not_blamed_for_the_failure_that_it_was_to_find():
    failure = Raised(type="RuntimeError", message="Function 'LogBackward0' returned nan values")
    assert "anomaly-mode-on" not in [finding.code for finding in findings_of(ANOMALY, failure)]


def test_a_brief_use_overrules_the_warning_that_torch_prints():
    printed = Line(text="UserWarning: Anomaly Detection has been enabled.")
    assert findings_of(printed) != ()
    assert findings_of(printed, replace(ANOMALY, seconds=0.01, on_seconds=0.03)) == ()


def test_a_saved_proof_is_attached_to_its_finding():
    proof = Proof(before=2, after=1, spread=0.1, unit="seconds per step", same_weights=True)
    findings = findings_of(ANOMALY, reads(200), Proved(code="anomaly-mode-on", proof=proof))
    assert {each.code: each.proof for each in findings} == {
        "anomaly-mode-on": proof,
        "host-sync": None,
    }
