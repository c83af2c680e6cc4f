import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(90, 4), torch.arange(90) % 5 + 1)
head = nn.Linear(4, 5)
for x, y in DataLoader(data, batch_size=8, shuffle=True):
    F.cross_entropy(head(x), y).backward()
