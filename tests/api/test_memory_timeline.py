"""`torchmedic.memory_timeline` on a user's own profiler."""

import gc
import gzip
import json
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader, TensorDataset

from torchmedic import TorchmedicError, memory_timeline

WEIGHTS = 4 * (32 * 256 + 256 + 256 * 4 + 4)
DUMP = 40_000_000


def training():
    model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in DataLoader(TensorDataset(torch.randn(2560, 32), torch.randint(4, (2560,))), 256):
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def most(path):
    return {name: max(sizes) for name, sizes in json.loads(path.read_text())["sizes"].items()}


@pytest.mark.parametrize("detailed", [False, True])
def test_categories_of_a_scheduled_profile(detailed):
    job, path, found = training(), Path("memory.json"), []
    gc.collect()
    with profile(profile_memory=True) as before:  # other tests' models may still be alive
        torch.ones(1)
    others = memory_timeline(before, path).at_peak
    with profile(
        schedule=schedule(wait=1, warmup=1, active=2, repeat=1),
        on_trace_ready=lambda prof: found.append(memory_timeline(prof, path, device="cpu")),
        profile_memory=True,
        with_stack=detailed,
        record_shapes=detailed,
    ) as prof:
        for _ in range(4):
            next(job)
            prof.step()
    sizes = {name: size - others[name] for name, size in most(path).items()}
    assert sizes["parameters"] == sizes["gradients"] == WEIGHTS
    assert sizes["optimizer"] == 2 * WEIGHTS + 4 * 4
    assert sizes["inputs"] >= 256 * (32 * 4 + 8)
    assert len(json.loads(path.read_text())["step_starts"]) == 2
    held = next(each for each in found[0].largest if each.category == "activations")
    assert (held.bytes, held.name) == (256 * 256 * 4, "aten::tanh")
    if detailed:
        assert (held.module, held.site.file) == ("1", __file__)
        assert held.site.code == "loss = nn.functional.cross_entropy(model(x), y)"


def test_frees_on_another_thread_do_not_break_it():
    with profile(record_shapes=True, profile_memory=True, with_stack=True) as prof:
        for _ in range(5):
            dump = [torch.ones(DUMP // 4)]
            dump[0].sum()
            writer = threading.Thread(target=dump.clear)
            writer.start()
            writer.join()
    memory = memory_timeline(prof, "memory.json.gz")
    saved = json.loads(gzip.decompress(Path("memory.json.gz").read_bytes()))
    assert saved["memory"]["peak_bytes"] == memory.peak_bytes
    assert DUMP <= memory.at_peak["other"] < 3 * DUMP
    memory_timeline(prof, "memory.html")
    assert "at the peak" in Path("memory.html").read_text()


def test_misuse_is_named():
    with profile() as without_memory:
        torch.ones(3)
    idle = profile(profile_memory=True)
    with idle, pytest.raises(TorchmedicError, match="no finished steps"):
        memory_timeline(idle, "m.json")
    with profile(profile_memory=True) as good:
        torch.ones(3)
    for arguments, cause in [
        ((without_memory, "m.json"), "profile_memory=True"),
        ((idle, "m.json"), "saw no allocation"),
        (("prof", "m.json"), "got a str"),
        ((good, "m.png"), "must end in .html"),
        ((good, "absent/m.json"), "cannot be written"),
        ((good, "m.json", "cuda:0"), "nothing was allocated on cuda:0, only on cpu"),
    ]:
        with pytest.raises(TorchmedicError, match=cause):
            memory_timeline(*arguments)
    assert not list(Path().iterdir())
