"""`--out` may be the user's own folder, and nothing of theirs in it is overwritten."""

import json
import os
from pathlib import Path

import pytest

import jobs
import torchmedic
from torchmedic import cli
from torchmedic.supervisor import output_files

STORED = Path(__file__).parent.parent / "fixtures" / "format-1" / "nan"
JOB = ["touch", "started"]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["run", *JOB], "report.json"),
        (["run", "--replay", *JOB], "repro.py"),
        (["check", *JOB], "report.html"),
        (["profile", *JOB], "trace.json.gz"),
        (["profile", *JOB], "trace-rank1.json.gz"),
        (["replay", str(STORED)], "repro.pt"),
        (["replay", str(STORED)], "report.json"),
    ],
)
def test_a_command_refuses_before_it_starts(arguments, name, capsys):
    Path(name).write_text('{"outcome": "accepted"}')
    assert cli.main([arguments[0], "--out", ".", *arguments[1:]]) == 2
    assert f"{name} would be overwritten" in capsys.readouterr().err
    assert os.listdir() == [name]
    assert Path(name).read_text() == '{"outcome": "accepted"}'


@pytest.mark.parametrize("target", ["absent", STORED / "report.json"])
def test_a_link_is_the_users_wherever_it_leads(target):
    os.symlink(target, "report.json")
    with pytest.raises(torchmedic.TorchmedicError, match="would be overwritten"):
        torchmedic.watch(out=".").__enter__()
    assert os.listdir() == ["report.json"]


def test_a_stored_report_may_be_replaced():
    assert output_files.is_free(STORED / "report.json")


def test_a_report_that_the_job_writes_meanwhile_is_kept():
    jobs.watched("true")
    result = jobs.watched("sh", "-c", "echo mine > out/report.json; exit 3")
    assert (result.status, Path("out/report.json").read_text()) == (3, "mine\n")
    assert "so it was kept; the report is out/record-2/report.json" in result.stderr
    assert json.loads(Path("out/record-2/report.json").read_text())["outcome"] == "failed"
    assert "The job failed" in Path("out/report.html").read_text()


def test_an_earlier_report_is_kept_and_does_not_pass_for_that_of_a_killed_run():
    first = jobs.watched("sh", "-c", "exit 3").report
    jobs.watched("sh", "-c", "kill -9 $PPID")
    assert sorted(os.listdir("out")) == ["record-1", "record-2"]
    assert json.loads(Path("out/record-1/report.json").read_text()) == first


def test_a_repro_is_replaced_until_the_user_edits_it():
    for made in ("first", "second"):
        Path(made).mkdir()
        for name in output_files.REPROS:
            Path(made, name).write_text(f"# {made}\n")
        assert output_files.publish_repro(Path(made), Path()) == Path("repro.py")
        assert Path("repro.pt").read_text() == f"# {made}\n"
    edited = "print(data)\n" + Path("repro.py").read_text()
    Path("repro.py").write_text(edited)
    assert output_files.publish_repro(Path("first"), Path()) == Path("first/repro.py")
    assert (Path("repro.py").read_text(), Path("repro.pt").read_text()) == (edited, "# second\n")


def test_a_trace_is_replaced_only_while_its_record_has_it():
    traces = [Path(f"record-{number}/probe/host-1.trace.gz") for number in (1, 2)]
    for trace in traces:
        trace.parent.mkdir(parents=True)
        trace.write_text(str(trace))
        assert output_files.publish_traces(Path(), {"trace.json.gz": trace}) == ("trace.json.gz",)
    assert [trace.read_text() for trace in traces] == list(map(str, traces))
    traces[1].unlink()
    assert output_files.publish_traces(Path(), {"trace.json.gz": traces[0]}) == (str(traces[0]),)
    assert Path("trace.json.gz").read_text() == str(traces[1])
