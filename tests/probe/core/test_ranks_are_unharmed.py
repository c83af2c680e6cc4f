"""Watched ranks compute, compile and communicate as they would alone."""

import subprocess

import pytest

import jobs

pytestmark = pytest.mark.warm

TRAIN = """
    import copy, hashlib, pickle, random, sys, threading, torch, torch.distributed as dist
    from torch import nn
    from torch._dynamo.utils import counters
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    random.seed(0)
    rows = torch.randn(96, 3, 4, 4)

    def train(wrap=lambda model: model, wrap_step=lambda step: step):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)
        network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        model = nn.parallel.DistributedDataParallel(network)
        optimizer = torch.optim.Adam(model.parameters())
        forward = wrap(model)

        @wrap_step
        def step(x):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()

        loader = DataLoader(rows, 8, sampler=DistributedSampler(rows))
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for x in loader:
                step(x)
        saved = pickle.dumps((copy.deepcopy(model), loader.sampler))
        state = [*model.state_dict().values(), torch.get_rng_state()]
        digest = hashlib.md5(b"".join(tensor.numpy().tobytes() for tensor in state))
        return digest.hexdigest(), b"torchmedic" in saved, sorted(vars(model)), sys.getprofile()

    compiled = torch.compile(backend="eager")
    told = [train(), train(wrap=compiled), train(wrap_step=compiled), random.random()]
    told += [dict(counters["stats"]), sum(counters["graph_break"].values())]
    told += [dist.group.WORLD._get_sequence_number_for_group(), threading.active_count()]
    if dist.get_rank() == 0:
        print(*told, sep="\\n")
    dist.destroy_process_group()
"""
DRIFTS_UNTIL_TOLD = """
    import pathlib, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + dist.get_rank())
    for _ in range(10):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    for _ in range(2000):
        time.sleep(0.1 * (not pathlib.Path("told").exists()))
"""


def test_same_bits_graphs_and_collectives():
    name = jobs.script(TRAIN)
    alone, watched = jobs.plain(*jobs.torchrun(), name), jobs.watched(*jobs.torchrun(), name)
    assert alone.status == 0, alone.stderr
    assert (watched.status, watched.stdout) == (0, alone.stdout)
    assert (watched.report["outcome"], watched.report["gaps"]) == ("healthy", [])


def test_drift_is_told_while_the_job_runs(tmp_path):
    command = [*jobs.TORCHMEDIC, "run", *jobs.torchrun(), jobs.script(DRIFTS_UNTIL_TOLD)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        news = next((line for line in job.stderr if line.startswith("torchmedic: ")), "")
        (tmp_path / "told").touch()
        job.stderr.read()
    assert news.startswith("torchmedic: error[ranks-diverged]")
