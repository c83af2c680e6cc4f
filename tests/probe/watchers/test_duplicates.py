"""`duplicate-samples` among a loader's workers. The ranks' case is in tests/cases."""

import sys
from pathlib import Path

import pytest

import jobs
from known_cases import CASES
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.duplicates import EpochStart
from torchmedic.rules.training.duplicate_samples import diagnose
from torchmedic.sources.run_folder import latest_record
from torchmedic.sources.run_folder.fact_files import read_fact_files

pytestmark = pytest.mark.warm


def by_dataset(scenarios):
    result = jobs.watched(sys.executable, str(CASES / "duplicate-samples/workers.py"), scenarios)
    assert (result.status, result.report["gaps"]) == (0, [])
    record = latest_record(Path("out"))
    assert not list(record.glob("probe/*draws*"))
    epochs = Evidence(read_fact_files(record)).of(EpochStart)
    found = {}
    for name in {each.loader.dataset for each in epochs}:
        own = Evidence(each for each in epochs if each.loader.dataset == name)
        found[name] = next((claim.finding for claim in diagnose.find(own)), None)
    return result, found


def test_workers_that_repeat_each_other():
    result, found = by_dataset("faults")
    findings = result.report["findings"]
    assert {each["code"] for each in findings} == {"duplicate-samples"}
    lines = {each["location"]["line"] for each in findings}
    assert {each.location.line for each in found.values() if each} <= lines
    for name, said, line in [
        ("Whole", "same samples of Whole", "def __iter__"),
        ("Reshuffled", "same samples of Reshuffled", "def __iter__"),
        ("Augmented", "same samples of Augmented", "def __iter__"),
        ("Held", "same numbers from `Held.rng`", "default_rng(0)"),
        ("InTransform", "same numbers from `Jitter.state`", "RandomState()"),
        ("ConstantSeed", "same numbers from `numpy.random`", "np.random.seed(0)"),
        ("SameEachEpoch", "in each epoch", "np.random.seed(worker)"),
    ]:
        assert said in found[name].title and line in found[name].location.code
        assert found[name].severity == "warning"


def test_healthy_look_alikes():
    result, found = by_dataset("healthy")
    assert result.report["outcome"] == "healthy"
    assert {"Sharded", "Resampled", "Constant", "PerSample", "Reseeded", "Evaluated"} <= set(found)
    assert not any(found.values())
