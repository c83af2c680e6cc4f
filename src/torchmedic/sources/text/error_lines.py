"""Keeps a few of the lines that may state an error, wherever in a log they stand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from torchmedic.model.facts import ErrorLine
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.text.generated_text import label_end
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.repeats import Repeats
from torchmedic.sources.text.search import DIGITS
from torchmedic.sources.text.tail import only_mentions_error
from torchmedic.sources.text.tracebacks.messages import is_logged

FIRST_KINDS = LAST_KINDS = 50  # distinct lines, ignoring their numbers
MAX_LINES_READ = 5000
MAX_LINE = 1000
LABEL_WITHIN = 5  # lines


class ErrorLines:
    triggers: tuple[Trigger, ...] = (
        Trigger(("ERROR", "FATAL", "CRITICAL", "fatal: ", "rror occurred", "xception occurred")),
        Trigger(("Error: ", "Exception: ", "Error in ", "Error while ", "Error during ")),
        Trigger((": error: ", "CUDA error: ", ": command not found")),
    )

    def __init__(self, in_traceback: Callable[[LogLine], bool]) -> None:
        self.closing = range(0)  # the lines between the last step and "Training complete"
        self._in_traceback = in_traceback
        self._read = 0
        self._kept: Repeats[ErrorLine] = Repeats(FIRST_KINDS, LAST_KINDS)

    def read(self, line: LogLine, before: LookBack) -> bool:
        if not self._in_traceback(line):
            self._read += 1
            if self._read >= MAX_LINES_READ:
                self.triggers = ()
            text = line.text.strip()[:MAX_LINE]
            shape = text.encode().translate(None, DIGITS)
            if self._kept.get(shape) or not (only_mentions_error(text) or _is_generated(before)):
                self._kept.add(shape, ErrorLine(text=text, origin=line.origin))
        return False

    def add(self, raised: Raised) -> None:
        """Keeps an exception that did not end the job."""
        text = raised.text[:MAX_LINE]
        has_frames, at = bool(raised.frames), raised.own_frame
        survived = ErrorLine(text=text, traceback=has_frames, at=at, origin=raised.origin)
        self._kept.add(text.encode().translate(None, DIGITS), survived)

    def facts(self) -> Iterable[ErrorLine]:
        for each in self._kept:
            yield replace(each, after_steps=(each.origin.line or 0) in self.closing)


def _is_generated(before: LookBack) -> bool:
    """Whether a label such as "Prompt:" stands above, with no blank or logger's line between."""
    for line in itertools.islice(before(), LABEL_WITHIN):
        if label_end(line.text):
            return True
        if not line.text or is_logged(line.text):
            break
    return False
