"""Keeps a few of the lines that may state an error, wherever in a log they stand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from torchmedic.model.facts import ErrorLine
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.text.generated import label_end
from torchmedic.sources.text.reader import Cue, LogLine, LookBack
from torchmedic.sources.text.repeats import Repeats
from torchmedic.sources.text.search import DIGITS
from torchmedic.sources.text.tail import is_talk
from torchmedic.sources.text.tracebacks.messages import is_logged

FIRST_KINDS = LAST_KINDS = 50  # of lines, numbers aside
MAX_LINES_READ = 5000
MAX_LINE = 1000
LABEL_WITHIN = 5  # lines


class ErrorLines:
    cues: tuple[Cue, ...] = (
        Cue(("ERROR", "FATAL", "CRITICAL", "fatal: ", "rror occurred", "xception occurred")),
        Cue(("Error: ", "Exception: ", "Error in ", "Error while ", "Error during ")),
        Cue((": error: ", "CUDA error: ", ": command not found")),
    )

    def __init__(self, is_taken: Callable[[LogLine], bool]) -> None:
        """`is_taken` says whether a line is part of a traceback."""
        self.closing = range(0)  # the lines between the last step and "Training complete"
        self._is_taken = is_taken
        self._read = 0
        self._kept: Repeats[ErrorLine] = Repeats(FIRST_KINDS, LAST_KINDS)

    def read(self, line: LogLine, before: LookBack) -> bool:
        if not self._is_taken(line):
            self._read += 1
            if self._read >= MAX_LINES_READ:
                self.cues = ()
            text = line.text.strip()[:MAX_LINE]
            shape = text.encode().translate(None, DIGITS)
            if self._kept.get(shape) or not (is_talk(text) or _is_generated(before)):
                self._kept.add(shape, ErrorLine(text=text, origin=line.origin))
        return False

    def add(self, raised: Raised) -> None:
        """An exception that did not end the job."""
        text = raised.text[:MAX_LINE]
        passed = ErrorLine(
            text=text, traceback=bool(raised.frames), at=raised.own_frame, origin=raised.origin
        )
        self._kept.add(text.encode().translate(None, DIGITS), passed)

    def facts(self) -> Iterable[ErrorLine]:
        for each in self._kept:
            yield replace(each, after_steps=(each.origin.line or 0) in self.closing)


def _is_generated(before: LookBack) -> bool:
    """Below a label such as "Prompt:", generated text goes on up to a blank or a logger's line."""
    for line in itertools.islice(before(), LABEL_WITHIN):
        if label_end(line.text):
            return True
        if not line.text or is_logged(line.text):
            break
    return False
