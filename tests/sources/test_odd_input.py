"""Kinds of input that fuzzing and saving files in other ways have turned up."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import snapshots
import trace_jobs
from texts import CRASH
from torchmedic import TorchmedicError, api
from torchmedic.reports.terminal import render
from torchmedic.sources import own_json
from torchmedic.sources.run_folder.positions import read_positions

VAST = 10**400
RUNS = Path(__file__).parent.parent / "fixtures" / "format-1"


def explained(data):
    Path("rank0").write_bytes(data)
    return api.explain("rank0")


def refused_gpu():
    gpu = snapshots.Allocator().train(1)
    gpu.refuse(600, snapshots.forward(11), free_mib=5)
    return gpu


@pytest.mark.parametrize("field", ["size", "time_us", "device_free"])
def test_a_snapshot_with_an_impossible_number_is_refused(field):
    gpu = refused_gpu()
    gpu.trace[-1][field] = VAST
    with pytest.raises(TorchmedicError, match=f"not a readable CUDA memory snapshot.*{field}"):
        explained(snapshots.pickled(gpu))


def test_an_impossible_line_in_a_snapshot_is_no_location():
    gpu = refused_gpu()
    gpu.trace[-1]["frames"] = snapshots.forward(VAST)
    assert "train.py:30" in render(explained(snapshots.pickled(gpu)))


def test_a_dump_with_an_impossible_line_is_refused():
    frames = [{"filename": "a.py", "line": VAST}]
    entry = {"profiling_name": "gloo:barrier", "collective_seq_id": 1, "frames": frames}
    with pytest.raises(TorchmedicError, match="not a readable Flight Recorder dump"):
        explained(pickle.dumps({"entries": [entry]}))


def test_a_recorded_file_with_an_impossible_number_is_damaged():
    shutil.copytree(RUNS / "crash", "run")
    (error,) = Path("run").rglob("*.error.json")
    record = json.loads(error.read_text())
    for frame in record["raised"]["frames"]:
        frame["line"] = VAST
    error.write_text(json.dumps(record))
    assert any(error.name in gap for gap in api.explain("run").gaps)


def test_entities_are_read_but_a_urls_parameters_are_not_taken_for_them():
    (finding,) = explained(b"ValueError: &lt;x&gt; isn&#39;t at /?a=1&region=eu\n").findings
    assert finding.title == "ValueError: <x> isn't at /?a=1&region=eu"


def test_a_long_number_within_a_message_is_no_damage():
    message = f'"key": {VAST}'
    assert own_json.decode(json.dumps([message]).encode(), list[str]) == [message]


@pytest.mark.parametrize("above", [b"```json\n", b"# from node 3\r\n", b"$ cat saved.json\n"])
def test_json_is_recognised_below_a_fence_a_comment_or_a_prompt(above):
    (waits,) = explained(above + trace_jobs.loading().text() + b"\n```\n").findings
    assert waits.code == "input-bound"
    records = "".join(json.dumps({"log": line}) + "\n" for line in CRASH.splitlines())
    (crash,) = explained(above + records.encode()).findings
    assert (crash.title, crash.location.line) == ("ZeroDivisionError: division by zero", 22)


def test_an_impossible_rank_in_a_run_folder_is_not_counted_up_to():
    shutil.copytree(RUNS / "deadlock", "run")
    (look,) = Path("run").rglob("*.positions.json")
    positions = json.loads(look.read_text())
    positions[0]["origin"]["ranks"] = [3_000_000]
    look.write_text(json.dumps(positions))
    assert read_positions(Path("run/record-1"), ()) == []
