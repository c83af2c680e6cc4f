import json
import re
from pathlib import Path

import pytest

from jobs import TORCHMEDIC, plain, script, watched

pytestmark = pytest.mark.warm

JOB = """
    import os, sys, torch
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=1e-9)
    for step in range(int(sys.argv[1])):
        optimizer.param_groups[0]["lr"] = 1e-9 if step < 20 else 2e-9
        optimizer.zero_grad()
        for part in range(3):
            loss = (weight + {(1234, 1): 50.0}.get((step, part), 1.0)).sum()
            (loss * float("nan") if step == 60 and sys.argv[2:] else loss).backward()
        optimizer.step()
        if step == 60 and sys.argv[2:]:
            os.kill(os.getpid(), 9)
"""


def figures(page):
    return json.loads(re.search(r'id="figures">(.*)</script>', page)[1])


def test_a_healthy_run_leaves_a_small_page_and_explain_draws_its_curve():
    result = watched(script(JOB), "1500", flags=["--ignore", "not-learning"])
    moved = "the loss went from 1.00 to 1.00 per backward pass, 3 to a step"
    assert result.stderr == f"torchmedic: no fault found in 1,500 steps; {moved}\n"
    page = Path("out/report.html").read_text()
    assert "<script" not in page and "torchmedic explain --format html out" in page
    assert page.count("<polyline") == 1
    assert "the highest is 50, at step 1,234" in page
    assert sum(path.stat().st_size for path in Path("out").rglob("*")) < 200_000

    drawn = plain(*TORCHMEDIC, "explain", "--format", "html", "out")
    assert drawn.status == 0 and "train.py 1500" in drawn.stdout
    _, highs, means, rates = figures(drawn.stdout)[0]["data"]
    assert means["x"] == list(range(0, 1500, 2))
    spike = means["x"].index(1234)
    assert (highs["y"][spike], highs["customdata"][spike]) == (50, 1234)
    assert round(means["y"][spike] * 6) == 50 + 5  # no pass was missed or counted twice
    assert (rates["y"][0], rates["y"][-1]) == (1e-9, 2e-9)


def test_a_job_killed_after_a_nan_has_its_whole_curve_and_the_step_marked():
    result = watched(script(JOB), "100", "fails")
    assert result.stderr.endswith("report  out/report.html\n")
    figure, norms = figures(Path("out/report.html").read_text())
    assert set(norms["data"][0]["y"]) == {3}  # of three passes to a step
    assert figure["data"][0]["x"] == list(range(60))
    assert figure["layout"]["shapes"][0]["x0"] == 60
