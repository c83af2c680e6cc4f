"""Many uses of `watch` in one process. Prints what each came to, as JSON."""

import contextlib
import functools
import gc
import io
import json
import os
import subprocess
import sys
import traceback
import weakref

import process_state

import torchmedic

seen = {}


def make():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def data(label=0, value=0.0, **options):
    import torch

    x, y = torch.randn(40, 4), torch.arange(40) % 3
    x[21, 0], y[21] = value, label
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4, **options)


def train(model, optimizer, loader):
    import torch

    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return [weight.tolist() for weight in model.parameters()]


class Torn:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 6:
            raise OSError("image file is truncated")
        return index


def summary(run):
    findings = run.diagnosis.findings
    return {
        "outcome": run.diagnosis.outcome,
        "steps": run.diagnosis.steps,
        "codes": [finding.code for finding in findings],
        "samples": [sample for finding in findings for sample in finding.samples],
        "gaps": run.diagnosis.gaps,
        "report": run.report,
    }


@contextlib.contextmanager
def case(name, **options):
    raised = None
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            with torchmedic.watch(**options) as run:
                yield run
        except BaseException as error:
            raised = type(error).__name__
    seen[name] = {**summary(run), "raised": raised, "printed": printed.getvalue()}


def where_it_fails(*objects):
    try:
        train(*objects)
    except IndexError as error:
        return error, [(at.filename, at.lineno) for at in traceback.extract_tb(error.__traceback__)]


def before_torch():
    with case("without torch"):
        seen["imported early"] = "torch" in sys.modules
    with case("before torch"):
        train(*make(), data(label=3))


def after_torch():
    import torch

    model, optimizer = make()
    older = data(label=3)
    with case("older objects", out="chosen"):
        train(model, optimizer, older)
    with case("healthy"):
        weights = train(*make(), data(shuffle=True))
    seen["same weights"] = weights == train(*make(), data(shuffle=True))

    alone = where_it_fails(*make(), older)[1]
    try:
        with contextlib.redirect_stderr(io.StringIO()), torchmedic.watch():
            error, frames = where_it_fails(*make(), older)
            raise error
    except IndexError as caught:
        seen["same exception"] = caught is error and not vars(caught) and not caught.__context__
        seen["same frames"] = frames == alone or sys.version_info < (3, 11)

    with case("ignored", ignore=["label-out-of-range"]):
        train(*make(), older)
    with case("nan"):
        train(
            spoiled := make()[0], kept := torch.optim.SGD(spoiled.parameters()), data(0, torch.nan)
        )
    with case("stopped", stop=True):
        model, optimizer = make()
        train(model, optimizer, data(value=torch.nan))
    seen["stopped in time"] = all(weight.isfinite().all() for weight in model.parameters())
    del kept
    with case("interrupted"):
        raise KeyboardInterrupt

    with case("outer"):
        train(*make(), data())
        with torchmedic.watch() as inner:
            train(*make(), older)
    seen["inner"] = summary(inner)
    with case("caught inside"):
        for _ in range(2):
            with contextlib.suppress(IndexError), torchmedic.watch():
                train(*make(), older)
        train(*make(), data())
    with case("same object") as run, run:
        train(*make(), data())
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(IndexError), run:
        train(*make(), older)
    seen["used again"] = summary(run)

    with case("forked"):
        list(torch.utils.data.DataLoader(Torn(), 4, num_workers=1, multiprocessing_context="fork"))
    with case("child"):
        variables = subprocess.run(["env"], capture_output=True, text=True).stdout
        seen["leaks to children"] = "TORCHMEDIC_PROBE" in variables
        if (pid := os.fork()) == 0:
            with torchmedic.watch():
                train(*make(), data())
            os._exit(0)
        seen["child's status"] = os.waitpid(pid, 0)[1]

    with case("keeps nothing"):
        model, optimizer = make()
        loader = data()
        train(model, optimizer, loader)
        from torchmedic.probe.core.recent_batches import RecentBatches

        batches = RecentBatches.current()
    references = [weakref.ref(each) for each in (model, optimizer, loader.dataset, batches)]
    del model, optimizer, loader, batches
    gc.collect()
    seen["alive"] = [type(each()).__name__ for each in references if each() is not None]


def with_lasting_effects():
    import torch

    loader = functools.partial(torch.utils.data.DataLoader, batch_size=4, num_workers=1)
    with case("spawned"):
        list(loader(Torn(), multiprocessing_context="spawn"))
    persistent = data(label=3, num_workers=1, persistent_workers=True)
    list(persistent)
    with case("persistent"):
        train(*make(), persistent)
    original = torch.nn.Module.__init__
    with case("wrapped over"):
        ours = torch.nn.Module.__init__
        torch.nn.Module.__init__ = theirs = lambda *args: ours(*args)
    seen["their wrapper stays"] = torch.nn.Module.__init__ is theirs and bool(make())
    torch.nn.Module.__init__ = original


if __name__ == "__main__":
    process_state.follow_atexit()
    before_torch()
    train(*make(), data(num_workers=1))  # torch itself sets a handler and some variables
    before = process_state.take()
    seen["at first"] = {name: before[name] for name in ("patches", "modules", "finders", "atexit")}
    after_torch()
    seen["changes"] = process_state.changes(before)
    with_lasting_effects()
    print(json.dumps(seen))
