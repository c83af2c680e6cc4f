"""What `torchmedic run` adds to a healthy 2-rank DDP job: python benchmarks/ddp_overhead.py

A plain and a watched job train an epoch each in turn, so that both meet the same noise. The one
that waits is suspended, or its threads would slow the other. The probe does most in a job's first
steps, so those are also shown alone. With the argument `control` neither job is watched, and a
number says how many pairs to launch.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PAIRS, ROUNDS, EARLY_ROUNDS = 14, 50, 12
EPOCH_STEPS = 20
SETTLE_SECONDS = 0.02  # timers that ran out during the suspension all fire at once
JOB = """
import sys, time, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(32 * 128, 5))
model = nn.parallel.DistributedDataParallel(model)
data = TensorDataset(torch.randint(1000, (160, 32)), torch.randint(5, (160,)))
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
for epoch in range(int(sys.argv[1])):
    if dist.get_rank() == 0:
        sys.stdin.readline()
    dist.barrier()
    start = time.perf_counter()
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print((time.perf_counter() - start) / len(loader), flush=True)
if dist.get_rank() == 0:
    sys.stdin.read()
dist.barrier()
dist.destroy_process_group()
"""


def start(prefix, folder):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    return subprocess.Popen(
        [*prefix, *torchrun, "job.py", str(ROUNDS + 1)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=folder,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )


def family(job):
    first = psutil.Process(job.pid)
    return [first, *first.children(recursive=True)]


def step_seconds(job):
    for process in family(job):
        process.resume()
    time.sleep(SETTLE_SECONDS)
    print(file=job.stdin, flush=True)
    seconds = float(job.stdout.readline())
    for process in family(job):
        process.suspend()
    return seconds


def rounds(prefix, folder):
    """The plain and the watched job's step in each epoch but the first."""
    with start([], folder) as plain, start(prefix, folder) as watched:
        try:
            for turn in range(ROUNDS + 1):
                order = [plain, watched][:: 1 if turn % 2 else -1]
                seconds = {job: step_seconds(job) for job in order}
                if turn:
                    yield seconds[plain], seconds[watched]
        finally:
            for process in family(plain) + family(watched):
                process.resume()


def show(name, pairs):
    times = [each for pair in pairs for each in pair]
    step = statistics.median(plain for plain, _ in times)
    ratio = statistics.median(watched / plain for plain, watched in times)
    whole = sum(watched for _, watched in times) / sum(plain for plain, _ in times)
    apart = [statistics.median(b / a for a, b in pair) for pair in pairs]
    error = statistics.stdev(apart) / len(apart) ** 0.5
    print(f"{name}: {ratio:.3f} x of {1000 * step:.0f} ms, standard error {error:.3f}")
    print(f"  in all {whole:.3f}; by launch {', '.join(f'{each:.3f}' for each in apart)}")


if __name__ == "__main__":
    watcher = [] if "control" in sys.argv else [sys.executable, "-m", "torchmedic", "run"]
    pairs = next((int(word) for word in sys.argv[1:] if word.isdecimal()), PAIRS)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "job.py").write_text(JOB)
        launches = [list(rounds(watcher, scratch)) for _ in range(pairs)]
    show(f"{ROUNDS * EPOCH_STEPS} steps", launches)
    show(f"the first {EARLY_ROUNDS * EPOCH_STEPS}", [each[:EARLY_ROUNDS] for each in launches])
