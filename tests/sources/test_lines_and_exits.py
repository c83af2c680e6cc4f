import subprocess

import pytest

from texts import read
from torchmedic.model.facts import Exit, Line, Setting, Stack
from torchmedic.sources.ownership import is_own


def test_a_repeated_line_is_one_fact_with_every_rank():
    text = "ok\n[rank2]: disk is on fire\r\nok\rok\n[rank0]: disk is on fire\n"
    (line,) = read(text, anchors=("on fire",)).of(Line)
    assert line.text == "disk is on fire"
    assert (line.origin.line, line.origin.ranks, line.origin.count) == (2, (0, 2), 2)


@pytest.mark.parametrize(
    ("text", "rank", "host"),
    [
        ("[E ProcessGroupNCCL.cpp:1] [Rank 4] fault", 4, None),
        ("[rank9]:[E1 x.cpp:1] [PG ID 2 PG GUID 7 Rank 1] fault", 9, None),
        ("[PG ID 2 PG GUID 7 Rank 1] fault", None, None),  # counted within its group
        ("gpu7:301:377 [3] init.cc:9 NCCL WARN fault", None, "gpu7"),  # [3] is a device
        ("0: slurmstepd: error: fault", None, None),
        ("0: W01 torch/distributed/run.py:792] hello\n1: fault", None, None),  # a task is a node
        ("loss1: fault", None, None),
    ],
)
def test_who_wrote_a_line(text, rank, host):
    (line,) = read(text, anchors=("fault",)).of(Line)
    assert (line.origin.rank, line.origin.host) == (rank, host)


@pytest.mark.parametrize(
    ("text", "status", "ranks", "host"),
    [
        ("srun: error: n7: tasks 0-2,5: Exited with exit code 3", 3, (0, 1, 2, 5), "n7"),
        ("srun: error: n7: task 2: Out Of Memory", -9, (2,), "n7"),
        ("srun: error: n7: task 2: Segmentation fault (core dumped)", -11, (2,), "n7"),
        (
            "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 9 (Killed).",
            -9,
            (3,),
            "n2",
        ),
        ("  Process name: [[4120,1],8]\n  Exit code:    1", 1, (8,), None),
        ("[ERROR] ['python', '--local_rank=3'] exits with return code = -9", -9, (), None),
        ("[ERROR] ['python', '--local_rank=0'] exits with return code = -7", -7, (), None),
        ("ProcessExitedException: process 2 terminated with signal SIGSEGV", -11, (2,), None),
        ("[rank: 1] Child process with PID 77 terminated with code -9. Forcefully", -9, (1,), None),
        ("Process finished with exit code -1073741819 (0xC0000005)", -11, (), None),
        (" 3%|▎  | 9/300 [00:04<02:10, 2.2it/s]Killed", -9, (), None),
        (" 3%|▎  | 9/300 [00:04<02:10, 2.2it/s]    Killed", -9, (), None),
        (" 3%|▎  | 9/300 [00:04<02:10, 2.2it/s, loss=0.4][A[AKilled", -9, (), None),
        ("Epoch 0/9 ━━╸━━━━━━ 12/100 0:00:03 • 0:00:20 4.10it/s Killed", -9, (), None),
        ("Epoch 0/9 ━━╸━━━━━━ 12/100 0:00:03 • 0:00:20 4.10it/s v_num: 0 Killed", -9, (), None),
        ("12/90 [=>....] - ETA: 31sKilled", -9, (), None),
        (" 3%|▎  | 9/300 [00:04<02:10, 2.2it/s]  Segmentation fault (core dumped)", -11, (), None),
        ("Bus error (core dumped)", -7, (), None),
        ("terminate called after throwing an instance of 'X'", -6, (), None),
        ("zsh: killed     python train.py", -9, (), None),
        ("failed (exitcode: -9) local_rank: 4 (pid: 5) of binary: python", -9, (), None),
    ],
)
def test_exit(text, status, ranks, host):
    (ended,) = read(text).of(Exit)
    assert (ended.status, ended.origin.ranks, ended.origin.host) == (status, ranks, host)


def test_a_real_shell_reports_a_killed_child():
    script = 'sh -c "kill -KILL \\$\\$"; true'
    said = subprocess.run(["bash", "-c", script], capture_output=True, env={"PATH": "/bin"}).stderr
    assert [ended.status for ended in read(said).of(Exit)] == [-9]


@pytest.mark.parametrize(
    "text",
    [
        *("Killed 3 enemies", "Episodes Terminated", "Aborted: 0", "[INFO] Killed"),
        " 3%|▎  | 9/300 [00:04<02:10, 2.2it/s, agent=Killed]",
        "episode 4 at 310 steps/s, status: Killed",
        "episode 4 at 310 steps/s, reward 3 Killed",
        "episode 4 at 310it/s, reward 3 Terminated",
    ],
)
def test_words_that_are_no_exit(text):
    assert read(text).of(Exit) == []


def test_torchruns_table_turns_the_local_rank_into_the_global_one():
    text = (
        "Sending process 11 closing signal SIGTERM\n"
        "failed (exitcode: -9) local_rank: 1 (pid: 12) of binary: python\n"
        "  host      : n2\n  rank      : 8 (local_rank: 0)\n  exitcode  : -15 (pid: 11)\n"
        "Root Cause (first observed failure):\n"
        "  host      : n2\n  rank      : 9 (local_rank: 1)\n  exitcode  : -9 (pid: 12)\n"
        "srun: error: n2: task 1: Exited with exit code 1\n"
    )
    exits = [(e.status, e.origin.ranks, e.first, e.requested) for e in read(text).of(Exit)]
    assert exits == [(-9, (9,), True, False), (-15, (8,), False, True), (1, (), False, False)]


def test_py_spy_dump():
    text = 'Thread 77 (idle): "MainThread"\n    wait (threading.py:3)\n    fit (train.py:40)\n'
    (stack,) = read(text).of(Stack)
    assert [(frame.function, frame.own) for frame in stack.frames] == [
        ("fit", True),
        ("wait", False),
    ]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("PyTorch version: 2.1.0+cu118", {"torch": "2.1.0+cu118"}),
        ("I use torch==1.11.0.", {"torch": "1.11.0"}),
        ("| Driver Version: 535.104  CUDA Version: 12.2 |", {"driver": "535.104", "cuda": "12.2"}),
        ("$ CUDA_LAUNCH_BLOCKING=1 python train.py", {"CUDA_LAUNCH_BLOCKING": "1"}),
        ("os.environ['CUDA_LAUNCH_BLOCKING'] = '1'", {"CUDA_LAUNCH_BLOCKING": "1"}),
        ("For debugging consider passing CUDA_LAUNCH_BLOCKING=1", {}),
        ("In PyTorch 2.6, we changed the default", {}),
    ],
)
def test_settings_are_what_was_set_not_what_was_advised(text, settings):
    assert {fact.name: fact.value for fact in read(text).of(Setting)} == settings


@pytest.mark.parametrize(
    ("path", "own"),
    [
        ("train.py", True),
        (r"D:\My Projects\lib\train.py", True),
        ("<ipython-input-3-abc>", True),
        ("/opt/env/lib/python3.11/site-packages/mylib/net.py", True),
        ("/opt/env/lib/python3.11/site-packages/torch/nn/linear.py", False),
        (r"C:\Users\a\anaconda3\envs\dl\lib\multiprocessing\spawn.py", False),
        ("/usr/lib/python3.12/queue.py", False),
        ("<frozen runpy>", False),
        ("/usr/local/bin/torchrun", False),
    ],
)
def test_own_code(path, own):
    assert is_own(path, ["mylib"]) is own
