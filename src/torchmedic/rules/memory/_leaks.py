"""Which of the variables that grew are leaks, and whether one ended the job."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torchmedic.analysis import signals
from torchmedic.analysis.error_matches import error_matches
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.probe.schema.memory import HOST, GrowingVariable, MemoryUse
from torchmedic.rules.memory import _gpu_message, _host_message

MIB = 1 << 20
MIN_RISES = 3
MIN_BYTES = 32 * MIB  # less is not worth a warning, unless it is graphs or hooks
MIN_STEP_BYTES = 4096  # a few numbers for each step are a log
MIN_ITEMS = 16  # a few copies of the weights are kept on purpose
MIN_GRAPHS = 20  # accumulation and unrolled optimizers keep a few steps' graphs on purpose
MIN_GRAPHS_IF_RELEASED = 64
MIN_GRAPHS_A_STEP = 0.3  # one small graph for each epoch never adds up
STILL_GROWING = 0.4  # of its mean pace; a cache that is nearly full has slowed down more
NODE_BYTES = 1024  # more than one node of a graph takes
UNEXPLAINED_BYTES, MIN_READINGS = 1024 * MIB, 5  # over the later steps of a run
CAUSAL_SHARE = 0.2  # of the memory in use; a smaller leak did not cause the death


class Death(NamedTuple):
    on_host: bool
    certain: bool  # an allocation was refused; otherwise it was a SIGKILL
    request: float = 0.0
    ranks: tuple[int, ...] = ()


def keeps_graphs(growth: GrowingVariable) -> bool:
    """And they are what weighs: detaching would free most of it."""
    in_graphs = growth.step_saved_bytes + growth.step_nodes * NODE_BYTES
    return growth.step_nodes > 0 and (growth.form == "chain" or in_graphs > growth.step_bytes / 2)


def is_leak(growth: GrowingVariable, ended: bool, fatal: bool) -> bool:
    """`fatal`: the job ran out of memory, and this variable held much of it."""
    if growth.capped or (growth.rises < MIN_RISES and not fatal):
        return False
    large = growth.bytes >= MIN_BYTES
    if keeps_graphs(growth):
        if large or not ended or growth.bound == "cap":
            return large and (fatal or growth.items >= MIN_RISES + 1)
        return _is_many(growth)
    if growth.released or (growth.recent_share < STILL_GROWING and not fatal):
        return False
    if (
        growth.step_nodes
        and not growth.bound
        and _is_many(growth)
        and _outlasts_epochs(growth, ended, fatal)
    ):
        return True
    if growth.form == "hooks":
        return growth.items >= MIN_GRAPHS or (large and fatal)
    if not large or growth.step_bytes < MIN_STEP_BYTES or growth.bound == "cap":
        return False
    if growth.form == "tensor":
        return growth.adder is not None and _outlasts_epochs(growth, ended, fatal)
    return (fatal or growth.items >= MIN_ITEMS) and _outlasts_epochs(growth, ended, fatal)


def _is_many(growth: GrowingVariable) -> bool:
    least = MIN_GRAPHS_IF_RELEASED if growth.released else MIN_GRAPHS
    return growth.items >= least and growth.step_items >= MIN_GRAPHS_A_STEP


def _outlasts_epochs(growth: GrowingVariable, ended: bool, fatal: bool) -> bool:
    """Results that are gathered for one epoch, and a cache that fills in it, are no leak."""
    if growth.epochs == "more":
        return True
    if growth.bound or growth.adder is None:
        return False
    if fatal:
        return True
    if growth.epochs == "one" and (growth.keyed or (growth.function and not growth.owner)):
        return False  # the keys may come round again, or the function return
    return ended


def unexplained_rise(evidence: Evidence) -> tuple[MemoryUse, float] | None:
    """A process whose memory rose at every reading, long after warm-up; and by how much a step."""
    for footprint in evidence.of(MemoryUse):
        late = [pair for pair in footprint.history if 4 * pair[0] >= footprint.history[-1][0]]
        if len(late) < MIN_READINGS:
            continue
        rise, steps = late[-1][1] - late[0][1], max(late[-1][0] - late[0][0], 1)
        pairs = itertools.pairwise(late)
        steady = all(b[1] - a[1] >= STILL_GROWING * rise / steps * (b[0] - a[0]) for a, b in pairs)
        named = sum(
            each.bytes for each in evidence.of(GrowingVariable) if each.device == footprint.device
        )
        if steady and rise >= max(UNEXPLAINED_BYTES, 2 * named):
            return footprint, rise / steps
    return None


def has_ended(evidence: Evidence, growth: GrowingVariable) -> bool:
    return growth.final or any(each.of == "job" for each in evidence.of(Exit))


def footprint_for(evidence: Evidence, growth: GrowingVariable) -> MemoryUse | None:
    same = (growth.device, growth.origin.ranks)
    fitting = (each for each in evidence.of(MemoryUse) if (each.device, each.origin.ranks) == same)
    return max(fitting, key=lambda each: each.used, default=None)


def death_of(evidence: Evidence) -> Death | None:
    if shortage := _gpu_message.shortage(evidence):
        figures = shortage.figures
        if figures and figures.verdict != "full":
            return None
        request = figures.request.bytes if figures else 0.0
        return Death(False, True, request, shortage.seen.fact.origin.ranks)
    for seen in error_matches(evidence, _host_message.REFUSED):
        size = _host_message.request_in(seen.fact.text)
        return Death(True, True, size.bytes if size else 0.0, seen.fact.origin.ranks)
    kills = signals.deaths_by(evidence, "SIGKILL")
    errors = signals.job_errors(evidence)
    # After a stop or an error, SIGKILL is how what is left gets cleared away.
    cleared = signals.scheduler_stops(evidence) or (
        errors and not any(ended.first for ended in kills)
    )
    worker = any("signal: Killed" in each.text for each in signals.worker_deaths(evidence))
    return Death(True, False) if worker or (kills and not cleared) else None


def caused(death: Death | None, growth: GrowingVariable, footprint: MemoryUse | None) -> bool:
    if death is None or growth.released or death.on_host != (growth.device == HOST):
        return False
    if death.ranks and growth.origin.ranks and growth.origin.rank not in death.ranks:
        return False
    used = footprint.used if footprint else 0
    # A request that is larger than the leak might not have fitted without it either.
    return growth.bytes >= max(CAUSAL_SHARE * used, death.request, MIN_BYTES)
