"""Adds to an out-of-memory finding what held the memory, as the probe measured it."""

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


def limit_text(memory: MemoryLimit) -> str:
    return LIMITS.get(memory.kind, "the limit of {}").format(size_of(memory.limit))


def usage_of(evidence: Evidence, on_host: bool, ranks: Iterable[int] = ()) -> MemoryUse | None:
    """Return the memory use of the process that failed, or else of the largest one."""
    wanted = set(ranks)
    return max(
        (each for each in evidence.of(MemoryUse) if (each.device == HOST) == on_host),
        key=lambda each: (_at_failure(each), each.origin.rank in wanted, each.used),
        default=None,
    )


def with_holders(made: Claim, evidence: Evidence, on_host: bool) -> Claim:
    """Amend an out-of-memory claim with what the probe knows of the memory's holders."""
    finding = made.finding
    usage = usage_of(evidence, on_host, finding.ranks)
    if usage is None or not usage.used:
        return made
    breakdown = usage.breakdown or MemoryBreakdown()
    top = next((each for each in breakdown.variables if each.bytes >= DOMINANT * usage.used), None)
    growing = (g for g in evidence.of(GrowingVariable) if g.origin.ranks == usage.origin.ranks)
    growth = next((g for g in growing if top and g.name == top.name and not g.released), None)
    points = [*_usage_sentences(usage), _holders(usage), _workers(usage)]
    if top and growth:
        points.append(f"`{top.name}` was still growing, by {size_of(growth.step_bytes)} a step.")
    site = place(growth.adding_line, "this line adds to it") if growth else None
    advice = _advice(usage, top)
    return made.amended(
        title=finding.title + (f"; `{top.name}` held {size_of(top.bytes)}" if top else ""),
        explanation="\n".join(filter(None, [*points, finding.explanation])),
        fix="\n".join([advice, *finding.fix.splitlines()[:1]]) if advice else finding.fix,
        related=(*finding.related, *([site] if site and site != finding.location else [])),
    )


def _holders(usage: MemoryUse) -> str:
    breakdown = usage.breakdown
    if breakdown is None:
        return ""
    parts = [(_described(each), each.bytes) for each in breakdown.variables]
    parts += [("parameters", breakdown.parameters), ("gradients", breakdown.gradients)]
    parts += [("optimizer state", breakdown.optimizer)]
    named = [part for part in parts if part[1] >= WORTH_NAMING * usage.used]
    if not named:
        return "No variable, parameter or optimizer state held much of it."
    named.sort(key=lambda part: -part[1])
    shares = [f"{what} {size_of(size)}" for what, size in named[:6]]
    rest = usage.used - sum(size for _, size in named[:6])
    if breakdown.at_failure and rest >= WORTH_NAMING * usage.used:
        others = "Python, libraries and the rest" if usage.device == HOST else "the rest"
        shares.append(f"{others} {size_of(rest)}")
    when = "" if breakdown.at_failure else f" after {wording.count(breakdown.step, 'step')}"
    return f"Held{when}: {'; '.join(shares)}."


def doubt_about_kill(usage: MemoryUse) -> str:
    """Say why a SIGKILL may not have been for memory, if much of it was still free."""
    memory = usage.room
    if memory is None or memory.free < NEARLY_FULL * memory.limit:
        return ""
    return (
        f"{size_of(memory.free)} of {limit_text(memory)} was then still free. So it rose quickly "
        "after that, or the signal came from elsewhere: a scheduler's own limit, or a person."
    )


def _usage_sentences(usage: MemoryUse) -> list[str]:
    used, memory = size_of(usage.used), usage.room
    if _at_failure(usage):
        if usage.device != HOST:
            return []  # the error message has these figures
        return [f"The process held {used}" + (f", under {limit_text(memory)}." if memory else ".")]
    steps = wording.count(usage.origin.step or 0, "step")
    read = f"When last measured, after {steps}, the process held {used}"
    if (start := usage.history[0] if usage.history else None) and (usage.used > 1.5 * start[1]):
        read += f", up from {size_of(start[1])} after {wording.count(start[0], 'step')}"
    if memory and not doubt_about_kill(usage):
        read += f", and only {size_of(memory.free)} of {limit_text(memory)} was free"
    return [f"{read}.", doubt_about_kill(usage) if usage.device == HOST else ""]


def _at_failure(usage: MemoryUse) -> bool:
    return bool(usage.breakdown and usage.breakdown.at_failure)


def _workers(usage: MemoryUse) -> str:
    if not usage.workers:
        return ""
    return (
        f"Its {wording.count(len(usage.workers), 'loader worker')} held up to "
        f"{size_of(max(usage.workers))} each, counting what they share with it."
    )


def _described(variable: Variable) -> str:
    details = [
        f"in `{variable.function}`" if variable.function else "",
        wording.count(variable.items, "item") if variable.items > 1 else "",
        "mostly activations kept for a backward pass" if variable.graphs else "",
    ]
    return f"`{variable.name}`" + (f" ({', '.join(filter(None, details))})" if any(details) else "")


def _advice(usage: MemoryUse, top: Variable | None) -> str:
    if top and top.graphs and top.items >= MANY_ITEMS:
        return (
            f"The tensors in `{top.name}` keep their graphs. Unless you backpropagate through "
            "them, make them under `torch.no_grad()`."
        )
    if top and not top.graphs:
        elsewhere = "on disk (memory-mapped)" if usage.device == HOST else "on the CPU"
        return f"Start with `{top.name}`: keep less in it, or keep it {elsewhere}."
    breakdown = usage.breakdown or MemoryBreakdown()
    if sum(usage.workers) > 2 * usage.used:
        return "The loader workers hold most of it, so start with fewer of them."
    state = breakdown.parameters + breakdown.gradients + breakdown.optimizer
    if state >= 2 * DOMINANT * usage.used:
        return (
            f"The model's own state takes {size_of(state)} whatever the batch size: shard it "
            "(FSDP, ZeRO), or train fewer parameters."
        )
    return ""
