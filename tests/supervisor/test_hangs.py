"""Real jobs that hang, or only seem to."""

import sys

import pytest

import hangs
import jobs
from hangs import STOP, Running, codes_at, launch
from torchmedic import any_rank
from torchmedic.api.by_host import by_host

pytestmark = pytest.mark.warm

# The fault, the ranks, then what the finding must hold: code, rank, its line, related lines, words.
DEADLOCKS = [
    ("early", 3, "rank-left-early", 2, "the end", ["early stopping", "backward"], "any_rank"),
    ("uneven", 2, "rank-left-early", 1, "after the epoch", ["the batches"], "number of batches"),
    ("exits", 2, "rank-left-early", 1, "leaves", ["early stopping", "backward"], "after 3 steps"),
    ("dies", 2, "rank-left-early", 1, "backward", [], "rank 1 died"),
    ("branch", 2, "collective-mismatch", 0, "logging", ["only rank 0", "backward"], "every rank"),
    ("unconnected", 2, "collective-mismatch", 0, "connecting", ["backward"], "communicator init"),
    ("spinning", 2, "collective-mismatch", 0, "spinning", ["backward"], "never started"),
    ("extra", 2, "collective-mismatch", 0, "as large as", ["the end"], "an extra `all_reduce`"),
    ("paired", 2, "collective-mismatch", 0, "meets the gradients", ["backward"], "paired with"),
    ("paired-slowly", 2, "collective-mismatch", 0, "meets the gradients", ["backward"], "paired"),
    ("sizes", 2, "collective-mismatch", None, "sizes", [], "float64 [4] and rank 1"),
    ("dtypes", 2, "collective-mismatch", None, "dtypes", [], "rank 0 gave `all_reduce` a smaller"),
    ("receive", 2, "collective-mismatch", None, "both receive", [], "`recv` from rank 1"),
]
REAL_FAMILY = ("branch", "spinning")  # forks of a server are no descendants for `--stop` to end


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case[0], marks=[pytest.mark.cold] * (case[0] in REAL_FAMILY))
        for case in DEADLOCKS
    ],
)
def test_a_deadlock_is_named_and_ended(case):
    fault, ranks, code, rank, line, related, words = case
    result = jobs.watched(*launch(fault, ranks), flags=STOP)
    print(result.stderr)
    [finding] = hangs.alarms(result.report)
    assert (finding["code"], finding["severity"], finding["rank"]) == (code, "error", rank)
    assert f"# {line}" in finding["location"]["code"]
    for comment in related:
        assert any(f"# {comment}" in place["code"] for place in finding["related"])
    assert words in " ".join(finding[part] for part in ("title", "explanation", "fix"))
    assert result.status > 0
    assert fault == "dies" or hangs.left_behind() == []
    assert codes_at(hangs.explained(result.stderr)) == codes_at(result.report)


def test_without_stop_a_deadlock_is_told_and_left_alone():
    with Running(*launch("branch"), flags=STOP[1:]) as job:
        job.wait_for("torchmedic: error[collective-mismatch]")
        assert len(hangs.left_behind()) > 2
        report = job.terminate()
    assert (report["outcome"], codes_at(report)) == (
        "hung",
        [("collective-mismatch", 0, "logging")],
    )


@pytest.mark.cold
def test_without_a_flight_recorder_no_rank_is_blamed_for_a_deadlock(monkeypatch):
    """So it is on gloo under an older torch."""
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    with Running(*launch("branch"), flags=STOP) as job:
        job.wait_for("torchmedic: warning[stalled]")
        report = job.terminate()
    [finding] = hangs.alarms(report)
    assert (finding["rank"], finding["ranks"]) == (None, [0, 1])
    assert "on different lines" in finding["explanation"]
    assert "same collective calls" in finding["fix"]
    assert [each.code for each in by_host(["."]).causes] == ["stalled"]


@pytest.mark.parametrize("fault", ["busy", "overlapped"])
def test_a_busy_rank_is_shown_and_never_stopped(fault):
    with Running(*launch(fault), flags=STOP) as job:
        told = job.wait_for("rank 0 is busy in `evaluate`")
        hangs.let_go_on()
        report = job.finish()
    assert "note[stalled]" in told and "minutes to the timeout" in told
    assert (job.status, report["outcome"], report["steps"]) == (0, "healthy", 6)


def test_a_rank_stuck_in_its_dataset_is_named_before_the_timeout_and_after(monkeypatch):
    monkeypatch.setenv("GROUP_TIMEOUT", "12")
    result = jobs.watched(*launch("dataset"), flags=["--stop"])
    assert "torchmedic: warning[stalled]: rank 0 has waited" in result.stderr
    assert codes_at(result.report) == [("collective-timeout", 1, "stuck")]
    assert codes_at(hangs.explained(result.stderr)) == [("collective-timeout", 1, "stuck")]


@pytest.mark.skipif(sys.platform != "linux", reason="the stack is asked for through /proc")
def test_a_rank_that_holds_the_gil_is_named():
    with Running(*launch("gil"), flags=STOP) as job:
        job.wait_for("rank 1 is in native code that holds the GIL")
        report = job.terminate()
    assert (report["outcome"], codes_at(report)) == ("hung", [("stalled", 1, "holds the GIL")])


def test_any_rank_stops_every_rank_together():
    result = jobs.watched(*launch("agreed"), flags=STOP)
    assert (result.status, result.stdout.count("took 3 steps")) == (0, 2)


def test_any_rank_needs_no_process_group():
    import torch

    assert [any_rank(flag) for flag in (0, "yes", torch.tensor(2) > 1)] == [False, True, True]


def test_a_step_that_one_rank_skips_is_shown():
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            loss = model(torch.randn(2, 4)).sum()
            if step == 3 and dist.get_rank() == 1:
                continue
            loss.backward()
            optimizer.step()
            if step == 9:
                continue
        dist.barrier()
    """
    flags = ["--stop", "--hang-after=3"]
    finding = jobs.watched(*jobs.torchrun(), jobs.script(source), flags=flags).finding
    skips = [each["line"] for each in finding["related"] if "skip" in each["label"]]
    assert (finding["code"], finding["rank"], skips) == ("rank-left-early", 1, [8])
    assert "any_rank(skip)" in finding["fix"]
