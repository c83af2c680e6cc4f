"""Finds where another run starts in a log to which several were appended.

A run starts where the log's first line comes again, or where the steps count from further back,
after something has ended the run before. In doubt it is still the same run.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text import metrics
from torchmedic.sources.text.line_splitting import Splitter
from torchmedic.sources.text.reader import LogLine, Trigger
from torchmedic.sources.text.tracebacks import survival
from torchmedic.sources.text.tracebacks.survival import MIN_LATER_STEPS

MAX_LINES_READ = 100_000  # over the whole log; past that, the rest is one run
MAX_TRIES = 20  # repeats of the first line that may turn out not to start a run
MAX_LOOKALIKES = 1000  # other lines that share its words; past that, the first line is not used
MAX_LINE = 2000
STEPS_COMPARED = 40  # on either side
SEARCH_BYTES = 1 << 16  # bytes in which those steps are searched for
MIN_BANNER = 6  # characters in a row that are no digits
FINISHED_WORDS = "raining complete|raining finished|'train_runtime'"
# Hydra and argparse end a process without a traceback from its outermost frame.
CLI_ERRORS = "HYDRA_FULL_ERROR=1 for|: error: argument|: error: unrecognized|: error: the following"

_STEP = lazy_regex(rb"(?:poch|POCH|tep|TEP|ter|teration|atch|oss|/\d+ \[(?=[\d:]+<))\W{0,5}\d")
_OUTERMOST = lazy_regex(rb"[^\n]*\n[^\n]*, line \d+, in (?:<module>|_run_module_as_main)")
_LAUNCHER = lazy_regex(rb"distributed/(?:run|launch)\.py|bin/(?:torchrun|accelerate|deepspeed)")
_PID = lazy_regex(rb"\(pid: (?P<pid>\d{1,9})")
_ROOT_CAUSE = lazy_regex(
    rb"(?s).{0,600}?rank +: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,7})\).{0,200}?"
    + _PID.pattern
)
_ENDS: dict[EndKind, re.Pattern[str]] = {
    "failed": lazy_regex(r"failed \(exitcode"),
    "stop": lazy_regex(r"CANCELLED AT|srun: error"),
    "exit": lazy_regex(
        r"ChildFailedError|exits with return code|exited on signal"
        r"|(?:finished|exited) with (?:exit )?code"
    ),
    "part": lazy_regex(
        rf"{FINISHED_WORDS}|{CLI_ERRORS}|(?:^|[\]\d] *)"
        r"(?:Killed|Terminated|Aborted|Segmentation fault|Bus error)(?:$| \(core|  )"
    ),
}
# Such a line comes again within one run.
_RECURRING = lazy_regex(
    r"(?i)traceback|error|\b(?:pass|round|stage|phase|cycle|task|shard|chunk|file|worker)\W{0,3}\d"
)
_CHANGING = lazy_regex(
    r"\d+|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|[AP]M)\b"
)
_RANK = lazy_regex(r"(?i)(?:rank|gpu|cuda|node|process)\W{0,3}(\d{1,3})\b")
_BAR_TOTAL = lazy_regex(r"/(\d+) \[[\d:]+<")
_LINE_END = lazy_regex(rb"\r*\n|\r")

# crash: an uncaught exception. failed: torchrun has ended its ranks, and may start them again.
# exit: a launcher reports the end. part: one process or training ended, maybe of several.
# stop: Slurm reports the end, after which the tasks may still print.
EndKind = Literal["crash", "failed", "exit", "part", "stop"]
Reached = dict[tuple[str, str], tuple[float, int]]  # the latest position of each series


class RunEnd(NamedTuple):
    kind: EndKind
    writer: str
    offset: int  # of the next line


class Crash(NamedTuple):
    """A traceback that looks uncaught, as one caught at a script's top level also does."""

    line: int  # of its header
    survived: bool = False  # the same steps went on


class FailureTable(NamedTuple):
    node: int  # its first rank
    end: int


