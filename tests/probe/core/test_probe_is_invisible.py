"""A job that looks at its own pickles, warnings and functions sees what it would see alone."""

import shutil
import sys

import pytest

from jobs import SIMULATED_DEVICE, plain, script, watched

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
    print(DataLoader(Data()).batch_size, sys.excepthook is sys.__excepthook__)
"""


def test_warnings_and_signatures_are_as_they_are_alone():
    alone = plain("python", script(WARNINGS))
    result = watched("python", "train.py")
    assert alone.status == 0 and "closure 4" in alone.stdout, alone.stderr
    assert result.stdout.splitlines() == alone.stdout.splitlines()


BATCHES = """
    import sys, weakref, torch
    from torch.utils.data import DataLoader

    alive = weakref.WeakSet()  # of the memory under each tensor that a loader has made

    class Memory(bytearray):
        __hash__, __eq__ = object.__hash__, object.__eq__

    def tensor(size):
        alive.add(memory := Memory(4 * size))
        return torch.frombuffer(memory, dtype=torch.float32)

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(loader):
        most = 0
        for batch in loader:
            sizes = batch if type(batch) is list else []
            large = [weakref.ref(each) for each in sizes if each.nbytes > 1 << 20]
            del batch, sizes
            most = max(most, len(alive) + sum(each() is not None for each in large))
            optimizer.zero_grad()
            model(torch.ones(1)).sum().backward()
            optimizer.step()
        return most

    class Uneven:  # long enough for the probe to take quick steps on trust
        def __len__(self):
            return 1300

        def __getitem__(self, index):
            return [torch.zeros(1 << 19 if index in (5, 1250, 1260) else 4)]

    print([train(DataLoader([0] * 4, collate_fn=lambda _: tensor(n))) for n in (9, 20_000, 10**6)])
    print(train(DataLoader(Uneven())))
    texts = ["x" * (5 << 20)]
    before = sys.getrefcount(texts)
    train(DataLoader([0] * 4, collate_fn=lambda _: {"texts": texts}))
    print(sys.getrefcount(texts) - before)
