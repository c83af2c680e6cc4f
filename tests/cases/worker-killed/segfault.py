import ctypes
import time

import torch
from torch.utils.data import DataLoader, Dataset, Subset


class Scans(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 19:
            time.sleep(1)  # until its earlier batches have been taken
            ctypes.string_at(0)
        return torch.zeros(3)


list(DataLoader(Subset(Scans(), range(10, 40)), batch_size=4, shuffle=True, num_workers=2))
