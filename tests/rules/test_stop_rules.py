"""How a job's end is judged when the supervisor saw it, and no text says why."""

import signal

import pytest

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line, Stack
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.errors import Raised

LIVE = Origin(live=True)


def ended(status, requested=False):
    return Exit(status=status, of="job", requested=requested, origin=LIVE)


def findings(*facts):
    return judge(Evidence(facts), Settings()).findings


@pytest.mark.parametrize("as_status", [lambda n: -n, lambda n: 128 + n], ids=["signal", "shell"])
@pytest.mark.parametrize(
    ("name", "requested", "code", "confidence"),
    [
        ("SIGKILL", False, "host-out-of-memory", "likely"),
        ("SIGKILL", True, "preempted", "confirmed"),
        ("SIGTERM", True, "preempted", "confirmed"),
        ("SIGTERM", False, "preempted", "confirmed"),
        ("SIGHUP", True, "preempted", "likely"),
        ("SIGUSR1", True, "preempted", "confirmed"),
        ("SIGXCPU", False, "preempted", "confirmed"),
        ("SIGSEGV", False, "native-crash", "confirmed"),
        ("SIGABRT", False, "native-crash", "confirmed"),
        ("SIGBUS", False, "native-crash", "confirmed"),
    ],
)
def test_a_signal_gets_one_finding_that_names_it(as_status, name, requested, code, confidence):
    (finding,) = findings(ended(as_status(getattr(signal, name)), requested))
    assert (finding.code, finding.confidence) == (code, confidence)
    assert name in finding.title


def test_ctrl_c_is_no_fault():
    assert findings(ended(-signal.SIGINT, requested=True)) == ()


def test_an_abort_on_the_way_out_of_ctrl_c_is_no_fault():
    interrupt = Raised(type="KeyboardInterrupt", message="", origin=LIVE)
    assert findings(interrupt, ended(-signal.SIGABRT)) == ()


def test_a_crash_is_placed_at_the_users_line():
    frames = (
        Frame(file="train.py", line=12, function="load", own=True),
        Frame(file="/venv/site-packages/av/reader.py", line=80, function="decode"),
    )
    stack = Stack(frames=frames, reason="Segmentation fault", origin=LIVE)
    (finding,) = findings(stack, ended(-signal.SIGSEGV))
    assert (finding.location.file, finding.location.line) == ("train.py", 12)
    assert "av/reader.py:80" in finding.title


def test_a_kill_after_an_error_is_not_blamed_on_memory():
    error = Raised(type="KeyError", message="'label'", origin=LIVE)
    assert [each.code for each in findings(error, ended(-signal.SIGKILL))] == ["other-exception"]


def test_an_alarming_line_means_nothing_when_the_job_succeeds():
    line = Line(text="probe: CUDA out of memory at batch size 512")
    assert [each.code for each in findings(line, ended(1))] == ["gpu-out-of-memory"]
    assert findings(line, ended(0)) == ()
