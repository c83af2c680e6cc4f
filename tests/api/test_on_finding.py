import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jobs
from torchmedic import api, cli
from torchmedic.api import on_finding
from torchmedic.model.user import User

KEEP = (
    'cat > "draft.$$"; printenv TORCHMEDIC_HEADLINE > headline;'
    ' mv "draft.$$" "$TORCHMEDIC_EVENT.$$.json"'
)
FLAGS = ("--on-finding", KEEP)


def told():
    """Each call's event and report."""
    files = sorted(Path().glob("*.*.json"), key=lambda path: path.stat().st_mtime)
    return [(path.name.partition(".")[0], json.loads(path.read_text())) for path in files]


def await_call():
    deadline = time.monotonic() + jobs.SECONDS
    while not told():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_crash_is_told_once_redacted_and_its_text_is_no_command():
    secret = "hf_" + "aB3" * 12
    job = jobs.script(f"raise ValueError('$(touch ran); `touch ran` {secret}')")
    result = jobs.watched(sys.executable, job, flags=FLAGS)
    assert (result.status, told()) == (1, [("end", result.report)])
    assert "$(touch ran)" in Path("headline").read_text()
    assert not Path("ran").exists()
    assert secret not in json.dumps(told()) + Path("headline").read_text()


def test_the_text_says_which_run_it_is_about():
    jobs.watched("false", flags=("--on-finding", "printenv TORCHMEDIC_TEXT > text"))
    assert Path("text").read_text().split()[-2:] == ["run", str(Path("out").absolute())]


def test_a_job_that_goes_well_starts_nothing():
    assert jobs.watched("true", flags=FLAGS).status == 0
    assert told() == []


@pytest.mark.warm
def test_a_nan_is_told_while_the_job_runs_and_not_again():
    job = jobs.script("""
        import sys, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for value in (1.0, 2.0, float("nan"), 1.0):
            optimizer.zero_grad()
            model(torch.full((4, 2), value)).square().mean().backward()
            optimizer.step()
        sys.stdin.read()
    """)
    with jobs.started(sys.executable, job, flags=FLAGS) as running:
        await_call()
        running.communicate("")
    [(event, report)] = told()
    assert (event, report["findings"][0]["step"], running.returncode) == ("finding", 2, 0)


def test_a_deadlock_is_told_once_for_all_ranks_while_it_lasts():
    job = Path(jobs.__file__).with_name("hanging_job.py")
    with jobs.started(*jobs.torchrun(), job, "branch", flags=(*FLAGS, "--hang-after=3")) as running:
        try:
            deadline = time.monotonic() + jobs.SECONDS
            while "collective-mismatch" not in json.dumps(told()):
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            running.terminate()
            running.communicate()
    firsts = [(event, each["findings"][0]["code"], each["outcome"]) for event, each in told()]
    assert firsts.count(("finding", "collective-mismatch", "hung")) == 1
    assert firsts[-1][0] in ("end", "signal")


def test_the_tasks_of_a_slurm_step_tell_once():
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "3"}
    command = [*jobs.TORCHMEDIC, "run", *FLAGS, sys.executable, jobs.script("1 / 0")]
    tasks = [
        subprocess.Popen(command, env=os.environ | slurm | {"SLURM_PROCID": str(task)})
        for task in range(3)
    ]
    assert [task.wait() for task in tasks] == [1, 1, 1]
    assert [event for event, _ in told()] == ["end"]


def test_a_job_that_ignores_sigterm_is_told_before_it_is_killed(monkeypatch):
    monkeypatch.setattr(on_finding, "SIGNAL_SECONDS", 0.1)
    job = "trap '' TERM; kill $PPID; until [ -e signal.*.json ]; do sleep 0.1; done"
    run = api.run(["sh", "-c", job], api.RunOptions(on_finding=KEEP), User())
    for finish in run.finish:
        finish()
    assert (run.status, [event for event, _ in told()]) == (0, ["signal"])


def test_a_failing_command_changes_neither_output_nor_status():
    result = jobs.watched("sh", "-c", "echo hi; exit 3", flags=("--on-finding", "echo no; exit 9"))
    assert (result.status, result.stdout) == (3, "hi\n")
    assert "the on-finding command ended with status 9" in result.stderr
    assert Path("out/record-1/on-finding.0.log").read_text() == "no\n"


def test_a_slow_command_is_left_running(monkeypatch):
    monkeypatch.setattr(on_finding, "WAIT_SECONDS", 0.1)
    said = []
    slow = f"until [ -e go ]; do sleep 0.1; done; {KEEP}"
    [wait] = api.run(["false"], api.RunOptions(on_finding=slow), User(tell=said.append)).finish
    wait()
    Path("go").touch()
    await_call()
    assert "still running" in said[-1]


def test_the_setting_is_refused_in_a_file_that_anyone_may_write(capsys):
    settings = Path("pyproject.toml")
    settings.write_text(f"[tool.torchmedic]\non-finding = '{KEEP}'\n")
    settings.chmod(0o666)
    assert cli.main(["run", "false"]) == 2
    assert ("may write to it" in capsys.readouterr().err, told()) == (True, [])
    settings.chmod(0o644)
    assert jobs.watched("false").status == 1
    assert len(told()) == 1
