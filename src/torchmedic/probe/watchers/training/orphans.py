"""Parameters that get gradients, are in no optimizer and never change.

That alone is no fault: a linear probe, a teacher or a perceptual loss may simply not have been
frozen. So each finding needs a sign that the parameter was meant to train.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...core import optimizers
from ...core.modules import Modules
from ...core.own_code import frame_at
from ...core.session import current_session
from ...core.side_table import SideTable
from ...introspect import autograd_graph as graphs
from . import values
from .census import Census, Layer, Record, children, own_parameters
from .check import MAX_FACTS, Backward, Check, Step

STEPS_TO_CONVICT = 3  # with no change in the values
INITIALISED = 1  # the version of a stock layer's weight that nothing has loaded or trained
MAX_UNTOUCHED = 1.5  # times the trained weights; more than that is a frozen base model


class Suspects(NamedTuple):
    how: str
    cause: object  # what tells it from another fault of this kind
    parameters: list[Any]
    optimizer: Any
    details: Record


class Case(NamedTuple):
    fact: Record
    prints: dict[int, values.Print]
    # Where it is unknown which optimizer was meant: the next that steps without any gradient.
    awaits_optimizer: bool


class Orphans(Check):
    SHEET = "orphans"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._cases: dict[object, Case] = {}
        self._judged: set[int] = set()
        self._frozen: SideTable[set[int]] = SideTable()  # by layer
        self._noted: set[Layer] = set()  # the models whose frozen weights this look has noted
        self._newborn: list[tuple[object, float]] = []
        self._serial = Modules.current().count
        self._masters = False

    def after(self, backward: Backward) -> None:
        if not backward.optimizers or self._masters or self.census.sharded:
            return
        self._note_frozen(backward)
        loose = (p for key, p in backward.reached.items() if key not in backward.held)
        orphans = [p for p in loose if isinstance(p, nn.Parameter) and p.grad is not None]
        born, self._serial = Modules.current().count > self._serial, Modules.current().count
        for cause in list(self._cases):
            self._decide(cause, orphans)
        # A layer that `forward` builds brings new orphans in every pass.
        if not self._judged.issuperset(map(id, orphans)) and not (born and self._newborn):
            self._judged.update(map(id, orphans))
            census = self.inspector.census(fresh=born)
            for suspects in self._suspects(backward, census, orphans):
                self._open(suspects, backward, census)
        if orphans and born:
            self._follow_newborn(backward, orphans)
        self.undecided = bool(self._cases or self._newborn)

    def stepped(self, step: Step) -> None:
        """Gradients that no backward pass made were copied to master weights."""
        if not step.follows_pass:
            return
        steps_in_vain = not step.trained and any(p.requires_grad for p in step.held)
        for cause, case in self._cases.items():
            if case.awaits_optimizer and steps_in_vain:
                self._cases[cause] = case._replace(awaits_optimizer=False)
                case.fact["optimizer"] = self.describe(step.optimizer)
                case.fact["origin"] = self.origin(step.optimizer)
        trained = set(map(id, step.trained))
        unseen = (p for p in step.held if p.grad is not None and id(p) not in trained)
        if any(self.census.owner(p) is None for p in unseen):
            self._masters, self._cases, self.undecided = True, {}, False

    def rest(self) -> None:
        super().rest()
        self._judged, self._noted, self._cases, self._newborn = set(), set(), {}, []

    def _note_frozen(self, backward: Backward) -> None:
        for model in self.census.models_of(backward.trained) - self._noted:
            self._noted.add(model)
            for module in (layer.module for layer in model.living()):
                if frozen := {id(p) for _, p in own_parameters(module) if not p.requires_grad}:
                    self._frozen.put(module, frozen.union(self._frozen.get(module) or ()))

    def _suspects(
        self, backward: Backward, census: Census, orphans: list[Any]
    ) -> Iterator[Suspects]:
        """A model is compared with its own optimizers only."""
        trainers: dict[Layer, list[Any]] = {}
        for optimizer in backward.optimizers:
            for model in census.models_of(map(id, optimizers.parameters(optimizer))):
                trainers.setdefault(model, []).append(optimizer)
        inside: dict[Layer, list[Any]] = {}
        outside = set()
        for p in orphans:
            if (owner := census.owner(p)) and owner.root in trainers:
                inside.setdefault(owner.root, []).append(p)
            else:
                outside.add(id(p))
        idle = {key: p for key, p in backward.held.items() if key not in backward.reached}
        discarded: dict[int, set[torch.Size]] = {}  # by optimizer
        for key, p in idle.items():
            if p.requires_grad and census.owner(p) is None:
                discarded.setdefault(id(backward.holders[key]), set()).add(p.shape)
        ranks = {id(each): _rank(each, backward) for each in backward.optimizers}
        found: list[Suspects] = []
        for model, theirs in trainers.items():
            optimizer = max(reversed(theirs), key=lambda each: ranks[id(each)])
            newest = max(optimizers.state_of(each).modules_before for each in theirs)
            shapes = discarded.get(id(optimizer), set())
            found += self._left_behind(census, inside.get(model, []), optimizer, newest, shapes)
            found += _unregistered(model, outside, optimizer) if outside else ()
        if found:
            yield from found
        elif backward.trained:
            yield from _untouched(backward, census, orphans)
        elif inside and not any(p.requires_grad for p in idle.values()):
            return  # the right model, of which the optimizer holds only frozen parts
        elif not backward.follows_inputs:
            unused = {p.shape for p in idle.values()}
            if any(p.shape in unused for p in orphans):
                yield Suspects("other-model", backward.site, orphans, None, {})

    def _left_behind(
        self,
        census: Census,
        orphans: list[Any],
        optimizer: Any,
        newest: int,
        discarded: set[torch.Size],
    ) -> Iterator[Suspects]:
        """Of one model. `newest`: how many layers had been built before its last optimizer."""
        owned = [(p, owner) for p in orphans if (owner := census.owner(p))]
        changed = [p for p, owner in owned if owner.training and _serial(owner) > newest]
        by_line: dict[object, list[Any]] = {}
        for part, own in census.parts(changed).items():
            by_line.setdefault(Modules.current().built.get(part.module), []).extend(own)
        for line, own in by_line.items():
            yield Suspects("late", line, own, optimizer, {})
        built = optimizers.state_of(optimizer).built
        if not changed and (changed := [p for p in orphans if p.shape in discarded]):
            yield Suspects("replaced", built, changed, optimizer, {})
        explained = set(map(id, changed))
        thawed = (p for p, owner in owned if id(p) in (self._frozen.get(owner.module) or ()))
        if others := [p for p in thawed if id(p) not in explained]:
            yield Suspects("thawed", built, others, optimizer, {})

    def _open(self, suspects: Suspects, backward: Backward, census: Census) -> None:
        cause = suspects.how, suspects.cause
        if cause in self.facts or cause in self._cases or len(self._cases) >= MAX_FACTS:
            return
        optimizer = suspects.optimizer or _in_use(backward)
        fact = {
            "origin": self.origin(optimizer),
            "how": suspects.how,
            "layers": census.records(suspects.parameters),
            "elements": sum(p.numel() for p in suspects.parameters),
            "optimizer": self.describe(optimizer),
            "backward": frame_at(backward.site),
            **suspects.details,
        }
        prints = values.fingerprints(values.witnesses(suspects.parameters))
        self._cases[cause] = Case(fact, prints, suspects.optimizer is None)

    def _decide(self, cause: object, orphans: list[Any]) -> None:
        case = self._cases[cause]
        present = any(id(p) in case.prints for p in orphans)
        if (
            present
            and current_session().progress.steps - case.fact["origin"]["step"] >= STEPS_TO_CONVICT
        ):
            del self._cases[cause]
            if not case.awaits_optimizer and values.are_unchanged(case.prints, orphans):
                self.state(cause, case.fact)

    def _follow_newborn(self, backward: Backward, orphans: list[Any]) -> None:
        """A layer that `forward` builds has new random weights in every pass."""
        site, kind = Modules.current().last_weighted
        if site is None or site.function != "forward" or ("forward", site) in self.facts:
            return
        census = self.inspector.census(fresh=True)
        fresh = [p for p in orphans if p.dim() > 1 and p._version == INITIALISED]
        fresh = [p for p in fresh if _serial(census.owner(p)) in (0, Modules.current().count)]
        dense = values.plain(fresh[0]) if fresh else None
        if dense is not None:
            self._newborn.append((site, dense.sum().item()))
        if len({total for where, total in self._newborn if where == site}) >= STEPS_TO_CONVICT:
            self._newborn = []
            for cause, case in list(self._cases.items()):
                if any(each["built"] == frame_at(site) for each in case.fact["layers"]):
                    del self._cases[cause]
            fact = {
                "origin": self.origin(_in_use(backward)),
                "how": "forward",
                "layers": [{"path": "", "kind": kind, "built": frame_at(site)}],
                "elements": sum(p.numel() for p in fresh),
                "optimizer": self.describe(_in_use(backward)),
            }
            self.state(("forward", site), fact)


def _serial(layer: Layer | None) -> int:
    return (layer and Modules.current().serials.get(layer.module)) or 0


def _rank(optimizer: Any, backward: Backward) -> tuple[bool, bool]:
    """A notebook may still hold the optimizers of earlier cells."""
    reaches = any(id(p) in backward.reached for p in optimizers.parameters(optimizer))
    return reaches, optimizers.state_of(optimizer).inner is not None


def _in_use(backward: Backward) -> Any:
    return max(reversed(backward.optimizers), key=lambda each: _rank(each, backward))


def _unregistered(model: Layer, outside: set[int], optimizer: Any) -> Iterator[Suspects]:
    """`outside`: the orphans that are part of no model with an optimizer."""
    for holder in model.living():
        for name, held in vars(holder.module).items():
            if name in ("_parameters", "_modules", "_buffers"):
                continue
            if found := [p for p in _hidden_in(held) if id(p) in outside]:
                outside.difference_update(map(id, found))  # another list may hold them too
                details = {
                    "holder": holder.record(),
                    "attribute": name,
                    "container": type(held).__name__,
                }
                yield Suspects("unregistered", (holder.kind, name), found, optimizer, details)


def _hidden_in(held: object, depth: int = 0) -> Iterator[Any]:
    if isinstance(held, nn.Parameter):
        yield held
    elif isinstance(held, nn.Module):
        yield from held.parameters() if held.training else ()
    elif isinstance(held, list | tuple | dict) and depth < 3:
        items = list(held.values() if isinstance(held, dict) else held)[:256]
        # `self.teacher = [model]` is the usual way to keep a model out on purpose.
        if depth or len(items) != 1 or not (isinstance(items[0], nn.Module) and children(items[0])):
            for item in items:
                yield from _hidden_in(item, depth + 1)
    elif isinstance(held, torch.Tensor) and held.grad_fn and graphs.kind(held.grad_fn) == "ToCopy":
        yield getattr(held.grad_fn.next_functions[0][0], "variable", None)  # `Parameter().to()`


def _untouched(backward: Backward, census: Census, orphans: list[Any]) -> Iterator[Suspects]:
    """The last layers before the loss are still random, and everything trained lies before them."""
    graph = backward.graph
    weights = [p for p in orphans if p.dim() > 1]
    trained = sum(backward.held[key].numel() for key in backward.trained)
    if not weights or sum(p.numel() for p in orphans) > MAX_UNTOUCHED * trained:
        return
    for weight in weights:
        owner = census.owner(weight)
        fresh = weight._version == INITIALISED and _serial(owner) and id(weight) in graph.leaves
        if not (fresh and owner and owner.training):
            return
    nodes = {graph.leaf_nodes[key] for key in backward.trained if key in graph.leaf_nodes}
    if not nodes or graph.compiled:
        return
    last = max(graph.layer_of(id(node.variable))._sequence_nr() for node in nodes)
    applied = [graph.layer_of(id(weight)) for weight in weights]
    later = graph.computed_from(nodes)
    if all(node._sequence_nr() > last and node in later for node in applied):
        optimizer = backward.optimizer_behind(applied[0])
        yield Suspects("untouched", optimizers.state_of(optimizer).built, orphans, optimizer, {})
