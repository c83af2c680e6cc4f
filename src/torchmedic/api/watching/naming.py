"""Puts a diagnosis in the words of a notebook: cells for files, and no launcher to replay with."""

from __future__ import annotations

import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchmedic.model.findings import Diagnosis, Place
from torchmedic.probe.schema.record import Record

_NUMBERED = re.compile(r"<ipython-input-(\d+)-\w+>")
# IPython's, ipykernel's and Colab's names for a cell's code, without their folder.
_MAYBE_A_CELL = re.compile(r"<ipython-input-\d+-\w+>|[\w-]*\d+\.py\b")
_CELL_AND_LINE = re.compile(r"(Cell In\[\d+\]):(\d+)")
_REPLAY = re.compile(r"`((?:\w+=\w+ )?)torchmedic replay`")
_TIMED = ("<timed exec>", "<timed eval>")


def shell() -> Any:
    """The running IPython, or None. It is never imported for the sake of asking."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_inside_a_cell() -> bool:
    callers = traceback.walk_stack(sys._getframe())
    return any(
        frame.f_code.co_name == "run_code" and "IPython" in frame.f_code.co_filename
        for frame, _ in callers
    )


def in_process_words(diagnosis: Diagnosis) -> Diagnosis:
    launched = r"`\1torchmedic run --replay`, on this code as a script,"
    reworded: Diagnosis = _mapped(diagnosis, lambda text: _REPLAY.sub(launched, text))
    return with_cell_names(reworded)


def with_cell_names(diagnosis: Diagnosis) -> Diagnosis:
    if (running := shell()) is None or not diagnosis.findings:
        return diagnosis
    files = {os.path.basename(file): file for file in list(linecache.cache)}

    def cell(found: re.Match[str]) -> str:
        return _cell_of(running, files.get(found[0], found[0])) or found[0]

    def in_prose(text: str) -> str:
        return _CELL_AND_LINE.sub(r"\1, line \2", _MAYBE_A_CELL.sub(cell, text))

    def placed(place: Place) -> Place:
        function = "<module>" if place.function.startswith("<cell line") else place.function
        return replace(place, file=_cell_of(running, place.file) or place.file, function=function)

    findings = tuple(
        replace(each, location=each.location and _in_timed_cell(running, each.location))
        for each in diagnosis.findings
    )
    named: Diagnosis = _mapped(replace(diagnosis, findings=findings), in_prose, placed)
    return named


def _cell_of(running: Any, file: str) -> str | None:
    if numbered := _NUMBERED.fullmatch(file):
        return f"Cell In[{numbered[1]}]"
    if label := getattr(running.compile, "format_code_name", lambda _: None)(file):
        return " ".join(label) if label[1].startswith("In[") else None
    # Before IPython 8, as in Colab, only its text tells which cell a file is.
    cached: Any = linecache.cache.get(file, ())
    if len(cached) == 4:
        text, inputs = "".join(cached[2]).strip(), _history(running, "input_hist_parsed")
        same = [number for number, each in enumerate(inputs) if each and each.strip() == text]
        return f"Cell In[{same[-1]}]" if same else None
    return None


def _in_timed_cell(running: Any, place: Place) -> Place:
    """`%%time` compiles the rest of its cell under one name, whichever cell it is."""
    if place.file not in _TIMED or place.function != "<module>":
        return place
    inputs = _history(running, "input_hist_raw")
    lines = inputs[-1].strip("\n").splitlines() if inputs else []
    if not (lines and lines[0].split() == ["%%time"]):
        return place
    blank = next((at for at, line in enumerate(lines[1:]) if line.strip()), 0)
    line = 1 + blank + place.line
    if line > len(lines):
        return place
    code = lines[line - 1].strip()
    return replace(place, file=f"Cell In[{len(inputs) - 1}]", line=line, code=code, span=None)


def _history(running: Any, name: str) -> list[str]:
    return list(getattr(running.history_manager, name, ()))


def _mapped(
    value: Any, text: Callable[[str], str], place: Callable[[Place], Place] = lambda same: same
) -> Any:
    """A copy with its prose and its places changed."""
    if isinstance(value, Place):
        moved = place(value)
        return replace(moved, label=text(moved.label))
    if isinstance(value, tuple):
        return tuple(_mapped(each, text, place) for each in value)
    if not isinstance(value, Record):
        return value
    changed = {
        name: text(each)
        if name in ("title", "explanation", "fix") and isinstance(each, str)
        else _mapped(each, text, place)
        for name, each in vars(value).items()
    }
    return type(value)(**changed)
