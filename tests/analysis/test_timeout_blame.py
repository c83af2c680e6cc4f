"""Whom a timeout is blamed on must not depend on the order or the spread of the lines."""

import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import known_cases
from torchmedic import api
from torchmedic.reports.json_report import as_json
from torchmedic.reports.terminal import render

TIMEOUT = (
    "[rank{0}]:[E412 09:10:11.1 ProcessGroupNCCL.cpp:632] [Rank {0}] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=77, OpType={1}, NumelIn=2, NumelOut={2}, "
    "Timeout(ms)=600000) ran for 600017 milliseconds before timing out.\n"
)
KILLED = "mpirun noticed that process rank 1 with PID 0 on node gpu2 exited on signal 9 (Killed).\n"
SCREEN_LINES = 30
shuffled_ranks = st.integers(3, 40).flatmap(lambda size: st.permutations(range(size)))


def explained(lines):
    Path("job.log").write_text("".join(lines))
    return api.explain("job.log").findings


@settings(max_examples=25)
@given(shuffled_ranks)
def test_the_silent_rank_is_named(ranks):
    silent, *waiting = ranks
    [finding] = explained(TIMEOUT.format(rank, "ALLGATHER", 2 * len(ranks)) for rank in waiting)
    assert (finding.code, finding.rank) == ("collective-timeout", silent)


@settings(max_examples=25)
@given(shuffled_ranks, st.integers(0, 2))
def test_the_outvoted_rank_is_named(ranks, odd):
    calls = {rank: "BROADCAST" if rank == odd else "ALLREDUCE" for rank in ranks}
    [finding] = explained(TIMEOUT.format(rank, call, 2) for rank, call in calls.items())
    assert (finding.code, finding.rank) == ("collective-mismatch", odd)


def test_one_silent_rank_among_thousands():
    waiting = set(range(4096)) - {2717}
    [finding] = explained(TIMEOUT.format(rank, "ALLGATHER", 8192) for rank in waiting)
    assert finding.rank == 2717


def test_a_kill_in_a_later_file_outranks_the_timeouts():
    Path("node0.log").write_text(TIMEOUT.format(0, "ALLREDUCE", 2))
    Path("node1.log").write_text(KILLED)
    report = json.loads(as_json(api.explain("node0.log", "node1.log")))
    known_cases.check({"code": "rank-killed", "rank": 1, "led_to": ["collective-timeout"]}, report)


def test_thousands_of_disagreeing_ranks_fit_one_screen():
    lines = (TIMEOUT.format(rank, "ALLREDUCE", 2).replace("77", str(rank)) for rank in range(3000))
    Path("job.log").write_text("".join(lines))
    assert len(render(api.explain("job.log")).splitlines()) <= SCREEN_LINES
