"""Ranks waited in a collective until it timed out, and the text does not say why.

The ranks that print a timeout are nearly always victims: they came, and another rank did not.
torchrun's "Root Cause" is only the first exit that it saw. torchmedic lines the reports up by
group and sequence number, and names the rank that is silent or was in no collective.

The absent rank was stuck (in its loader, on a disk, on a lock), was busy with work of its own,
or had taken another branch. If every rank did join, suspect the link between the GPUs instead.

To see where each rank stood:

- `torchmedic run` shows the absent rank's line before the timeout.
- `py-spy dump --pid PID` on the absent rank, while the job hangs.
- With NCCL, `TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1` saves each rank's
  last collectives with their stacks for `torchmedic explain FOLDER`, and
  `TORCH_NCCL_DESYNC_DEBUG=1` names the late ranks. The dumps go to /tmp or ~/.cache/torch on each
  node, unless `TORCH_NCCL_DEBUG_INFO_TEMP_FILE=FOLDER/rank_` is set.

A longer timeout helps only where a rank is known to be busy. Otherwise it wastes more time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchmedic.analysis import signals
from torchmedic.analysis.claims import Claim, Effect, claim
from torchmedic.analysis.error_matches import raised_matches
from torchmedic.analysis.hangs.blockers import Holdup, holdup
from torchmedic.analysis.hangs.deadlocks import deadlock
from torchmedic.analysis.hangs.timeouts import (
    ANCHORS,
    FLIGHT_RECORDER,
    NOT_LONGER,
    WATCHDOG_STUCK,
    Standstill,
    named,
    payload,
    standstill,
)
from torchmedic.analysis.ranks import who
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Confidence
from torchmedic.rules.rule import rule

FIRST_COLLECTIVES = 3  # wrapping a model in DDP takes this many, before any data is read
MAX_PLACES = 3


class Absent(NamedTuple):
    ranks: set[int]
    confidence: Confidence
    note: str


@rule(
    "collective-timeout",
    anchors=(*ANCHORS, "Got async e"),
    refines=("native-crash", "rank-killed"),
    leads_to=(Effect.ENDS_RANK,),
    follows=(Effect.ENDS_RANK, Effect.STALLS_RANK),
    outcome="hung",
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    if still := standstill(evidence):
        seen = None if deadlock(evidence) else holdup(evidence)
        if seen and seen.waiting and not seen.position.recovered:
            yield _held_up(still, seen)
            return
        yield replace(_timed_out(still), secondhand=_a_rank_died_first(still))
        return
    for aborted in raised_matches(evidence, r"NCCL communicator was aborted(?!.*reason)")[:1]:
        made = claim(
            *aborted.cites,
            title="NCCL's communicator was aborted, and the reason is not in this text",
            explanation=["That follows a timeout or an error, on this rank or another."],
            fix=["Read the earlier lines too, and the logs of all other ranks."],
            confidence="possible",
            ranks=(),
        )
        yield replace(made, secondhand=True)


def _held_up(still: Standstill, seen: Holdup) -> Claim:
    """The ranks' positions say what the text cannot: who was absent, and why."""
    return claim(
        *still.cites,
        seen.position,
        title=seen.title(past=True, seconds=still.seconds),
        explanation=seen.explanation,
        fix=[*seen.fix, "" if seen.is_innocent else NOT_LONGER],
        confidence=seen.confidence,
        at=seen.frame,
        located=False,
        label=seen.label,
        related=seen.related,
        step=seen.position.origin.step,
        ranks=seen.ranks,
        quotes=still.quotes,
    )


def _a_rank_died_first(still: Standstill) -> bool:
    deaths = signals.deaths_by(still.evidence, "SIGKILL", "SIGSEGV", "SIGBUS")
    first = still.reports[0]
    return any(not signals.comes_after(died, first) for died in deaths)


