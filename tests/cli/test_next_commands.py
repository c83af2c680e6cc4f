"""The commands that `--help`, the skill and a diagnosis give can be pasted, and can help."""

import contextlib
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import jobs
from torchmedic import cli
from torchmedic.model.findings import Diagnosis, Finding, SavedCapsule, Since
from torchmedic.reports import terminal

JOB = """
    import torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(64, 4), 8)):
        model(x).square().mean().backward()
        optimizer.step()
        if step == 3:
            {}
"""
CUT_SHORT = 'torch.save(x, "x.pt"); open("x.pt", "r+b").truncate(600); torch.load("x.pt")'
LONG = "outputs/2026-12-31/resnet baseline/learning-rate-sweep/seed-0-with-a-longer-warm-up"
FINDING = Finding(
    code="not-learning",
    severity="warning",
    confidence="confirmed",
    title="flat",
    explanation="",
    fix="",
)


def printed(capsys, *arguments):
    with contextlib.suppress(SystemExit):  # as `--help` ends
        cli.main(arguments)
    return capsys.readouterr().out


def test_every_example_is_a_command_that_parses(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    pages = {name: printed(capsys, name, "--help") for name in cli.COMMANDS}
    assert all(f"\n  torchmedic {name}" in page for name, page in pages.items())
    text = "".join([*pages.values(), printed(capsys, "--help")])
    assert max(map(len, text.splitlines())) <= 80
    text += printed(capsys, "mcp", "--skill")
    for command in cli.COMMANDS.values():
        monkeypatch.setattr(command, "execute", lambda _: 0)
    for example in re.findall(r"(?:  |`)torchmedic ([a-z][^`>\n]*)", text):
        assert cli.main(shlex.split(example)) == 0, example


@pytest.mark.warm
@pytest.mark.parametrize(
    ("line", "code", "is_offered"),
    [
        (CUT_SHORT, "checkpoint-corrupt", False),
        ("import not_installed_here", "missing-package", False),
        ("x @ x", "shape-mismatch", True),
    ],
)
def test_a_replay_is_offered_only_where_it_can_test_an_edit(line, code, is_offered, capsys):
    result = jobs.watched(sys.executable, jobs.script(JOB.format(line)))
    assert result.finding["code"] == code
    assert result.report["capsule"]
    brief = printed(capsys, "explain", "--format=brief", "out")
    for text in (result.stderr, brief, Path("out/report.html").read_text()):
        assert ("torchmedic replay" in text) == is_offered


def test_no_command_is_broken_over_lines():
    install = f"/{LONG.replace(' ', '-')}/bin/python -m pip install timm"
    diagnosis = Diagnosis(
        outcome="failed",
        steps=9,
        findings=(replace(FINDING, fix=f"Run `torchmedic experiment`.\nOr this: `{install}`."),),
        since=Since(healthy=f"{LONG}-a", run=LONG, changes=()),
        capsule=SavedCapsule(path=f"{LONG}/record-1/capsule", bytes=1, batches=1, weights=True),
    )
    text = terminal.render(diagnosis, path=LONG)
    assert install in text
    assert [shlex.split(line)[2:] for line in text.splitlines() if " torchmedic " in line] == [
        ["compare", f"{LONG}-a", LONG],
        ["replay", LONG],
        ["experiment", LONG],
    ]


@pytest.mark.parametrize(
    ("code", "severity", "offered"),
    [
        ("input-bound", "warning", ["torchmedic profile --prove COMMAND"]),
        ("hot-line", "warning", ["torchmedic profile COMMAND"]),
        ("input-bound", "note", []),
    ],
)
def test_wasted_time_leads_to_a_profile(code, severity, offered):
    finding = replace(FINDING, code=code, severity=severity, share=0.9)
    text = terminal.render(Diagnosis(outcome="degraded", steps=9, findings=(finding,)), path="out")
    assert [part for part in text.split("`") if part.startswith("torchmedic profile")] == offered


def test_an_unknown_error_in_a_log_leads_to_a_watched_run(capsys):
    script = jobs.script("raise RuntimeError('the flux is odd')")
    Path("job.log").write_text(jobs.plain(sys.executable, script).stderr)
    assert "next    `torchmedic run COMMAND`" in printed(capsys, "explain", "job.log")
    assert "next    " not in jobs.watched(sys.executable, script).stderr
