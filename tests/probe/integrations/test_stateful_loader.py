"""torchdata's StatefulDataLoader has iterators of its own."""

import pytest

import jobs

pytestmark = pytest.mark.warm

JOB = """
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Rows:
        def __len__(self):
            return 64

        def __getitem__(self, index):
            {fault}
            return x[index], y[index]

    torch.manual_seed(0)
    x, y = torch.randn(64, 4), torch.zeros(64, dtype=torch.long)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = StatefulDataLoader(Rows(), 8, num_workers={workers})
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())  # it resumes at the second batch
    for rows, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("fault", "code"),
    [("y[37] = 3", "label-out-of-range"), ("1 / (index - 37)", "sample-load-error")],
)
def test_the_sample_is_named(workers, fault, code):
    result = jobs.watched("python", jobs.script(JOB.format(fault=fault, workers=workers)))
    assert (result.finding["code"], result.finding["samples"]) == (code, [37]), result.stderr
    assert result.report["gaps"] == [] and "Exception ignored" not in result.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_a_nan_is_replayed(workers):
    job = JOB.format(fault="x[37, 0] = float('nan')", workers=workers)
    assert jobs.watched("python", jobs.script(job)).finding["samples"] == [37]
    again = jobs.replayed()
    assert again.status == 1, again.stdout + again.stderr
