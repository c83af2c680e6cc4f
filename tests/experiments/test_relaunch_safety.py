"""What the commands that launch a job again do and say, where the sandbox stands in its way."""

import json
import socket
import threading
from pathlib import Path

import pytest

import jobs
from torchmedic.api.checking import CheckOptions, check
from torchmedic.experiments import launching, relaunch, sandbox
from torchmedic.model.run_folder import Launch
from torchmedic.model.user import User

# It tells a server of its start, and meets a bad label.
REPORTS_TO_A_SERVER = """
    import os, socket
    try:
        socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))).recv(1)
    except OSError:
        if not os.environ.get("TOLERATE"):
            raise
    import torch
    labels = torch.zeros(8).long()
    labels[5] = 3
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.utils.data.TensorDataset(torch.randn(8, 4), labels)
    for x, y in torch.utils.data.DataLoader(data, 2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def _needs_a_sandbox():
    if (found := sandbox.best_available()).kind == "none":
        pytest.skip(found.limits)


@pytest.fixture
def visits(monkeypatch):
    seen = []

    def serve():
        with pytest.raises(OSError, match="Invalid argument"):
            while True:
                with server.accept()[0]:
                    seen.append(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("PORT", str(server.getsockname()[1]))
        thread = threading.Thread(target=serve)
        thread.start()
        yield seen
        server.shutdown(socket.SHUT_RDWR)
        thread.join()


def launched(name, *words, **options):
    return jobs.plain(*jobs.TORCHMEDIC, name, "--out", "again", *words, **options)


def said(result):
    return " ".join((result.stdout + result.stderr).split())


def test_a_job_that_needs_a_server_is_not_blamed(visits, monkeypatch):
    train = jobs.script(REPORTS_TO_A_SERVER)
    first = jobs.watched("python", train, flags=["--replay"])
    assert first.finding["code"] == "label-out-of-range"
    assert first.report["replay"]["verdict"] == "unknown"
    for words in (["replay", "out"], ["check", train], ["profile", "--prove", train]):
        result = launched(*words)
        assert result.status == 2
        assert "kept the job from reaching 127.0.0.1:" in said(result)
        assert "--network" in said(result)
        report = json.loads(Path("again/report.json").read_text())
        assert (report["outcome"], report["findings"]) == ("unknown", [])
    assert "--network" in said(jobs.plain(*jobs.TORCHMEDIC, "explain", "again"))
    assert len(visits) == 1
    assert launched("replay", "--network", "out").status == 1
    assert len(visits) == 2
    monkeypatch.setenv("TOLERATE", "1")
    result = launched("check", train)
    assert "label-out-of-range" in result.stdout
    assert "kept the job from reaching" in said(result)
    assert len(visits) == 2


def test_a_job_that_waits_for_a_server_is_ended(visits, monkeypatch):
    monkeypatch.setattr(launching, "RETRY_SECONDS", 1.0)
    monkeypatch.setattr(launching, "MAX_IDLE_SHARE", 0.5)
    waits = ["bash", "-c", "until echo > /dev/tcp/127.0.0.1/$PORT; do sleep 0.2; done"]
    checked = check(waits, CheckOptions(steps=1, budget=1, time_limit=60, hang_after=60), User())
    (gap,) = checked.diagnosis.gaps
    assert "could not go on, as the sandbox kept the job from reaching 127.0.0.1:" in gap
    assert not visits


def test_a_file_that_is_not_in_the_hubs_cache_needs_the_network(monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    fetch = "import huggingface_hub as hub; hub.hf_hub_download('me/tiny', 'config.json')"
    result = launched("check", "python", "-c", fetch)
    assert result.status == 2
    assert "Pass --network to allow the download" in said(result)
    assert "download-failed" not in result.stdout
    offline = "import os, sys; sys.exit('HF_HUB_OFFLINE' in os.environ)"
    assert "nothing was checked" in said(launched("check", "--network", "python", "-c", offline))


@pytest.mark.parametrize("name", ["check", "profile"])
def test_without_a_sandbox_it_asks(name, monkeypatch):
    monkeypatch.setenv(sandbox.CHOICE, "none")
    refused = launched(name, "touch", "made")
    assert (refused.status, Path("made").exists()) == (2, False)
    assert "--no-sandbox" in refused.stderr
    launched(name, "touch", "made", input="y\n")
    launched(name, "--no-sandbox", "touch", "also")
    assert (Path("made").exists(), Path("also").exists()) == (True, True)


def test_a_script_that_calls_srun_is_stopped(tmp_path):
    Path("srun").write_text("#!/bin/sh\nexit 0\n")
    Path("srun").chmod(0o755)
    result = launched("profile", "sh", "-c", "./srun python train.py; sleep 200")
    assert result.status == 2
    assert "starts tasks through `srun`" in said(result)
    assert "no fault found" not in said(result)


def test_one_task_of_several_needs_the_network(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "Pass --network" in launched("check", "true").stderr


def test_a_write_that_landlock_denies_is_not_the_jobs_fault(monkeypatch):
    monkeypatch.setenv(sandbox.CHOICE, "landlock")
    if (found := sandbox.best_available()).kind == "none":
        pytest.skip(found.limits)
    database = ["python", "-c", "import sqlite3; sqlite3.connect('results.db')"]
    for command in (database, ["sh", "-c", "mkdir logs"]):
        result = launched("check", *command)
        assert result.status == 2
        assert "can only deny one of its writes" in said(result)


def test_an_old_allocations_variables_are_not_restored(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    then = {"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_PROCID": "3", "PYTHONHASHSEED": "1"}
    launch = Launch(format=1, torchmedic="", environment=then)
    assert relaunch.recorded_variables(launch) == {"PYTHONHASHSEED": "1"}
    assert "CUDA_VISIBLE_DEVICES stays 0, as it is now (then 6,7)" in relaunch.differences(launch)
    on_cpu = Launch(format=1, torchmedic="", environment={"CUDA_VISIBLE_DEVICES": ""})
    assert relaunch.recorded_variables(on_cpu) == on_cpu.environment
