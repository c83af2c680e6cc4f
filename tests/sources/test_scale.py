"""Large logs lose nothing that matters, and what is kept of them is bounded."""

import sys

import pytest

import known_cases
from texts import CRASH, PLACES, STEPS, only_error, own_places, prefixed, read
from torchmedic.diagnosis.judge import read_options
from torchmedic.model.facts import Line
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.text import blocks, search
from torchmedic.sources.text.part_reader import other_readers
from torchmedic.sources.text.reader import Trigger
from torchmedic.sources.text.scanner import MAX_LINE
from torchmedic.sources.text.tracebacks.by_process import Tracebacks


def cued_lines(block, hits):
    breaks = block.replace(b"\r", b"\n")
    return {(breaks.rfind(b"\n", 0, at), reader) for at, reader in hits}


def test_hyperscan_and_the_plain_search_find_the_same_lines():
    pytest.importorskip("hyperscan")
    anchors = (Trigger(read_options(Settings()).anchors),)
    triggers = (Tracebacks.triggers, anchors, *(reader.triggers for reader in other_readers(())))
    fast = search.fast_finder(triggers)
    assert fast is not None, "hyperscan refused a cue's pattern"
    logs = [known_cases.content(case.values[0]) for case in known_cases.load("log")]
    for log in [CRASH.encode(), *logs]:
        for block in (log + b"\n", log.replace(b"\n", b"\r\n") + b"\r\n"):
            assert cued_lines(block, fast(block)) == cued_lines(
                block, search.plain_hits(triggers, block)
            )


@pytest.mark.parametrize("hyperscan", [True, False])
def test_large_log_with_and_without_hyperscan(hyperscan, monkeypatch):
    search.search_for.cache_clear()
    if not hyperscan:
        monkeypatch.setitem(sys.modules, "hyperscan", None)
    copies = search.PLAIN_UP_TO_BYTES // len(STEPS) + 9000
    raised = only_error(STEPS * copies + CRASH)
    search.search_for.cache_clear()
    assert (raised.origin.line, own_places(raised)) == (7 * copies + 9, PLACES)


@pytest.mark.parametrize("before", range(1, len(CRASH), 61))
def test_traceback_across_two_blocks(before):
    padding = "-" * 99 + "\n"
    lines, rest = divmod(blocks.CHUNK_BYTES - before - 1, 100)
    raised = only_error(padding * lines + "-" * rest + "\n" + CRASH)
    assert (raised.origin.line, own_places(raised)) == (lines + 10, PLACES)


@pytest.mark.parametrize("at", [0, MAX_LINE - 3, blocks.CHUNK_BYTES * 2 - 3, 2_500_000])
def test_anchor_anywhere_in_one_endless_line(at):
    lines = read("x" * at + "on fire" + "x" * 3_000_000, anchors=("on fire",)).of(Line)
    assert lines
    assert all("on fire" in line.text and len(line.text) <= MAX_LINE for line in lines)


def test_flood_keeps_its_start_its_end_and_what_is_new_within_it():
    def flood(start):
        return "".join(f"thread {n}: on fire {'.' * 200}\n" for n in range(start, start + 25_000))

    evidence = read(flood(0) + "the disk is on fire\n" + flood(25_000) + CRASH, ("on fire",))
    kept = [line.text.rstrip(". ") for line in evidence.of(Line)]
    assert len(kept) < 300
    assert {"thread 0: on fire", "the disk is on fire", "thread 49999: on fire"} <= set(kept)
    assert evidence.of(Raised)[0].origin.line == 50_010
    assert "were skipped" in evidence.gaps[0]


def test_flood_loses_no_rank():
    text = "".join(f"[rank{rank}]: on fire {'.' * 400}\n" for rank in range(12_000))
    (line,) = read(text, anchors=("on fire",)).of(Line)
    assert line.origin.ranks == tuple(range(12_000))


def test_flood_of_survived_errors_stays_harmless_and_bounded():
    caught = CRASH.replace("<module>", "load")
    text = "".join(f"skipping {n}\n{caught.replace('zero', str(n))}" for n in range(14_000))
    errors = read(text + prefixed(CRASH, "[rank1]: ")).of(Raised)
    assert len(errors) < 300
    assert [raised.origin.rank for raised in errors if raised.fatal] == [1]
