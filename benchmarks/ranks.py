"""How `torchmedic explain` scales with the ranks of a hung job.

    python benchmarks/ranks.py [RANKS...]

It writes one Flight Recorder dump for each rank, in NCCL's form, with 200 collectives over the
default group and groups of eight. One rank never starts the last collective of its group, and all
the others wait behind it. It fails if that rank is not named, or if a limit is passed.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = (512, 1024, 2048, 4096)
COLLECTIVES, GROUP_SIZE = 200, 8
MAX_SECONDS, MAX_BYTES, SCREEN_LINES = 30, 10**9, 30
LIBRARY = "/venv/lib/python3.11/site-packages/torch"
STACK = [
    {"name": "all_reduce", "filename": f"{LIBRARY}/distributed/distributed_c10d.py", "line": 2810},
    *(
        {"name": "_call_impl", "filename": f"{LIBRARY}/nn/modules/module.py", "line": n}
        for n in range(12)
    ),
]


def entry(record: int, group: str, done: bool) -> dict[str, object]:
    site = {"name": "train", "filename": "/job/train.py", "line": 40 + record % 2}
    return {
        "frames": [*STACK, site],
        "record_id": record,
        "pg_id": int(group != "0"),
        "process_group": (group, "default_pg" if group == "0" else "TENSOR_PARALLEL"),
        "collective_seq_id": record // 2 + 1,
        "p2p_seq_id": 0,
        "op_id": record // 2 + 1,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": time.time_ns(),
        "input_sizes": [[4096, 1024]],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [[4096, 1024]],
        "output_dtypes": ["BFloat16"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def write_dumps(folder: Path, ranks: int, stuck: int) -> None:
    everyone = str(list(range(ranks)))
    for rank in range(ranks):
        first = rank - rank % GROUP_SIZE
        members, own = range(first, min(first + GROUP_SIZE, ranks)), str(first // GROUP_SIZE + 1)
        finished = COLLECTIVES - 1 - (stuck in members)
        entries = [
            entry(record, "0" if record % 2 else own, record < finished)
            for record in range(finished + (rank != stuck))
        ]
        config = {"0": {"ranks": everyone}, own: {"ranks": str(list(members))}}
        dump = {"version": "2.9", "pg_config": config, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))


def measure(ranks: int) -> bool:
    stuck = ranks * 2 // 3
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), ranks, stuck)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        began = time.perf_counter()
        command = [sys.executable, "-m", "torchmedic", "explain", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            screen = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - began
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    named, lines = f" rank {stuck}, " in screen, len(screen.splitlines())
    print(
        f"{ranks:>6,} ranks {size / 1e6:5.0f} MB  {seconds:5.1f} s  "
        f"{usage.ru_utime + usage.ru_stime:5.1f} s of CPU  {peak / 1e6:4.0f} MB of memory  "
        f"{lines} lines  rank {stuck} {'named' if named else 'NOT NAMED'}"
    )
    return named and seconds < MAX_SECONDS and peak < MAX_BYTES and lines <= SCREEN_LINES


if __name__ == "__main__":
    results = [measure(ranks) for ranks in list(map(int, sys.argv[1:])) or SIZES]
    sys.exit(not all(results))
