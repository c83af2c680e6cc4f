import sys

import pytest

import jobs

JOB = """
    import gc, torch, weakref

    gc.disable()
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def epoch():
        batches = iter(torch.utils.data.DataLoader(torch.randn(24, 2), 2))
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return weakref.ref(batches)

    print([epoch()() for _ in range(4)])
"""


@pytest.mark.warm
def test_a_traced_function_lets_go_of_its_variables_without_a_collection():
    result = jobs.watched(sys.executable, jobs.script(JOB))
    assert result.stdout == "[None, None, None, None]\n"
