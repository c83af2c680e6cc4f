"""One training job with many variants: `gpu_job.py DEVICE [NAME=VALUE ...]`."""

import ast
import contextlib
import hashlib
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

DEFAULTS = {
    "steps": 30,
    "width": 64,  # of a sample
    "workers": 0,
    "bad_label": None,  # a sample's index
    "bad_gradient": None,  # a step
    "too_large": None,  # a step
    "wrap": "",  # "ddp", "offload" or "compile"
    "collectives": 0,  # before training
    "precision": "float32",
    "fused": False,
    "forbid_waits": False,
    "capture_at": None,  # a step
    "dump": "",  # a function below
}
BATCH, CLASSES = 8, 5
device = torch.device(sys.argv[1])
on_gpu = device.type == "cuda"
given = dict(each.split("=") for each in sys.argv[2:])
job = SimpleNamespace(**DEFAULTS | {name: ast.literal_eval(text) for name, text in given.items()})


class Rows:
    def __len__(self):
        return BATCH * job.steps

    def __getitem__(self, index):
        label = CLASSES if index == job.bad_label else index % CLASSES
        return torch.full([job.width], index % CLASSES - 2.0), label


def build():
    hidden = [nn.Linear(job.width, 64), nn.ReLU(), nn.Dropout(0.1)]
    hidden += [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.ReLU())]
    layers = nn.Sequential(*hidden, nn.Linear(64, CLASSES)).to(device)
    if job.wrap == "ddp":
        return layers, nn.parallel.DistributedDataParallel(layers)
    if job.wrap == "compile":
        how = {"mode": "reduce-overhead"} if on_gpu else {"backend": "aot_eager"}
        return layers, torch.compile(layers, **how)
    if job.wrap == "offload":
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        mesh = dist.init_device_mesh(device.type, (1,))
        fully_shard(layers, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=on_gpu))
    return layers, layers


class SpoilWeightGradient(torch.autograd.Function):
    """Adds 0 to the loss and NaN to one weight's gradient. Earlier layers get none of it."""

    @staticmethod
    def forward(context, weight):
        context.shape = weight.shape
        return weight.new_zeros(())

    @staticmethod
    def backward(context, gradient):
        return gradient.new_full(context.shape, float("nan"))


def train():
    layers, model = build()
    options = {"capturable": True} if job.capture_at is not None else {"fused": job.fused or None}
    optimizer = torch.optim.Adam(layers.parameters(), 1e-3, **options)
    dtype = getattr(torch, job.precision)
    scaler = torch.amp.GradScaler(device.type, 128.0, enabled=dtype == torch.float16)
    loader = DataLoader(Rows(), BATCH, num_workers=job.workers, pin_memory=on_gpu)

    def step(rows, labels):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            loss = nn.functional.cross_entropy(model(rows), labels)
        if job.bad_label is not None:
            loss.item()  # so that an assert always surfaces on one line
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    graph = None
    for number, batch in enumerate(loader):
        batch = [each.to(device, non_blocking=True) for each in batch]
        if job.forbid_waits and on_gpu and number:
            torch.cuda.set_sync_debug_mode("error")
        if number == job.too_large:
            torch.empty(1 << 48, device=device)
        if number == job.bad_gradient:
            layers[-3].register_forward_hook(
                lambda layer, _, out: out + SpoilWeightGradient.apply(layer.weight)
            )
        if number == job.capture_at:
            graph, inputs = torch.cuda.CUDAGraph(), batch
            torch.autograd.grad(model(batch[0]).sum(), list(layers.parameters()))  # loads cuBLAS
            with torch.cuda.graph(graph):
                step(*inputs)
        if graph:
            torch._foreach_copy_(inputs, batch)
            graph.replay()
        else:
            step(*batch)
    if on_gpu:
        torch.cuda.set_sync_debug_mode("default")
    weights = [getattr(each, "_local_tensor", each).detach().cpu() for each in layers.parameters()]
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_gpu else [])]
    print("bits", hashlib.md5(b"".join(t.numpy().tobytes() for t in weights + states)).hexdigest())
    print("peak", torch.cuda.max_memory_allocated() if on_gpu else 0)


def batched_self_send(tensor):
    operations = [dist.P2POp(dist.isend, tensor, 0), dist.P2POp(dist.irecv, tensor.clone(), 0)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def blocking_wait(tensor):
    dist.all_reduce(tensor, async_op=True).wait()


def captured_collective(tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    graph.replay()


def dump():
    tensor = torch.ones(8, device=device)
    dist.all_reduce(tensor)
    for _ in range(40):
        globals()[job.dump](tensor)
    dist.all_reduce(tensor)
    tensor.tolist()
    name = "_dump_nccl_trace" if on_gpu else "_dump_fr_trace"
    Path("dumps").mkdir()
    Path("dumps/rank_0").write_bytes(getattr(torch._C._distributed_c10d, name)())


if __name__ == "__main__":
    torch.manual_seed(0)
    grouped = job.wrap in ("ddp", "offload") or job.dump
    if grouped:
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(job.collectives):
        dist.all_reduce(torch.ones(1, device=device))
    # Steps before a capture must not run on the default stream.
    captures = job.capture_at is not None
    with torch.cuda.stream(torch.cuda.Stream()) if captures else contextlib.nullcontext():
        dump() if job.dump else train()
    if grouped:
        dist.destroy_process_group()
