"""Tracebacks as launchers, consoles, notebooks and forums leave them."""

import itertools
import json
import re

import pytest

from texts import CRASH, PLACES, STEPS, only_error, own_places, prefixed, read
from torchmedic.model.facts import Line
from torchmedic.probe.schema.errors import Raised

BAR = " 25%|██▌       | 18/72 [00:36<01:48, 2.01s/it]"


@pytest.mark.parametrize(
    ("prefix", "rank", "host"),
    [
        ("[rank3]: ", 3, None),
        ("[default1]:", None, None),
        ("[default1]:[rank9]: ", 9, None),
        ("[gpu-a:2]:", None, "gpu-a"),
        ("[1,8]<stdout>:", 8, None),
        ("[1,mpirank:5,algo-2]<stderr>:", 5, "algo-2"),
        (" 7: ", 7, None),
        ("1: [rank12]: ", 12, None),
        ("node04: ", None, "node04"),
        ("c17-b2: [rank2]: ", 2, "c17-b2"),
        ("10.0.0.7: ", None, "10.0.0.7"),
        ("\x1b[36m(RayTrainWorker pid=49, ip=10.0.0.4)\x1b[0m ", None, "10.0.0.4"),
        ("trainer-1  | ", None, None),
        ("trainer    | ", None, None),
        ("2025-01-02T03:04:05.123456789Z stderr F [rank1]: ", 1, None),
        ("[pod/job-worker-0/main] ", None, None),
        ("Jan 02 03:04:05 box7 python[411]: ", None, "box7"),
        ("[2025-01-02T03:04:05.1Z] 1a2b3c4d [rank=6] || ", 6, None),
        ("> > ", None, None),
        ("2025-01-02 03:04:05,678 | ERROR | stderr | ", None, None),
        ("E0102 03:04:05.678000 99 launch.py:12] ", None, None),
        ("2025-01-02 03:04:05 ", None, None),
        ("    ", None, None),
    ],
)
def test_prefix_gives_rank_and_host(prefix, rank, host):
    raised = only_error(prefixed(CRASH, prefix))
    assert (raised.text, own_places(raised)) == ("ZeroDivisionError: division by zero", PLACES)
    assert (raised.origin.rank, raised.origin.host, raised.origin.line) == (rank, host, 9)
    assert raised.own_frame.code[slice(*raised.own_frame.span)] == "criterion(model(x), y)"
    assert raised.fatal


