"""Leaks and their healthy look-alikes. Each runs in a fork, which prints its name and its id."""

import collections
import dataclasses
import gc
import os
import sys
import weakref

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, BATCHES = 3, 40
RESULTS = {"loss": [], "lr": []}
DATA = TensorDataset(torch.randn(4 * BATCHES, 8))


class Run:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.loader = DataLoader(DATA, batch_size=4)

    def update(self, loss, **how):
        self.optimizer.zero_grad()
        loss.backward(**how)
        self.optimizer.step()
        return loss

    def epoch(self):
        return (batch for (batch,) in self.loader)

    def batches(self, epochs=EPOCHS):
        return (batch for _ in range(epochs) for batch in self.epoch())

    def step(self, batch):
        return self.update(self.model(batch).pow(2).mean())


def image():
    """Half a MiB whose pages are never touched."""
    return torch.empty(1 << 17)


def kept_loss(run):
    losses = []
    for batch in run.batches():
        losses.append(run.step(batch))


def summed_loss(run):
    total = 0
    for batch in run.batches():
        total += run.step(batch)


class Meter:
    def __init__(self):
        self.sum = 0

    def update(self, value, count):
        self.sum += value * count


def meter(run):
    average = Meter()
    for batch in run.batches():
        average.update(run.step(batch), len(batch))


def dict_entry(run):
    for batch in run.batches():
        RESULTS["lr"].append(0.01)
        RESULTS["loss"].append(run.step(batch) / 2)


def never_backpropagated(run):
    scores, held_out = collections.defaultdict(list), torch.randn(16384, 8)
    for batch in run.batches():
        run.step(batch)
        for key in ["val"]:
            scores[key].append(run.model(held_out).mean())


@dataclasses.dataclass(slots=True)
class Result:
    output: object


class Recorder:
    def __init__(self):
        self.outputs = []

    def record(self):
        self.outputs.append({"result": Result(image())})


def kept_outputs(run):
    callbacks = [Recorder()]
    for batch in run.batches():
        run.step(batch)
        callbacks[0].record()


def kept_arrays(run):
    arrays = {}
    for number, batch in enumerate(run.batches()):
        run.step(batch)
        arrays[number] = np.empty(1 << 16)


def kept_slices(run):
    corners = []
    for batch in run.batches():
        run.step(batch)
        corners += [image()[:4]]


def concatenated(run):
    bank = torch.empty(0)
    for batch in run.batches():
        run.step(batch)
        bank = torch.cat([bank, torch.empty(100_000)])


def piled_hooks(run):
    for batch in run.batches():
        run.model[0].register_forward_hook(lambda *_: None)
        run.step(batch)


def piled_tensor_hooks(run):
    for batch in run.batches():
        run.model[0].weight.register_hook(lambda grad: grad)
        run.step(batch)


def hook_that_keeps(run):
    features = []
    run.model[1].register_forward_hook(lambda _m, _in, out: features.append(out))
    for batch in run.batches():
        run.step(batch)


def carried_state(run):
    cell, state = nn.LSTMCell(8, 8), None
    for batch in run.batches(1):
        state = cell(batch, state)
        run.update(run.model(batch).mean() + state[0].mean(), retain_graph=True)


def note(log, value):
    log.append(value)


def handed_on(run):
    diary = []
    for batch in run.batches():
        note(diary, run.step(batch))


def floats(run):
    losses, detached, total = [], [], 0
    for batch in run.batches():
        loss = run.step(batch)
        losses.append(loss.item())
        detached.append(loss.detach())
        total += loss.detach()


def bounded_deque(run):
    replay, recent = collections.deque(maxlen=10_000), collections.deque(maxlen=1000)
    for batch in run.batches():
        replay.append(image())
        recent.append(run.step(batch))


class Buffer:
    def __init__(self):
        self.memory = []

    def push(self, item):
        self.memory.append(item)
        if len(self.memory) > 10_000:
            del self.memory[0]


def filling_buffer(run):
    buffer = Buffer()
    for batch in run.batches():
        run.step(batch)
        buffer.push(image())


