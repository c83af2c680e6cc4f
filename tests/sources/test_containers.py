"""The same log, however it is stored."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import tarfile
import zipfile
from pathlib import Path

import pytest

from texts import CRASH, PLACES, STEPS, own_places
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources import unpacking
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.paths import read_jobs

LOG = STEPS + CRASH
LINES = LOG.splitlines()


def read_file(data):
    Path("file").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_jobs(["file"], ReadOptions())[0]


def notebook(*outputs):
    cell = {"cell_type": "code", "source": ["ValueError: only code"], "outputs": outputs}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=1)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def archive(opener):
    buffer = io.BytesIO()
    with opener(buffer) as packed:
        if isinstance(packed, zipfile.ZipFile):
            packed.writestr("job.log", LOG)
        else:
            packed.addfile(tarfile.TarInfo("job.log"))
    return buffer.getvalue()


FORMS = {
    "CRLF": LOG.replace("\n", "\r\n"),
    "CRCRLF": LOG.replace("\n", "\r\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "BOM": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": LOG.encode("utf-16-le"),
    "UTF-16 big-endian": LOG.encode("utf-16-be"),
    "UTF-32": LOG.encode("utf-32"),
    "UTF-16 appended": STEPS.encode() + CRASH.encode("utf-16-le"),
    "torn character": LOG.encode().replace(b"Traceback", "█".encode()[:2] + b"Traceback"),
    "colours": LOG.replace("File", "\x1b[1mFi\x1b[0mle").replace("Error", "\x1b[1;35mError\x1b[0m"),
    "a hole": b"\0" * 9000 + LOG.encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip in two members": gzip.compress(STEPS.encode()) + gzip.compress(CRASH.encode()),
    "gzip twice": gzip.compress(gzip.compress(LOG.encode("utf-16"))),
    "bzip2": bz2.compress(LOG.encode()),
    "xz": lzma.compress(LOG.encode()),
    "Docker": json_lines({"log": line + "\n", "stream": "stderr"} for line in LINES),
    "Cloud Logging": json_lines({"jsonPayload": {"message": line}} for line in LINES),
    "CloudWatch": json.dumps({"events": [{"message": line} for line in LINES]}, indent=2),
    "Kaggle": "["
    + "\n,".join(json.dumps({"stream_name": "stderr", "data": line + "\n"}) for line in LINES)
    + "]",
    "notebook stream": notebook({"output_type": "stream", "text": LOG.splitlines(True)}),
    "notebook error": notebook(
        {"data": {"image/png": "AAAA", "text/plain": STEPS}},
        {"ename": "ZeroDivisionError", "evalue": "", "traceback": CRASH.splitlines()},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_error_at_the_same_line(form):
    evidence = read_file(FORMS[form])
    (raised,) = evidence.of(Raised)
    assert (raised.text, own_places(raised)) == ("ZeroDivisionError: division by zero", PLACES)
    assert (raised.origin.line, evidence.gaps) == (len(LINES), ())


def test_a_record_gives_its_rank_to_each_line_of_its_traceback():
    records = [{"msg": "start", "rank": 0}, {"msg": "failed", "exc_info": CRASH, "rank": 5}]
    (raised,) = read_file(json_lines(records)).of(Raised)
    assert (raised.origin.rank, raised.origin.line, own_places(raised)) == (5, 2, PLACES)


def test_a_cut_archive_gives_what_it_has_and_says_so():
    evidence = read_file(gzip.compress((LOG + STEPS).encode())[:-9])
    assert own_places(evidence.of(Raised)[0]) == PLACES
    assert "gzip data is cut short" in evidence.gaps[0]


REFUSED = {
    "empty": b"",
    "empty;": b" \r\n\n",
    "binary data": random.Random(0).randbytes(5000),
    "a pickle": pickle.dumps({"weights": [1.0]}),
    "a zip archive": archive(lambda file: zipfile.ZipFile(file, "w")),
    "a tar archive": archive(lambda file: tarfile.open(fileobj=file, mode="w:gz")),  # noqa: SIM115
    "gzip data is cut short": gzip.compress(LOG.encode())[:12],
    "xz data is damaged": lzma.compress(LOG.encode())[:6] + b"\1" * 99,
    "compressed more than 2 times": gzip.compress(gzip.compress(gzip.compress(b"log"))),
    "a notebook that is cut short": notebook({"text": LOG})[:-20],
    "a notebook without outputs": notebook(),
    "a trace without any of PyTorch's operators": '{"traceEvents": []}',
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_no_log_is_refused_in_one_line(words):
    with pytest.raises(TorchmedicError, match=f"^file: [^\n]*{words}[^\n]*$"):
        read_file(REFUSED[words])


def test_a_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(TorchmedicError, match="over 250 times its size"):
        read_file(gzip.compress(b"a" * (40 << 20)))


def test_a_trace_of_endless_brackets_is_refused():
    with pytest.raises(TorchmedicError, match="trace"):
        read_file(b'{"traceEvents": ' + b"[" * (8 << 20))


def test_deeply_nested_json_is_only_text():
    text = '{"log": "start"}\n{"log": ' + "[" * 200_000 + "\n" + CRASH
    assert own_places(read_file(text).of(Raised)[0]) == PLACES


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("rank_3.log", 3),
        ("job-rank12.err.gz", 12),
        ("none_x/attempt_0/2/stderr.log", None),
        ("local_rank_1.log", None),
        ("lora_rank16.log", None),
        ("slurm-4411.out", None),
    ],
)
def test_folder_with_one_file_for_each_rank(name, rank):
    path = Path("logs", name)
    path.parent.mkdir(parents=True)
    path.write_text(CRASH)
    Path("logs/rank_0.log").write_text(STEPS)
    Path("logs/rank_1.log").touch()
    Path("logs/train.py").write_text("ValueError: only code\n")
    Path("logs/weights.pt").write_bytes(REFUSED["a zip archive"])
    os.mkfifo("logs/pipe")
    os.symlink(".", "logs/loop")
    evidence = Evidence.joined(read_jobs(["logs"], ReadOptions()))
    (raised,) = evidence.of(Raised)
    assert (raised.origin.source, raised.origin.rank) == (str(path), rank)
    assert [gap.partition(":")[0] for gap in evidence.gaps][-1:] == ["logs/weights.pt"]


def test_folder_without_logs():
    os.mkdir("logs")
    with pytest.raises(TorchmedicError, match="no log in logs"):
        read_jobs(["logs"], ReadOptions())