DAMAGE = {
    "no indentation": lambda text: re.sub(r"(?m)^ +", "", text),
    "no header": lambda text: text.partition("\n")[2],
    "first letter lost": lambda text: text[1:],
    "no line breaks": lambda text: " ".join(text.split()),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "module eaten": lambda text: text.replace("<module>", ""),
    "backticks": lambda text: f"`{text.strip()}`",
    "fence": lambda text: f"```{text.strip()}```\nAny idea why?",
    "bold": lambda text: re.sub("(Zero.*)", r"**\1**", text),
    "bold type": lambda text: text.replace("ZeroDivisionError", "**ZeroDivisionError**"),
    "entities": lambda text: text.replace('"', "&quot;").replace("  ", "&nbsp; "),
    "curly quotes": lambda text: re.sub('"(.*)"', "\u201c\\1\u201d", text),
    "colours without escapes": lambda text: text.replace('"/', '[35m"/').replace('",', '"[0m,'),
    "glued to a bar": lambda text: BAR + text,
    "error glued to a bar": lambda text: text.replace("Zero", BAR + "Zero"),
    "bars between": lambda text: text.replace("\n", f"\n\r{BAR}\r\n"),
    "steps between": lambda text: text.replace("Zero", STEPS + "Zero"),
    "wrapped at 80": lambda text: re.sub("(.{80})(?=.)", "\\1\n", text.replace("/opt", "/o" * 19)),
    "in a JSON string": lambda text: "ERROR:handler:" + json.dumps({"py_callstack": text}),
    "SageMaker's CR": lambda text: prefixed(f"#015{BAR}#015{text}", "[1,0]<stderr>:"),
    "tag in mid-line": lambda text: prefixed(text, "[1,0]<stderr>:").replace(
        "by zero", "by [1,0]<stderr>:zero"
    ),
    "quoted in a title": lambda text: f"ZeroDivisionError: division by zero\n\nHelp!\n{text}",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_changes_nothing(damage):
    raised = only_error(DAMAGE[damage](CRASH))
    assert (raised.text, own_places(raised)) == ("ZeroDivisionError: division by zero", PLACES)
    assert raised.fatal


@pytest.mark.parametrize(
    ("outer", "inner", "file"),
    [
        ("<ipython-input-8-7c1d> in <module>()", "/env/site-packages/a.py in f(x)", None),
        ("Cell In[8], line 3", "File /env/site-packages/a.py:1838, in f(x)", "Cell In[8]"),
        (
            "Input In [8], in <cell line: 3>()",
            "File ~/site-packages/a.py:1838, in f(x)",
            "Input In [8]",
        ),
        (
            "[/tmp/ipython-input-5.py](https://localhost:8080/#) in <cell line: 0>()",
            "[/env/site-packages/a.py](https://localhost:8080/#) in f(x)",
            "/tmp/ipython-input-5.py",
        ),
    ],
)
def test_ipython(outer, inner, file):
    raised = only_error(
        f"{'-' * 75}\nIndexError          Traceback (most recent call last)\n{outer}\n"
        "      2 model.train()\n----> 3 fit(2)\n\n4 frames\n"
        f"{inner}\n   1837     try:\n-> 1838         return rows[x]\n   1839     except KeyError:\n"
        "\nIndexError: too far\n"
    )
    assert raised.text == "IndexError: too far"
    assert [(frame.line, frame.code) for frame in raised.frames] == [
        (3, "fit(2)"),
        (1838, "return rows[x]"),
    ]
    assert own_places(raised) == [(file or outer.split()[0], 3)]


def test_debugger_prints_the_deepest_frame_first():
    raised = only_error(
        "Exception has occurred: KeyError\n'size'\n"
        '  File "/a/data.py", line 9, in load\n    row["size"]\n'
        '  File "/a/main.py", line 2, in <module>\n    load()\n'
    )
    assert raised.text == "KeyError: 'size'"
    assert own_places(raised) == [("/a/main.py", 2), ("/a/data.py", 9)]


def test_ranks_that_interleave_under_prefixes_are_one_fact():
    copies = [prefixed(CRASH, f"[rank{rank}]: ").splitlines(True) for rank in range(300)]
    raised = only_error("".join(itertools.chain(*zip(*copies, strict=True))))
    assert (raised.origin.ranks, raised.origin.count) == (tuple(range(300)), 300)
    assert own_places(raised) == PLACES


@pytest.mark.parametrize("lag", range(8))
def test_ranks_that_interleave_without_prefixes_are_one_fact(lag):
    lines = CRASH.splitlines(keepends=True)
    pairs = itertools.zip_longest(lines, [""] * lag + lines, fillvalue="")
    raised = only_error("".join(itertools.chain(*pairs)))
    assert (raised.message, own_places(raised)) == ("division by zero", PLACES)
    assert raised.origin.count == 2


def test_a_rank_starts_in_the_middle_of_anothers_line():
    raised = only_error("[rank0]: saving" + prefixed(CRASH, "[rank2]: "))
    assert (raised.origin.ranks, own_places(raised)) == ((2,), PLACES)


def test_a_message_takes_its_own_lines_and_no_others():
    text = CRASH + "For debugging consider passing X=1\nslurmstepd: error: zero time left\n"
    evidence = read(text, anchors=("zero", "debugging"))
    assert evidence.of(Raised)[0].message == "division by zero\nFor debugging consider passing X=1"
    assert [line.text for line in evidence.of(Line)] == ["slurmstepd: error: zero time left"]


def test_prose_is_not_part_of_the_message():
    assert only_error(CRASH + "I thought it was out of memory.\n").message == "division by zero"


def test_cut_short_traceback_keeps_its_line_and_says_so():
    evidence = read(CRASH.rpartition("Zero")[0])
    assert own_places(evidence.of(Raised)[0]) == PLACES
    assert "cut short" in evidence.gaps[0]


def test_each_restart_keeps_its_own_error():
    evidence = read(CRASH + STEPS + CRASH.replace("ZeroDivision", "Value") + STEPS + CRASH)
    assert [(each.name, each.origin.count, each.fatal) for each in evidence.of(Raised)] == [
        ("ZeroDivisionError", 2, True),
        ("ValueError", 1, True),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "MeanAbsoluteError: 0.31",
        "Train Error: 12",
        "ReconstructionError: nan",
        "except ValueError:",
        '  File "a.py", line 3, in f',
        "wandb: Network error (ConnectionError), entering retry loop.",
    ],
)
def test_what_only_looks_like_an_exception(line):
    assert read(line).of(Raised) == []


