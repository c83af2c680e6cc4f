"""Runs the scripts of tests/cases: the faulty ones, their mended twins, and the healthy ones."""

import shlex
from pathlib import Path

import pytest

import jobs
import known_cases

pytestmark = pytest.mark.warm

SCRIPTS = known_cases.load("script")
FAULTY = [each for each in SCRIPTS if each.values[0]["code"] != "healthy"]
HEALTHY = [each for each in SCRIPTS if each not in FAULTY]
# Tiny jobs really do spend their time on these, by a margin that depends on the machine.
TIMED = ("input-bound", "worker-respawn", "tensor-printing")


def having(key):
    return [each for each in FAULTY if key in each.values[0]]


def run(case, edits=()):
    source = known_cases.content(case).decode()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    Path("train.py").write_text(source)
    launcher, *arguments = shlex.split(case.get("command", "python train.py"))
    launch = jobs.torchrun() if launcher == "torchrun" else [launcher]
    about_time = case["folder"].name in TIMED
    flags = [*case.get("flags", ()), *([] if about_time else ["--ignore", ",".join(TIMED)])]
    return jobs.watched(*launch, *arguments, flags=flags)


def assert_healthy(case, edits=()):
    run(case, edits).assert_healthy(case.get("trains", True), case.get("gaps", ()))


@pytest.mark.parametrize("case", FAULTY)
def test_script_is_diagnosed(case):
    result = run(case)
    print(result.stderr)
    known_cases.check(case, result.report)
    assert result.report["gaps"] == case.get("gaps", [])


@pytest.mark.parametrize("case", having("mend"))
def test_mended_script_is_healthy(case):
    assert_healthy(case, case["mend"])


@pytest.mark.parametrize("case", having("look_alike"))
def test_look_alike_is_healthy(case):
    assert_healthy(case, case["look_alike"])


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_script_is_healthy(case):
    assert_healthy(case)
