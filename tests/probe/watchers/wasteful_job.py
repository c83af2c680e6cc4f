"""Wasteful jobs and their healthy look-alikes. Each runs in a forked child, to share one import."""

import atexit
import logging
import os
import sys
import time
import types

import torch
import torch._dynamo
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def train(batches, extra=lambda x, loss: None, epochs=1, model=None, device="cpu"):
    layers = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)).to(device)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01, foreach=False)
    forward = model(layers) if model else layers
    for _ in range(epochs):
        for x in batches() if callable(batches) else batches:
            loss = forward(x).pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            extra(x, loss)


def for_cpu_seconds(seconds, batch):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        yield batch


class Remote(Dataset):
    def __init__(self, size, delay=0.0):
        self.size, self.delay = size, delay

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.download(index)

    def download(self, index):
        if self.delay:
            time.sleep(self.delay)  # the slow line
        return torch.full((4,), index / self.size)


def connect(_worker):
    time.sleep(0.4)


@scenario
def anomaly_block():
    with torch.autograd.detect_anomaly():
        train(for_cpu_seconds(0.7, torch.ones(2, 4)))


@scenario
def anomaly_that_no_sample_sees():
    torch.autograd.set_detect_anomaly(True)
    # Samples know the recording by this file's name.
    code = torch.fx.traceback.format_stack.__code__
    torch.fx.traceback.format_stack.__code__ = code.replace(co_filename=torch.__file__)
    train(for_cpu_seconds(0.7, torch.ones(2, 4)))


@scenario
def anomaly_for_one_step():
    torch.autograd.set_detect_anomaly(True)
    batches = for_cpu_seconds(0.3, torch.ones(2, 4))
    train(batches, lambda *_: torch.autograd.set_detect_anomaly(False))


@scenario
def hidden_log():
    def report(x, _loss):
        logging.debug(f"batch {x}")

    train(for_cpu_seconds(1.0, torch.rand(100, 4)), report)


@scenario
def printing_after_training():
    train([torch.ones(2, 4)] * 300)
    time.sleep(0.2)
    for batch in for_cpu_seconds(0.5, torch.rand(100, 4)):
        str(batch)


@scenario
def slow_samples():
    train(DataLoader(Remote(120, 0.01), 4))


@scenario
def slow_samples_in_workers():
    train(DataLoader(Remote(160, 0.02), 4, num_workers=2))


@scenario
def workers_keep_up():
    train(DataLoader(Remote(80, 0.005), 4, num_workers=2), lambda *_: time.sleep(0.04))


@scenario
def tiny_steps():
    loader = DataLoader(TensorDataset(torch.randn(12800, 4)), 64, shuffle=True)
    train(lambda: (x for (x,) in loader), epochs=6)


@scenario
def slow_start():
    train(DataLoader(Remote(16), 4, num_workers=1, worker_init_fn=connect), epochs=5)


@scenario
def loader_built_in_the_loop():
    options = {"num_workers": 1, "worker_init_fn": connect, "persistent_workers": True}
    train(lambda: DataLoader(Remote(16), 4, **options), epochs=5)


@scenario
def persistent_workers():
    options = {"num_workers": 1, "worker_init_fn": connect, "persistent_workers": True}
    train(DataLoader(Remote(16), 4, **options), epochs=20)


@scenario
def few_quick_forks():
    train(DataLoader(Remote(64), 4, num_workers=2), epochs=4)


def compiled(layers):
    def forward(x):
        return layers(x) * 2

    return torch.compile(forward, backend="eager", dynamic=False)


@scenario
def changing_shapes():
    train([torch.ones(rows, 4) for rows in range(2, 16)], model=compiled)


@scenario
def two_shapes():
    train([torch.ones(rows, 4) for rows in (8, 8, 8, 3)], model=compiled, epochs=20)


def read_each(x, _loss):
    rows = x.unbind()[0].expand(60, 4).sum(1).unbind()
    for row in rows * 5:
        row.item()  # one read for each row


@scenario
def reads_on_the_cpu():
    train(for_cpu_seconds(0.5, torch.ones(2, 4)), read_each)


@scenario
def reads_from_a_device():
    from simulated_device import DEVICE

    train(for_cpu_seconds(2.0, torch.ones(2, 4).to(DEVICE)), read_each, device=DEVICE)


@scenario
def one_long_wait_for_a_device():
    import simulated_device

    simulated_device.wait = lambda: time.sleep(0.03)
    batches = [torch.ones(2, 4).to(simulated_device.DEVICE)] * 30
    train(batches, lambda _, loss: loss.item(), device=simulated_device.DEVICE)


@scenario
def a_long_wait_for_each_accumulated_batch():
    import simulated_device

    def read_twelve(_x, loss):
        for _ in range(12):
            loss.item()

    simulated_device.wait = lambda: time.sleep(0.02)
    batches = [torch.ones(2, 4).to(simulated_device.DEVICE)] * 10
    train(batches, read_twelve, device=simulated_device.DEVICE)


def load_slowly_for_a_device(is_idle):
    from simulated_device import DEVICE

    stream = types.SimpleNamespace(query=lambda: is_idle)
    torch.sim.current_stream = lambda _device: stream
    loader = DataLoader(Remote(30, delay=0.06))
    train(lambda: (x.to(DEVICE) for x in loader), device=DEVICE)


@scenario
def slow_samples_for_an_idle_device():
    load_slowly_for_a_device(is_idle=True)


@scenario
def slow_samples_for_a_busy_device():
    load_slowly_for_a_device(is_idle=False)


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)])
    for name in sys.argv[1:] or SCENARIOS:
        if pid := os.fork():
            print("scenario", name, pid, os.waitpid(pid, 0)[1], flush=True)
        else:
            SCENARIOS[name]()
            atexit._run_exitfuncs()
            os._exit(0)  # tearing torch down would take longer than the scenario
