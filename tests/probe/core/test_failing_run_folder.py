"""The run folder fails in mid-run, or is crowded. The job goes on, and what matters is kept."""

import json
import os
from pathlib import Path

import pytest

import jobs
from torchmedic import api
from torchmedic.supervisor.relay_process import TAIL_BYTES

pytestmark = pytest.mark.warm

DIES_OF_A_FULL_DISK = """
    import errno, os, shutil, sys
    os.symlink("/dev/full", "out/record-1/stderr.0.log")
    {}
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "model.pt")
"""
WRITER = """
    import json, os, resource, sys, torch
    module = sys.modules["_torchmedic_probe.core.writer"]
    writer = sys.modules["_torchmedic_probe.core.session"].current_session().writer
    told = {}

    def recorded(ranks):
        '''What a new process of a job with so many ranks can save.'''
        if not (pid := os.fork()):
            os.environ["WORLD_SIZE"] = str(ranks)
            writer.open_in_place("progress")
            writer.save("error", 1)
            os._exit(0)
        os.waitpid(pid, 0)
        return [kind for kind in ("progress", "error") if os.path.exists(writer.path(kind, pid))]

    def crowd():
        for number in range(start := len(os.listdir(writer.folder)), start + module.MAX_FILES):
            os.link(__file__, os.path.join(writer.folder, f"other-{number}.scratch"))

    slate = writer.open_in_place("slate")
    for limit, text in ((0, b"refused"), (resource.RLIM_INFINITY, b"taken")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        slate.write(text)
    told["slate"] = writer.read("slate", os.getpid()).decode()

    replace = os.replace
    def overtaken(draft, target):
        os.replace = replace
        writer.save("second", 2)
        replace(draft, target)
    os.replace = overtaken
    writer.save("first", 1)
    told["saved"] = [writer.read(kind, os.getpid()).decode() for kind in ("first", "second")]

    crowd()
    told["crowded"] = recorded(1)
    crowd()
    told["overcrowded"], told["a rank"] = recorded(1), recorded(1000)
    told["one of few ranks"] = any(recorded(2) != ["progress", "error"] for _ in range(60))
    told["an old process"] = writer.open_in_place("late").descriptor >= 0
    print(json.dumps(told))
"""


@pytest.fixture(autouse=True)
def _temporary_folder(monkeypatch, tmp_path):
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("spoil", "gap", "moves"),
    [
        ("pass", "could not be written for a while", False),
        (f"print('step\\n' * {TAIL_BYTES // 4}, file=sys.stderr)", "was not kept", False),
        ("os.mkdir('out/record-1/exit.json')", "when the job ended (Is a directory)", True),
        ("shutil.rmtree('out')", "when the job ended (No such file or directory)", True),
    ],
)
def test_an_error_that_could_not_be_logged_is_diagnosed(spoil, gap, moves):
    result = jobs.watched("python", jobs.script(DIES_OF_A_FULL_DISK.format(spoil)))
    assert result.status == 1
    assert "error[disk-full]" in result.stderr
    assert gap in " ".join(result.stderr.split())
    [folder] = list(Path("tmp").iterdir()) or [Path("out")]
    assert (folder.name != "out") == moves
    assert json.loads((folder / "report.json").read_text())["outcome"] == "failed"
    assert api.explain(folder).findings[0].code == "disk-full"


def test_the_journal_in_a_crowded_folder_and_on_a_disk_that_fails():
    result = jobs.watched("python", jobs.script(WRITER))
    assert json.loads(result.stdout) == {
        "slate": "taken",
        "saved": ["1", "2"],
        "crowded": ["error"],
        "overcrowded": [],
        "a rank": ["progress", "error"],
        "one of few ranks": True,
        "an old process": True,
    }
    assert sum("so many processes" in gap for gap in result.report["gaps"]) == 1
