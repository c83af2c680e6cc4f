from pathlib import Path

import pytest
import torch

import jobs
import torchmedic


def test_an_exception_is_examined_in_its_frames():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(7, 2))
    with pytest.raises(RuntimeError) as caught:
        model(torch.ones(4, 3))
    (finding,) = torchmedic.explain(caught.value).findings
    assert (finding.title, finding.module) == ("Linear `1` expects 7 features, but gets 2", "1")
    assert finding.location.code == "model(torch.ones(4, 3))"


def test_a_workers_exception_is_opened():
    with pytest.raises(RuntimeError) as caught:
        list(torch.utils.data.DataLoader([torch.ones(2), torch.ones(1)], 2, num_workers=1))
    assert torchmedic.explain(caught.value).findings[0].code == "collate-mismatch"


def test_an_exception_is_explained_without_importing_torch():
    source = """
        import sys, torchmedic
        diagnosis = torchmedic.explain(IndexError("Target 7 is out of bounds."))
        print(diagnosis.findings[0].code, "torch" in sys.modules)
    """
    assert jobs.plain("python", jobs.script(source)).stdout == "label-out-of-range False\n"


def test_a_path_gives_a_diagnosis():
    Path("job.log").write_text("IndexError: Target 7 is out of bounds.\n")
    diagnosis = torchmedic.explain(Path("job.log"))
    assert isinstance(diagnosis, torchmedic.Diagnosis)
    assert (diagnosis.outcome, diagnosis.findings[0].code) == ("failed", "label-out-of-range")
    assert torchmedic.explain("job.log", ignore="label-out-of-range").findings == ()


def test_a_missing_path_raises():
    with pytest.raises(torchmedic.TorchmedicError, match=r"absent\.log"):
        torchmedic.explain("absent.log")
