"""Reads the errors that a rank raises when a peer is gone or late, and the job's world size."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torchmedic.analysis.claims import QUOTE_CHARACTERS, quote_at
from torchmedic.analysis.error_matches import ErrorMatch
from torchmedic.analysis.ranks import ranks_of
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Line
from torchmedic.model.findings import Quote
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.positions import MAX_RANKS

# The first collective of a group fetches NCCL's id from the store, where one rank must put it.
AWAITS_ID = r"retr[ei]{2}ving ncclUniqueId from \[(?P<peer>\d{1,7})\]"
GLOO_BOILERPLATE = r"\[[^\[\]]*gloo[^\[\]]*\] |\. This is typically caused.*"

RENDEZVOUS = (
    *("init_process_group", "_create_c10d_store", "_store_based_barrier", "_create_tcp_store"),
    *("next_rendezvous", "_rendezvous", "_env_rendezvous_handler", "_tcp_rendezvous_handler"),
)
SIZE_ANCHORS = (
    *(" peer ranks", "MEMBER: ", "processes registered"),
    *("Init COMPLETE", "dist_world_size"),
)
# Each pattern comes with what to add to its number to get the world size.
WORLD_SIZES = (
    (r"Expected number of connected peer ranks is : (\d{1,7})", 1),
    (r"(?:MEMBER: \d+/|Starting with |\bnranks |dist_world_size=)(\d{1,7})", 0),
)


def stated_size(evidence: Evidence) -> int | None:
    """Return the world size, if a start-up line states it."""
    sizes = [int(m[1]) + add for words, add in WORLD_SIZES for _, m in evidence.lines(words)]
    return max((size for size in sizes if size <= MAX_RANKS), default=None)


def launched(evidence: Evidence) -> set[int]:
    """Return every rank that is known to exist."""
    return set(range(stated_size(evidence) or 0)) | ranks_of(evidence.facts)


def is_rendezvous_error(seen: ErrorMatch) -> bool:
    """Whether the error was raised during the rendezvous, in a rank or in the launcher."""
    return seen.calls(*RENDEZVOUS) or seen.passes("elastic/rendezvous/", "elastic/utils/store.py")


def cited_facts(every: Iterable[ErrorMatch]) -> list[Fact]:
    return [fact for seen in every for fact in seen.cites]


def quote_message(seen: ErrorMatch) -> list[Quote]:
    """Quote the message without gloo's source path before it and its stock advice after it."""
    start = seen.fact.text.rfind("\n", 0, seen.match.start()) + 1
    words = re.sub(GLOO_BOILERPLATE, "", seen.fact.text[start:].partition("\n")[0][:1000])
    return [quote_at(seen.fact, words.strip()[:QUOTE_CHARACTERS])]


def search_message(evidence: Evidence, fact: Raised | Line, pattern: str) -> re.Match[str] | None:
    """Search the rest of an error's message, which a paste may have split into separate lines."""
    others = (match for _, match in evidence.lines(pattern))
    return re.search(pattern, fact.text) or next(others, None)
