"""Short trainings with two workers, each on a dataset named for what it does."""

import random
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

torch.manual_seed(0)
DATA, LABELS = torch.randn(96, 4), torch.randint(10, (96,))
model = torch.nn.Linear(4, 10)


def train(data, epochs=1, **options):
    loader = DataLoader(data, 8, num_workers=2, **options)
    for _ in range(epochs):
        for x, y in loader:
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()


class Whole(IterableDataset):
    def order(self):
        return range(96)

    def __iter__(self):
        for index in self.order():
            yield DATA[index], LABELS[index]


class Reshuffled(Whole):
    def order(self):
        return random.sample(range(96), 96)


class Augmented(IterableDataset):
    def __iter__(self):
        for x, y in zip(DATA, LABELS, strict=True):
            yield x + torch.randn(4), y


class Sharded(Whole):
    def __init__(self):
        self.rng = random.Random(0)  # the workers must agree on the order

    def order(self):
        return self.rng.sample(range(96), 96)[get_worker_info().id :: 2]


class Resampled(Whole):
    def order(self):
        return random.choices(range(96), k=96)


class Constant(Whole):
    def order(self):
        return [0] * 48


class Noisy(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return DATA[index] + self.noise(index), LABELS[index]

    def noise(self, _):
        return float(np.random.rand())


class Held(Noisy):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def noise(self, _):
        return self.rng.normal()


class Jitter:
    def __init__(self):
        self.state = np.random.RandomState()

    def __call__(self, index):
        return self.state.rand(1 + index // 8).sum()


class InTransform(Noisy):
    def __init__(self):
        self.transforms = [Jitter()]

    def noise(self, index):
        return self.transforms[0](index)


class ConstantSeed(Noisy):
    pass


class SameEachEpoch(Noisy):
    pass


class Reseeded(Held):
    pass


class NeverDrawn(Held):
    def noise(self, _):
        return 0.0


class PerSample(Noisy):
    def __init__(self):
        self.rng = random.Random()

    def noise(self, index):
        self.rng.seed(index)
        return self.rng.random()


class Evaluated(Held):
    pass


class Unsized(Noisy):
    def __len__(self):
        raise NotImplementedError


def reseed(_):
    get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())


if sys.argv[1] == "faults":
    for dataset in (Whole(), Reshuffled(), Augmented(), Held(), InTransform()):
        train(dataset)
    train(ConstantSeed(), worker_init_fn=lambda _: np.random.seed(0))
    train(SameEachEpoch(), 2, worker_init_fn=lambda worker: np.random.seed(worker))
    # These two are sound, and must not stop the watcher.
    train(Subset(Noisy(), []))
    train(Unsized(), sampler=range(16))
else:
    for dataset in (Sharded(), Resampled(), Constant(), NeverDrawn()):
        train(dataset)
    train(Noisy(), 2)
    train(PerSample(), 2)
    train(Reseeded(), 2, worker_init_fn=reseed, persistent_workers=True)
    with torch.no_grad():
        for x, _ in DataLoader(Evaluated(), 8, num_workers=2):
            model(x)
