"""A job that is forked from the warm server meets the probe as a real job does."""

import pytest

import jobs

JOB = """
    import gc, sys

    def show():
        names = ("torch", "_torchmedic_probe", "torch._dynamo", "transformers", "lightning")
        print([name for name in names if name in sys.modules])

    show()
    from torch.utils.data import DataLoader
    show()
    print(gc.isenabled(), gc.get_threshold()[0] <= 2000)  # the default is 700 or 2000
"""


@pytest.mark.parametrize("start", ["cold", pytest.param("warm", marks=pytest.mark.warm)])
def test_the_probe_attaches_at_import_torch_and_before_other_libraries(start):
    result = jobs.watched("python", jobs.script(JOB))
    assert result.stdout.splitlines() == ["[]", "['torch', '_torchmedic_probe']", "True True"]
    result.assert_healthy(trains=False)
