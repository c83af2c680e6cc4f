"""Puts into words where ranks stand, and what a hang does to a job afterwards."""

from __future__ import annotations

from torchmedic.analysis import signals
from torchmedic.analysis.claims import place
from torchmedic.analysis.hangs.deadlocks import Deadlock, is_in_backward
from torchmedic.analysis.hangs.timeouts import standstill
from torchmedic.analysis.hangs.wait_graph import WORLD, Lineup, Side
from torchmedic.analysis.message_text import sentence
from torchmedic.analysis.ranks import says, who
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line
from torchmedic.model.findings import Confidence, Place
from torchmedic.probe.schema.base import Fact, Frame
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.positions import CollectiveCall, Position

# The findings that these facts would otherwise give rise to.
AFTERMATH_CODES = ("collective-timeout", "rank-killed", "preempted", "native-crash", "straggler")
_TORN = (
    r"(?i)(?:closed|reset) by (?:remote )?peer|Broken pipe|Socket closed|SignalException"
    r"|DistNetworkError|DistStoreError|RendezvousConnectionError|killed by signal: Terminated"
)
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


def aftermath(evidence: Evidence) -> list[Fact]:
    """The timeouts, signals and lost connections with which a hung job ends."""
    still = standstill(evidence)
    return [
        *(still.cites if still else ()),
        *(ended for ended in evidence.of(Exit) if ended.status),
        *signals.launcher_errors(evidence),
        *(raised for raised, _ in evidence.errors(_TORN)),
        *(line for line in evidence.of(Line) if "signal" in line.text.lower()),
    ]


def own_errors(evidence: Evidence) -> list[Raised]:
    """The job's fatal exceptions that are not part of the aftermath."""
    echoes = set(map(id, aftermath(evidence)))
    return [raised for raised in signals.job_errors(evidence) if id(raised) not in echoes]


def call_name(side: Side) -> str:
    """ "`barrier`", "the `all_reduce` of `backward`"."""
    call = side.call
    if call is None:
        return "no collective"
    if call.peer is not None:
        return f"`{call.operation}` {'to' if call.operation == 'send' else 'from'} rank {call.peer}"
    if is_in_backward(side):
        return f"the `{call.operation}` of `backward`"
    if any(frame.within("nn/parallel/") and frame.function == "forward" for frame in side.frames):
        return f"the `{call.operation}` of DDP's forward"
    return f"`{call.operation}`"


def slot_name(ranks: Lineup, call: CollectiveCall | None) -> str:
    """ "collective 20 of the default group"."""
    if call is None or not call.sequence:
        return "a transfer"
    if call.group == WORLD:
        return f"collective {call.sequence} of the default group"
    described = wording.shortened(ranks.descriptions.get(call.group, ""), 60)
    members = ranks.members(call.group)
    details = ", ".join(filter(None, [described, who(members) * (len(members) > 1)]))
    name = wording.shortened(call.group, 20)
    return f"collective {call.sequence} of group {name}" + f" ({details})" * bool(details)


def tensor_of(call: CollectiveCall | None) -> str:
    if call is None or not call.shapes:
        return "no tensor"
    dtype = _DTYPES.get(call.dtype, call.dtype.lower())
    return f"{dtype} {wording.listed(map(wording.shape, call.shapes), 2)}".strip()


def where_they_wait(side: Side) -> Place | None:
    return place(side.site, f"{says(side.ranks, 'waits')} here")


def called_from(frames: tuple[Frame, ...]) -> Place | None:
    own = [frame for frame in frames if frame.own]
    return place(own[-2], "called from here") if len(own) > 1 else None


def library_call(frames: tuple[Frame, ...]) -> str:
    """ "`get` (queue.py)", if the innermost frame is not the user's."""
    if not frames or frames[-1].own or frames[-1].file.startswith("<"):
        return ""
    file = wording.short_path(frames[-1].file)
    file = file if "/" not in file[:1] else file.rpartition("/")[2]
    return f"`{frames[-1].function}` ({file})"


def bystanders(ranks: Lineup, *told: frozenset[int] | set[int]) -> str:
    rest = {rank for rank, at in ranks.at.items() if at.pending}.difference(*told)
    return sentence(f"{says(rest, 'is', 'are')} held up behind them") if rest else ""


def without_record(ranks: Lineup) -> str:
    missing = ranks.members(WORLD) - ranks.at.keys()
    return f"Nothing is known of {who(missing)}." if missing else ""


def proof(found: Deadlock) -> str:
    odd, usual = (slot_name(found.lineup, side.call) for side in (found.odd, found.usual))
    if found.in_one_slot:
        return f"Both calls are {odd}. Collectives are paired by their order alone."
    if odd == usual:
        return "Neither can go on until the other has."
    a, b = (who(side.ranks) for side in (found.odd, found.usual))
    return f"Neither can go on: {b} never started {odd}, nor {a} {usual}."


def confidence(found: Deadlock) -> Confidence:
    """A dump does not show that a rank waits, and cannot yet start the call that it lacks."""
    is_seen = found.in_one_slot or found.usual.position.activity != "unknown"
    return "confirmed" if is_seen else "likely"


def cited_by(found: Deadlock, evidence: Evidence) -> list[Fact]:
    return [found.odd.position, *evidence.of(Position), *aftermath(evidence)]
