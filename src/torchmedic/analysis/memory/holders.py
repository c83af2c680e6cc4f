"""What held a process's memory when it ran out, from the probe's readings and its census."""

from __future__ import annotations

from collections.abc import Iterable

from torchmedic.analysis.claims import Claim, place
from torchmedic.analysis.memory.sizes import size_of
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.memory import (
    HOST,
    GrowingVariable,
    MemoryBreakdown,
    MemoryLimit,
    MemoryUse,
    Variable,
)

WORTH_NAMING = 0.02  # of the memory in use
DOMINANT = 0.3  # a holder of this share is where the advice should start
NEARLY_FULL = 0.15  # with less of the limit free, a SIGKILL was the kernel's
MANY_ITEMS = 8

LIMITS = {
    "ram": "the machine's {} of RAM",
    "cgroup": "the job's memory limit of {} (its cgroup)",
    "address-space": "the process's address-space limit of {} (`ulimit -v`)",
    "device": "the GPU's {}",
}


def limit_of(room: MemoryLimit) -> str:
    return LIMITS.get(room.kind, "the limit of {}").format(size_of(room.limit))


def footprint_of(evidence: Evidence, on_host: bool, ranks: Iterable[int] = ()) -> MemoryUse | None:
    """That of the process that failed, or else the largest."""
    wanted = set(ranks)
    return max(
        (each for each in evidence.of(MemoryUse) if (each.device == HOST) == on_host),
        key=lambda each: (
            bool(each.census and each.census.at_failure),
            each.origin.rank in wanted,
            each.used,
        ),
        default=None,
    )


def with_holders(made: Claim, evidence: Evidence, on_host: bool) -> Claim:
    """An out-of-memory claim, with what the probe knows of the memory's holders."""
    finding = made.finding
    footprint = footprint_of(evidence, on_host, finding.ranks)
    if footprint is None or not footprint.used:
        return made
    census = footprint.census or MemoryBreakdown()
    top = next((each for each in census.variables if each.bytes >= DOMINANT * footprint.used), None)
    growth = _growth_of(evidence, footprint, top)
    points = [*_reading(footprint), holders(footprint), _workers(footprint)]
    if top and growth:
        points.append(f"`{top.name}` was still growing, by {size_of(growth.step_bytes)} a step.")
    adder = place(growth.adder, "this line adds to it") if growth else None
    advice = _advice(footprint, top)
    return made.amended(
        title=finding.title + (f"; `{top.name}` held {size_of(top.bytes)}" if top else ""),
        explanation="\n".join(filter(None, [*points, finding.explanation])),
        fix="\n".join([advice, *finding.fix.splitlines()[:1]]) if advice else finding.fix,
        related=(*finding.related, *([adder] if adder and adder != finding.location else [])),
    )


def holders(footprint: MemoryUse) -> str:
    census = footprint.census
    if census is None:
        return ""
    parts = [(_described(each), each.bytes) for each in census.variables]
    parts += [("parameters", census.parameters), ("gradients", census.gradients)]
    parts += [("optimizer state", census.optimizer)]
    named = [part for part in parts if part[1] >= WORTH_NAMING * footprint.used]
    if not named:
        return "No variable, parameter or optimizer state held much of it."
    named.sort(key=lambda part: -part[1])
    shares = [f"{what} {size_of(size)}" for what, size in named[:6]]
    rest = footprint.used - sum(size for _, size in named[:6])
    if census.at_failure and rest >= WORTH_NAMING * footprint.used:
        others = "Python, libraries and all else" if footprint.device == HOST else "all else"
        shares.append(f"{others} {size_of(rest)}")
    when = "" if census.at_failure else f" after {wording.count(census.step, 'step')}"
    return f"Held{when}: {'; '.join(shares)}."


def doubt(footprint: MemoryUse) -> str:
    """Why a SIGKILL may not have been for memory."""
    room = footprint.room
    if room is None or room.free < NEARLY_FULL * room.limit:
        return ""
    return (
        f"{size_of(room.free)} of {limit_of(room)} was then still free. So it rose quickly after "
        "that, or the signal came from elsewhere: a scheduler's own limit, or a person."
    )


def _reading(footprint: MemoryUse) -> list[str]:
    used, room = size_of(footprint.used), footprint.room
    if footprint.census and footprint.census.at_failure:
        if footprint.device != HOST:
            return []  # the error's own figures say it
        return [f"The process held {used}" + (f", under {limit_of(room)}." if room else ".")]
    steps = wording.count(footprint.origin.step or 0, "step")
    read = f"When last measured, after {steps}, the process held {used}"
    if (start := footprint.history[0] if footprint.history else None) and (
        footprint.used > 1.5 * start[1]
    ):
        read += f", up from {size_of(start[1])} after {wording.count(start[0], 'step')}"
    if room and not doubt(footprint):
        read += f", and only {size_of(room.free)} of {limit_of(room)} was free"
    return [f"{read}.", doubt(footprint) if footprint.device == HOST else ""]


def _workers(footprint: MemoryUse) -> str:
    if not footprint.workers:
        return ""
    return (
        f"Its {wording.count(len(footprint.workers), 'loader worker')} held up to "
        f"{size_of(max(footprint.workers))} each, counting what they share with it."
    )


def _described(variable: Variable) -> str:
    details = [
        f"in `{variable.function}`" if variable.function else "",
        wording.count(variable.items, "item") if variable.items > 1 else "",
        "mostly activations kept for a backward pass" if variable.graphs else "",
    ]
    return f"`{variable.name}`" + (f" ({', '.join(filter(None, details))})" if any(details) else "")


def _growth_of(
    evidence: Evidence, footprint: MemoryUse, top: Variable | None
) -> GrowingVariable | None:
    ours = (
        each for each in evidence.of(GrowingVariable) if each.origin.ranks == footprint.origin.ranks
    )
    return next((g for g in ours if top and g.name == top.name and not g.released), None)


def _advice(footprint: MemoryUse, top: Variable | None) -> str:
    if top and top.graphs and top.items >= MANY_ITEMS:
        return (
            f"The tensors in `{top.name}` keep their graphs. Unless you backpropagate through "
            "them, make them under `torch.no_grad()`."
        )
    if top and not top.graphs:
        elsewhere = "on disk (memory-mapped)" if footprint.device == HOST else "on the CPU"
        return f"Start with `{top.name}`: keep less in it, or keep it {elsewhere}."
    census = footprint.census or MemoryBreakdown()
    if sum(footprint.workers) > 2 * footprint.used:
        return "The loader workers hold most of it, so start with fewer of them."
    state = census.parameters + census.gradients + census.optimizer
    if state >= 2 * DOMINANT * footprint.used:
        return (
            f"The model's own state takes {size_of(state)} whatever the batch size: shard it "
            "(FSDP, ZeRO), or train fewer parameters."
        )
    return ""
