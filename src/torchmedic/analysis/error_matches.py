"""Finds an error by its wording, in a chain of exceptions or as a bare line of a log."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torchmedic.analysis.claims import Claim, ClaimDetails, claim, quote
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line
from torchmedic.model.findings import Quote
from torchmedic.probe.schema.base import F, Fact
from torchmedic.probe.schema.errors import Raised

if TYPE_CHECKING:
    from typing_extensions import Unpack

# How a program says that it has caught an error and goes on. NCCL calls its fatal errors "WARN".
GOES_ON = (
    r"(?i)warning|\bre-?try|\btrying again|\bskip|\bignor|\bfall(?:ing|s)? ?back"
    r"|\b(?:reduc|halv|lower|decreas)ing (?:the )?batch|\bcontinuing|\bwill use\b"
)
GIVES_UP = r"\bFATAL\b|(?i:\bg[ia]v\w+ up\b|\baborting\b|\bretry (?:limit|count)|\bmax\w* retry)"
# How a hint or a help text leads up to the name of an error that has not happened.
HYPOTHETICAL = (
    r"(?i)\b(?:if|in case|avoids?|prevents?|may|might|can cause)\b[^.:;!]{0,60}(?:Error: )?$"
    r"|\bfixe[sd] \w+Error: |^raise \w+\("
)
# TensorBoard's import of TensorFlow complains about CUDA in many a healthy job.
OTHER_FRAMEWORK = r"stream_executor|tensorflow/|\bxla/|cuda_\w{1,12}\.cc:\d|call to cuInit"
SCHEDULERS = r"slurmstepd|srun: |PBS: |TERM_[A-Z]"
FINISHED = ("'train_runtime'", "raining complete", "raining finished", "`Trainer.fit` stopped")

MAX_RETYPED_CHARACTERS = 200
MAX_LEAD_CHARACTERS = 100  # a report shows only the start of a quote


class HasAnchors(Hashable, Protocol):
    """A pattern that is compiled and tried only on a text that holds one of its anchors."""

    @property
    def anchors(self) -> tuple[str, ...]: ...

    @property
    def regex(self) -> str: ...


Pattern = str | HasAnchors


class AnchoredPattern(NamedTuple):
    anchors: tuple[str, ...]
    regex: str


def anchored(anchors: tuple[str, ...], *patterns: str) -> list[AnchoredPattern]:
    """Spare compiling and trying the patterns on a text that holds none of these words.

    Every match must hold one of them, in upper or lower case; a test checks that.
    """
    return [AnchoredPattern(anchors, pattern) for pattern in patterns]


class ErrorMatch(NamedTuple):
    """An exception or a line that a pattern matched."""

    fact: Raised | Line
    match: re.Match[str]
    last: Raised | None = None  # the end of the chain that `fact` is in

    @property
    def cites(self) -> tuple[Fact, ...]:
        """Cite the end of the chain too: a cause often has only library frames."""
        if self.last is None or self.last is self.fact:
            return (self.fact,)
        return self.fact, self.last

    @property
    def quotes(self) -> list[Quote]:
        """Quote the words that matched, which a long message may hold far from its start."""
        text, start = self.match.string, self.match.start()
        begin = text.rfind("\n", 0, start) + 1
        if start - begin > MAX_LEAD_CHARACTERS:
            words = "..." + text[start - MAX_LEAD_CHARACTERS // 2 :].partition(" ")[2]
            words = words if self.match[0] in words else "..." + text[start:]
        else:
            words = text[begin:]
        return quoted(Line(text=words, origin=self.fact.origin))

    @property
    def links(self) -> list[Raised]:
        return list(self.last.chain()) if self.last else []

    @property
    def text(self) -> str:
        """Join the messages of the whole chain."""
        return "\n".join(link.text for link in self.links) or self.fact.text

    def claim(
        self,
        *also: Fact,
        title: str,
        explanation: Iterable[str],
        fix: Iterable[str],
        **details: Unpack[ClaimDetails],
    ) -> Claim:
        """State a finding that cites this error and, by default, quotes its words."""
        details.setdefault("quotes", self.quotes)
        return claim(*self.cites, *also, title=title, explanation=explanation, fix=fix, **details)

    def passes(self, *fragments: str) -> bool:
        return any(link.passes(*fragments) for link in self.links)

    def calls(self, *functions: str) -> bool:
        return any(link.calls(*functions) for link in self.links)


def error_matches(evidence: Evidence, *patterns: Pattern) -> list[ErrorMatch]:
    """Match the fatal exceptions or, if none matches, the lines that the job did not survive."""
    return raised_matches(evidence, *patterns) or line_matches(evidence, *patterns)


def raised_matches(evidence: Evidence, *patterns: Pattern) -> list[ErrorMatch]:
    """Match each fatal chain: the first pattern that fits counts, at the earliest exception."""
    chains = (_match_chain(patterns, last) for last in evidence.of(Raised) if last.fatal)
    return [error for error in chains if error]


def line_matches(evidence: Evidence, *patterns: Pattern) -> list[ErrorMatch]:
    """Match the lines that state an error which the job is not seen to survive."""
    if ended_well(evidence):
        return []
    lines, folded = _lines_to_search(evidence)
    texts = [line.text for line in lines]
    first: dict[int, re.Match[str]] = {}  # by the line's index
    for pattern in _possible(patterns, folded) if lines else ():
        for index, match in enumerate(map(_compile(pattern).search, texts)):
            if match:
                first.setdefault(index, match)
    hits = (ErrorMatch(lines[index], first[index]) for index in sorted(first))
    errors = [each for each in hits if _has_happened(each)]
    if not errors or any(evidence.failures()) or any(ended.status for ended in evidence.of(Exit)):
        return errors
    # Nothing failed, so a line before more steps or the end of training was caught and printed.
    errors = [each for each in errors if not _outlived(each.fact)]
    ends = {
        line.origin.source: line.origin.line or 0
        for line in evidence.of(Line)
        if any(words in line.text for words in FINISHED)
    }
    return [e for e in errors if (e.fact.origin.line or 0) >= ends.get(e.fact.origin.source, 0)]


def survived(fact: Raised | Line) -> bool:
    """Say whether the job caught this error and went on."""
    if isinstance(fact, Raised):
        return not fact.fatal
    return bool(re.search(GOES_ON, fact.text)) and not re.search(GIVES_UP, fact.text)


def ended_well(evidence: Evidence) -> bool:
    return any(ended.of == "job" and ended.status == 0 for ended in evidence.of(Exit))


def cited_once(facts: Sequence[F]) -> Iterator[Sequence[F]]:
    """Yield what each of many claims cites: all facts for the first, then only a location."""
    yield facts
    placed = [fact for fact in facts if isinstance(fact, Raised) and fact.own_frame]
    yield from itertools.repeat([*placed[:1], *facts[:1]][:1])


def quoted(*facts: Fact) -> list[Quote]:
    return [words for words in map(quote, facts) if words]


def all_lines(evidence: Evidence, pattern: str) -> list[Line]:
    return [line for line, _ in evidence.lines(pattern)]


@functools.lru_cache(maxsize=1)  # every rule asks
def _lines_to_search(evidence: Evidence) -> tuple[list[Line], str]:
    """Select the lines, and fold their case. Beside an exception, only anchored ones count."""
    raised = any(each.fatal and not each.is_launchers for each in evidence.of(Raised))
    lines = [line for line in evidence.of(Line) if line.anchored or not raised]
    return lines, "\n".join(line.text for line in lines).casefold()


def _outlived(line: Raised | Line) -> bool:
    """Say whether training went on after a line. A job cannot catch a scheduler's error."""
    return isinstance(line, Line) and line.steps_follow and not re.search(SCHEDULERS, line.text)


