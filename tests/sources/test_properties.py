"""The parsers never raise, and how a log was carried does not change its diagnosis."""

import gzip
import random
import re
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import known_cases
from texts import CRASH, STEPS, own_places, prefixed, read
from torchmedic import api
from torchmedic.model.errors import TorchmedicError
from torchmedic.probe.schema.errors import Raised

quick = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])

CONTENTS = [known_cases.content(case.values[0]) for case in known_cases.load("log")]
LOGS = [CRASH, *(log.decode() for log in CONTENTS if log.isascii() and log[:1] not in b"{")]
LINES = sorted({line for log in LOGS for line in log.splitlines()})
JUNK = [
    "\n",
    "\r",
    "\x1b[",
    "\0",
    "`",
    "**",
    '"',
    "│",
    "❱ 3",
    "[rank1]: ",
    "9" * 5000,
    ":",
    "(",
    " ",
]
# These name no rank, and so leave everything in a diagnosis as it is.
PREFIXES = ["> ", "[pod/job-0/main] ", "trainer-1  | ", "(Trainer pid=77) "]
PREFIXES += ["2025-01-02T03:04:05.678Z ", "2025-01-02T03:04:05.678Z stderr F "]


def diagnosis_of(data):
    Path("job.log").write_bytes(data)
    return [
        (each.code, each.title, each.ranks, each.location and each.location.line)
        for each in api.explain("job.log").findings
    ]


@quick
@given(
    st.sampled_from([b"", b"\x1f\x8b\x08", b"\xff\xfe", b'{"cells": [', b'[{"log": "']), st.binary()
)
def test_any_bytes_are_read_or_refused(start, rest):
    try:
        outcome = {code for code, *_ in diagnosis_of(start + rest)} <= {"other-exception"}
    except TorchmedicError as error:
        outcome = str(error).startswith("job.log: ")
    assert outcome


@settings(quick, max_examples=300)
@given(st.integers())
def test_shuffled_and_torn_lines_are_read(seed):
    chance = random.Random(seed)
    lines = chance.choice(LOGS).splitlines(keepends=True)
    for _ in range(chance.randrange(12)):
        at = chance.randrange(len(lines))
        cut = chance.randint(0, len(lines[at]))
        insert = chance.choice(chance.choice([JUNK, LINES, [""]]))
        lines[at] = lines[at][:cut] + insert + chance.choice([lines[at][cut:], "\n"])
    text = STEPS + "".join(lines)
    Path("job.log").write_text(text)
    for finding in api.explain("job.log").findings:
        assert finding.title
        assert all(quote.line <= text.count("\n") + 1 for quote in finding.evidence if quote.line)


@quick
@given(st.sampled_from(LOGS), st.lists(st.sampled_from(PREFIXES), min_size=1, max_size=3))
def test_prefixes_change_nothing(log, prefixes):
    assert diagnosis_of(prefixed(log, "".join(prefixes)).encode()) == diagnosis_of(log.encode())


@quick
@given(
    st.sampled_from(LOGS),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from([bytes, gzip.compress]),
    st.booleans(),
)
def test_encodings_change_nothing(log, ending, encoding, pack, coloured):
    text = re.sub(r"\w+", "\x1b[31m\\g<0>\x1b[0m", log) if coloured and "\x1b" not in log else log
    data = pack(text.replace("\n", ending).encode(encoding))
    assert diagnosis_of(data) == diagnosis_of(log.encode())


def errors_of(text, rank):
    return sorted(
        (raised.text, own_places(raised), raised.fatal)
        for raised in read(text).of(Raised)
        if rank in raised.origin.ranks and raised.type
    )


@quick
@given(st.sampled_from(LOGS), st.sampled_from(LOGS), st.integers())
def test_interleaving_keeps_each_ranks_exceptions(first, second, seed):
    unranked = (
        re.sub(r"(?im)rank|default\d|^ *\d+:|\[1,|-- Process", "", log) for log in (first, second)
    )
    alone = [prefixed(log.rstrip("\n") + "\n", f"[rank{n}]: ") for n, log in enumerate(unranked)]
    queues = [text.splitlines(keepends=True) for text in alone]
    turns = [rank for rank, queue in enumerate(queues) for _ in queue]
    random.Random(seed).shuffle(turns)
    together = "".join(queues[rank].pop(0) for rank in turns)
    for rank, text in enumerate(alone):
        mixed, apart = errors_of(together, rank), errors_of(text, rank)
        assert [error[:2] for error in mixed] == [error[:2] for error in apart]
        # Another rank's later steps rightly show that the job survived a caught error.
        if not re.search(r"(?i)(?:epoch|step|iter\w*|batch|loss)\W{1,4}\d|\d \[", alone[1 - rank]):
            assert mixed == apart
