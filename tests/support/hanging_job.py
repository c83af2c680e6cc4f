"""A small DDP job with one fault, chosen by its first argument. Tests find lines by comment."""

import ctypes
import datetime
import os
import pickle
import queue
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

fault = sys.argv[1]
timeout = datetime.timedelta(seconds=int(os.environ.get("GROUP_TIMEOUT", 250)))
place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
dist.init_process_group("gloo", os.environ.get("MEET_AT"), timeout, **place)
rank, last = dist.get_rank(), dist.get_world_size() - 1
side_group = dist.new_group(timeout=timeout)


class Rows(Dataset):
    def __len__(self):
        return 8 if fault == "uneven" and rank == last else 12

    def __getitem__(self, index):
        if fault == "dataset" and rank == last and index == 9:
            queue.Queue().get()  # stuck
        return torch.randn(4)


def evaluate():
    while not Path("go-on").exists():  # evaluating
        torch.randn(64, 64).relu().sum()  # evaluating


def spin(work):
    while not work.is_completed():
        pass


def hide_entries_of(group):
    """NCCL counts a group's first collective at once, but records it only when all have come."""
    c10d = torch._C._distributed_c10d
    dump = c10d._dump_fr_trace

    def without(*arguments):
        entries = pickle.loads(dump(*arguments))["entries"]
        kept = [entry for entry in entries if entry["process_group"][0] != group.group_name]
        return pickle.dumps({"entries": kept})

    c10d._dump_fr_trace = without
    c10d.ProcessGroup._get_backend_name = lambda self: "nccl" if self is group else "gloo"


def after_step(step):
    if fault == "branch" and rank == 0:  # only rank 0
        dist.all_reduce(torch.ones(1), group=side_group)  # logging
    if fault == "paired-slowly":  # the launcher ends the peer before it has said where it failed
        torch._C._distributed_c10d._dump_fr_trace = lambda *_: time.sleep(200)
    if fault.startswith("paired") and rank == 0 and step == 2:
        dist.all_reduce(torch.ones(1))  # meets the gradients
    if fault == "unconnected" and rank == 0:  # only rank 0 connects
        hide_entries_of(side_group)
        dist.all_reduce(torch.ones(1), group=side_group)  # connecting
    if fault == "spinning" and rank == 0:
        spin(dist.all_reduce(torch.ones(1), group=side_group, async_op=True))  # spinning
    if fault == "extra" and rank == 0 and step == 2:
        dist.all_reduce(torch.ones(5))  # as large as the gradients
    if fault == "sizes":
        dist.broadcast(torch.ones(4 + 4 * (rank == 1), dtype=torch.float64), rank)  # sizes
    if fault == "dtypes":
        dist.all_reduce(torch.ones(64, dtype=torch.float64 if rank == 1 else None))  # dtypes
    if fault == "receive":
        dist.recv(torch.ones(1), 1 - rank)  # both receive
    if fault == "gil" and rank == last:
        ctypes.PyDLL(None).sleep(200)  # holds the GIL
    if fault == "dies" and rank == last:
        if os.fork() == 0:  # this keeps the sockets open, so that the peers wait as under NCCL
            while not Path("out/report.json").exists() and Path("train.py").exists():
                time.sleep(0.2)
        os._exit(0)


def after_epoch():
    if fault == "uneven":
        dist.barrier()  # after the epoch
    if fault == "busy":
        if rank == 0:
            evaluate()
        dist.barrier()  # waits for the evaluation
    if fault == "overlapped":
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=side_group, async_op=True)
            evaluate()
            dist.barrier()
            work.wait()
        else:
            dist.barrier()
            dist.all_reduce(torch.ones(1), group=side_group)


model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
steps = 0
for _ in range(2):
    for rows in DataLoader(Rows(), 4):  # the batches
        optimizer.zero_grad()
        model(rows).sum().backward()  # backward
        optimizer.step()
        steps += 1
        after_step(steps)
    after_epoch()
    stop = fault in ("early", "exits", "agreed") and rank == last
    if fault == "agreed":
        import torchmedic

        stop = torchmedic.any_rank(stop)
    if stop:  # early stopping
        break
if fault != "exits":
    dist.barrier()  # the end
print(f"rank {rank} took {steps} steps")
dist.destroy_process_group()  # leaves
