import sys

import torch
import torch.distributed as dist
from torch import nn

fault = sys.argv[1]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.body = nn.Linear(8, 8)
        self.expert = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x, routed):
        x = self.body(self.frozen(x))
        return self.expert(x) if routed else x


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Tagger())
model.module.body.requires_grad_(fault != "frozen")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    optimizer.zero_grad()
    skips = fault == "branch" and step == 4 and dist.get_rank() == 1
    model(torch.randn(4, 8), routed=not skips).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
