"""What the fuzzer starts from: the tests' logs, simulated GPU jobs and stored run folders.

A seed is one file's bytes, or a folder: a dict from each file's path to its text or its data.
"""

import gzip
import json
import marshal
import pickle
import re
import sys
from pathlib import Path

import ranks

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.append(str(TESTS / "support"))

import known_cases  # noqa: E402
import snapshots as gpus  # noqa: E402
import trace_jobs  # noqa: E402
from texts import CRASH  # noqa: E402

LOGS = [known_cases.content(case.values[0]) for case in known_cases.load("log")]
LOGS = [log for log in LOGS if not log.startswith(b"\x1f\x8b")]  # those are traces
TABLE = re.compile(rb"Self CPU|Mean duration|function calls|\{(?:built-in )?method |Recompiling")


def logs():
    yield from (log for log in LOGS if not TABLE.search(log))
    records = [{"log": f"{line}\n", "rank": 1, "pod": "job-0"} for line in CRASH.splitlines()]
    outputs = [{"text": ["loss 2\n"]}, {"ename": "E", "traceback": CRASH.splitlines()}]
    yield "\n".join(map(json.dumps, records)).encode()
    yield {"export.json": records}
    yield {"job.ipynb": {"cells": [{"outputs": outputs}]}}
    yield from (CRASH.encode("utf-16"), gzip.compress(CRASH.encode()))


def tables():
    yield from filter(TABLE.search, LOGS)
    shown, step = ("/env/site-packages/torch/_tensor.py", 558, "__repr__"), ("/job/a.py", 4, "step")
    yield marshal.dumps({shown: (9, 9, 6.0, 6.0, {step: (9, 9, 6.0, 6.0)}), step: (1, 1, 4, 9, {})})


def traces():
    job = trace_jobs.Job()
    for step in job.steps(3):
        with job.span("nn.Module: Net_0", "python_function"):
            job.spend("_compile.compile_inner (dynamo_timed)", 90_000, "cpu_op")
            with job.span(f"Torch-Compiled Region: 0/{step}"):
                job.operator(**{"Sequence number": step})
        job.allocate(2**20, step, 2**21)
        job.backward(sequence=step)
        job.allocate(-(2**20), step, 2**20)
        job.wait(**{"Call stack": "train.py(31): score;train.py(50): main"})
    on_host = [event for event in job.events if event.get("cat") not in ("kernel", "gpu_memcpy")]
    loading = trace_jobs.loading(count=3)
    yield from ({"trace.json": each} for each in (job.document(), loading.document(old=True)))
    yield {"trace.json": [event for event in on_host if event.get("cat") != "cuda_runtime"]}
    yield {"trace.json": trace_jobs.loading(marked=False).document()}
    yield {f"{n}.json": trace_jobs.rank(n, 2, work=40_000 * n + 9_000).document() for n in (0, 1)}
    yield from (job.text(), loading.text(indent=1))


def snapshots():
    leaking, full, broken = gpus.Allocator(), gpus.Allocator().train(1), gpus.Allocator(1)
    leaking.train(6, lambda _: leaking.alloc(50, gpus.forward(13, 33)))
    full.refuse(600, gpus.forward(11), free_mib=5)
    broken.free(*[broken.alloc(400) for _ in range(4)])
    broken.free(*[broken.alloc(200, gpus.forward(11)) for _ in range(8)][::2])
    broken.refuse(300, gpus.forward(12), free_mib=5)
    for devices in ([leaking], [full], [full, broken]):
        yield {"memory.pickle": gpus.snapshot(*devices)}
    yield {"memory.pickle": full.described()}
    yield gpus.pickled(full)


def dumps():
    def dump(*entries):
        config = {"0": {"ranks": "[0, 1, 2]"}, "1": {"ranks": "[0, 1]"}}
        status = {"0": {"last_enqueued_collective": 1}}
        short = [{**entry, "frames": entry["frames"][-2:]} for entry in entries]
        return {"version": "2.9", "pg_config": config, "pg_status": status, "entries": short}

    done, waiting = ranks.entry(0, "0", True), ranks.entry(2, "0", False)
    others = (
        [done],
        [done, {**waiting, "input_sizes": [[3]]}],
        [done, {**waiting, "profiling_name": "nccl:recv 1<-0", "is_p2p": True}],
        [ranks.entry(4, "1", False)],
    )
    for odd, form in zip(others, ("pickle", "json") * 2, strict=True):
        yield {f"rank{n}.{form}": dump(*odd if n == 1 else (done, waiting)) for n in range(3)}
    yield pickle.dumps(dump(done, waiting), 2)


def runs():
    return map(run_folder, sorted((TESTS / "fixtures").glob("format-*/*/")))


def run_folder(folder):
    files = {}
    for path in sorted(folder.glob("record-*/**/*")):
        if path.is_file() and path.suffix not in (".pt", ".gz"):
            text = path.read_text(errors="replace")
            is_data = path.suffix in (".json", ".profile")
            files[path.relative_to(folder).as_posix()] = json.loads(text) if is_data else text
    return files


TARGETS = {seeds.__name__: seeds for seeds in (logs, tables, traces, snapshots, dumps, runs)}
