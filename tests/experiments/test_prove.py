"""`--prove` applies a fix from outside, and says only what it measured."""

import sys
from pathlib import Path

import msgspec
import pytest

import jobs
from torchmedic.experiments import proving, sandbox
from torchmedic.experiments.proving_verdict import verdict
from torchmedic.experiments.trial import Trial
from torchmedic.model.findings import Diagnosis, Finding, Proved
from torchmedic.model.settings import Settings
from torchmedic.model.user import User
from torchmedic.probe.schema.timed_run import TimedRun
from torchmedic.probe.schema.waste import AnomalyMode, TrainingSpan
from torchmedic.sources.run_folder.fact_files import read_fact_files
from torchmedic.sources.run_folder.files import decoded
from torchmedic.supervisor import folder

pytestmark = pytest.mark.warm

JOB = """
    import os, torch
    from torch.utils.data import DataLoader

    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(torch.randn(16, 4), 4, shuffle=True, num_workers=1)
    for epoch in range(100):
        batches = iter(loader)
        pids = [worker.pid for worker in batches._workers]
        print("epoch", torch.is_anomaly_enabled(), len(str(torch.ones(99))), *pids, flush=True)
        for x in batches:
            optimizer.zero_grad()
            model(x).pow(2).mean().backward()
            optimizer.step()
"""
# Stands in for a job, to test the rounds without importing torch a dozen times.
TIMED = """
    import json, os, sys
    plan = json.load(open(os.environ["TORCHMEDIC_TRIAL_PLAN"]))
    if "no_printing" in plan["patch"]:
        sys.exit(3)
    seconds = 1.0 if "no_anomaly" in plan["patch"] else 2.9
    run = {"steps": 10, "seconds": seconds, "last_step": 13, "weights": "abc"}
    json.dump(run, open(os.environ["TORCHMEDIC_PROBE_FOLDER"] + "/host-1.timed_run", "w"))
"""


def trial_of(source):
    return Trial([sys.executable, jobs.script(source)], sandbox.NONE, Settings())


@pytest.mark.skipif(sys.platform != "linux", reason="the job has no main guard")
def test_the_fixes_take_effect_and_leave_the_weights_alone():
    def run(patch):
        place = folder.create("out")
        plan = {"kind": "prove", "warm_up": 1, "least": 7, "most": 99, "patch": patch}
        assert trial_of(JOB).run(place, plan).status == 0
        output = (place.record / "output.0.log").read_text()
        epochs = [line.partition("epoch ")[2].split() for line in output.splitlines()]
        return decoded(next(place.record.glob("probe/*.timed_run")), TimedRun), [
            e for e in epochs if e
        ]

    unchanged, before = run({})
    changed, after = run({"no_anomaly": 1, "no_printing": 1, "persistent": 1, "workers": 2})
    assert (unchanged.steps, unchanged.restarts) == (changed.steps, changed.restarts) == (8, 2)
    assert unchanged.weights == changed.weights is not None
    assert (before[0][0], after[0][0]) == ("True", "False")
    assert int(after[0][1]) < 50 < int(before[0][1])
    assert len({pid for epoch in before for pid in epoch[2:]}) == 3
    assert len({pid for epoch in after for pid in epoch[2:]}) == len(after[0][2:]) == 2


def found(*codes):
    words = {"severity": "warning", "confidence": "confirmed", "explanation": "", "fix": ""}
    findings = tuple(Finding(code=code, title=code, **words) for code in codes)
    return Diagnosis(outcome="degraded", findings=findings)


def test_runs_take_turns_and_a_fix_that_breaks_the_job_leaves_a_gap():
    diagnosis, told = found("anomaly-mode-on", "tensor-printing", "host-sync"), []
    place = folder.create("out")
    proved = proving.prove(trial_of(TIMED), place, diagnosis, 10, User(tell=told.append))
    (fact,) = proved.facts
    proof = fact.proof
    assert (fact.code, proof.summary) == ("anomaly-mode-on", "2.9x faster, same weights")
    (gap,) = proved.gaps
    assert "tensor-printing was not measured" in gap
    assert "status 3" in gap
    assert (place.record / "probe" / proving.GAPS_FILE).read_text() == f"{gap}\n"
    assert "host-sync" in told[0]
    turns = ["unchanged" in line for line in told[1:]]
    assert turns == [True, False, False, False, True, True, False]
    assert [each.proof for each in read_fact_files(place.record) if isinstance(each, Proved)] == [
        proof
    ]
    assert len(list(Path(place.record).glob("proof-*"))) == 7


def test_a_job_with_ranks_on_another_node_is_not_launched_again():
    place = folder.create("out")
    fact = AnomalyMode(span=TrainingSpan(seconds=1.0, steps=10, world=2))
    sheet = {"rank": 0, "launch": "", "parent": "", "anomaly": [fact]}
    (place.record / "probe" / "host-1.anomaly.json").write_bytes(msgspec.json.encode(sheet))
    (gap,) = proving.prove(trial_of(TIMED), place, found("anomaly-mode-on"), 10, User()).gaps
    assert "needs all 2 ranks" in gap
    assert not list(place.record.glob("proof-*"))


def runs(*seconds, weights="aaaaa"):
    pairs = zip(seconds, weights, strict=False)
    return [TimedRun(steps=1, seconds=each, last_step=2, weights=digest) for each, digest in pairs]


@pytest.mark.parametrize(
    ("before", "after", "proven", "same", "words"),
    [
        (runs(3, 3.1, 2.9), runs(1, 1, 1.1), True, True, "3.0x faster, same weights"),
        (runs(3, 4, 2), runs(2, 2.1, 1.9), False, True, "not proven"),
        (runs(3, 3, 3), runs(2.95, 2.95, 2.95), False, True, "not proven"),
        (runs(1, 1, 1), runs(2, 2, 2), False, True, "it got slower"),
        (runs(3, 3, 30, 3, 3), runs(1, 1, 1, 1, 1), True, True, "3.0x faster"),
        (runs(3, 3, 3), runs(1, 1, 1, weights="bbb"), True, False, "different weights"),
        (runs(3, 3, 3, weights="abc"), runs(1, 1, 1), True, None, "between identical runs"),
        (runs(3, weights=[None]), runs(1), True, None, "could not be read"),
    ],
)
def test_a_verdict_says_what_the_runs_show(before, after, proven, same, words):
    proof = verdict("a change", before, after)
    assert (proof.proven, proof.same_weights) == (proven, same)
    assert words in proof.summary
