import os
import signal
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 19 and torch.utils.data.get_worker_info():
            time.sleep(1)  # until its earlier batches have been taken
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.zeros(3)


list(DataLoader(Scans(), batch_size=4, num_workers=1))
