"""Times `torchmedic explain` on large profiler traces.

    python benchmarks/traces.py [--megabytes 1000] [CASE...]

Each trace is written to a temporary folder, read from the page cache, and deleted. Its events are
laid out as Kineto's are, thread by thread and not in order of time. Each job waits for its data,
and a run that does not report that fails the benchmark.
"""

import gzip
import json
import sys
from collections import defaultdict

from explaining import explain, parser_for, run_cases

LAYERS = 300
STEPS_TO_A_BUFFER = 8
START = 4_458_676_416_788.0
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>>(int, float)"
)
MAIN, AUTOGRAD = 2910249, 2919752


def span(cat, name, tid, start, length, arguments, pid=MAIN):
    return (
        f'\n  {{\n    "ph": "X", "cat": "{cat}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        f'    "ts": {start:.3f}, "dur": {length:.3f},\n'
        f'    "args": {{\n      {arguments}\n    }}\n  }},'
    )


class Job:
    """Writes one step after another, as text under the part of the file where it belongs."""

    def __init__(self, gpu=True, stacks=False, memory=False):
        self.gpu, self.stacks, self.memory = gpu, stacks, memory
        self.parts = defaultdict(list)
        self.now, self.index, self.sequence, self.allocated = START, 0, 0, 0

    def host(self, cat, name, tid, start, length, more=""):
        self.index += 1
        arguments = (
            f'"External id": {self.index},"Record function id": 0, {more}"Ev Idx": {self.index}'
        )
        self.parts[cat == "python_function", tid].append(
            span(cat, name, tid, start, length, arguments)
        )

    def operator(self, names, tid, sequence, layer, size):
        if self.stacks and tid == MAIN:
            frames = [f"nn.Module: Block_{layer}", "torch/nn/modules/module.py(1740): _call_impl"]
            frames += ["model.py(31): forward", f"<built-in method linear at {self.index:#x}>"]
            for depth, name in enumerate(frames):
                self.host("python_function", name, tid, self.now + depth / 8, 69 - depth / 4)
        for depth, name in enumerate(names):
            more = f'"Sequence number": {sequence}, "Fwd thread id": {int(tid != MAIN)}, '
            self.host("cpu_op", name, tid, self.now + 1 + depth, 66 - 2 * depth, more)
        if self.memory:
            self.allocated += size
            self.index += 1
            self.parts["memory"].append(
                f'\n  {{\n    "ph": "i", "cat": "cpu_instant_event", "s": "t", '
                f'"name": "[memory]",\n'
                f'    "pid": {MAIN}, "tid": {tid},\n    "ts": {self.now + 8:.3f},\n    "args": {{\n'
                f'      "Total Reserved": 0, "Total Allocated": {self.allocated}, "Bytes": {size}, '
                f'"Device Id": 0, "Device Type": {int(self.gpu)}, "Addr": {2**46 + layer * 2**22}, '
                f'"Ev Idx": {self.index}\n    }}\n  }},'
            )
        if self.gpu:
            self.launch(tid, layer)
        self.now += 70

    def launch(self, tid, layer):
        link = f'"External id": {self.index}, "correlation": {self.index}'
        shape = '"registers per thread": 40, "grid": [128, 1, 1], "block": [256, 1, 1]'
        arguments = f'{link}, "queued": 0, "device": 0, "context": 1, "stream": 7, {shape}'
        self.parts["gpu"] += [
            span("kernel", KERNEL.format(layer % 40), 7, self.now + 20, 65, arguments, pid=0),
            span("cuda_runtime", "cudaLaunchKernel", tid, self.now + 10, 8, f'{link}, "cbid": 211'),
            *(
                f'\n  {{\n    "ph": "{end}", "id": {self.index}, "pid": 0, "tid": 7, '
                f'"ts": {self.now + 10:.3f},\n    "cat": "ac2g", "name": "ac2g"\n  }},'
                for end in "sf"
            ),
        ]

    def step(self, number):
        start, first = self.now, self.sequence
        self.host("user_annotation", LOADER, MAIN, start + 1, 40_000)
        self.now += 40_010
        for layer in range(LAYERS):
            self.operator(["aten::linear", "aten::addmm"], MAIN, first + layer, layer, 2**20)
        node = ["autograd::engine::evaluate_function: AddmmBackward0", "AddmmBackward0", "aten::mm"]
        for layer in reversed(range(LAYERS)):
            self.operator(node, AUTOGRAD if self.gpu else MAIN, first + layer, layer, -(2**20))
        self.sequence += LAYERS
        self.host("user_annotation", "Optimizer.step#SGD.step", MAIN, self.now, 100)
        self.now += 110
        self.host("user_annotation", f"ProfilerStep#{number}", MAIN, start, self.now - start)


CASES = {
    "cuda": {},
    "cuda-gzip": {},
    "stacks-and-memory": {"stacks": True, "memory": True},
    "cpu": {"gpu": False},
    "cpu-memory": {"gpu": False, "memory": True},
}


def write(file, job, size):
    written = file.write(b'{\n  "schemaVersion": 1,\n  "traceEvents": [')
    step = 0
    while written < size:
        for step in range(step + 1, step + 1 + STEPS_TO_A_BUFFER):  # noqa: B020
            job.step(step)
        written += sum(file.write("".join(part).encode()) for part in reversed(job.parts.values()))
        job.parts.clear()
    return written + file.write(b'\n  {"ph": "i", "name": "Record Window End"}\n  ]\n}')


def row_of(name, options, path):
    with gzip.open(path, "wb", 1) if "gzip" in name else path.open("wb") as file:
        size = write(file, Job(**CASES[name]), options.megabytes * 1e6)
    fastest = min(explain(path) for _ in range(options.repeats))
    report = json.loads(fastest.output)
    if [finding["code"] for finding in report["findings"]] != ["input-bound"]:
        sys.exit(f"{name}: the fault was not found: {report}")
    return fastest.row(name, size)


if __name__ == "__main__":
    run_cases(parser_for(__doc__, CASES, repeats=1), CASES, row_of)
