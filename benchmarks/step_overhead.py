"""What a tool adds to a healthy training step: python benchmarks/step_overhead.py DEVICE [TOOL...]

A plain job and one for each tool stay alive and train an epoch each in turn, so that all meet the
same noise. The figure is the median ratio of their times. The tools are `torchmedic` (the default),
`control` (none), `anomaly`, `profiler` and `traceml` (pip install traceml-ai).
A GPU also gets a launch-bound step, FSDP2 with CPU offload, and transformers' Trainer.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 25
ONLY_ON_GPU = ("launch-bound", "offload", "trainer")
JOB = """
import contextlib, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

kind, device, tool = sys.argv[1:]
if kind == "mlp":
    hidden = [nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(64, 5))
    data = TensorDataset(torch.randn(4000, 32), torch.randint(5, (4000,)))
elif kind in ("launch-bound", "offload"):
    width = 2048 if kind == "offload" else 32
    layers = [each for _ in range(30) for each in (nn.Linear(width, width), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(width, 5))
    rows = 64 if kind == "offload" else 1600
    data = TensorDataset(torch.randn(rows, width), torch.randint(5, (rows,)))
elif kind == "trainer":
    import transformers
    shape = dict(vocab_size=1000, num_hidden_layers=4, hidden_size=192, intermediate_size=768)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**shape))
    data = [{"input_ids": torch.randint(1000, (64,)), "labels": row % 2} for row in range(640)]
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=16, num_train_epochs=1, use_cpu=device == "cpu", **quiet
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
else:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(32 * 128, 5))
    data = TensorDataset(torch.randint(1000, (128, 32)), torch.randint(5, (128,)))
model.to(device)
if kind == "offload":
    from torch import distributed
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
    distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=1)
    fully_shard(model, offload_policy=CPUOffloadPolicy(pin_memory=device != "cpu"))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
around_epoch = around_step = contextlib.nullcontext
if tool == "anomaly":
    torch.autograd.set_detect_anomaly(True)
elif tool == "profiler":
    around_epoch = lambda: torch.profiler.profile(profile_memory=True, with_stack=True)
elif tool == "traceml":
    import traceml_ai
    traceml_ai.init(mode="auto")
    around_step = lambda: traceml_ai.trace_step(model)

def epoch():
    for x, y in DataLoader(data, 16, shuffle=True):
        with around_step():
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
    loss.item()

with open("go") as go, open("took", "w") as took:
    for _ in go:
        with around_epoch():
            start = time.perf_counter()
            trainer.train() if kind == "trainer" else epoch()
            seconds = time.perf_counter() - start
        print(seconds / (len(data) / 16), file=took, flush=True)
"""


@contextlib.contextmanager
def started(*arguments):
    """Yields a function that trains an epoch. Named pipes reach a job behind any launcher."""
    command = {
        "torchmedic": [sys.executable, "-m", "torchmedic", "run", sys.executable, "job.py"],
        "traceml": ["traceml", "run", "job.py", "--args"],
    }.get(arguments[-1], [sys.executable, "job.py"])
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        for name in ("go", "took"):
            os.mkfifo(Path(folder, name))
        with (
            subprocess.Popen([*command, *arguments], cwd=folder, **quiet),
            open(Path(folder, "go"), "w") as go,
            open(Path(folder, "took")) as took,
        ):
            yield lambda: print(file=go, flush=True) or float(took.readline())


def compare(kind, device, tools):
    with contextlib.ExitStack() as stack:
        jobs = {tool: stack.enter_context(started(kind, device, tool)) for tool in ("", *tools)}
        orders = (random.sample(list(jobs), len(jobs)) for _ in range(ROUNDS + 1))
        rounds = [{tool: jobs[tool]() for tool in order} for order in orders][1:]
    print(f"{kind}, {1000 * statistics.median(each[''] for each in rounds):.2f} ms a step")
    for tool in tools:
        print(f"  {tool}: {statistics.median(each[tool] / each[''] for each in rounds):.3f} x")


if __name__ == "__main__":
    on = (sys.argv[1:] or ["cpu"])[0]
    for workload in ("mlp", "transformer", *(ONLY_ON_GPU if on != "cpu" else ())):
        compare(workload, on, sys.argv[2:] or ["torchmedic"])
