"""What the checks for silent bugs cost and touch, and how their findings are ignored."""

import signal
import sys

import pytest

import jobs

pytestmark = pytest.mark.warm

HEAD = """
import gc, os, sys, threading, weakref
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

x = torch.randn(16, 2)
"""


def watch(body):
    return jobs.watched(sys.executable, jobs.script(HEAD + body))


def test_ignoring_one_fault_leaves_the_other():
    result = watch("""
model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model[0] = nn.Linear(2, 2)  # torchmedic: ignore[params-not-in-optimizer]
model[2] = nn.Linear(2, 2)
for _ in range(8):
    optimizer.zero_grad()
    model(x).pow(2).mean().backward()
    optimizer.step()
""")
    assert [finding["module"] for finding in result.report["findings"]] == ["2"]


def test_an_error_that_costs_every_step_is_one_finding():
    result = watch("""
import traceback
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(x, 2):
    try:
        model(batch).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), None)
        optimizer.step()
    except TypeError:
        traceback.print_exc()
""")
    (finding,) = result.report["findings"]
    assert "TypeError" in finding["title"]


def test_dropped_models_are_freed_at_once():
    result = watch("""
def trial(rate):
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for batch in DataLoader(x, 4):
        F.nll_loss(model(batch), torch.zeros(4, dtype=int)).backward()
        optimizer.step()
    model.eval()
    return [weakref.ref(each) for each in (model, optimizer, model[1].weight.untyped_storage())]

trial(0.1)  # torch keeps the frames of its first import of the compiler
gc.disable()
print(sum(each() is not None for rate in (0.1, 0.0) * 10 for each in trial(rate)))
""")
    assert (result.stdout, result.report["gaps"]) == ("0\n", [])


@pytest.mark.parametrize(
    "job",
    [
        "train([SGD(each.parameters(), 0.0) for each in layers], layers)",
        "train([SGD(layers.parameters(), 0.1)], layers[::2])",
        "train([SGD(layers[::2].parameters(), 0.1)], layers)",
        "for each in layers: kept.append(SGD(each.parameters(), 0.1)); train(kept[-1:], [each])",
    ],
    ids=["optimizers", "unused-layers", "left-out-layers", "clients"],
)
def test_the_work_is_linear_in_layers_and_optimizers(job):
    """It counts calls, which unlike seconds do not depend on the machine's load."""
    result = watch(f"""
import cProfile
SGD = torch.optim.SGD

def train(optimizers, used):
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.zero_grad()
        torch.stack([layer(x) for layer in used]).pow(2).mean().backward()
        for optimizer in optimizers:
            optimizer.step()

def job(count):
    layers, kept = nn.ModuleList(nn.Linear(2, 2) for _ in range(count)), []
    {job}

for count in (40, 240):
    if pid := os.fork():
        os.waitpid(pid, 0)
        continue
    profile = cProfile.Profile()
    profile.runcall(job, count)
    ours = (each for each in profile.getstats() if "probe" in getattr(each.code, "co_filename", ""))
    print(sum(each.callcount for each in ours), flush=True)
    os._exit(0)
""")
    few, many = map(int, result.stdout.split())
    assert few < many < 9 * few


def test_nothing_is_read_during_a_graph_capture():
    """A stand-in says that a capture is under way. A read of values would spoil a real one."""
    result = watch("""
device_values = next(m for name, m in sys.modules.items() if name.endswith("core.device_values"))
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
compared, equal = [], torch.equal
torch.equal = lambda *pair: compared.append(1) or equal(*pair)
for captured in (True, False):
    device_values.is_capturing = lambda: captured
    for _ in range(30):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    print(bool(compared))
""")
    assert (result.stdout.split(), result.report["gaps"]) == (["False", "True"], [])


def test_optimizers_that_step_on_another_thread_inside_backward():
    """As on a GPU, where autograd runs the hooks on a thread of its own."""
    result = watch("""
model = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 8), nn.Linear(8, 2))
optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
tracers = []

def step(parameter):
    optimizers[parameter].step()
    optimizers[parameter].zero_grad()
    tracers.append(sys.gettrace())

def hook(parameter):
    thread = threading.Thread(target=step, args=(parameter,))
    thread.start()
    thread.join()

for parameter in optimizers:
    parameter.register_post_accumulate_grad_hook(hook)
for _ in range(30):
    F.cross_entropy(model(x).softmax(1), torch.zeros(16, dtype=int)).backward()
print(any(tracers))
""")
    assert [finding["code"] for finding in result.report["findings"]] == ["double-softmax"]
    assert (result.stdout, result.report["gaps"]) == ("False\n", [])


def test_an_endless_loop_over_an_empty_loader_is_reported_while_it_runs():
    script = jobs.script(
        HEAD
        + """
optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1)
loader = DataLoader(x, 32, drop_last=True)
while True:
    for batch in loader:
        optimizer.step()
"""
    )
    with jobs.started(sys.executable, script) as job:
        try:
            assert any("empty-loader" in line for line in job.stderr)
        finally:
            job.send_signal(signal.SIGTERM)
            job.communicate()
