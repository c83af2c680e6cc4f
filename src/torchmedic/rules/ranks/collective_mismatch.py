"""The ranks called different collectives, or the same one with different sizes.

Collectives are paired by their order alone, so every rank of a group must make the same calls in
the same order, with tensors of the same shape. The usual causes:

- A collective inside `if rank == 0:`, or one that is hidden there: a forward pass through the DDP
  wrapper, a synchronised metric, or saving a sharded model.
- A rank that has fewer batches, or skips one, and goes on to the end of the epoch.
- A branch that depends on the data, so that some ranks use other layers.
- `all_gather` of tensors whose length differs by rank. Pad them, or use `all_gather_object`.

NCCL does not check any of this: it hangs until the timeout, or returns wrong numbers. Under
`torchmedic run`, and from Flight Recorder dumps, the deadlock is proven from each rank's unfinished
collectives; `--stop` then ends the job.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import signals
from torchmedic.analysis.claims import quote_at
from torchmedic.analysis.error_matches import anchored
from torchmedic.analysis.hangs import peer_errors
from torchmedic.analysis.hangs.deadlocks import Deadlock, find_deadlock
from torchmedic.analysis.hangs.rank_locations import call_name, called_from, waiting_place
from torchmedic.analysis.hangs.timeouts import (
    CALLS_NEVER_MATCH,
    STEP_CALLS,
    Timeouts,
    call_of,
    find_timeouts,
    payload,
    timeout_sites,
)
from torchmedic.analysis.known_errors import KnownErrors, known_matches
from torchmedic.analysis.message_text import first_group
from torchmedic.analysis.ranks import ranks_of, ranks_with_verb, who
from torchmedic.model import wording
from torchmedic.model.collectives import Collective
from torchmedic.probe.schema.base import Fact, deepest_own
from torchmedic.probe.schema.positions import CollectiveCall, Position
from torchmedic.probe.schema.replicas import Replica
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, claim, error_matches, place, rule
from torchmedic.rules.ranks._deadlock_claims import deadlock_claim, mutual_wait, why_deadlocked

FINGERPRINTS = r"Detected mismatch between collectives on ranks"
RUNNING = r"Rank (\d{1,7}) is running (?:inconsistent )?collective:\s*(?:CollectiveFingerPrint\()?"
WRONG_SIZE = r"op\.preamble\.length <= op\.nbytes\. (?P<got>\d{1,18}) vs (?P<room>\d{1,18})"
NCCL_NOTICED = (
    r"Mismatched collective detected"
    r"|[Mm]essage truncated : receiving (?P<got>\d{1,18}) bytes instead of (?P<room>\d{1,18})"
    r"|collective mismatch error"
)
# In these calls each rank may pass its own number of elements.
UNEVEN = ("SEND", "RECV", "COALESCED", "ALLTOALL", "GATHER", "SCATTER", "UNKNOWN")
POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
MAX_SIDES = 3
SAME_CALLS = (
    "Make every rank reach the same collectives. Look for one under `if rank == 0:` (a forward "
    "through DDP, a synced metric, a save), a skipped batch, or unequal numbers of batches."
)
SAME_SIZES = (
    "Give the tensor one shape on all ranks: pad it, or use `all_gather_object`. If the shapes "
    "should be equal, a rank has skipped or added a collective before this one."
)
SAME_TENSORS = (
    "Give the tensor one shape and one dtype on all ranks: pad or cast it, or use "
    "`all_gather_object`."
)
OUT_OF_THE_BRANCH = (
    "Make this call on every rank, and keep only the printing or saving under the condition. If "
    "it is a forward pass on one rank, call `model.module`."
)
SAME_ORDER = "Make every `send` meet a `recv`: one side must send first while the other receives."
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
# Each of these would otherwise report the errors with which a deadlocked job ends.
AFTERMATH_CODES = ("collective-timeout", "rank-killed", "preempted", "native-crash", "straggler")


@rule(
    "collective-mismatch",
    anchors=(
        *("mismatch between collectives", "op.preamble.length", "Mismatched collective"),
        *("essage truncated : ", "collective mismatch error"),
    ),
    refines=(*AFTERMATH_CODES, "nccl-transport", "ranks-diverged"),
    leads_to=(Effect.ENDS_RANK,),
    follows=(Effect.ENDS_RANK,),
    takes_known_errors=True,
)
def diagnose(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    if (proven := find_deadlock(evidence)) and proven.cause != "gone":
        if not proven.has_left:
            yield _deadlocked(evidence, proven)
        return
    yield from (match.claim() for match in known_matches(evidence, known))
    patterns = anchored(("mismatch", "bytes"), FINGERPRINTS, WRONG_SIZE, NCCL_NOTICED)
    stated = error_matches(evidence, *patterns)
    timeouts = find_timeouts(evidence)
    if stated:
        also = [*peer_errors.cited_facts(stated), *(timeouts.cites if timeouts else ())]
        if stated[0].match.re.pattern == FINGERPRINTS:
            yield _from_fingerprints(stated[0], also)
        else:
            yield _wrong_size(evidence, stated[0], also)
    elif timeouts and (sides := _mismatched_calls(timeouts)):
        yield _from_watchdogs(timeouts, sides)
    elif timeouts and len(timeout_sites(timeouts)) > 1:
        yield from _from_tracebacks(timeouts)


def _deadlocked(evidence: Evidence, proven: Deadlock) -> Claim:
    odd, usual, block = proven.odd, proven.usual, proven.block
    a, b = who(odd.ranks), who(usual.ranks)
    title = mutual_wait(proven)
    at, label = odd.site, f"{ranks_with_verb(odd.ranks, 'waits')} here"
    related = [waiting_place(usual), called_from(odd.frames)]
    cause, fix = "", SAME_CALLS
    if proven.cause == "sizes":
        ours, theirs = _tensor_text(odd.call), _tensor_text(usual.call)
        title = f"{a} gave {call_name(odd)} {ours} and {b} gave it {theirs}"
        fix = SAME_TENSORS
    elif proven.extra:
        at, label = deepest_own(proven.extra.frames), f"only {a} made this call"
        related = [waiting_place(odd), waiting_place(usual)]
        title = f"{a} made an extra `{proven.extra.operation}`, and the ranks are out of step"
        cause = (
            f"As collective {proven.extra.sequence} it was paired with another call of {b}, so "
            "the results since then are wrong too."
        )
        fix = OUT_OF_THE_BRANCH
    elif block:
        related = [place(block.head, "the ranks take different branches here"), related[0]]
        fix = OUT_OF_THE_BRANCH
    return deadlock_claim(
        evidence,
        proven,
        *(evidence.of(Replica) if proven.extra else ()),  # the weights drift apart after it
        title=title,
        explanation=[
            cause,
            why_deadlocked(proven),
            "" if proven.culprit_known else "Nothing shows which side is at fault.",
        ],
        fix=[SAME_ORDER if odd.call and not odd.call.sequence else fix, CALLS_NEVER_MATCH],
        at=at,
        label=label,
        related=related,
    )


def _mismatched_calls(timeouts: Timeouts) -> list[Collective]:
    """Return the calls of the first sequence number at which they differ, the rarest first."""
    by_number: dict[tuple[str, int | None], list[Collective]] = {}
    for each in timeouts.collectives:
        # Subgroups count their collectives separately, and old wordings do not tell them apart.
        comparable = timeouts.is_whole_job or each.group
        if comparable and each.operation and each.operation not in POINT_TO_POINT:
            group = "" if timeouts.is_whole_job else each.group
            by_number.setdefault((group, each.sequence), []).append(each)
    for calls in by_number.values():
        kinds = {(each.operation, _size(each)) for each in calls}
        if len(kinds) > 1:
            return sorted(calls, key=lambda each: len(each.origin.ranks))
    return []


def _size(each: Collective) -> int | None:
    return None if each.operation.startswith(UNEVEN) else each.elements_in


def _from_watchdogs(timeouts: Timeouts, sides: list[Collective]) -> Claim:
    odd, usual = sides[0], sides[-1]
    if (odd.operation, _size(odd)) == (usual.operation, _size(usual)):
        usual = next(e for e in sides if (e.operation, _size(e)) != (odd.operation, _size(odd)))
    number = "" if odd.sequence is None else f"at collective {odd.sequence}, "
    a, b = who(odd.origin.ranks), who(usual.origin.ranks, "another")
    same_call = odd.operation == usual.operation
    only_sizes = same_call and odd.operation != "ALLREDUCE"
    is_minority = len(sides) == 2 and len(odd.origin.ranks) < len(usual.origin.ranks)
    return claim(
        *timeouts.cites,
        title=f"{number}{a} gave {odd.operation} {wording.count(odd.elements_in or 0, 'element')} "
        f"and {b} gave it {usual.elements_in or 0:,}"
        if same_call
        else f"{number}{a} called {odd.operation} and {b} called {usual.operation}",
        explanation=[
            "Collectives are paired by their order alone, so these waited for each other until "
            "the timeout.",
            *(
                f"The {each.operation} on {who(each.origin.ranks)} is {payload(each)}."
                for each in (odd, usual)
                if payload(each) and payload(odd) != payload(usual)
            ),
            "" if is_minority else "The text does not say which side is at fault.",
        ],
        fix=[SAME_SIZES if only_sizes else SAME_CALLS, CALLS_NEVER_MATCH],
        confidence="likely" if odd.sequence is None else "confirmed",
        at=timeouts.frame,
        located=False,
        ranks=odd.origin.ranks if is_minority else (),
        quotes=[quote_at(odd, odd.text), quote_at(usual, usual.text)],
        outcome="hung",
    )


def _from_tracebacks(timeouts: Timeouts) -> Iterator[Claim]:
    (odd, few), *_, (usual, many) = timeout_sites(timeouts)
    if call_of(odd) == call_of(usual) or {call_of(odd), call_of(usual)} & {"send", "recv"}:
        return
    yield claim(
        *timeouts.cites,
        title=f"{who(few)} waited in `{call_of(odd)}` and {who(many)} in `{call_of(usual)}`",
        explanation=["Each waited for the other to join its own call, until both timed out."],
        fix=[SAME_CALLS, CALLS_NEVER_MATCH],
        confidence="likely",
        at=odd.own_frame,
        label=f"{who(few)} waited here",
        related=[place(usual.own_frame, f"{who(many)} waited here")],
        ranks=few if len(few) < len(many) else (),
        quotes=timeouts.quotes,
        outcome="hung",
    )


def _from_fingerprints(seen: ErrorMatch, also: list[Fact]) -> Claim:
    parts = re.split(RUNNING, seen.fact.text)
    sides = []
    for rank, call in list(zip(parts[1::2], parts[2::2], strict=True))[:MAX_SIDES]:
        operation = first_group(r"OpType=([A-Z_]+)|^([A-Z_]{4,})\b", call) or "a collective"
        shape = first_group(r"TensorShape=(\[[\d, ]{0,100}\])", call)
        dtype = first_group(r"TensorDtypes=(\w+)", call)
        sides.append((rank, operation, f"{dtype} {shape}".strip()))
    numbers = list(dict.fromkeys(re.findall(r"SequenceNumber=(\d{1,20})", seen.fact.text)))
    only_sizes = len(sides) > 1 and len({operation for _, operation, _ in sides}) == 1
    phrases = [
        f"rank {r} called {call}{f' on {tensor}' if tensor else ''}" for r, call, tensor in sides
    ]
    return claim(
        *also,
        title=wording.listed(phrases) if phrases[1:] else "the ranks called different collectives",
        explanation=[
            f"Here {phrases[0]}, and another rank did not." if len(phrases) == 1 else "",
            f"Their sequence numbers are {wording.listed(numbers)}: one has made more calls."
            if len(numbers) > 1
            else f"This was collective {numbers[0]} of the group."
            if numbers
            else "",
            "Every rank must make the same calls, in the same order and with the same shapes.",
        ],
        fix=[SAME_SIZES if only_sizes and len(numbers) < 2 else SAME_CALLS],
        ranks=(),
        quotes=(),
    )


def _wrong_size(evidence: Evidence, seen: ErrorMatch, also: list[Fact]) -> Claim:
    got, room = (seen.match.groupdict().get(name) for name in ("got", "room"))
    # The rank that notices aborts with no traceback; its peers' show the call.
    peer = next((r for r, _ in evidence.errors(r"(?:closed|reset) by peer") if r.own_frame), None)
    cites = [*also, *signals.aborts(evidence)]
    cites += (raised for raised, _ in evidence.errors(r"NCCL error"))
    sizes_note = (
        f"One rank received {got} bytes where it expected {room}. These may be pieces of the "
        "tensors, not their whole sizes."
        if got
        else "NCCL noticed that the ranks' calls differ."
    )
    for position in evidence.of(Position):
        if position.activity == "aborted" and position.own_frame:
            return _aborted(evidence, position, cites, sizes_note)
    where = f"`{call_of(peer)}`" if peer and call_of(peer) else "a collective"
    return claim(
        *cites,
        title=f"the ranks passed tensors of different sizes to {where}",
        explanation=[sizes_note],
        fix=[SAME_SIZES],
        at=peer.own_frame if peer else None,
        ranks=(),
        quotes=peer_errors.quote_message(seen),
    )


def _aborted(evidence: Evidence, aborted: Position, cites: list[Fact], sizes_note: str) -> Claim:
    """Explain a size mismatch from the ranks' positions. gloo aborts the rank with less data."""
    others = [each for each in evidence.of(Position) if each.activity in ("failed", "terminated")]
    elsewhere = (each for each in others if _site(each) != _site(aborted) and call_of(each))
    smaller = ranks_of(each for each in evidence.of(Position) if each.activity == "aborted")
    if other := next(elsewhere, None):
        odd, usual = sorted((aborted, other), key=lambda each: call_of(each) in STEP_CALLS)
        a, b = who(odd.origin.ranks), who(usual.origin.ranks)
        culprit_known = call_of(odd) not in STEP_CALLS and call_of(usual) in STEP_CALLS
        return claim(
            *cites,
            title=f"the `{call_of(odd) or 'call'}` of {a} was paired with the "
            f"`{call_of(usual) or 'call'}` of {b}",
            explanation="Collectives are paired by their order alone. These two differ in size, so "
            f"gloo aborted {who(smaller)}.",
            fix=[SAME_CALLS],
            at=odd.own_frame,
            label=f"{a} was here",
            related=[place(usual.own_frame, f"{b} was here")],
            ranks=odd.origin.ranks if culprit_known else (),
            quotes=(),
        )
    call = f"`{call_of(aborted)}`" if call_of(aborted) else "a collective"
    # With more than two, the ranks that were not aborted may hold either size.
    is_pair = len(others) == 1 and len(ranks_of([aborted, *others])) == 2
    larger = who(others[0].origin.ranks) if is_pair else "another rank"
    if is_pair and others[0].pending:
        larger += f", whose tensor is {_tensor_text(others[0].pending[-1])}"
    return claim(
        *cites,
        title=f"{who(smaller)} gave {call} a smaller tensor than {larger}",
        explanation=[sizes_note, "A different dtype has the same effect as a different shape."],
        fix=[SAME_TENSORS, "" if _site(aborted) in map(_site, others) else SAME_CALLS],
        at=aborted.own_frame,
        ranks=(),
        quotes=(),
    )


def _site(position: Position) -> tuple[str, int] | None:
    frame = position.own_frame
    return (frame.function, frame.line) if frame else None


def _tensor_text(call: CollectiveCall | None) -> str:
    if call is None or not call.shapes:
        return "no tensor"
    dtype = _DTYPES.get(call.dtype, call.dtype.lower())
    return f"{dtype} {wording.listed(map(wording.shape, call.shapes), 2)}".strip()