"""


def test_no_large_batch_and_no_foreign_memory_is_kept_alive():
    """What the probe does not hold, it cannot free after a device has failed."""
    result = watched("python", script(BATCHES))
    assert result.stdout == "[0, 0, 0]\n0\n0\n", result.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_features_that_the_job_has_let_go_still_name_their_sample(workers):
    job = f"""
        import torch
        from torch.utils.data import DataLoader
        table = torch.randn(256, 300)
        table[77, 5] = float("nan")
        model = torch.nn.Linear(300, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in DataLoader(table, 64, num_workers={workers}):
            x = x / 2
            optimizer.zero_grad()
            model(x).pow(2).mean().backward()
            optimizer.step()
    """
    finding = watched("python", script(job)).finding
    assert (finding["code"], finding["samples"]) == ("non-finite", [77])


READS = """
    import logging, time, warnings, torch
    from simulated_device import DEVICE

    class Tabled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func in TABLE:
                return TABLE[func]
            return super().__torch_function__(func, types, args, kwargs)

    TABLE = {torch.Tensor.cpu: "cpu", torch.Tensor.item: "item", torch.Tensor.__float__: 7.0}
    tabled = torch.ones(1).as_subclass(Tabled)
    model = torch.nn.Linear(4, 1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x, seen, counted = torch.ones(2, 4).to(DEVICE), set(), 0
    compiled = torch.compile(lambda t: t * t.sum().item() + 1, backend="eager")
    logging.disable(logging.WARNING)
    torch.set_warn_always(True)
    while counted < 2 and time.process_time() < 60:
        optimizer.zero_grad()
        (loss := model(x).sum()).backward()
        for _ in range(100):
            loss.item()
        if "item" in vars(torch.Tensor):  # the probe is counting reads
            counted += 1
            with warnings.catch_warnings(record=True) as warned:
                torch.ones(1).nonzero(), float(torch.ones(1, requires_grad=True))
            seen |= {each.filename == __file__ for each in warned}
            print(tabled.cpu(), tabled.item(), float(tabled), compiled(torch.ones(1)).tolist())
        optimizer.step()
    print(seen - {True}, "item" in vars(torch.Tensor))
"""


def test_counting_reads_leaves_subclasses_and_warnings_alone():
    shutil.copy(SIMULATED_DEVICE, ".")
    result = watched("python", script(READS))
    assert result.stdout.startswith("cpu item 7.0 [2.0]\n" * 2 + "set() False\n"), result.stderr
    assert result.report["gaps"] == []


FORKS = """
    import os, sys, threading, time, warnings
    from torchmedic.probe.core import threads

    def fork():
        if sys.version_info < (3, 12):  # as later versions do
            text = "This process (pid=1) is multi-threaded, use of fork() may lead to deadlocks."
            warnings.warn(text, DeprecationWarning)
        elif not os.fork():
            os._exit(0)

    warnings.simplefilter("always")
    warnings.showwarning = lambda text, *_: print(str(text)[:12])
    threads.hide_from_fork_warning()
    threads.start(lambda: time.sleep(60))
    while not threads._ours:
        time.sleep(0.01)
    fork()
    warnings.warn("Another one.", DeprecationWarning)
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    fork()
"""


@pytest.mark.cold
@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
def test_only_the_jobs_own_threads_cause_the_warning_about_a_fork():
    assert plain(sys.executable, script(FORKS)).stdout == "Another one.\nThis process\n"


CATCHES = """
    import gc, warnings, weakref
    from concurrent.futures import ThreadPoolExecutor
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    X, Y = torch.randn(32, 4), torch.arange(32) % 3
    gc.disable()

    def step(x, y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    def skips():
        large = torch.zeros(10)
        reference = weakref.ref(large)
        for x, y in DataLoader(TensorDataset(X, Y), 8):
            warnings.warn("shown once")
            try:
                step(x, y + 5)
            except IndexError as error:
                print(error)
        for x, y in DataLoader(TensorDataset(X, Y), 8):
            step(x, y)
            break
        del large
        print("variable freed", reference() is None)

    def trial(references):
        data = TensorDataset(X, Y)
        references.append(weakref.ref(data))
        for x, y in DataLoader(data, 8):
            step(x, y + 5)

    def in_pool(references):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(trial, references).result()

    try:
        skips()
    except RuntimeError as error:
        print(error)
    for attempt in trial, in_pool:
        try:
            attempt(references := [])
        except IndexError as error:
            print(error)
        print("dataset freed", references[0]() is None)
"""


def test_a_caught_error_keeps_nothing_alive_and_repeats_no_warning():
    result = watched(script(CATCHES))
    freed = [line for line in result.stdout.splitlines() if "freed" in line]
    assert freed == ["variable freed True", "dataset freed True", "dataset freed True"]
    assert result.stderr.count("UserWarning: shown once") == 1


COMPILES = """
    import contextlib, torch

    @contextlib.contextmanager
    def scope():
        yield

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @torch.compile(backend="eager", fullgraph=True)
    def loss(x):
        with scope(), contextlib.nullcontext():
            return torch.nn.Identity().eval()(model(x)).pow(2).mean()

    for x in torch.randn(3, 2, 4):
        try:
            optimizer.zero_grad()
            loss(x).backward()
            optimizer.step()
        except KeyError:
            continue
"""


def test_watched_functions_of_objects_made_in_compiled_code_stay_in_the_graph():
    result = watched(script(COMPILES))
    assert result.status == 0, result.stderr


SIGNALLED = """
    import signal, sys, torch
    from torch.utils.data import DataLoader

    def signal_in_callback(frame, event, _):
        if frame.f_code.co_name == "iterator_gone":
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    sys.settrace(signal_in_callback)
    for x in DataLoader(torch.zeros(4)):
        break
    print("went on")
"""


def test_a_signal_that_arrives_as_an_iterator_is_freed_still_ends_the_job():
    result = watched(script(SIGNALLED))
    assert (result.status, result.stdout) == (7, "")