def test_powershell_wraps_between_words():
    text = CRASH.replace('File "/srv', 'File \n"/srv').replace("line 22", "line \n22")
    raised = only_error(text.replace("division by", "very " * 20 + "\nlong"))
    assert own_places(raised) == PLACES
    assert raised.message.endswith("very very long zero")


@pytest.mark.parametrize(
    "carrier",
    [
        'AlgorithmError: Command "python train.py" ',
        "OSError: ",
        "Exception: \n\n-- Process 0 terminated with the following error:\n",
        "concurrent.futures.process._RemoteTraceback: \n",
        "ray.exceptions.RayTaskError(ZeroDivisionError): ray::Worker.run() (pid=1)\n",
    ],
)
def test_an_error_that_only_quotes_another_gives_way_to_it(carrier):
    raised = only_error(carrier + CRASH)
    assert (raised.text, own_places(raised)) == ("ZeroDivisionError: division by zero", PLACES)


def test_rich_box_behind_a_logger_prefix():
    box = "╭── Traceback (most recent call last) ──╮\n│ /a/b.py:8 in f │\n│ ❱ 8 │ go() │\n╰──╯\n"
    raised = only_error(prefixed(box + "ValueError: bad\n", "stderr: "))
    assert (raised.text, own_places(raised)) == ("ValueError: bad", [("/a/b.py", 8)])


@pytest.mark.parametrize(
    ("ending", "fatal"), [("", False), (CRASH.replace("<module>", "main"), True)]
)
def test_steps_long_after_a_caught_error_show_that_it_was_survived(ending, fatal):
    text = CRASH.replace("<module>", "main") + "option = 1\n" * 900 + STEPS + ending
    assert only_error(text).fatal is fatal


def test_a_message_that_someone_rewrapped_is_kept_whole():
    more = "This error is a flaw.\nYou can mend it\nby hand.\n\nParameters which failed:\nfc.bias"
    message = only_error(f"{CRASH}{more}\n\nAny idea?\n").message
    assert message.split() == f"division by zero {more}".split()


def test_a_progress_bar_does_not_split_a_traceback():
    text = "Exception ignored in: <f>\n" + CRASH.replace("division by", "\ndivision by")
    raised = only_error(text.replace("\n", f"\n\r{BAR}\r"))
    assert (raised.message, raised.fatal) == ("division by zero", False)


def test_a_loggers_line_is_no_part_of_a_plain_traceback():
    text = CRASH.replace(" division by zero", "") + "2025-01-02 03:04:05 - INFO - shutting down\n"
    assert only_error(text).message == ""


@pytest.mark.parametrize("width", [71, 77])
@pytest.mark.parametrize("first_row", [0, 1])
def test_a_wrapped_frame_gives_the_width_at_which_the_message_is_cut(width, first_row):
    path = "/srv/" + "deep/" * 15 + "train.py"
    message = "cannot load " + "/opt/some_folder" * 9 + "/ops.so"
    text = CRASH.replace("/srv/job/train.py", path).replace("division by zero", message)
    rows = [
        line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width)
    ]
    assert only_error("\n".join(rows[first_row:])).message == message
