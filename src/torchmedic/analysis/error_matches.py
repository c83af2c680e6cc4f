"""Finds a known error wherever it shows: in a chain of exceptions, or as a bare line."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torchmedic.analysis.claims import quote
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line
from torchmedic.model.findings import Quote
from torchmedic.probe.schema.base import F, Fact
from torchmedic.probe.schema.errors import Raised

# How a program says that it has caught an error and goes on. NCCL calls its fatal errors "WARN".
SHRUGGED_OFF = (
    r"(?i)warning|\bre-?try|\btrying again|\bskip|\bignor|\bfall(?:ing|s)? ?back"
    r"|\b(?:reduc|halv|lower|decreas)ing (?:the )?batch|\bcontinuing|\bwill use\b"
)
GIVEN_UP = r"\bFATAL\b|(?i:\bg[ia]v\w+ up\b|\baborting\b|\bretry (?:limit|count)|\bmax\w* retry)"
# How a hint or a help text leads up to the name of an error that has not happened.
HYPOTHETICAL = (
    r"(?i)\b(?:if|in case|avoids?|prevents?|may|might|can cause)\b[^.:;!]{0,60}(?:Error: )?$"
    r"|\bfixe[sd] \w+Error: |^raise \w+\("
)
# TensorBoard's import of TensorFlow complains about CUDA in many a healthy job.
OTHER_FRAMEWORK = r"stream_executor|tensorflow/|\bxla/|cuda_\w{1,12}\.cc:\d|call to cuInit"
SCHEDULERS = r"slurmstepd|srun: |PBS: |TERM_[A-Z]"
FINISHED = ("'train_runtime'", "raining complete", "raining finished", "`Trainer.fit` stopped")

LONGEST_RETYPED = 200
LEAD_CHARACTERS = 100  # a report shows only the start of a quote


class HasAnchors(Hashable, Protocol):
    """A pattern that is compiled and tried only on a text that holds one of its anchors."""

    @property
    def anchors(self) -> tuple[str, ...]: ...

    @property
    def regex(self) -> str: ...


Pattern = str | HasAnchors


class ErrorMatch(NamedTuple):
    fact: Raised | Line
    match: re.Match[str]
    last: Raised | None = None  # the end of the chain that `fact` is in

    @property
    def cites(self) -> tuple[Fact, ...]:
        """A cause often has only library frames; the end of its chain has the user's."""
        if self.last is None or self.last is self.fact:
            return (self.fact,)
        return self.fact, self.last

    @property
    def quotes(self) -> list[Quote]:
        """The words that matched, which a long message may hold far from its start."""
        text, start = self.match.string, self.match.start()
        begin = text.rfind("\n", 0, start) + 1
        if start - begin > LEAD_CHARACTERS:
            words = "..." + text[start - LEAD_CHARACTERS // 2 :].partition(" ")[2]
            words = words if self.match[0] in words else "..." + text[start:]
        else:
            words = text[begin:]
        return quoted(Line(text=words, origin=self.fact.origin))

    @property
    def links(self) -> list[Raised]:
        return list(self.last.chain()) if self.last else []

    @property
    def text(self) -> str:
        """All that the chain says."""
        return "\n".join(link.text for link in self.links) or self.fact.text

    def passes(self, *fragments: str) -> bool:
        return any(link.passes(*fragments) for link in self.links)

    def calls(self, *functions: str) -> bool:
        return any(link.calls(*functions) for link in self.links)


def error_matches(evidence: Evidence, *patterns: Pattern) -> list[ErrorMatch]:
    """One for each failure that matches or, if none does, for each line that was not survived."""
    return raised_matches(evidence, *patterns) or line_matches(evidence, *patterns)


def raised_matches(evidence: Evidence, *patterns: Pattern) -> list[ErrorMatch]:
    """Of the patterns that fit a chain the first one counts, at the earliest link that it fits."""
    seen = []
    for last in evidence.of(Raised):
        links = list(last.chain())[::-1] if last.fatal else []
        if hit := _first_match(patterns, links):
            seen.append(ErrorMatch(*hit, last))
    return seen


def line_matches(evidence: Evidence, *patterns: Pattern) -> list[ErrorMatch]:
    if ended_well(evidence):
        return []
    lines, folded = _lines_to_search(evidence)
    present = _possible(patterns, folded)
    hits = filter(None, (_first_match(present, [line]) for line in lines if present))
    seen = [ErrorMatch(line, match) for line, match in hits if _is_meant(line, match)]
    if not seen or any(evidence.failures()) or any(ended.status for ended in evidence.of(Exit)):
        return seen
    # Nothing failed, so a line before more steps or the end of training was caught and printed.
    seen = [s for s in seen if not _outlived(s.fact)]
    ends = {
        line.origin.source: line.origin.line or 0
        for line in evidence.of(Line)
        if any(words in line.text for words in FINISHED)
    }
    return [s for s in seen if (s.fact.origin.line or 0) >= ends.get(s.fact.origin.source, 0)]


def survived(fact: Raised | Line) -> bool:
    if isinstance(fact, Raised):
        return not fact.fatal
    return bool(re.search(SHRUGGED_OFF, fact.text)) and not re.search(GIVEN_UP, fact.text)


def ended_well(evidence: Evidence) -> bool:
    return any(ended.of == "job" and ended.status == 0 for ended in evidence.of(Exit))


def cited_once(facts: Sequence[F]) -> Iterator[Sequence[F]]:
    """What each of many claims cites: all for the first, and then only enough for a location."""
    yield facts
    placed = [fact for fact in facts if isinstance(fact, Raised) and fact.own_frame]
    yield from itertools.repeat([*placed[:1], *facts[:1]][:1])


def quoted(*facts: Fact) -> list[Quote]:
    return [words for words in map(quote, facts) if words]


def all_lines(evidence: Evidence, pattern: str) -> list[Line]:
    return [line for line, _ in evidence.lines(pattern)]


@functools.lru_cache(maxsize=1)  # every rule asks
def _lines_to_search(evidence: Evidence) -> tuple[list[Line], str]:
    """Beside an exception, a line that no rule asked for is not taken for a second error."""
    raised = any(each.fatal and not each.is_launchers for each in evidence.of(Raised))
    lines = [line for line in evidence.of(Line) if line.anchored or not raised]
    return lines, "\n".join(line.text for line in lines).casefold()


def _outlived(line: Raised | Line) -> bool:
    """A scheduler's line is no error that the job could have caught."""
    return isinstance(line, Line) and line.outlived and not re.search(SCHEDULERS, line.text)


def _is_meant(line: Raised | Line, match: re.Match[str]) -> bool:
    lead = line.text[: match.start()]
    foreign = re.search(OTHER_FRAMEWORK, lead)
    return not (foreign or survived(line) or re.search(HYPOTHETICAL, lead[-80:]))


def _first_match(
    patterns: Sequence[Pattern], facts: Sequence[Raised | Line]
) -> tuple[Raised | Line, re.Match[str]] | None:
    if hit := _search(patterns, [fact.text for fact in facts]):
        return facts[hit[0]], hit[1]
    for fact in filter(_may_be_retyped, facts):
        text = re.sub(r"(?<=[a-z]):(?=[A-Za-z])", ": ", fact.text)
        text = re.sub(r"(?<=signal: )[a-z]", lambda first: first[0].upper(), text)
        if loose := _search(patterns, [text], re.IGNORECASE):
            return fact, loose[1]
    return None


def _search(
    patterns: Sequence[Pattern], texts: Sequence[str], flags: int = 0
) -> tuple[int, re.Match[str]] | None:
    """Find the first pattern that matches any text, and the index of the first such text."""
    for pattern in _possible(patterns, "\n".join(texts).casefold()) if texts else ():
        compiled = _compile(pattern, flags)
        for index, text in enumerate(texts):
            if match := compiled.search(text):
                return index, match
    return None


def _possible(patterns: Sequence[Pattern], folded: str) -> list[Pattern]:
    """Leave out the patterns whose anchors are not in a text, which is given in folded case."""
    return [
        pattern
        for pattern in patterns
        if isinstance(pattern, str) or any(each.casefold() in folded for each in pattern.anchors)
    ]


@functools.cache  # the rules have more patterns than `re` keeps
def _compile(pattern: Pattern, flags: int) -> re.Pattern[str]:
    return re.compile(pattern if isinstance(pattern, str) else pattern.regex, flags)


def _may_be_retyped(fact: Raised | Line) -> bool:
    """An error copied from a screen by hand keeps its words, but not their case or spacing."""
    return isinstance(fact, Raised) and not fact.frames and len(fact.message) <= LONGEST_RETYPED
