"""What a rank says when another one is gone or late, and which ranks a job has."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torchmedic.analysis.claims import QUOTE_CHARACTERS
from torchmedic.analysis.error_matches import ErrorMatch
from torchmedic.analysis.ranks import ranks_of
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line
from torchmedic.model.findings import Quote
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.positions import MAX_RANKS

# The first collective of a group fetches NCCL's id from the store, where one rank must put it.
AWAITS_ID = r"retr[ei]{2}ving ncclUniqueId from \[(?P<peer>\d{1,7})\]"
GLOO_PADDING = r"\[[^\[\]]*gloo[^\[\]]*\] |\. This is typically caused.*"
# Functions in which the ranks first meet.
MEETING = (
    "init_process_group",
    "_create_c10d_store",
    "_store_based_barrier",
    "_create_tcp_store",
    "next_rendezvous",
    "_rendezvous",
    "_env_rendezvous_handler",
    "_tcp_rendezvous_handler",
)

SIZE_ANCHORS = (
    " peer ranks",
    "MEMBER: ",
    "processes registered",
    "Init COMPLETE",
    "dist_world_size",
)
# Each with what must be added to its number.
SIZES = (
    (r"Expected number of connected peer ranks is : (\d{1,7})", 1),
    (r"(?:MEMBER: \d+/|Starting with |\bnranks |dist_world_size=)(\d{1,7})", 0),
)


def stated_size(evidence: Evidence) -> int | None:
    """The number of ranks, where a start-up line gives it."""
    sizes = [int(match[1]) + more for words, more in SIZES for _, match in evidence.lines(words)]
    return max((size for size in sizes if size <= MAX_RANKS), default=None)


def launched(evidence: Evidence) -> set[int]:
    """Every rank that is known to exist."""
    return set(range(stated_size(evidence) or 0)) | ranks_of(evidence.facts)


def is_meeting(seen: ErrorMatch) -> bool:
    """Whether it was raised at the start of a rank, or in the launcher."""
    return seen.calls(*MEETING) or seen.passes("elastic/rendezvous/", "elastic/utils/store.py")


def cited(every: Iterable[ErrorMatch]) -> list[Fact]:
    return [fact for seen in every for fact in seen.cites]


def its_words(seen: ErrorMatch) -> list[Quote]:
    """The message without the path of gloo's source before it, and the stock advice after it."""
    start = seen.fact.text.rfind("\n", 0, seen.match.start()) + 1
    words = re.sub(GLOO_PADDING, "", seen.fact.text[start:].partition("\n")[0][:1000])
    origin = seen.fact.origin
    return [Quote(text=words.strip()[:QUOTE_CHARACTERS], source=origin.source, line=origin.line)]


def plain_exits(evidence: Evidence, facts: Iterable[Fact]) -> list[Exit]:
    """The failing statuses that these errors account for."""
    ranks = ranks_of(facts)
    return [
        ended
        for ended in evidence.of(Exit)
        if ended.status == 1 and ranks.issuperset(ended.origin.ranks)
    ]


def details(evidence: Evidence, fact: Raised | Line, pattern: str) -> re.Match[str] | None:
    """A later line of an error's message. A paste may have parted it from the first."""
    others = (match for _, match in evidence.lines(pattern))
    return re.search(pattern, fact.text) or next(others, None)
