"""Formats a diagnosis for the terminal, to fit one screen."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

from torchmedic.model import wording
from torchmedic.model.comparison import Comparison
from torchmedic.model.findings import (
    NO_RESULT,
    SHOWN_OF_A_QUOTE,
    Diagnosis,
    Finding,
    Place,
    Verdict,
)
from torchmedic.reports import comparison, phrases
from torchmedic.reports.phrases import relative, where
from torchmedic.reports.redaction import redacted
from torchmedic.reports.safe_text import printable, write_text

if TYPE_CHECKING:
    from torchmedic.reports.usage import Row, Section

PIPE_WIDTH = 80
MAX_WIDTH = 100  # longer lines are hard to read
MIN_WIDTH = 30
MAX_FINDINGS = 5
MAX_CONSEQUENCES = 3
MAX_QUOTES = 2
MAX_VERDICTS = 8
COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
NO_BREAK = "\x00"  # stands for a space while lines are wrapped; `printable` leaves none in the text
# No line ends within a shape, a short piece of code, or a figure and its unit.
UNBREAKABLE = re.compile(r"\[[\d, -]+\]|\(\d[\d, ]*\)|`[^`]*`|\d (?:[KMGT]i?B|[mu]?s)\b")
# Nor within a command, however long: the terminal folds it, and it can still be pasted.
COMMAND = re.compile(
    r"^torchmedic (?:compare|replay|experiment) .*|`(?:[^` ]+ (?:-m )?)?(?:torchmedic|pip) [^`]*`"
)
ITEM = re.compile(r"(?<![^ ])[^, ][^,]*")  # of a list: a name and its figure
LONG_FOLDER = re.compile(r"(?<!\S)(?:[A-Z]:)?[/\\]\S{1,200}?-packages(?=[/\\])")
BOLD, MARGIN, HELP, FAINT = "1", "1;34", "1;32", "2"


def write(diagnosis: Diagnosis, stream: TextIO, report: str | None = None, path: str = "") -> None:
    """Writes the diagnosis of `path` in the stream's width and colours. `report` is its file."""
    write_text(render(diagnosis, width_of(stream), wants_colour(stream), report, path), stream)


def wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    is_forced = bool(os.environ.get("FORCE_COLOR"))
    return is_forced or (stream.isatty() and os.environ.get("TERM") != "dumb")


def width_of(stream: TextIO) -> int:
    try:
        columns = int(os.environ.get("COLUMNS") or os.get_terminal_size(stream.fileno()).columns)
    except (OSError, ValueError):
        columns = PIPE_WIDTH
    return max(MIN_WIDTH, min(columns or PIPE_WIDTH, MAX_WIDTH))


def render(
    diagnosis: Diagnosis,
    width: int = PIPE_WIDTH,
    colour: bool = False,
    report: str | None = None,
    path: str = "",
) -> str:
    layout, diagnosis = _Layout(width, colour), redacted(diagnosis)
    measured = diagnosis.time or diagnosis.memory or diagnosis.scan
    lines = [*layout.verdicts(diagnosis.sources), ""] if diagnosis.sources else []
    losses = [] if diagnosis.findings or diagnosis.replay or measured else phrases.losses(diagnosis)
    if diagnosis.comparison:
        lines = [*layout.comparison(diagnosis.comparison), ""]
        if not diagnosis.findings:
            lines += layout.wrap("torchmedic: ", phrases.nothing_found(diagnosis))
    if not (diagnosis.findings or diagnosis.replay or diagnosis.sources or diagnosis.comparison):
        lines = [f"torchmedic: {phrases.nothing_found(diagnosis)}"]
        if len(losses) == 1:
            lines[0] += f"; {printable(losses.pop())}"
        if measured:
            lines.append("")
        elif _ends_with_one_line(diagnosis, report) and not diagnosis.since:
            return "; ".join([*lines, *map(printable, diagnosis.gaps)]) + "\n"
    else:
        for finding in diagnosis.findings[:MAX_FINDINGS]:
            lines += [*layout.finding(finding), ""]
        if rest := diagnosis.findings[MAX_FINDINGS:]:
            codes = wording.listed(dict.fromkeys(finding.code for finding in rest))
            lines += layout.wrap("more    ", f"{len(rest)} in the JSON report: {codes}", FAINT)
    if measured:
        from torchmedic.reports.usage import sections

        lines += [*layout.summary(sections(diagnosis)), ""]
    for clause in losses:
        lines += layout.wrap("loss    ", clause, FAINT)
    for gap in phrases.gaps(diagnosis.gaps):
        lines += layout.wrap("unseen  ", gap, FAINT)
    for prefix, text in _footer(diagnosis, path):
        lines += layout.wrap(prefix, text, FAINT)
    if report:
        lines.append(layout.paint("report  ", FAINT) + printable(relative(report)))
    return "\n".join(lines).rstrip("\n") + "\n"


