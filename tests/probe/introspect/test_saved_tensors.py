"""A torch whose saved tensors do not show their hooks, as in 2.6."""

import sys

import pytest

import jobs

JOB = """
    import torch, torchmedic
    from torch.utils.checkpoint import checkpoint
    from torchmedic.probe.introspect.readings import saved

    if hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        del torch._C._autograd.SavedTensor.unpack_hook
    x, calls = torch.zeros(1, requires_grad=True), []
    with torchmedic.watch():
        plain = x.exp()
        print(saved(plain.grad_fn, "result").item())
        hooked = checkpoint(lambda x: calls.append(1) or x.exp(), x, use_reentrant=False)
        print(saved(hooked.grad_fn, "result"), len(calls))
"""


@pytest.mark.warm
def test_they_are_read_until_the_job_sets_a_hook():
    result = jobs.plain(sys.executable, jobs.script(JOB))
    assert result.stdout.split() == ["1.0", "None", "1"], result.stderr
