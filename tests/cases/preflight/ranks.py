"""Two DDP ranks. They are forked, so that torch is imported once."""

import os

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    labels = torch.randint(3, (400,))
    labels[[301, 350]] = 3
    data = TensorDataset(torch.randn(400, 4), labels)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
