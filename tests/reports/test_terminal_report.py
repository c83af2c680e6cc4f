import io
import re
from dataclasses import replace

import pytest

from pages import HOSTILE, everything, time_of
from torchmedic.model import units
from torchmedic.model.findings import Consequence, Diagnosis, Finding, Place, Proof, Quote
from torchmedic.reports import html, markdown, phrases, terminal

FINDING = Finding(
    code="label-out-of-range",
    severity="error",
    confidence="confirmed",
    title="label 5 reached a loss that has only classes 0..4",
    explanation="They look 1-based.",
    fix="Subtract 1.\nDo not clamp them.",
    location=Place(
        file="train.py", line=44, function="train", code="loss = criterion(out, y)", span=(7, 24)
    ),
    related=(Place(file="train.py", line=9, code="head = Linear(8, 5)", label="5 outputs"),),
    step=3,
    ranks=(0, 1),
    evidence=(Quote(text="\x1b]0;title\x07Target 5", source="logs/job.log", line=7),),
    consequences=(Consequence(code="masked-cuda-error", title="a cuBLAS error"),),
)
DIAGNOSIS = Diagnosis(outcome="failed", findings=(FINDING,))


@pytest.mark.parametrize("render", [terminal.render, markdown.as_markdown, html.as_fragment])
def test_a_notebooks_line_is_named_as_its_traceback_names_it(render):
    finding = replace(FINDING, location=replace(FINDING.location, file="Cell In[3]"))
    assert "Cell In[3], line 44 in train" in render(replace(DIAGNOSIS, findings=(finding,)))


def test_a_finding_shows_its_lines_notes_and_help():
    lines = terminal.render(DIAGNOSIS, report="out/report.html").splitlines()
    assert lines[:9] == [
        "error[label-out-of-range]: label 5 reached a loss that has only classes 0..4",
        "  --> train.py:44 in train                          step 3, ranks 0-1, confirmed",
        "   |",
        "44 | loss = criterion(out, y)",
        "   |        ^^^^^^^^^^^^^^^^^",
        "  ::: train.py:9: 5 outputs",
        " 9 | head = Linear(8, 5)",
        "   |",
        "   = note: They look 1-based.",
    ]
    assert lines[-4:] == [
        "help: Subtract 1.",
        "      Do not clamp them.",
        "",
        "report  out/report.html",
    ]
    assert not re.search("[\x07\x1b]", "".join(lines))


@pytest.mark.parametrize("width", [30, 40, 61, 80])
def test_no_line_is_wider_than_the_terminal(width):
    assert max(map(len, terminal.render(DIAGNOSIS, width).splitlines())) <= width


