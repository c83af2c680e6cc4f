"""A torch that lacks one of the private names which the probe relies on."""

import json
import sys

import pytest

import jobs

LACKING = {
    "batches": ("utils.data.dataloader._MultiProcessingDataLoaderIter", "_process_data"),
    "samples": ("utils.data._utils.fetch", "_IterableDatasetFetcher"),
    "errors": ("utils._python_dispatch", "_disable_current_modes"),
    "numerics": ("autograd", "_engine_run_backward"),
}
JOB = """
    import contextlib, json, torch, torchmedic

    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    original = torch.{owner}.{name}
    del torch.{owner}.{name}
    with contextlib.suppress(IndexError), torchmedic.watch() as run:
        torch.{owner}.{name} = original  # torch itself needs it
        for label in (0, 1, 3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(torch.ones(4)), torch.tensor(label)).backward()
            optimizer.step()
    found = run.diagnosis
    print(json.dumps([torch.__version__, found.gaps, found.steps, found.findings[0].code]))
"""


@pytest.mark.warm
@pytest.mark.parametrize("watcher", LACKING)
def test_that_watcher_becomes_a_gap_and_the_rest_works(watcher):
    owner, name = LACKING[watcher]
    result = jobs.plain(sys.executable, jobs.script(JOB.format(owner=owner, name=name)))
    version, gaps, steps, code = json.loads(result.stdout)
    gap = next(gap for gap in gaps if gap.startswith(f"the {watcher} watcher"))
    assert f"under torch {version}" in gap
    assert name in gap
    assert (steps, code) == (2, "label-out-of-range")
