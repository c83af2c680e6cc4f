"""Something keeps more memory with every step.

`torchmedic run` surveys the job's variables, ever more rarely, and names the one that grows, the
line that adds to it, and when memory will run out. The usual kinds:

- A loss or a metric is stored or summed as a tensor (`losses.append(loss)`, `total += loss`), and
  so keeps its autograd graph. After `backward()` that is some kilobytes of main memory a step.
  A graph that is never backpropagated keeps all its activations too. Keep `.item()`, and
  compute metrics under `torch.no_grad()`.
- A recurrent state is carried into the next step with its graph. `retain_graph=True` silences the
  error that this causes, and keeps every step's activations. Detach the state.
- Outputs are gathered and never dropped. Empty the list when its epoch ends.
- A hook is registered in every step and never removed.

A buffer or a cache with a bound, and results that are gathered for one epoch, are not reported.
From a CUDA memory snapshot, torchmedic names the line whose blocks outlive their steps.

`torch.cuda.empty_cache()`, `gc.collect()` and a smaller batch do not cure a leak: the memory is
still referred to, and runs out a little later.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchmedic.analysis.claims import Claim, Effect, claim, place
from torchmedic.analysis.memory import holders
from torchmedic.analysis.memory.sizes import size_of
from torchmedic.analysis.ranks import ranks_of
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.memory import HOST, GrowingVariable, MemoryUse
from torchmedic.rules.memory import _leaks, _snapshots
from torchmedic.rules.memory._leaks import Death
from torchmedic.rules.rule import rule

FAR_OFF_SECONDS = 30 * 86_400  # no job runs for that long


class Leak(NamedTuple):
    growth: GrowingVariable
    footprint: MemoryUse | None
    fatal: bool


class Telling(NamedTuple):
    keeps: str  # follows the variable's name
    why: str
    fix: tuple[str, ...]


@rule("memory-leak", leads_to=(Effect.GROWS_MEMORY,))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    yield from _snapshots.leaks(evidence)
    growths = evidence.of(GrowingVariable)
    death = _leaks.death_of(evidence) if growths else None
    found = []
    for growth in growths:
        footprint = _leaks.footprint_for(evidence, growth)
        fatal = _leaks.caused(death, growth, footprint)
        if _leaks.is_leak(growth, _leaks.has_ended(evidence, growth), fatal):
            found.append(Leak(growth, footprint, fatal))
    if found:
        found.sort(key=lambda each: (not each.fatal, not each.growth.adder, -each.growth.bytes))
        yield _claim(evidence, found, death)
    elif rising := _leaks.unexplained_rise(evidence):
        yield _unnamed(*rising)


def _claim(evidence: Evidence, found: list[Leak], death: Death | None) -> Claim:
    growth, footprint, fatal = found[0]
    telling, name = _telling(growth), _name(growth)
    # One line can fill several variables, as with a state `(h, c)`.
    beside = {each.growth.adder: each.growth for each in reversed(found) if each.growth.adder}
    others = [each for at, each in reversed(beside.items()) if at != growth.adder][:2]
    ranks = ranks_of(each.growth for each in found)
    everywhere = ranks >= ranks_of(evidence.of(MemoryUse))
    unproven = fatal and death is not None and not death.certain
    doubt = holders.doubt(footprint) if unproven and footprint else ""
    return claim(
        growth,
        title=f"{name} {telling.keeps}: {_pace(growth)}"
        + (", until memory ran out" if fatal and not doubt else ""),
        explanation=[
            telling.why,
            _so_far(growth),
            doubt or (_at_death(footprint) if fatal else _outlook(growth, footprint)),
            *(f"{_name(each)} grows too: {_pace(each)}." for each in others),
        ],
        fix=telling.fix,
        severity="error" if fatal else "warning",
        confidence="likely" if unproven or not _is_surely_unmeant(growth) else "confirmed",
        at=growth.adder or growth.via,
        label="adds to it" if growth.adder else "it is handed on here",
        related=[
            place(growth.via, "called from here") if growth.adder else None,
            place(growth.retains, "keeps the activations") if growth.step_saved_bytes else None,
            *(place(each.adder, f"adds to {_name(each)}") for each in others),
        ],
        ranks=() if everywhere else ranks,
    )


def _unnamed(footprint: MemoryUse, step_bytes: float) -> Claim:
    """Only a note: an allocator's own growth, or pages that are first touched, look the same."""
    where = "main memory" if footprint.device == HOST else f"memory on {footprint.device}"
    return claim(
        footprint,
        title=f"{where} rose steadily by {size_of(step_bytes)} a step, to "
        f"{size_of(footprint.used)}, and no variable was found that holds it",
        explanation=[
            "A library's cache, `functools.lru_cache`, compiled code or a buffer that is still "
            "filling can do this."
        ],
        fix=["If it does not level off, `memray run --native` shows the lines that allocate it."]
        if footprint.device == HOST
        else ["Record a memory snapshot of ten steps, and give it to `torchmedic explain`."],
        severity="note",
        confidence="possible",
    )


