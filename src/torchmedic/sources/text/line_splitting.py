"""Splits a raw line into what each process wrote, since several may share one line."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.generated_text import without_generated
from torchmedic.sources.text.local_ranks import LocalRanks
from torchmedic.sources.text.paste_repair import repair_paste, unfenced
from torchmedic.sources.text.prefixes import MPI, Prefixes
from torchmedic.sources.text.reader import LogLine

_MPI_TAG = lazy_regex(MPI)
_NEW_WRITER = lazy_regex(r"\[(?:rank|default)\d{1,7}\]:")
_END_OF_BAR = lazy_regex(
    r"\[[\d:]{4,12}(?:<[\d:?]{1,12})?, +[\d.?]{1,12} ?\w{0,12}/\w{1,12}[^\]]{0,400}\](?= ?\S)"
)
_RAY_SUFFIX = lazy_regex(r" ?\[repeated \d+x across cluster\].*")
# A traceback within a quoted string or a JSON field.
_ESCAPED_NEWLINE = lazy_regex(r'\\n +File \\?"')


class Splitter:
    def __init__(self, source: str, ranks: LocalRanks, rank: int | None = None) -> None:
        self._source = source
        self._rank = rank
        self._prefixes = Prefixes(ranks)

    def split(self, raw: bytes, number: int) -> list[LogLine]:
        text = repair_paste(raw.decode(errors="replace")).rstrip()
        if "across cluster]" in text:
            text = _RAY_SUFFIX.sub("", text)
        lines = []
        for written in _by_mpi_tag(text) if ">:" in text else (text,):
            whole = LogLine(unfenced(written), self._source, number, self._rank)
            self._prefixes.strip(whole)
            first, *others = _parts(without_generated(whole.text))
            lines.append(whole)
            for part in others:
                line = LogLine(part.rstrip(), self._source, number, whole.rank, whole.host)
                line.node = whole.node
                self._prefixes.strip(line)
                line.writer = _writer_within(whole.writer, line.writer)
                lines.append(line)
            whole.text = unfenced(first.rstrip())
        return lines


def _writer_within(outer: str, inner: str) -> str:
    """Combines prefixes. A rank's tag in mid-line replaces the line's, but not a container's."""
    if not inner:
        return outer
    return re.sub(r"(?:rank|local)=\d+ ", "", outer) + inner


def _by_mpi_tag(text: str) -> list[str]:
    """Splits at mpirun's tags. It tags each write, so a repeated tag only interrupts a line."""
    parts: list[str] = []
    tag, position = "", 0
    for found in _MPI_TAG.finditer(text):
        between = text[position : found.start()]
        if not parts:
            parts.append(between + found[0])
            if re.search(r"[a-z]{2} |%\|", between):  # text, not an outer prefix
                parts[:] = between, found[0]
        else:
            parts[-1] += between
            if found[0] != tag:
                parts.append(found[0])
        tag, position = found[0], found.end()
    return [*parts[:-1], "".join(parts[-1:]) + text[position:]]


def _parts(text: str) -> list[str]:
    if "#01" in text:  # how SageMaker and syslog spell CR and LF
        return [part for piece in re.split("#01[25]", text) for part in _split_joined(piece)]
    if "\\n " in text and _ESCAPED_NEWLINE.search(text):
        return text.replace('\\"', '"').replace("\\'", "'").split("\\n")
    return list(_split_joined(text)) if "]" in text else [text]


def _split_joined(text: str) -> Iterator[str]:
    cuts = {bar.end() for bar in _END_OF_BAR.finditer(text)} if "/" in text else set()
    if "]:" in text:
        tags = list(_NEW_WRITER.finditer(text))
        cuts |= {tag.start() for tag in tags} - {tag.end() for tag in tags}
    start = 0
    for cut in sorted(cuts - {0}):
        yield text[start:cut]
        start = cut
    yield text[start:]