def _ends_with_one_line(diagnosis: Diagnosis, report: str | None) -> bool:
    """Whether one line is enough: for a healthy run, or one that did not train."""
    judged = not any(gap.startswith(NO_RESULT) for gap in diagnosis.gaps)
    did_not_train = bool(report) and diagnosis.outcome == "unknown" and not diagnosis.steps
    return diagnosis.outcome == "healthy" or (judged and did_not_train)


def headline(finding: Finding) -> str:
    """Formats a finding as one line, to print while the job still runs."""
    return f"{finding.severity}[{finding.code}]: {finding.title} ({_context(finding)})"


def _footer(diagnosis: Diagnosis, path: str) -> Iterator[tuple[str, str]]:
    if diagnosis.job and diagnosis.findings:
        yield "slurm   ", phrases.slurm_job(diagnosis.job)
    if action := phrases.next_action(diagnosis):
        yield "action  ", action
    if since := diagnosis.since:
        yield "changed ", phrases.changed(since)
        yield "compare ", phrases.compare_command(since)
    if replay := diagnosis.replay:
        yield "replay  ", f"{phrases.REPLAY_VERDICTS[replay.verdict]} {replay.summary}"
        if replay.repro:
            yield "repro   ", f"{relative(replay.repro)} (repro.pt beside it holds your data)"
    elif (capsule := diagnosis.capsule) and diagnosis.findings and not capsule.no_replay:
        yield "saved   ", phrases.saved(capsule)
        yield "replay  ", phrases.replay_command(capsule)
    if path and (step := phrases.next_step(diagnosis, path)):
        yield "next    ", step


