import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import jobs
from many_ranks import write_live_run
from torchmedic import cli
from torchmedic.api.status import find, status_of
from torchmedic.reports.status_table import as_text

WAITING_JOB = """
    import sys, time, torch
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(40):
        x = torch.randn(16, 4)
        if step == 39 and "nan" in sys.argv:
            x[0, 0] = float("nan")
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        time.sleep(0.04)
    print(loss.item(), flush=True)
    sys.stdin.read()
"""


def shown(capsys, *arguments):
    assert cli.main(["status", *arguments]) == 0
    return capsys.readouterr().out


def status_when(capsys, holds):
    deadline = time.monotonic() + jobs.SECONDS
    while not holds(status := json.loads(shown(capsys, "--format=json"))):
        assert time.monotonic() < deadline, status
        time.sleep(0.1)
    return status


def is_waiting(status):
    return any(rank["location"] and rank["location"]["line"] == 16 for rank in status["ranks"])


def test_a_job_is_shown_where_it_stands_and_then_as_ended(capsys):
    with jobs.started(
        sys.executable, jobs.script(WAITING_JOB), "--token", "hf_" + "aB3" * 12
    ) as job:
        loss = float(job.stdout.readline())
        status = status_when(capsys, is_waiting)
        [rank] = status["ranks"]
        assert (status["state"], rank["step"], rank["loss"]) == ("running", 40, pytest.approx(loss))
        assert rank["location"]["code"] == "sys.stdin.read()"
        assert rank["step_seconds"] > 0.02
        assert rank["losses"][0] > 10 * loss
        assert dict(rank["memory"])["cpu"] > 1 << 20
        text = shown(capsys, "out")
        assert "train.py:16" in text
        assert "no finding so far" in text
        assert "aB3" not in text + json.dumps(status)
        job.communicate("")
    assert ", healthy\n" in shown(capsys, "--watch", "out")
    assert not list(Path("out").rglob("*.alive"))


def test_a_job_that_was_killed_whole_is_lost_and_keeps_its_findings(capsys):
    with jobs.started(sys.executable, jobs.script(WAITING_JOB), "nan") as job:
        job.stdout.readline()
        status_when(capsys, lambda status: status["findings"] and is_waiting(status))
        os.killpg(job.pid, signal.SIGKILL)
    status = status_when(capsys, lambda status: status["state"] != "running")
    assert (status["state"], status["ranks"][0]["state"]) == ("lost", "lost")
    assert status["findings"][0]["step"] == 39
    assert "torchmedic explain out" in shown(capsys)


def test_a_thousand_ranks_fit_one_screen_with_the_odd_ones_first(capsys):
    write_live_run(Path("out"), 1000, stuck=617, lost=3)
    lines = shown(capsys).splitlines()
    assert len(lines) < 20
    lost, _, stuck, stuck_at, rest = (line.split() for line in lines[4:9])
    assert (lost[:2], lost[-1]) == (["3", "node0"], "lost")
    assert (stuck[:2], stuck_at[1]) == (["617", "node77"], "data.py:12")
    assert rest[:4] == ["998", "ranks", "125", "hosts"]
    assert len(json.loads(shown(capsys, "--format=json"))["ranks"]) == 1000


def test_a_job_on_another_machine_is_lost_once_it_is_silent(capsys):
    write_live_run(Path("out"), 2)
    assert "running" in shown(capsys)
    for path in Path("out").rglob("*"):
        os.utime(path, (0, time.time() - 600))
    assert "no sign of life for 10 minutes" in shown(capsys)


def test_long_names_of_a_folder_and_a_host_fit_80_columns():
    write_live_run(Path("outputs/2026-12-31/resnet-baseline-sweep/seed-0"), 1, lost=0)
    found = status_of(find("outputs/2026-12-31/resnet-baseline-sweep/seed-0"))
    rank = replace(found.ranks[0], host="trainer-worker-0-7d9c5b6f4-x2k9q", losses=(3, 2) * 5)
    text = as_text(replace(found, state="lost", ranks=(rank,)), 80)
    assert rank.host in text
    assert max(map(len, text.splitlines())) <= 80


def test_watching_waits_for_the_report_that_follows_the_end(capsys, monkeypatch):
    jobs.watched("sh", "-c", "exit 3")
    report = Path("out/report.json").rename("later.json")
    monkeypatch.setattr(time, "sleep", lambda _: report.rename("out/report.json"))
    monkeypatch.setattr(cli.status, "REPORT_SECONDS", jobs.SECONDS)
    before, _, after = shown(capsys, "--watch", "out").partition(", failed\n")
    assert "torchmedic explain out" in before
    assert "exited with status 3" in after


@pytest.mark.parametrize("arguments", [[], ["nowhere"], ["."]])
def test_no_run_is_one_line(arguments, capsys):
    assert cli.main(["status", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1
