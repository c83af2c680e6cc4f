"""A job that looks at its own pickles, warnings and functions sees what it would see alone."""

import pytest

from jobs import plain, script, watched

pytestmark = pytest.mark.warm

PICKLES = """
    import copy, hashlib, io, pickle, sys
    import cloudpickle, dill, torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data import DataLoader, DistributedSampler

    class Model(torch.nn.Linear):
        freeze = torch.nn.Module.eval

    class Optimizer(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    class Loader(DataLoader):
        batches = DataLoader.__iter__

    def saved(thing):
        torch.save(thing, file := io.BytesIO())
        return file.getvalue()

    model, data = Model(4, 1), torch.arange(32.0).reshape(8, 4)
    optimizer, scaler = Optimizer(model.parameters(), 1e-4), torch.amp.GradScaler("cpu")
    loader = Loader(data, 4, sampler=DistributedSampler(data, 1, 0))
    for x in loader:
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
    things = [model, optimizer, loader, scaler, Model, Optimizer, Loader, model.eval]
    things += [loader.__iter__, scaler.update, DataLoader.__init__, copy.deepcopy(optimizer)]
    writers = [pickle.dumps, cloudpickle.dumps, saved, lambda it: dill.dumps(it, recurse=True)]
    for thing in things:
        for write in writers:
            whole = write(thing)
            print(type(thing).__name__, b"torchmedic" in whole)

    # The job's own global hook stays, and a function that it has replaced is copied whole.
    register_optimizer_step_post_hook(lambda *_: print("the job's hook"))
    stock = torch.nn.Module.eval
    torch.nn.Module.eval = lambda self: stock(self)
    with open("kept.pkl", "wb") as file:
        cloudpickle.dump((optimizer, stock), file)
"""
LOAD = """
    import pickle, sys, torch
    optimizer, stock = pickle.load(open("kept.pkl", "rb"))
    optimizer.step()
    print(stock(torch.nn.ReLU()).training, [name for name in sys.modules if "torchmedic" in name])
"""


def test_pickles_hold_nothing_of_the_probe():
    alone = plain("python", script(PICKLES))
    result = watched("python", "train.py")
    assert alone.status == 0, alone.stderr
    assert result.stdout == alone.stdout and "True" not in alone.stdout
    loaded = plain("python", script(LOAD, "load.py"))
    assert loaded.stdout == "the job's hook\nFalse []\n", loaded.stderr


WARNINGS = """
    import inspect, logging, sys, warnings
    import torch
    from torch.utils.data import DataLoader

    def warn_at_every_level(text):
        for level in range(1, 9):
            warnings.warn(f"{text} {level}", stacklevel=level)
        if sys.version_info >= (3, 11):
            logging.getLogger().warning(text, stacklevel=5)

    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            warn_at_every_level("sample")
            return torch.ones(4)

    class Model(torch.nn.Linear):
        def train(self, mode=True):
            warn_at_every_level("mode")
            return super().train(mode)

    def closure():
        warn_at_every_level("closure")
        loss = model(x).sum()
        loss.register_hook(lambda _: warn_at_every_level("backward"))
        loss.backward(create_graph=True)
        return loss

    warnings.simplefilter("always")
    warnings.showwarning = lambda text, _, file, line, *__: print(str(text)[:30], file, line)
    logging.basicConfig(stream=sys.stdout, format="%(message)s %(pathname)s %(lineno)s")
    model = Model(4, 1)
    optimizer = torch.optim.SGD([model.weight, model.weight, model.bias], 0.01)
    DataLoader(Data(), num_workers=4096)
    torch.amp.GradScaler()
    for x in DataLoader(Data()):
        optimizer.zero_grad()
        optimizer.step(closure)
    model.eval()
    warnings.filterwarnings("ignore", module="__main__")
    torch.amp.GradScaler()
    model.eval()

    for function in (
        DataLoader.__init__, torch.optim.Optimizer.__init__, torch.nn.Module.__init__,
        torch.nn.Module.eval, torch.amp.GradScaler.update, torch.amp.GradScaler().scale,
        torch.nn.parallel.DistributedDataParallel.__init__,
    ):
        print(function.__qualname__, function.__doc__, function.__defaults__)
        print(inspect.getfullargspec(function), inspect.signature(function))
        print(inspect.getsourcelines(function)[1], function.__kwdefaults__)
    DataLoader.__init__.__defaults__ = (7, *DataLoader.__init__.__defaults__[1:])
    print(DataLoader(Data()).batch_size)
"""


def test_warnings_and_signatures_are_as_they_are_alone():
    alone = plain("python", script(WARNINGS))
    result = watched("python", "train.py")
    assert alone.status == 0 and "closure 4" in alone.stdout, alone.stderr
    assert result.stdout.splitlines() == alone.stdout.splitlines()
