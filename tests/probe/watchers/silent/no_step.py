"""Jobs that take no step: those that meant to, and those that did not."""

import torch
from scenario import batches, faulty, fit, healthy, mlp, sgd
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

EMPTY = "empty-loader"


def samples(count):
    return TensorDataset(torch.randn(count, 6), torch.arange(count) % 3)


def train(model, optimizer, data, epochs=2):
    for _ in range(epochs):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


class Shards(IterableDataset):
    def __iter__(self):
        yield from ()


@faulty(EMPTY, "20 samples", "batch_size=32", "drop_last=True", "20 or less")
def less_than_a_batch():
    model = mlp()
    train(model, sgd(model), DataLoader(samples(20), 32, shuffle=True, drop_last=True))  # <-
    with torch.no_grad():
        for x, _ in batches():
            model(x)


@faulty(EMPTY, "draws 25 of the 100")
def less_than_a_batch_for_each_rank():
    model, data = mlp(), samples(100)
    sampler = torch.utils.data.DistributedSampler(data, 4, 0)
    train(model, sgd(model), DataLoader(data, 32, sampler=sampler, drop_last=True))  # <-


@faulty(EMPTY, "has 0 samples")
def no_samples_with_workers():
    model = mlp()
    train(model, sgd(model), DataLoader(samples(0), 8, num_workers=1))  # <-


@faulty(EMPTY, "Shards ended before its first batch")
def an_empty_stream():
    model = mlp()
    train(model, sgd(model), DataLoader(Shards(), 8))  # <-


@faulty(EMPTY, "sampler picked none")
def a_filter_leaves_no_index():
    model = mlp()
    train(model, sgd(model), DataLoader(samples(20), 8, sampler=[]))  # <-


@faulty(EMPTY)
def the_second_stage_has_no_data():
    model = mlp()
    fit(model, sgd(model))
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, DataLoader(samples(4), 8, drop_last=True))  # <-


@faulty(EMPTY, "did take steps", severity="note")
def one_trial_of_a_sweep_has_no_batch():
    for size in (64, 8):
        model = mlp()
        train(model, sgd(model), DataLoader(samples(32), size, drop_last=True))  # <-


@faulty("params-not-updated", "never steps", "4 backward passes")
def fewer_batches_than_are_accumulated():
    model = mlp()
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches(4), 1):
        F.cross_entropy(model(x), y).backward()  # <-
        if number % 8 == 0:
            optimizer.step()


@healthy
def an_empty_loader_beside_one_that_trains():
    model = mlp()
    optimizer = sgd(model)
    for data in (DataLoader(samples(0)), batches(), DataLoader(samples(0))):
        train(model, optimizer, data)


@healthy
def an_evaluation_that_builds_an_optimizer():
    model = mlp()
    optimizer = sgd(model)
    with torch.no_grad():
        assert not list(DataLoader(samples(0)))
    model.eval()
    assert not list(DataLoader(samples(0)))
    assert all(model(x).isfinite().all() for x, _ in batches()) and optimizer.param_groups


@healthy
def a_resumed_run_that_has_finished():
    model = mlp()
    optimizer = sgd(model)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, DataLoader(Subset(samples(32), range(32, 32)), 8))
    train(model, optimizer, DataLoader(samples(32), 8, sampler=range(32, 32)))
    train(model, optimizer, batches(), epochs=0)


@healthy
def updates_by_hand_beside_an_unused_optimizer():
    model = mlp()
    optimizer = sgd(model)
    for data in (DataLoader(samples(0)), batches(4), DataLoader(samples(0))):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for p in model.parameters():
                p.data -= 0.1 * p.grad
            if y.numel() > 100:
                optimizer.step()


@healthy
def a_few_passes_measure_the_gradients():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()


@healthy
def one_step_of_lbfgs():
    model, (x, y) = mlp(), next(iter(batches()))
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
