"""Runs each failing script of tests/cases, and its mended twin."""

import shlex
from pathlib import Path

import pytest

import jobs
import known_cases

pytestmark = pytest.mark.warm

SCRIPTS = known_cases.load("script")
# Tiny jobs really do spend their time on these, by a margin that depends on the machine.
TIMED = ("input-bound", "worker-respawn", "tensor-printing")


def run(case, source):
    Path("train.py").write_text(source)
    launcher, *arguments = shlex.split(case.get("command", "python train.py"))
    launch = jobs.torchrun() if launcher == "torchrun" else [launcher]
    about_time = case["folder"].name in TIMED
    flags = [*case.get("flags", ()), *([] if about_time else ["--ignore", ",".join(TIMED)])]
    return jobs.watched(*launch, *arguments, flags=flags)


@pytest.mark.parametrize("case", SCRIPTS)
def test_script_is_diagnosed(case):
    result = run(case, known_cases.content(case).decode())
    print(result.stderr)
    known_cases.check(case, result.report)
    assert result.report["gaps"] == case.get("gaps", [])


@pytest.mark.parametrize("case", [each for each in SCRIPTS if "mend" in each.values[0]])
def test_mended_script_is_healthy(case):
    source = known_cases.content(case).decode()
    for old, new in case["mend"]:
        assert old in source
        source = source.replace(old, new)
    result = run(case, source)
    # Some only load data, or run a forward pass.
    outcome = "healthy" if result.report["steps"] or ".backward(" in source else "unknown"
    assert (result.status, result.report["outcome"]) == (0, outcome), result.stderr
    assert result.report["gaps"] == []
