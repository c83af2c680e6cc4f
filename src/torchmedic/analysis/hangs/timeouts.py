"""Collects and compares what the ranks printed when a collective timed out."""

from __future__ import annotations

import functools
import re

from torchmedic.analysis import signals
from torchmedic.analysis.claims import quote_at
from torchmedic.analysis.error_matches import anchored, ended_well, error_matches
from torchmedic.analysis.hangs import peer_errors
from torchmedic.analysis.hangs.peer_errors import is_rendezvous_error
from torchmedic.analysis.message_text import first_group, numbers_in
from torchmedic.analysis.ranks import ranks_of
from torchmedic.model.collectives import Collective, CollectiveCounters
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.findings import Quote
from torchmedic.probe.schema.base import Fact, Frame, deepest_own
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.positions import MAX_RANKS, Position

ANCHORS = (
    *("Timed out waiting", "monitoredBarrier", "watchdog got stuck", "ncclUniqueId from"),
    *("but didn't join collective", "are the lagging ranks", *peer_errors.SIZE_ANCHORS),
)
GLOO_TIMEOUT = r"Timed out waiting (?P<ms>\d{1,12})ms for (?:send|recv) operation"
BARRIER_MISSED = r"Ranks? (?P<late>\d[\d, ]{0,2000}?) failed to pass monitoredBarrier"
ID_TIMEOUT = rf"{peer_errors.AWAITS_ID}.{{0,200}}?(?:Socket Timeout|wait timeout|Wait timeout)"
WATCHDOG_STUCK = r"watchdog got stuck for (?P<stuck>\d{1,9}) ?seconds"
TIMEOUTS = anchored(
    ("timeout", "timed out", "monitoredBarrier", "got stuck"),
    BARRIER_MISSED,
    ID_TIMEOUT,
    GLOO_TIMEOUT,
    r"aught collective operation timeout|timed out in (?:blocking wait|monitoredBarrier)",
    r"Application timeout caused pair closure",
    WATCHDOG_STUCK,
    r"(?:RuntimeError|DistStoreError): (?:Socket Timeout|[Ww]ait timeout)",
)
# What the ranks raise once a timeout has torn the communicator down.
TORN_DOWN = (
    r"NCCL communicator was aborted|Some NCCL operations have failed or timed out"
    r"|failure detected by watchdog|watchdog thread terminated with exception(?!.*(?:CUDA|HIP) err)"
    r"|Terminating the process after attempting to dump"
)
LAGGING = (
    r"\[([\d, ]{1,2000})\] (?:finished collective #\d+, but didn't join|are the lagging ranks)"
)
GATHERS = ("ALLGATHER", "_ALLGATHER_BASE")
BUCKET_ELEMENTS = 100_000  # DDP's first bucket alone holds 1 MiB
CALLS_NEVER_MATCH = "A longer timeout cannot help: these calls will never match."
STEP_CALLS = ("backward", "forward")  # as `call_of` names them


