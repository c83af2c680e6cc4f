"""Keeps the lines after a log's last training steps.

Nothing shows that the job survived them, so the rules see them all, with or without an anchor.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator

from torchmedic.model.facts import Line
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.generated_text import label_end
from torchmedic.sources.text.line_splitting import Splitter
from torchmedic.sources.text.reader import LogLine
from torchmedic.sources.text.repeats import Repeats
from torchmedic.sources.text.search import DIGITS
from torchmedic.sources.text.tracebacks.messages import INLINE_ERROR, is_logged, stands_alone
from torchmedic.sources.text.tracebacks.survival import FINISHED, says_it_goes_on, step_in

MAX_BLOCKS = 4  # of about 1 MiB
MAX_LINES = 200_000
MAX_KINDS = 1000  # distinct lines, ignoring numbers; past that, only those with an error word
MAX_REPEATS = 256  # of one kind, read for their ranks
MAX_LINE = 4000
MAX_CLOSING_LINES = 100
MIN_LATER_STEPS = 2

_ERROR_WORD = lazy_regex(rb"(?i)error|fatal|fail|not found")
_ERROR_LINE = lazy_regex(r"\bERROR\b|[a-z]Error: \D|\bFATAL\b")
# What may stand before a quoted error: only punctuation, or words that report it.
_REPORTED = lazy_regex(
    r"^[\W\d]*$|\b(?:ERROR|FATAL|CRITICAL)\b|(?i:\b(?:I(?= [a-z])|we|got|gets?|getting"
    r"|(?:this|following|same) (?:error|problem|issue)"
    r"|error (?:is|message)|(?:fail|crash|die)(?:e?s|e?d) with|throws|bug)\b)|报错|错误"
)
_NOT_REPORTED = lazy_regex(
    r"(?i)\b(?:if|unless|avoids?|prevents?|may|might|fixe[sd]|no longer|used to)\b"
)
_CODE = lazy_regex(r"\s*(?:#|//|(?:raise|except|assert|if|elif|print|with)\b.*[(:])")
# A paste may have lost the line break between a traceback's last statement and its error.
_RAISE = lazy_regex(r"^raise (\w+)\([^\"']{0,200}? (?=[\w.]{0,80}\1: )")
_QUOTES = "\"'`"

NumberedLine = tuple[int, bytes]


class Tail:
    def __init__(self, splitter: Splitter) -> None:
        self.survived_line = 0  # training steps follow this line
        self.has_steps = False
        self._splitter = splitter
        self._blocks: deque[bytes] = deque(maxlen=MAX_BLOCKS)

    def add(self, block: bytes) -> None:
        self._blocks.append(block)

    def facts(self, end: int, taken: Container[int]) -> list[Line | Raised]:
        """Returns the tail's facts. `end` follows the last line; `taken` are tracebacks' lines."""
        raw = [each for each in self._after_steps(end) if each[0] not in taken][::-1]
        kept: Repeats[Line] = Repeats(2 * MAX_KINDS * MAX_REPEATS, 0)
        for line in self._without_generated(raw):
            text = _RAISE.sub("", line.text.strip())
            if text and not only_mentions_error(text):
                fact = Line(text=text, anchored=False, origin=line.origin)
                kept.add(text.encode().translate(None, DIGITS), fact)
        lines = list(kept)
        errors = list(filter(None, map(_quoted_error, lines)))
        return [errors[0]] if errors else [*lines]

    def closing(self, end: int) -> range:
        """Returns the lines between the last step and "training complete". Call `facts` first."""
        lines = self._backwards(end) if self.survived_line else ()
        earlier = (each for each in lines if each[0] <= self.survived_line)
        for number, raw in itertools.islice(earlier, MAX_CLOSING_LINES):
            text = raw.decode(errors="replace")
            if step_in(text) and not FINISHED.search(text):
                return range(number + 1, self.survived_line)
        return range(0)

    def _after_steps(self, end: int) -> Iterator[NumberedLine]:
        """Yields the lines after the last steps, backwards and without most repeats."""
        seen: Counter[bytes] = Counter()
        step_shapes: set[bytes] = set()
        steps: set[str] = set()
        for number, raw in itertools.islice(self._backwards(end), MAX_LINES):
            shape = raw.translate(None, DIGITS)
            if shape in step_shapes or shape not in seen:
                text = raw.decode(errors="replace")
                if (step := step_in(text)) and not _ERROR_LINE.search(text):
                    self.has_steps = True
                    step_shapes.add(shape)
                    steps.add(step)
                if len(steps) >= MIN_LATER_STEPS or FINISHED.search(text):
                    self.survived_line, self.has_steps = number, True
                    return
            seen[shape] += 1
            wanted = len(seen) <= MAX_KINDS or _ERROR_WORD.search(raw)
            if seen[shape] <= MAX_REPEATS and wanted:
                yield number, raw

    def _backwards(self, number: int) -> Iterator[NumberedLine]:
        for block in reversed(self._blocks):
            number += 1
            for line in reversed(block.split(b"\n")):
                number -= 1
                for part in reversed(line.split(b"\r")) if b"\r" in line else (line,):
                    if part:
                        yield number, part[:MAX_LINE]

    def _without_generated(self, lines: Iterable[NumberedLine]) -> Iterator[LogLine]:
        """Drops generated text, which runs from a label on its own line to a blank line."""
        quoted = -2  # the latest line of such text
        for number, raw in lines:
            for line in self._splitter.split(raw, number):
                if number == quoted + 1 and not is_logged(line.text):
                    quoted = number
                elif label_end(line.text):
                    is_alone = raw.rstrip().endswith(line.text[-12:].encode())
                    quoted = number if is_alone else -2
                else:
                    yield line


def only_mentions_error(text: str) -> bool:
    """Whether the line is source code, or a remark about an error that did not happen here."""
    error = INLINE_ERROR.search(text)
    return bool(_CODE.match(text) or (error and _NOT_REPORTED.search(text, 0, error.start())))


def _quoted_error(line: Line) -> Raised | None:
    """Finds an exception behind a logger's prefix, or in the sentence of a bug report."""
    # Some scripts put no space between words.
    found = INLINE_ERROR.search(line.text.encode("ascii", "replace").decode())
    if found is None:
        return None
    before, message = line.text[: found.start()].rstrip(), line.text[found.end() :].strip()
    if not _REPORTED.search(before) or says_it_goes_on(line.text):
        return None
    if before and before[-1] in _QUOTES and before[-1] in message:
        message = message.rpartition(before[-1])[0]
    kind = found[0].removesuffix(": ")
    if not stands_alone(kind, message):
        return None
    return Raised(type=kind, message=message, origin=line.origin)
