"""`torchmedic check` on real jobs. Each job holds many scenarios, since starting one is slow."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
from known_cases import CASES

pytestmark = pytest.mark.warm

JOBS = CASES / "preflight"


def check(*command, flags=()):
    return jobs.plain(*jobs.TORCHMEDIC, "check", "--out", "out", *flags, "--", *map(str, command))


def bad_samples(report):
    found = {}
    for each in (each for loader in report["scan"]["loaders"] for each in loader["bad"]):
        found.setdefault((each["dataset"].split()[0], each["kind"]), []).extend(each["samples"])
    return {key: sorted(samples) for key, samples in found.items()}


def alarms(report):
    return {each["code"]: each for each in report["findings"] if each["severity"] != "note"}


def test_every_kind_of_bad_sample_is_found():
    result = check(sys.executable, JOBS / "kinds.py", "faults", flags=["--steps", "99"])
    report = result.report
    assert (result.status, report["outcome"], report["gaps"]) == (1, "degraded", [])
    assert bad_samples(report) == {
        ("Labels", "label"): [20, 41],
        ("Shifted", "label"): [33],
        ("Inner", "label"): [7],
        ("Texts", "embedding"): [30],
        ("Texts", "position"): [45],
        ("Waves", "position"): [44],
        ("Gaps", "non-finite"): [25, 60],
        ("Targets", "probability"): [39],
        ("Weighted", "index"): [52],
        ("Files", "load"): [17, 18, 63],
        ("Shapes", "collate"): [22, 47, 57],
        ("Fatal", "fatal"): [120],
        ("Fatal", "label"): [131],
        ("Stream", "label"): ["worker 1 #30"],
    }
    assert report["scan"]["complete"] and report["scan"]["samples"] == 1009
    found = alarms(report)
    assert {code: each["samples"] for code, each in found.items()} == {
        "label-out-of-range": [20, 41],
        "embedding-index-out-of-range": [30],
        "sequence-too-long": [45],
        "non-finite": [25, 60],
        "probability-out-of-range": [39],
        "index-out-of-range": [52],
        "sample-load-error": [17, 18, 63],
        "collate-mismatch": [22, 47, 57],
        "worker-killed": [120],
        "single-sample-batch": [],
    }
    assert "cross_entropy" in found["label-out-of-range"]["location"]["code"]
    assert "raise OSError" in found["sample-load-error"]["location"]["code"]
    assert "SIGSEGV" in found["worker-killed"]["title"]
    assert "65 samples in batches of 8" in found["single-sample-batch"]["title"]
    again = jobs.plain(*jobs.TORCHMEDIC, "explain", "--format", "json", "out")
    assert (again.status, json.loads(again.stdout)) == (1, report)


def test_what_the_job_deals_with_itself_is_no_alarm():
    result = check(sys.executable, JOBS / "kinds.py", "look_alikes", flags=["--steps", "99"])
    report = result.report
    assert (result.status, alarms(report), report["gaps"]) == (0, {}, [])
    # Behind an `if` that was never taken, a flaw is a note.
    assert set(bad_samples(report)) == {("CutIfLong", "position"), ("Skipping", "label")}
    tested = {each["dataset"]: each["tested"] for each in report["scan"]["loaders"]}
    assert all("label" in tested[name] for name in ("Remapped", "Selected", "NextToken"))
    assert "label" not in tested["ThroughNumpy"] + tested["Pointer"]


def test_trainer_with_masking_and_an_evaluation_set():
    pytest.importorskip("transformers")
    found = alarms(check(sys.executable, JOBS / "trainer.py").report)
    assert list(found) == ["embedding-index-out-of-range", "sequence-too-long"]
    token, length = found.values()
    assert token["samples"] == [100, 500] and "41 rows" in token["fix"]
    assert (length["samples"], length["severity"]) == ([11], "warning")
    assert "23 tokens, but the model has positions for 22" in length["title"]


def test_an_early_crash_and_the_scan_are_one_finding():
    Path("kept.txt").write_text("mine")
    result = check(sys.executable, JOBS / "early_crash.py")
    (finding,) = result.report["findings"]
    assert (finding["code"], finding["samples"]) == ("label-out-of-range", [2, 90, 170])
    assert (result.status, result.report["outcome"]) == (1, "failed")
    assert "scanned all 200 samples" in result.stdout
    assert Path("kept.txt").read_text() == "mine"


def test_ranks_share_the_reading():
    report = check(sys.executable, JOBS / "ranks.py").report
    (finding,), (loader,) = report["findings"], report["scan"]["loaders"]
    assert (finding["samples"], finding["rank"]) == ([301, 350], None)
    assert (loader["samples"], loader["total"], loader["ranks"]) == (400, 400, 2)


def test_an_endless_stream_is_read_for_the_budget_under_a_bar(monkeypatch):
    source = """
        import itertools, torch
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                return itertools.repeat(torch.ones(4))
        model = torch.nn.Linear(4, 1)
        for x in torch.utils.data.DataLoader(Endless(), 4):
            model(x).sum().backward()
    """
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    command = [*jobs.TORCHMEDIC, "check", "--out", "out", "--budget", "2", jobs.script(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, text=True) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
        os.close(ours)
        printed = " ".join(process.stdout.read().split())
    assert process.returncode == 0
    assert b" samples" in shown
    assert "scanned the first" in printed and "the time ran out" in printed


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["--time-limit", "0.5"], "import time; time.sleep(200)", "`--time-limit` gives it longer"),
        ([], "pass", "nothing was checked"),
    ],
)
def test_a_job_that_never_trains_is_not_passed(flags, code, said):
    result = check(sys.executable, "-c", code, flags=flags)
    assert result.status == 2
    assert said in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "name the command"),
        (["--steps", "0", "x"], "above 0"),
        (["--budget", "0"], "budget"),
    ],
)
def test_bad_arguments(arguments, said):
    result = jobs.plain(*jobs.TORCHMEDIC, "check", *arguments)
    assert result.status == 2 and said in result.stderr