class _Layout:
    def __init__(self, width: int, colour: bool) -> None:
        self.width = width
        self.colour = colour

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour and style and text.strip() else text

    def wrap(
        self,
        prefix: str,
        text: str,
        prefix_style: str = "",
        style: str = "",
        unbreakable: re.Pattern[str] = UNBREAKABLE,
    ) -> list[str]:
        """Wraps the text after its prefix, with a hanging indent where there is room."""
        indent = " " * (len(prefix) if len(prefix) <= self.width // 4 else 4)
        longest = (self.width - len(indent)) // 2
        glued, commands = COMMAND.subn(lambda m: m[0].replace(" ", NO_BREAK), printable(text))
        glued = unbreakable.sub(
            lambda m: m[0].replace(" ", NO_BREAK if len(m[0]) < longest else " "), glued
        )
        rows = textwrap.wrap(
            glued,
            self.width,
            initial_indent=" " * min(len(prefix), self.width - 1),
            subsequent_indent=indent,
            break_on_hyphens=False,
            break_long_words=len(prefix) < self.width // 2 and not commands,
        ) or [""]
        rows = [row.replace(NO_BREAK, " ") for row in rows]
        if len(prefix) + len(rows[0].lstrip()) > self.width and not commands:
            return [self.paint(prefix.rstrip(), prefix_style), *self.wrap(indent, text, "", style)]
        first = self.paint(prefix, prefix_style) + self.paint(rows[0].lstrip(), style)
        return [first, *(indent + self.paint(row.lstrip(), style) for row in rows[1:])]

    def verdicts(self, sources: Sequence[Verdict]) -> Iterator[str]:
        lines = phrases.verdicts(sources)
        for outcome, text in lines[:MAX_VERDICTS]:
            yield from self.wrap(f"{outcome:10}", text, BOLD)
        if lines[MAX_VERDICTS:]:
            yield from self.wrap(f"{'more':10}", f"all {len(sources):,} in the JSON report", FAINT)

    def comparison(self, compared: Comparison) -> Iterator[str]:
        for label, text in comparison.remarks(compared):
            yield from self.wrap(f"{label:8}", text, MARGIN)

    def finding(self, finding: Finding) -> Iterator[str]:
        colour = COLOURS[finding.severity]
        yield from self.wrap(f"{finding.severity}[{finding.code}]: ", finding.title, colour, BOLD)
        places = [place for place in (finding.location, *finding.related[:3]) if place]
        margin = " " * max([2, *(len(str(place.line)) for place in places)])
        yield from self._heading(finding, margin)
        if finding.location and finding.location.code:
            yield self.paint(f"{margin} |", MARGIN)
            yield from self._code(finding.location, margin, colour)
        for place in finding.related[:3]:
            at = phrases.file_line(relative(place.file), place.line)
            yield from self.wrap(f"{margin}::: ", f"{at}: {place.label}".rstrip(": "), MARGIN)
            yield from itertools.islice(self._code(place, margin, MARGIN), bool(place.code))
        if any(place.code for place in places):
            yield self.paint(f"{margin} |", MARGIN)
        for prefix, text in _notes(finding):
            yield from self.wrap(f"{margin} = {prefix}: ", text, MARGIN)
        yield ""
        for number, point in enumerate(finding.fix.splitlines()):
            yield from self.wrap("      " if number else "help: ", point, HELP)
        for n, point in enumerate(phrases.proof_points(finding.proof) if finding.proof else ()):
            yield from self.wrap("       " if n else "proof: ", point, HELP, "" if n else BOLD)

    def summary(self, sections: list[Section]) -> Iterator[str]:
        rows = [row for section in sections for row in section.rows]
        amounts = max((len(row.amount) for row in rows), default=0)
        for section in sections:
            prefixes = itertools.chain([f"{section.label:8}"], itertools.repeat(" " * 8))
            for sentence in section.sentences:
                yield from self.wrap(next(prefixes), sentence, MARGIN, unbreakable=ITEM)
            if section.quoted:
                yield from self.wrap(next(prefixes), section.quoted, MARGIN)
            column = _subject_column(section.rows, self.width - amounts - len(f"{'':8} 100%  "))
            for row in section.rows:
                subject = _elided(row.subject, column).ljust(column) if row.detail else row.subject
                text = f"{row.amount:>{amounts}} {row.share:>4}  {subject}  {row.detail}".rstrip()
                fitted = _window(printable(text), None, self.width - 8)[0]
                yield self.paint(next(prefixes), MARGIN) + fitted

    def _heading(self, finding: Finding, margin: str) -> list[str]:
        prefix = f"{margin}--> "
        context = printable(_context(finding))
        at = printable(where(finding.location)) if finding.location else "no source line"
        room = self.width - len(prefix) - len(at) - len(context)
        if room >= 2:
            return [self.paint(prefix, MARGIN) + at + " " * room + context]
        if not finding.location:
            return self.wrap(prefix, context, MARGIN)
        return self.wrap(prefix, at, MARGIN) + self.wrap(" " * len(prefix), context)

    def _code(self, place: Place, margin: str, style: str) -> Iterator[str]:
        bar = self.paint(f"{margin} | ", MARGIN)
        room = self.width - len(margin) - 3
        code, start, end = _window(printable(place.code), place.span, room)
        if code:
            yield self.paint(f"{place.line:>{len(margin)}} | ", MARGIN) + code
        if not (place.label or place.span):
            return
        marks = " " * start + "^" * (end - start)
        label = printable(place.label)
        if len(marks) + 1 + len(label) <= room:
            yield bar + self.paint(f"{marks} {label}".rstrip() if code else label, style)
            return
        if code:
            yield bar + self.paint(marks, style)
        indent = " " * max(0, min(start, room - len(label)))
        for row in textwrap.wrap(label, room):
            yield bar + indent + self.paint(row, style)


def _subject_column(rows: Sequence[Row], room: int) -> int:
    """Returns the subjects' width, limited so that the details keep half of the room."""
    subjects = max((len(row.subject) for row in rows if row.detail), default=0)
    details = max((len(row.detail) for row in rows), default=0)
    return min(subjects, max(room - 2 - details, room // 2, MIN_WIDTH // 2))


def _elided(name: str, room: int) -> str:
    """Shortens a name in its middle, since a place ends in its line number."""
    if len(name) <= room:
        return name
    tail = room // 4
    return f"{name[: room - 3 - tail]}...{name[-tail:]}"


def _window(code: str, span: tuple[int, int] | None, room: int) -> tuple[str, int, int]:
    """Returns as much of the line as fits, with the span in view, and the span's columns in it."""
    start, end = span if span and 0 <= span[0] < span[1] <= len(code) else (0, len(code))
    if len(code) > room and end > room - 3 and start > 3:
        cut = min(start, end - room + 6)
        code, start, end = "..." + code[cut:], start - cut + 3, end - cut + 3
    if len(code) > room:
        code = code[: room - 3] + "..."
    return code, start, min(end, len(code))


def _context(finding: Finding) -> str:
    parts = [
        relative(finding.source or ""),
        f"step {finding.step}" if finding.step is not None else "",
        wording.ranks(finding.ranks) if finding.ranks else "",
        f"on {hosts}" if (hosts := phrases.hosts(finding)) else "",
        phrases.samples(finding, 3),
        finding.confidence,
    ]
    return ", ".join(filter(None, parts))


def _notes(finding: Finding) -> Iterator[tuple[str, str]]:
    for point in finding.explanation.splitlines():
        yield "note", point
    for quote in phrases.quotes(finding)[:MAX_QUOTES]:
        at = f" ({os.path.basename(quote.source)}:{quote.line})" if quote.line else ""
        yield "seen", wording.shortened(LONG_FOLDER.sub("...", quote.text), SHOWN_OF_A_QUOTE) + at
    for led_to in finding.consequences[:MAX_CONSEQUENCES]:
        at = where(led_to.location) if led_to.location else ""
        is_shown = not at or (finding.location and at == where(finding.location))
        yield "led to", led_to.title if is_shown else f"{led_to.title} (at {at})"
    if more := finding.consequences[MAX_CONSEQUENCES:]:
        yield "led to", f"{len(more)} more, listed in the JSON report"
