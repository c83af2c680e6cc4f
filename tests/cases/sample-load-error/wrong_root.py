import os

import torch
from torch.utils.data import DataLoader, Dataset

os.makedirs("data/clips")
for n in range(40):
    torch.save(torch.zeros(3), f"data/clips/{n}.pt")


class Clips(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.load(f"clips/{index}.pt")


list(DataLoader(Clips(), batch_size=8, shuffle=True))