def _is_surely_unmeant(growth: GrowingVariable) -> bool:
    return _leaks.keeps_graphs(growth) or growth.form == "hooks" or growth.epochs == "more"


def _name(growth: GrowingVariable) -> str:
    if growth.form == "hooks":
        return f"`{growth.name.rpartition('.')[0] or growth.name}`"
    if growth.written.startswith("self.") and growth.owner:
        return f"`{growth.written}` of `{growth.owner}`"
    return f"`{growth.written or growth.name}`"


def _pace(growth: GrowingVariable) -> str:
    if growth.form == "hooks" and growth.bytes < _leaks.MIN_BYTES:
        return f"{growth.items:,} after {wording.count(growth.origin.step or 0, 'step')}"
    # Without activations it is only the graph's nodes, whose size is an estimate.
    rough = _leaks.keeps_graphs(growth) and not _has_activations(growth)
    where = "" if growth.device == HOST else f" on {growth.device}"
    return f"{'about ' * rough}{size_of(growth.step_bytes)} more{where} a step"


def _has_activations(growth: GrowingVariable) -> bool:
    return growth.step_saved_bytes > growth.step_bytes / 2


def _telling(growth: GrowingVariable) -> Telling:
    variable = growth.written or growth.name
    if growth.form == "hooks":
        return Telling(
            "gains hooks that are never removed",
            "Each one stays, with all that it refers to, and runs in every later step.",
            ("Register the hook once, before the loop, or call `.remove()` on its handle.",),
        )
    if not _leaks.keeps_graphs(growth):
        never = "The code that should empty it did not." if growth.bound else ""
        spans = "It went on growing when a new epoch began." if growth.epochs == "more" else ""
        return Telling(
            "keeps every step's results" if growth.step_items >= 0.5 else "is never emptied",
            f"{spans} {never}".strip() or "Nothing was seen to empty it or to limit its size.",
            (
                f"Empty `{variable}` once it has been used, or keep only the numbers you need.",
                "If all of it is needed, write it to disk as you go.",
                "Its tensors keep their graphs too: `.detach()` them." if growth.step_nodes else "",
            ),
        )
    if growth.form == "chain" and growth.adder and not growth.sums:
        return Telling(
            "carries the graph of all earlier steps",
            "It is fed back without being detached, so each step's graph hangs on to the last.",
            (
                f"Detach it between steps: `{variable} = {variable}.detach()`, for each part if it "
                "is a tuple.",
                "Then remove `retain_graph=True`: it only hid the error." if growth.retains else "",
            ),
        )
    keeps = f"{'sums' if growth.form == 'chain' else 'keeps'} tensors with their autograd graphs"
    verb = "Add" if growth.form == "chain" else "Store"
    cure = f"{verb} `.item()` or `.detach()` of the value, not the tensor itself."
    if _has_activations(growth):
        cause = "`retain_graph=True` keeps" if growth.retains else "No backward pass frees"
        return Telling(
            keeps,
            f"{cause} these graphs, so each holds on to the activations of its forward pass.",
            (cure, "If it is only a metric, compute it under `torch.no_grad()`."),
        )
    return Telling(
        keeps,
        f"The graphs hold few or no activations, but {growth.step_nodes:,.0f} nodes a step stay "
        "in main memory.",
        (cure,),
    )


def _so_far(growth: GrowingVariable) -> str:
    if growth.form == "hooks" and growth.bytes < _leaks.MIN_BYTES:
        return ""
    counted = {"container": "item", "hooks": "hook", "chain": "graph"}.get(growth.form)
    items = f" in {wording.count(growth.items, counted)}" if counted else ""
    holder = f"`{growth.name}`" if growth.written.startswith("self.") else "it"
    steps = wording.count(growth.origin.step or 0, "step")
    return f"After {steps} {holder} held {size_of(growth.bytes)}{items}."


def _at_death(footprint: MemoryUse | None) -> str:
    if footprint is None or footprint.room is None:
        return ""
    return f"The process held {size_of(footprint.used)}, under {holders.limit_of(footprint.room)}."


def _outlook(growth: GrowingVariable, footprint: MemoryUse | None) -> str:
    if growth.released:
        return "The job empties it now and then, and it grows for as long as that takes."
    room = footprint and footprint.room
    if not (footprint and room) or growth.step_bytes < _leaks.MIN_STEP_BYTES / 4:
        return ""
    steps = room.free / (growth.step_bytes * room.sharers)
    if steps * growth.step_seconds > FAR_OFF_SECONDS:
        return ""
    end = float(f"{(footprint.origin.step or 0) + steps:.2g}")
    shared = f" on each of {room.sharers} ranks" if room.sharers > 1 else ""
    unless = " and unless it is emptied" if growth.bound and growth.epochs != "more" else ""
    return (
        f"At this rate{shared}{unless}, {holders.limit_of(room)} would run out near step "
        f"{end:,.0f}, after another {wording.duration(steps * growth.step_seconds)}."
    )