@pytest.mark.parametrize(
    ("tty", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_for_terminals_that_want_it(monkeypatch, tty, no_color, coloured):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: tty
    terminal.write(DIAGNOSIS, stream)
    assert ("\x1b[" in stream.getvalue()) == coloured


def test_time_and_memory_fit_one_screen_however_many_ranks():
    slow, usual = (replace(time_of(data=data), modules=(), kernels=()) for data in (0.8, 0.1))
    ranks = tuple(replace(slow if rank == 77 else usual, rank=rank) for rank in range(4096))
    time = replace(time_of(rank=77), ranks=ranks, device="cuda:0")
    memory = everything("activations")[0].memory
    lines = terminal.render(Diagnosis(outcome="healthy", time=time, memory=memory)).splitlines()
    assert len(lines) <= 26 and max(map(len, lines)) <= 80
    for line in (
        "time    200 ms a step on rank 77 (cuda:0), over 5 steps",
        "        forward 50%, data 40%, encoder 10%",
        "lines    40.0 ms  20%  encoder.py:1  encoder",
        "ranks     200 ms       rank 77              data 80%, encoder 10%",
        "          200 ms       ranks 0-76, 78-4095  forward 80%, data 10%",
        "        activations 20.0 MiB, parameters 10.0 MiB",
        "        40.0 MiB reserved and 10.0 MiB allocated at the end",
    ):
        assert line in lines, "\n".join(lines)


@pytest.mark.parametrize("width", [30, 61, 80])
def test_hostile_names_in_a_profile_stay_text(width):
    diagnosis, _ = everything(HOSTILE)
    text = terminal.render(replace(diagnosis, outcome="healthy", findings=()), width)
    assert max(map(len, text.splitlines())) <= width
    assert not re.search("[\x00\x1b\u202e\ud800]", text + markdown.as_markdown(diagnosis))


def _shown(width=80, **changes):
    return terminal.render(replace(DIAGNOSIS, findings=(replace(FINDING, **changes),)), width)


def test_no_line_ends_within_a_shape_a_size_or_short_code():
    pieces = ("[32, 32]", "2.13 MiB", "Linear(153, 0)", "`x = x + y`")
    for width in range(50, 90):
        text = _shown(width, explanation=" and then ".join(pieces * 3))
        assert [text.count(piece) for piece in pieces] == [3] * 4, text


def test_a_numbered_module_does_not_read_as_a_figure():
    assert [phrases.module(path) for path in ("0", "1.head")] == ["layer 0", "1.head"]


def test_a_finding_without_a_line_says_so():
    assert "  --> no source line  " in _shown(location=None)


def test_notes_do_not_repeat_what_is_already_shown():
    here = Consequence(code="masked-cuda-error", title="an echo", location=FINDING.location)
    there = replace(here, location=Place(file="eval.py", line=2))
    quotes = (Quote(text="aten::add"), Quote(text="Error: /env/lib/site-packages/x/y.so", line=1))
    text = _shown(explanation="From `aten::add`.", consequences=(here, there), evidence=quotes)
    assert "led to: an echo\n" in text and "led to: an echo (at eval.py:2)\n" in text
    assert text.count("seen: ") == 1 and "seen: Error: .../x/y.so" in text


@pytest.mark.parametrize(
    ("told", "shown"),
    [
        (["/a/b/t.json: one", "/a/b/t.json: two"], ["t.json: one", "two"]),
        (["/a/r0/t and /a/r1/t: one"], ["r0/t and r1/t: one"]),
        (["a/x, a/y and 9 more: one", "a/x: two"], ["x, y and 9 more: one", "x: two"]),
        ([r"C:\a\t.json: one"], ["t.json: one"]),
        (["no replay: /a/b is gone", "two"], ["no replay: /a/b is gone", "two"]),
    ],
)
def test_gaps_name_their_files_briefly_and_once(told, shown):
    assert list(phrases.gaps(told)) == shown


def test_a_proof_follows_the_help():
    figures = {"before": 0.29, "after": 0.1, "spread": 0.004, "unit": "seconds per step"}
    words = {"change": "anomaly mode off", "summary": "2.9x faster, same weights"}
    proof = Proof(same_weights=True, proven=True, **figures, **words)
    diagnosis = replace(DIAGNOSIS, findings=(replace(FINDING, proof=proof),))
    assert terminal.render(diagnosis).splitlines()[-2:] == [
        "proof: with anomaly mode off: 2.9x faster, same weights",
        "       from 290 ms to 100 ms per step; identical runs differ by 4.00 ms",
    ]
    assert "- with anomaly mode off: 2.9x faster, same weights" in markdown.as_markdown(diagnosis)


def test_figures_change_their_unit_before_they_need_a_fourth_digit():
    sizes = map(units.size, (0, 999, 1000, 1023 * 1024, 5 * 2**40))
    assert list(sizes) == ["0 B", "999 B", "0.977 KiB", "0.999 MiB", "5.00 TiB"]
    times = map(units.time, (0, 0.00099, 0.09999, 0.9999, 1234.0))
    assert list(times) == ["0 ms", "990 us", "100 ms", "1.00 s", "1,234 s"]