class StepLine(NamedTuple):
    offset: int
    series: tuple[str, str]  # who prints it, and in which form
    position: tuple[float, int]  # epoch and step
    flushed: bool
    writer: str


class Restarts:
    triggers: tuple[Trigger, ...] = (
        Trigger(("Traceback (most recent call last)", "failed (exitcode", "ChildFailedError")),
        Trigger(("CANCELLED AT", "srun: error", "exits with return code", "exited on signal")),
        Trigger(("with exit code", "exited with code", "Killed", "Terminated", "Aborted")),
        Trigger(("Segmentation fault", "Bus error", *FINISHED_WORDS.split("|"))),
        Trigger(tuple(CLI_ERRORS.split("|"))),
    )

    def __init__(self, splitter: Splitter) -> None:
        self.crashes: list[Crash] = []
        self._splitter = splitter
        self._budget = MAX_LINES_READ
        self._banner: tuple[bytes, tuple[bytes, str]] | None = None
        self._tries = MAX_TRIES
        self._lookalikes = 0
        self._is_first = True
        self._end: RunEnd | None = None
        self._reached: Reached = {}  # when the run ended
        self._earlier = b""  # the end of the previous block, as far as it is of this run
        self._begin = 0  # of this run, in the current block

    def starts_in(self, block: bytes, hits: list[int], number: int) -> list[int]:
        """Returns the offsets at which runs start. `number` is that of the block's first line."""
        low = counted = self._begin = 0
        if self._is_first:
            self._is_first, low = False, self._learn_banner(block)
        starts: list[int] = []
        failed_at = None  # torchrun's last report, and whether a rank has crashed since
        crashed = False
        reported: dict[int, int] = {}  # where each node's closing table ends
        for high, end in itertools.chain(self._ends(block, hits), [(len(block), None)]):
            dies = bool(end and end.kind in ("crash", "part"))
            while low < high and (start := self._next_start(block, low, high, dies)) is not None:
                starts.append(start)
                self._end, self._earlier, self._begin, failed_at = None, b"", start, None
                low = _line_end(block, start)
            if end is None:
                break
            if end.kind == "failed" and failed_at and crashed:
                starts.append(failed_at)
                self._earlier, self._begin = b"", failed_at
            if end.kind == "failed" and (table := _closing_table(block, high)):
                # One node's torchrun closes each run with one table.
                if self._begin < (start := reported.get(table.node, 0)) <= high:
                    starts.append(start)
                    self._earlier, self._begin = b"", start
                reported[table.node] = table.end
            if end.kind != "crash":
                failed_at, crashed = end.offset if end.kind == "failed" else None, False
            else:
                number, counted, crashed = number + block.count(b"\n", counted, high), high, True
                self.crashes.append(Crash(number))
            if self._end is None:
                self._reached = self._positions_before(block, high)
            # Ranks on other nodes may crash after the launcher's report.
            if end.kind != "crash" or not self._end or self._end.kind == "crash":
                self._end = end
            low = max(low, end.offset)
        self._earlier = block[max(self._begin, len(block) - SEARCH_BYTES) :]
        return starts

    def _learn_banner(self, block: bytes) -> int:
        """Remembers the first line distinctive enough to recognise again, and returns its end."""
        for found in itertools.islice(re.finditer(rb"[^\r\n]+", block), 10):
            raw = found[0][:MAX_LINE]
            line = self._line(raw)
            if _STEP.search(raw) or "raceback" in line.text:
                break
            literal = max(_CHANGING.split(line.text), key=len).encode()
            has_words = len(literal) >= MIN_BANNER and re.search(rb"[A-Za-z]{3}", literal)
            if has_words and not _RECURRING.search(line.text):
                self._banner = literal, _identity(line)
                return found.end()
        return 0

    def _ends(self, block: bytes, hits: list[int]) -> Iterator[tuple[int, RunEnd]]:
        following = 0
        for hit in hits:
            if hit < following or self._budget <= 0:
                continue
            start, following = _line_start(block, hit), _line_end(block, hit)
            raw = block[start:following]
            if b"Traceback (" in raw:
                if _OUTERMOST.match(block, hit, hit + MAX_LINE):
                    is_launcher = _LAUNCHER.search(block, hit, hit + MAX_LINE // 2)
                    kind: EndKind = "exit" if is_launcher else "crash"
                    yield start, RunEnd(kind, self._line(raw).writer, following)
                continue
            line = self._line(raw)
            for kind, pattern in _ENDS.items():
                if pattern.search(line.text):
                    yield start, RunEnd(kind, line.writer, following)
                    break

    def _next_start(self, block: bytes, low: int, high: int, dies: bool) -> int | None:
        """Returns where the next run starts, if any. With `dies`, a process ends at `high`."""
        if end := self._end:
            steps = self._steps(block, low, high)
            start = self._start_among(steps, end, block, high, dies)
            # Until the launcher reports a rank's crash, what follows may be a slower rank's.
            if end.kind != "crash" or not re.search("rank|local|task", end.writer):
                until = high if self._end and start is None else (start or steps[0].offset)
                start = next(self._banners(block, low, until), start)
            if start is not None or self._end:
                return start
        # Without an end, the first line and the steps must both come again.
        for banner in itertools.islice(self._banners(block, low, high), self._tries):
            self._tries -= 1
            reached = self._positions_before(block, banner)
            steps = self._steps(block, banner, high) if reached else []
            first = next((step for step in steps if step.series in reached), None)
            if dies and reached and not steps and self._tries == MAX_TRIES - 1:
                return banner
            if first and first.position < reached[first.series]:
                # A rank that prints late does so between the others' steps.
                positions = [step.position for step in steps if step.series == first.series][:6]
                if positions == sorted(positions):
                    self._tries = MAX_TRIES
                    return banner
            elif first and first.position > reached[first.series] and len(steps) > MIN_LATER_STEPS:
                self._tries = 0  # the job prints that line as it goes
                break
        return None

    def _start_among(
        self, steps: list[StepLine], end: RunEnd, block: bytes, high: int, dies: bool
    ) -> int | None:
        """Returns the offset of a step that starts a run. Forgets the end if the run went on."""
        reached = dict(self._reached)
        if end.kind == "crash":
            steps = [step for step in steps if step.writer == end.writer]
        if reached:
            steps = [step for step in steps if step.series in reached]
        else:
            steps = [step for step in steps if step.series[1] == "loss"]
        for at, step in enumerate(steps[: 1 if end.kind == "crash" else None] if reached else ()):
            before, is_early = reached[step.series], max(step.position) <= 1
            if step.position < before and (is_early or steps[at + 1 :]):
                return step.offset
            if step.position == before and is_early and not at and not step.flushed and steps[2:]:
                return step.offset
            reached[step.series] = step.position
        if len({step.position for step in steps}) < MIN_LATER_STEPS:
            return None
        # Plain steps may have waited in a buffer, and come out after the end.
        first = steps[0].offset
        rest = block[first : min(high, first + SEARCH_BYTES)]
        is_proven = (
            end.kind == "failed"
            or steps[-1].flushed
            or (dies and not reached)
            or _STEP.search(rest, survival.BUFFER_CHARACTERS)
            or survival.FINISHED.search(rest.decode(errors="replace"))
        )
        if is_proven and (end.kind in ("failed", "exit") or not (reached or end.kind == "part")):
            return first
        if is_proven and end.kind == "crash":
            self.crashes[-1] = self.crashes[-1]._replace(survived=True)
        if is_proven:
            self._end = None
        return None

    def _banners(self, block: bytes, low: int, high: int) -> Iterator[int]:
        if self._banner is None:
            return
        literal, identity = self._banner
        while self._budget > 0 and (at := block.find(literal, low, high)) >= 0:
            start, low = _line_start(block, at), _line_end(block, at)
            found = _identity(self._line(block[start:low]))
            if found == identity:
                yield start
            self._lookalikes += found[0] != identity[0]
            if self._lookalikes > MAX_LOOKALIKES:
                self._banner = None
                return

    def _positions_before(self, block: bytes, offset: int) -> Reached:
        text = block[max(self._begin, offset - SEARCH_BYTES) : offset]
        lines = reversed(((self._earlier if len(text) < SEARCH_BYTES else b"") + text).splitlines())
        self._budget -= len(text) // 1000
        steps = (self._step(raw, 0) for raw in lines if _STEP.search(raw, 0, MAX_LINE))
        latest = list(filter(None, itertools.islice(steps, STEPS_COMPARED)))
        return {step.series: step.position for step in reversed(latest)}

    def _steps(self, block: bytes, low: int, high: int) -> list[StepLine]:
        steps: list[StepLine] = []
        high = min(high, low + SEARCH_BYTES)
        while len(steps) < STEPS_COMPARED and self._budget > 0:
            if not (found := _STEP.search(block, low, high)):
                break
            start, low = _line_start(block, found.start()), _line_end(block, found.start())
            steps += filter(None, [self._step(block[start:low], start)])
        return steps

    def _step(self, raw: bytes, offset: int) -> StepLine | None:
        """Parses a line that shows a training step, and not an evaluation or a traceback."""
        line = self._line(raw)
        text = line.text
        step, epoch = metrics.step_in(text), metrics.epoch_in(text)
        if step is None and (counted := re.search(r"(?<![\d/])(\d{1,9})/\d+\b(?!/)", text)):
            step = None if epoch else int(counted[1])
        if (step is None and not epoch) or re.search(r"Error|^    \w+.*[=(]|File \"", text):
            return None
        if "loss" in map(metrics.quantity_of, metrics.readings(text)):
            form = "loss"
        elif re.search(metrics.EVALUATION, text):
            return None
        else:
            form = "".join([*re.findall(r"[A-Za-z]{3,}", text)[:2], *_BAR_TOTAL.findall(text)])
        position = float(epoch or -1), -1 if step is None else step
        series = f"{_identity(line)[1]} {step is None} {not epoch}", form
        return StepLine(offset, series, position, bool(survival.FLUSHED.search(text)), line.writer)

    def _line(self, raw: bytes) -> LogLine:
        self._budget -= 1
        return self._splitter.split(raw.strip(b"\r\n")[:MAX_LINE], 0)[-1]


def _closing_table(block: bytes, failed_at: int) -> FailureTable | None:
    """Finds the torchrun table whose root cause is the process reported at `failed_at`."""
    pid = _PID.search(block, failed_at, _line_end(block, failed_at))
    cause = block.find(b"Root Cause", failed_at, failed_at + SEARCH_BYTES)
    row = _ROOT_CAUSE.match(block, cause, cause + SEARCH_BYTES) if cause >= 0 else None
    if not (pid and row and row["pid"] == pid["pid"]):
        return None
    end = block.find(b"====", row.end(), row.end() + SEARCH_BYTES)
    return FailureTable(int(row["rank"]) - int(row["local"]), _line_end(block, max(end, row.end())))


def _identity(line: LogLine) -> tuple[bytes, str]:
    """Returns the line's words and its rank, which unlike a process id is the same in each run."""
    who = re.findall(r"(?:rank|local|task)=\d+", line.writer) + _RANK.findall(line.text)[:1]
    return _CHANGING.sub("", line.text).replace(" ", "").encode(), " ".join(who)


def _line_start(block: bytes, at: int) -> int:
    low = max(0, at - MAX_LINE)
    return max(low, block.rfind(b"\n", low, at) + 1, block.rfind(b"\r", low, at) + 1)


def _line_end(block: bytes, at: int) -> int:
    found = _LINE_END.search(block, at, at + MAX_LINE)
    return found.end() if found else min(len(block), at + MAX_LINE)