def _has_happened(error: ErrorMatch) -> bool:
    """Rule out a line that only mentions an error, or reports one that was survived."""
    lead = error.fact.text[: error.match.start()]
    foreign = re.search(OTHER_FRAMEWORK, lead)
    return not (foreign or survived(error.fact) or re.search(HYPOTHETICAL, lead[-80:]))


def _match_chain(patterns: Sequence[Pattern], last: Raised) -> ErrorMatch | None:
    links = list(last.chain())[::-1]
    if hit := _search(patterns, [link.text for link in links]):
        return ErrorMatch(links[hit[0]], hit[1], last)
    for link in filter(_may_be_retyped, links):
        text = re.sub(r"(?<=[a-z]):(?=[A-Za-z])", ": ", link.text)
        text = re.sub(r"(?<=signal: )[a-z]", lambda first: first[0].upper(), text)
        if hit := _search(patterns, [text], re.IGNORECASE):
            return ErrorMatch(link, hit[1], last)
    return None


def _search(
    patterns: Sequence[Pattern], texts: Sequence[str], flags: int = 0
) -> tuple[int, re.Match[str]] | None:
    """Find the first pattern that matches any text, and the index of the first such text."""
    for pattern in _possible(patterns, "\n".join(texts).casefold()):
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
def _compile(pattern: Pattern, flags: int = 0) -> re.Pattern[str]:
    return re.compile(pattern if isinstance(pattern, str) else pattern.regex, flags)


def _may_be_retyped(fact: Raised) -> bool:
    """An error copied from a screen by hand keeps its words, but not their case or spacing."""
    return not fact.frames and len(fact.message) <= MAX_RETYPED_CHARACTERS
