"""On the simulated asynchronous device. The same faults on a real GPU are in test_gpu_faults.py."""

import shutil
import textwrap

import pytest

import jobs

pytestmark = pytest.mark.warm

TRAIN = """
    import sys, torch
    from simulated_device import DEVICE, fail
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(50, 8)
            self.head = nn.Linear(8, 5)

        def forward(self, ids, weight):
            hidden = self.words(ids).mean(1)
            hidden = hidden / weight[:, None]
            return self.head(hidden)

    torch.manual_seed(0)
    ids, weight, labels = torch.randint(50, (200, 6)), torch.ones(200), torch.arange(200) % 5
    breaks_at = None
    exec(sys.argv[1])
    model = Net().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(DataLoader(TensorDataset(ids, weight, labels), 8)):
        x, w, y = (each.to(DEVICE) for each in batch)
        if step == breaks_at:
            fail("CUDA error: an illegal memory access was encountered")
            x.sum().item()
        loss = nn.functional.cross_entropy(model(x, w), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("loss", loss.item())
"""
STEPS = 25


@pytest.fixture(autouse=True)
def _job():
    shutil.copy(jobs.SIMULATED_DEVICE, ".")
    jobs.script(TRAIN)


def test_no_wait_is_added_by_default_and_one_a_step_with_stop():
    alone = jobs.plain("python", "train.py", "pass").stdout
    assert alone.endswith("waits 1\n")
    assert jobs.watched("python", "train.py", "pass").stdout == alone
    stopping = jobs.watched("python", "train.py", "pass", flags=["--stop"]).stdout
    assert stopping == alone.replace("waits 1", f"waits {1 + STEPS}")


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [
        ("labels[77] = 5", "label-out-of-range", "cross_entropy"),
        ("ids[77, 2] = 50", "embedding-index-out-of-range", "self.words(ids)"),
    ],
)
def test_an_assert_is_traced_to_its_sample_and_line(fault, code, line):
    result = jobs.watched("python", "train.py", fault)
    assert "CUBLAS_STATUS_NOT_INITIALIZED" in result.finding["consequences"][0]["title"]
    inferred = result.finding
    assert jobs.replayed().status == 1
    for finding, confidence in ((inferred, "likely"), (result.finding, "confirmed")):
        assert (finding["code"], finding["samples"]) == (code, [77])
        assert line in finding["location"]["code"]
        assert finding["confidence"] == confidence
    assert len(result.report["findings"]) == 1


def test_sound_indices_are_said_to_be_sound():
    finding = jobs.watched("python", "train.py", "breaks_at = 12").finding
    assert (finding["code"], finding["samples"]) == ("illegal-memory-access", [])
    assert "were all within the model's limits" in finding["explanation"]
    assert "CUDA_LAUNCH_BLOCKING=1 torchmedic replay" in finding["fix"]


@pytest.mark.parametrize("sample", [77, 199])
def test_late_news_of_a_nan_leaves_no_weights(sample):
    result = jobs.watched("python", "train.py", f"weight[{sample}] = 0")
    assert result.finding["step"] == sample // 8
    assert "already non-finite" in result.report["capsule"]["no_weights"]
    assert "on fresh weights" in jobs.replayed().stdout
    assert "hidden / weight" in result.finding["location"]["code"]


def test_the_end_of_training_keeps_no_optimizer_and_awaits_no_stuck_device():
    ending = """
    import gc, weakref, simulated_device
    simulated_device.State.stuck = True
    model(x, w).sum().backward()
    optimizer.step()
    first, optimizer = weakref.ref(optimizer), torch.optim.SGD(model.parameters())
    gc.collect()
    print("kept", first())
    """
    source = "import atexit; atexit.register(lambda: print('at last', sim.State.waits))\n"
    jobs.script(source + "import simulated_device as sim" + textwrap.dedent(TRAIN + ending))
    result = jobs.watched("python", "train.py", "pass")
    assert result.stdout.endswith("kept None\nwaits 1\nat last 1\n")
    assert (result.status, result.report["findings"]) == (0, [])


def test_stop_keeps_the_weights_sound():
    result = jobs.watched("python", "train.py", "weight[77] = 0", flags=["--stop"])
    assert (result.status, result.report["steps"]) == (1, 9)
    assert result.report["capsule"]["weights"]


def test_offloaded_gradients_are_checked_on_the_host_and_get_no_norm():
    offloading = """
    import torch
    from simulated_device import DEVICE

    norms, foreach_norm = [], torch._foreach_norm
    torch._foreach_norm = lambda given, *more: norms.extend(given) or foreach_norm(given, *more)
    weight = torch.ones(4).to(DEVICE).requires_grad_()
    partition = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([partition], lr=0.01)
    for step in range(12):
        (weight * weight).sum().backward()
        partition.grad = torch.full((4,), float("nan") if step == 7 else 1.0)
        optimizer.step()
    print("norms", len([each for each in norms if each.is_cpu]))
    """
    result = jobs.watched("python", jobs.script(offloading))
    assert (result.finding["code"], result.finding["step"]) == ("non-finite", 7)
    assert result.stdout.startswith("norms 0")
