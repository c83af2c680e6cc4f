"""Output that could not be written is a failure, of the job and of torchmedic's own commands."""

import errno
import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

import jobs
from torchmedic.supervisor import relay_process

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
TORCHMEDIC = " ".join(jobs.TORCHMEDIC)


def shell(line, **options):
    return jobs.plain("bash", "-c", line, **options)


@pytest.mark.parametrize(
    ("redirect", "stream", "job_status", "status"),
    [
        (">/dev/full", "standard output", 0, 1),
        ("2>/dev/full", "standard error", 0, 1),
        ("&>/dev/full", "output", 7, 7),
    ],
)
def test_a_full_disk_fails_the_run_and_the_job_goes_on(redirect, stream, job_status, status):
    job = f"echo loss; echo warn >&2; sleep 0.1; echo more; touch ended; exit {job_status}"
    result = shell(f"{TORCHMEDIC} run --out out sh -c '{job}' {redirect}")
    assert (result.status, result.report["outcome"]) == (status, "failed")
    titles = [finding["title"] for finding in result.report["findings"]]
    assert f"the job's {stream} could not be written: No space left on device" in titles
    assert Path("ended").exists()
    assert any("more" in log.read_text() for log in Path("out/record-1").glob("*.log"))
    if stream == "standard output":
        assert result.stderr.count("output cannot be written (No space left on device)") == 1
        assert "error[output-lost]" in result.stderr and "lacks 10 bytes" in result.stderr


def test_a_full_disk_that_the_job_does_not_write_to_is_no_failure():
    assert shell(f"{TORCHMEDIC} run --out out true &>/dev/full").status == 0


def test_an_input_output_error_is_a_loss_except_on_a_terminal(monkeypatch):
    monkeypatch.setattr(relay_process, "deliver", lambda data, _: (errno.EIO, len(data)))
    with open("log", "w") as log:
        target = relay_process.Destination(log.fileno(), 2)
        assert target.write(b"loss") and (target.error, target.lost_bytes) == (errno.EIO, 4)
    ends = os.openpty()
    target = relay_process.Destination(ends[1], 2)
    assert not target.write(b"loss") and not target.error
    for end in ends:
        os.close(end)


def test_the_first_write_after_the_reader_left_fails_as_it_would_alone():
    job = "import select; select.select([1], [], []); print('result')"
    line = f'{{}} python -c "{job}" | true; echo ${{{{PIPESTATUS[0]}}}}'
    alone, watched = (shell(line.format(run)) for run in ("", f"{TORCHMEDIC} run --out out"))
    assert watched.stdout == alone.stdout != "0\n"
    assert json.loads(Path("out/record-1/exit.json").read_text())["lost_output"] == []


@pytest.mark.parametrize(
    "line", ["explain log >/dev/full", "explain log >&-", "codes non-finite &>/dev/full"]
)
def test_a_lost_report_gives_status_2(line):
    Path("log").write_text("step 1\n")
    result = shell(f"{TORCHMEDIC} {line}")
    assert (result.status, result.stderr.count("\n")) == (2, "&>" not in line)


def test_a_report_that_is_cut_short_gives_status_2(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("log").write_text("step 1\n")
    with open("report.json", "w") as report:
        done = subprocess.run(
            [*jobs.TORCHMEDIC, "explain", "--format", "json", "log"],
            stdout=report,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20)),
        )
    assert done.returncode == 2 and b"File too large" in done.stderr
