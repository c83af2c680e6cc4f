"""Real CUDA faults, behind `make test-gpu`. test_gpu_is_unharmed.py has the rest."""

import pytest
import torch

import jobs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

TRAIN = """
    import sys, torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(50, 64)
            self.mix = nn.Linear(64, 64)
            self.head = nn.Linear(64, 5)

        def forward(self, ids, gain):
            hidden = self.words(ids).mean(1)
            return self.head(self.mix(hidden * gain[:, None]))

    torch.manual_seed(0)
    ids, gain, labels = torch.randint(50, (400, 6)), torch.ones(400), torch.arange(400) % 5
    half, ballast = False, 0
    exec(sys.argv[1])
    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(TensorDataset(ids, gain, labels), 8, pin_memory=True)
    for batch in loader:
        x, g, y = (each.cuda(non_blocking=True) for each in batch)
        spare = torch.empty(ballast, device="cuda")
        with torch.autocast("cuda", torch.float16, enabled=half):
            loss = nn.functional.cross_entropy(model(x, g), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
"""


def train(setup, *flags):
    return jobs.watched("python", jobs.script(TRAIN), setup, flags=flags)


def trial(command, *arguments):
    return jobs.plain(*jobs.TORCHMEDIC, command, "--out", "out", *arguments)


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [
        ("labels[77] = 5", "label-out-of-range", "cross_entropy"),
        ("ids[77, 2] = 50", "embedding-index-out-of-range", "self.words(ids)"),
    ],
)
@pytest.mark.parametrize("flags", [(), ("--replay",)])
def test_a_device_assert_is_traced(fault, code, line, flags):
    finding = train(fault, *flags).finding
    assert (finding["code"], finding["samples"]) == (code, [77])
    assert line in finding["location"]["code"]


@pytest.mark.parametrize("flags", [("--replay",), ("--stop", "--replay")])
def test_a_float16_overflow_is_traced(flags):
    result = train("half = True; gain[77] = 1e7", *flags)
    assert (result.finding["code"], result.finding["step"]) == ("non-finite", 9)
    assert "65504" in result.finding["fix"]
    assert result.report["capsule"]["weights"] == ("--stop" in flags)


def test_out_of_memory():
    assert train("ballast = 2**38").finding["code"] == "gpu-out-of-memory"


def test_check_finds_a_bad_label_before_the_device_does():
    result = trial("check", "python", jobs.script(TRAIN), "labels[377] = 5")
    assert (result.finding["code"], result.finding["samples"]) == ("label-out-of-range", [377])


WIDE = """
    import gc, torch

    device = torch.device("cuda", torch.cuda.device_count() - 1)  # never made the current one
    model = torch.nn.Linear(4096, 4096, bias=False, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    x, kept = torch.randn({rows}, 4096, device=device), []
    for step in range({steps}):
        optimizer.zero_grad()
        for _ in range({passes}):
            out = model(x)
            loss = out.pow(2).mean()
            loss.backward()
            {after_pass}
        optimizer.step()
    {at_end}
"""
WEIGHT_BYTES = 4 * 4096 * 4096


def wide(rows=4096, steps=60, passes=1, after_pass="pass", at_end="pass"):
    return jobs.script(WIDE.format(**locals()))


def test_a_finished_model_leaves_the_device():
    job = wide(
        at_end="del model, optimizer, out, loss; gc.collect(); "
        "print(torch.cuda.memory_allocated(device) >> 20)"
    )
    assert jobs.watched("python", job).stdout == jobs.plain("python", job).stdout


def test_a_leak_is_named():
    finding = jobs.watched("python", wide(rows=256, after_pass="kept.append(out.detach())")).finding
    assert finding["code"] == "memory-leak"
    assert "`kept`" in finding["title"] and "4.00 MiB more on cuda:" in finding["title"]


def test_out_of_memory_gets_a_census():
    job = wide(
        steps=2,
        at_end="total = torch.cuda.get_device_properties(device).total_memory; "
        "table = torch.empty(total // 7, device=device); twin = table + 1",
    )
    finding = jobs.watched("python", job).finding
    assert finding["code"] == "gpu-out-of-memory"
    assert "`table` held" in finding["title"]


def test_many_reads_are_waste_unless_they_wait_for_real_work():
    job = wide(rows=1, steps=300, after_pass="[value.item() for value in out[0, :1000]]")
    assert jobs.watched("python", job).finding["code"] == "host-sync"
    job = wide(rows=32768, steps=12, passes=16, after_pass="loss.item()")
    assert jobs.watched("python", job).report["findings"] == []


def test_profile_counts_the_memory_and_the_kernels():
    report = trial("profile", "--steps=3", "python", wide()).report
    at_peak = report["memory"]["at_peak"]
    assert (at_peak["parameters"], at_peak["optimizer"]) == (WEIGHT_BYTES, 2 * WEIGHT_BYTES)
    assert report["time"]["kernels"] and report["time"]["gpu"]["idle"] < 0.5
    assert report["gaps"] == []