def _absent(still: Standstill) -> Absent:
    idle, silent, waiting = still.idle, still.silent, still.waiting
    if late := still.named_late:
        return Absent(set(late), "confirmed", f"torch reports that {who(late)} never came.")
    if idle:
        done = wording.listed(sorted({told.completed for told in still.standings}), 3)
        note = f"{who(idle).capitalize()} had finished collective {done} and started no other."
        if len(idle) <= len(waiting):
            return Absent(idle, "likely", note)
        note += f" So {who(waiting)} may have made a call that the others never make."
        return Absent(set(), "likely", note)
    if len(silent) == 1:
        note = f"Only {who(silent)} reports nothing, so it is probably the one that never came."
        return Absent(silent, "likely", note)
    if silent:
        return Absent(
            set(),
            "likely",
            f"{who(silent).capitalize()} report nothing here. The one that never came is probably "
            "among them; others were stopped first, or log elsewhere.",
        )
    if _all_joined(still):
        note = f"All {still.size} ranks joined it, so suspect the link between them or a stuck GPU."
        return Absent(set(), "likely", note)
    return Absent(set(), "likely", "This text does not show which rank never came, or why.")


def _all_joined(still: Standstill) -> bool:
    places = {(each.sequence, each.operation) for each in still.collectives}
    return len(places) == 1 and len(still.waiting) == still.size


def _timed_out(still: Standstill) -> Claim:
    absent = _absent(still)
    first = still.collectives[0] if still.collectives else None
    at_start = bool(first and first.sequence is not None and first.sequence <= FIRST_COLLECTIVES)
    suspect_link = not absent.ranks and (at_start or _all_joined(still))
    nccl = bool(first or still.standings) or any("NCCL" in seen.text for seen in still.timeouts)
    return claim(
        *still.cites,
        title=_title(still, absent),
        explanation=[
            absent.note,
            _where(still),
            "NCCL also reported an InfiniBand port error, so a failing link may be the cause."
            if any(still.evidence.lines(r"Got async e.{0,40}(?i:port error)"))
            else "",
            ""
            if _all_joined(still) or len(still.idle) > len(still.waiting)
            else "A rank that prints a timeout is usually a victim.",
        ],
        fix=[
            "Test the link with a bare all_reduce under `NCCL_DEBUG=INFO`. If `NCCL_P2P_DISABLE=1` "
            "cures it, check the machine's ACS and IOMMU settings."
            if suspect_link
            else f"Read the last lines of {who(absent.ranks, 'every rank')}, and look for a stuck "
            "loader, or for work or a branch that not all ranks share.",
            "To see where each rank stands, rerun under `torchmedic run`"
            + (f" or with {FLIGHT_RECORDER}" if nccl else "")
            + ", or use `py-spy dump` during the hang.",
            NOT_LONGER,
        ],
        confidence=absent.confidence,
        at=still.frame,
        located=False,
        label="waited here",
        ranks=absent.ranks,
        quotes=still.quotes,
    )


def _title(still: Standstill, absent: Absent) -> str:
    if not (still.collectives or still.standings):
        match = still.timeouts[0].match
        if match.re.pattern == WATCHDOG_STUCK:
            return f"NCCL's watchdog was itself blocked for {match['stuck']} s, in CUDA or the GIL"
    waiting = still.waiting - absent.ranks
    if len(set(map(named, still.collectives))) > 1:
        waiting = set(still.collectives[0].origin.ranks)
    for_whom = f"for {who(absent.ranks)}" if absent.ranks else "and gave up"
    return f"{who(waiting)} waited{still.how_long} in {still.what} {for_whom}"


def _where(still: Standstill) -> str:
    if not still.collectives:
        return ""
    first = still.collectives[0]
    others = [each for each in still.collectives if named(each) != named(first)]
    if others:
        told = (f"{who(each.origin.ranks)} in {named(each)}" for each in others)
        return f"Others waited elsewhere: {wording.listed(told, MAX_PLACES)}."
    if not first.elements_in:
        return ""
    kind = f": {payload(first)}" if payload(first) else ""
    return f"The collective carries {wording.count(first.elements_in, 'element')}{kind}."
