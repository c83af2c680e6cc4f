"""Run folders that a release wrote. They stay as they are: every later release must read them."""

import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchmedic
from torchmedic.api.reporting import page
from torchmedic.diagnosis.judge import judge, read_options
from torchmedic.model.settings import Settings
from torchmedic.reports.json_report import as_json
from torchmedic.sources.run_folder import read_run_folder

RUNS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*/*/"))


def essence(report):
    """Wording may improve. What was found, and where, may not change."""
    kept = ("code", "severity", "rank", "step", "samples", "module")
    findings = [
        (*(each[name] for name in kept), each["location"]["line"], each["proof"] is None)
        for each in report["findings"]
    ]
    time, memory, scan = (report[name] or {} for name in ("time", "memory", "scan"))
    figures = time.get("step_seconds"), memory.get("at_peak"), scan.get("samples")
    return report["outcome"], report["steps"], findings, figures


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stored_run_gives_its_diagnosis(run):
    stored = json.loads((run / "report.json").read_text())
    fresh = json.loads(as_json(torchmedic.explain(run)))
    assert stored["findings"]
    assert essence(fresh) == essence(stored)
    assert [gap for gap in fresh["gaps"] if "damaged" in gap] == []


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(RUNS), st.integers().map(random.Random))
def test_whatever_a_kill_or_a_full_disk_leaves_is_read(run, chance):
    shutil.rmtree("left", ignore_errors=True)
    shutil.copytree(run, "left")
    for file in sorted(Path("left").rglob("*")):
        if file.is_file() and file != Path("left/record-1/run.json") and chance.random() < 0.3:
            content = file.read_bytes()
            file.unlink()
            if chance.random() < 0.7:
                file.write_bytes(content[: chance.randint(0, len(content))])
    evidence = read_run_folder("left", read_options(Settings()))
    diagnosis = judge(evidence, Settings())
    stored = json.loads((run / "report.json").read_text())
    assert not (stored["outcome"] == "failed" and diagnosis.outcome == "healthy")
    assert b"<html" in page(diagnosis, evidence, charts=False)