def first_epoch_cache(run):
    cache, latest = {}, {}
    for _ in range(2):
        for number, batch in enumerate(run.epoch()):
            run.step(batch)
            if number not in cache:
                cache[number] = image(), image(), image()
            latest[number] = image(), image(), image()


def gather(run):
    predictions = []
    for batch in run.epoch():
        run.step(batch)
        predictions.append((image(), image(), image()))


def gathered_for_an_epoch(run):
    for _ in range(EPOCHS):
        gather(run)


def gathered_in_the_only_epoch(run):
    gather(run)


def refilled_ever_longer(run):
    run.kept = []
    for length in range(1, 16):
        run.kept.clear()
        for batch in list(run.epoch())[:length]:
            run.kept.extend(image() for _ in range(8 * length))
            run.step(batch)


def resized_array(run):
    log = {"losses": np.zeros(1)}
    for number, batch in enumerate(run.batches(), 1):
        log["losses"].resize(number, refcheck=False)  # NumPy refuses if it has a weak reference
        log["losses"][-1] = run.step(batch).item()


def views_of_the_data(run):
    whole, rows = torch.empty(200, 1 << 17), []
    for number, batch in enumerate(run.batches()):
        run.step(batch)
        rows.append(whole[number])


def longer_episodes(run):
    for number, batch in enumerate(run.batches(1)):
        log_probs = [run.model[1](run.model[0].bias + batch).sum() for _ in range(number + 1)]
        run.update(torch.stack(log_probs).sum())


def detached_state(run):
    cell, state = nn.LSTMCell(8, 8), None
    for batch in run.batches():
        state = cell(batch, state and tuple(part.detach() for part in state))
        run.update(run.model(batch).mean() + state[0].mean())


def a_loss_each_epoch(run):
    last = []
    for _ in range(30):
        for batch in list(run.epoch())[:4]:
            loss = run.step(batch)
        last.append(loss)


def longer_inputs(run):
    for number, batch in enumerate(run.batches()):
        run.step(batch)
        sequence = torch.empty(number, 1 << 17)
    return sequence


def ran(*_args, **_keywords):
    print("user code ran", flush=True)
    raise RuntimeError


class Meta(type):
    __hash__ = __eq__ = __getattr__ = __instancecheck__ = ran


class Touchy(metaclass=Meta):
    __getattribute__ = __len__ = __eq__ = __repr__ = __bool__ = __sizeof__ = ran
    __class__ = __dict__ = property(ran)

    def __hash__(self):
        return id(self)


class TouchyList(list):
    __len__ = __iter__ = __reversed__ = __getitem__ = __bool__ = __sizeof__ = ran


class TouchyTensor(torch.Tensor):
    __torch_function__ = classmethod(ran)
    grad_fn = untyped_storage = property(ran)


def untouched(run):
    """All of it grows, so that it is weighed as well as walked."""
    items, subclassed = TouchyList(), torch.ones(3).as_subclass(TouchyTensor)
    odd = {Touchy(): [Touchy()], "meta": torch.empty(9, device="meta"), "lazy": nn.LazyLinear(2)}
    odd["sparse"] = torch.eye(3).to_sparse()
    calls = []

    def counted(batch):
        calls.append(0)
        return run.model(batch)

    for number, batch in enumerate(run.batches(), 1):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), ran):
            packed = run.model(batch)
        again = checkpoint(counted, batch, use_reentrant=False)
        items.append((Touchy(), subclassed, dict(odd), packed, again, torch.ones(1 << 17)))
        passing = torch.ones(3)
        gone = weakref.ref(passing)
        run.step(batch)
        del passing
        assert gone() is None
        assert len(calls) == number


if __name__ == "__main__":
    Run().step(torch.ones(1, 8))  # torch imports much on its first step
    gc.freeze()
    for name in sys.argv[1:]:
        if not (child := os.fork()):
            gc.disable()  # the scans must leave no cycle that holds the job's objects
            globals()[name](Run())
            os._exit(0)
        print(name, child, os.waitpid(child, 0)[1], flush=True)
