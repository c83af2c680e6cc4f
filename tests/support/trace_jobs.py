"""Simulates a host and a GPU, and writes the trace that torch.profiler would. Times are us."""

import contextlib
import json

SINGLE = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
WORKERS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
MAIN, AUTOGRAD = 100, 101
OLD_CATEGORIES = {
    "cpu_op": "Operator",
    "user_annotation": "Operator",
    "cuda_runtime": "Runtime",
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
}


class Job:
    def __init__(self, runtime="cuda", **header):
        self.runtime, self.events = runtime, []
        self.header = {"deviceProperties": [{"id": 0, "name": "NVIDIA A100"}], **header}
        self.now = self.gpu_free = 1_700_000_000_000_000
        self.thread, self.correlation = MAIN, 0

    def add(self, cat, name, start, length, pid=MAIN, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": self.thread if pid else 7}
        self.events.append({**event, "ts": start, "dur": length, "args": args})

    @contextlib.contextmanager
    def span(self, name, cat="user_annotation", **args):
        start = self.now
        self.now += 1
        yield
        self.now += 1
        self.add(cat, name, start, self.now - start, **args)

    def steps(self, count=4, first=3, marked=True):
        for number in range(first, first + count):
            with self.span(f"ProfilerStep#{number}") if marked else contextlib.nullcontext():
                yield number

    def spend(self, name, length, cat="user_annotation", **args):
        with self.span(name, cat, **args):
            self.now += length

    def call(self, name, until=0):
        self.correlation += 1
        length = max(4, until - self.now)
        self.add(
            "cuda_runtime", self.runtime + name, self.now, length, correlation=self.correlation
        )
        self.now += length

    def launch(self, name, length, cat="kernel", call="LaunchKernel"):
        self.call(call)
        start = max(self.now + 2, self.gpu_free)
        self.add(cat, name, start, length, pid=0, correlation=self.correlation, device=0)
        self.gpu_free = start + length

    def operator(self, name="aten::mm", length=1000, host=20, **args):
        with self.span(name, "cpu_op", **args):
            self.now += host
            self.launch("void sgemm<float, 128>(float const*, int)", length)

    def backward(self, length=2000, sequence=0):
        self.thread = AUTOGRAD
        name = "autograd::engine::evaluate_function: MmBackward0"
        with self.span(name, "cpu_op", **{"Sequence number": sequence}):
            self.operator("aten::mm", length)
        self.thread = MAIN

    def train(self, length):
        self.operator("aten::linear", length * 0.3)
        self.backward(length * 0.6)
        with self.span("Optimizer.step#SGD.step"):
            self.operator("aten::_foreach_add_", length * 0.1)

    def wait(self, name="aten::item", copy="DtoH (Device -> Pinned)", length=2, **args):
        with self.span(name, "cpu_op", **args):
            self.launch(f"Memcpy {copy}", length, "gpu_memcpy", "MemcpyAsync")
            self.call("StreamSynchronize", until=self.gpu_free + 5)

    def collective(self, length, name="all_reduce", overlapped=False):
        free = self.gpu_free
        if overlapped:
            self.gpu_free -= length
        with self.span("record_param_comms", "cpu_op"), self.span(f"nccl:{name}"):
            self.launch("ncclDevKernel_Generic(ncclDevKernelArgs)", length)
        self.gpu_free = max(self.gpu_free, free)

    def allocate(self, size, address, total):
        args = {"Bytes": size, "Addr": address, "Total Allocated": total}
        self.events.append(
            {"ph": "i", "name": "[memory]", "pid": MAIN, "tid": self.thread, "ts": self.now}
            | {"args": {**args, "Device Type": 1, "Device Id": 0}}
        )
        self.now += 1

    def document(self, old=False):
        events = self.events
        if old:
            events = [{**e, "cat": OLD_CATEGORIES[e["cat"]], "tid": str(e["tid"])} for e in events]
        return {"schemaVersion": 1, **self.header, "traceEvents": events, "traceName": "t.json"}

    def text(self, **options):
        return json.dumps(self.document(), **options).encode()


def loading(load=30_000, work=70_000, loader=SINGLE, job=None, **steps):
    """The GPU is idle for `load` of every `load + work`."""
    job = job or Job()
    for _ in job.steps(**steps):
        job.spend(loader, load)
        job.train(work)
        job.wait()
    return job


def rank(number, world=4, load=100, work=50_000, step=100_000):
    """The collective lasts until the step, which all ranks end together, is over."""
    job = Job(distributedInfo={"backend": "nccl", "rank": number, "world_size": world})
    job.now = job.gpu_free = job.now + number * 3_000_000  # machines' clocks differ
    for _ in job.steps():
        job.spend(WORKERS, load)
        job.train(work)
        job.collective(step - load - work)
        job.wait()
    return job