class Timeouts:
    """The timeout reports of all ranks: watchdog lines, collective counters and exceptions."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

        self.collectives = sorted(evidence.of(Collective), key=lambda each: each.sequence or 0)
        self.counters = evidence.of(CollectiveCounters)
        self.errors = [
            seen for seen in error_matches(evidence, *TIMEOUTS) if not is_rendezvous_error(seen)
        ]

    @property
    def reports(self) -> list[Fact]:
        """Every fact that says that a rank waited, in the order in which they were printed."""
        facts = [*self.collectives, *peer_errors.cited_facts(self.errors), *self.counters]
        return sorted(facts, key=lambda fact: fact.origin.line or 0)

    @property
    def cites(self) -> list[Fact]:
        """The reports, and the aborts with which a watchdog ends its process."""
        evidence, reports = self.evidence, self.reports
        aborts = signals.aborts(evidence)
        return [
            *reports,
            *(raised for raised, _ in evidence.errors(TORN_DOWN)),
            *(abort for abort in aborts if not signals.comes_after(reports[0], abort)),
            *(ended for ended in evidence.of(Exit) if ended.status == 1),
        ]

    @functools.cached_property
    def waiting(self) -> set[int]:
        notifiers = {
            report.notified_by for report in self.counters if report.notified_by is not None
        }
        busy = [report for report in self.counters if report.enqueued > report.completed]
        # Without a prefix, a rank in an exception's text may be its number in a subgroup.
        raised = [] if self.collectives else peer_errors.cited_facts(self.errors)
        return ranks_of([*self.collectives, *busy, *raised]) | notifiers

    @property
    def idle(self) -> set[int]:
        """The ranks that were notified of the timeout while they were in no collective."""
        return ranks_of(self.counters) - self.waiting

    @property
    def size(self) -> int | None:
        """The size of the group, where the text proves it."""
        for each in self.collectives:
            if each.operation in GATHERS and each.elements_in and each.elements_out:
                size, rest = divmod(each.elements_out, each.elements_in)
                if not rest and len(self.waiting) <= size <= MAX_RANKS:
                    return size
        return peer_errors.stated_size(self.evidence) if self.is_whole_job else None

    @functools.cached_property
    def is_whole_job(self) -> bool:
        """Whether all reports seem to be about one group, whose ranks are the global ones."""
        groups = {each.group for each in self.collectives} - {""}
        return len(groups) <= 1 and not any(each.in_subgroup for each in self.collectives)

    @property
    def silent(self) -> set[int]:
        """Ranks of the group that reported nothing."""
        waiting, size = self.waiting, self.size
        if not waiting or not self.is_whole_job:
            return set()
        if size and max(waiting) < size:
            members = set(range(size))
        else:
            members = peer_errors.launched(self.evidence) | set(range(min(waiting), max(waiting)))
        return members - waiting - self.idle

    @property
    def reported_late(self) -> tuple[int, ...]:
        """The ranks that torch itself says did not come."""
        for seen in self.errors:
            words = seen.match.groupdict()
            if late := words.get("late") or words.get("peer"):
                return numbers_in(late)
        lagging = next(self.evidence.mentions(LAGGING), None)
        return numbers_in(lagging[1][1]) if lagging else ()

    @property
    def raised(self) -> list[Raised]:
        return [seen.last for seen in self.errors if seen.last]

    @property
    def frame(self) -> Frame | None:
        stacks = [each.frames for each in self.collectives] + [r.frames for r in self.raised]
        return next(filter(None, map(deepest_own, stacks)), None)

    @property
    def what(self) -> str:
        """The name of the collective: "ALLREDUCE 808", "`barrier`"."""
        if self.collectives:
            return numbered_name(self.collectives[0])
        call = next(filter(None, map(call_of, self.raised)), "")
        return f"`{call}`" if call else "a collective"

    @property
    def how_long(self) -> str:
        """The timeout as " 600 s", or an empty string if it is not known."""
        return f" {self.seconds:g} s" if self.seconds else ""

    @property
    def seconds(self) -> float:
        text = "\n".join(seen.fact.text for seen in self.errors)
        ms = first_group(
            r"(?:waiting|timeout after|monitoredBarrier (?:in|after)) (\d{1,12}) ?ms", text
        )
        seconds = self.collectives[0].timeout_seconds if self.collectives else int(ms or 0) / 1000
        return seconds or 0.0

    @property
    def quotes(self) -> list[Quote]:
        if self.errors and not self.collectives:
            return peer_errors.quote_message(self.errors[0])
        return [quote_at(report, report.text) for report in (self.collectives or self.counters)[:1]]


@functools.lru_cache(maxsize=1)  # four rules ask, and a job may have thousands of ranks
def find_timeouts(evidence: Evidence) -> Timeouts | None:
    """Return the job's timeout reports, unless there are none or the job ended well."""
    timeouts = Timeouts(evidence)
    return timeouts if timeouts.reports and not ended_well(evidence) else None


def numbered_name(each: Collective) -> str:
    number = "" if each.sequence is None else f" {each.sequence}"
    return f"{each.operation or 'collective'}{number}"


def payload(each: Collective) -> str:
    """Say what an all-reduce of this size usually carries."""
    elements = each.elements_in
    if not elements or each.operation != "ALLREDUCE":
        return ""
    if elements == 1:
        return "a barrier or a single number"
    return "probably gradients" if elements >= BUCKET_ELEMENTS else ""


def call_of(raised: Raised | Position) -> str:
    """Name the torch call that the stack is in: "backward", "all_gather"."""
    for frame in raised.frames:
        if frame.function == "backward" and not frame.own:
            return "backward"
        if frame.within("nn/parallel/distributed.py"):
            return "DistributedDataParallel" if frame.function == "__init__" else "forward"
        if frame.within("distributed_c10d.py"):
            return frame.function
    code = raised.own_frame.code if raised.own_frame else ""
    call = re.search(r"\.(backward)\(|\bdist(?:ributed)?\.(\w+)\(", code)
    return call[1] or call[2] if call else ""


def timeout_sites(timeouts: Timeouts) -> list[tuple[Raised, set[int]]]:
    """Return one timeout for each line where ranks waited, with those ranks, the fewest first."""
    alike: dict[tuple[str, int], list[Raised]] = {}
    for raised in timeouts.raised:
        if raised.origin.ranks and raised.own_frame and call_of(raised):
            alike.setdefault((call_of(raised), raised.own_frame.line), []).append(raised)
    found_at = [(same[0], ranks_of(same)) for same in alike.values()]
    return sorted(found_at, key=lambda pair: len(pair[1]))
