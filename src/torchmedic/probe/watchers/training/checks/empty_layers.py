"""Finds layers that the loss depends on and that have no outputs."""

from __future__ import annotations

from ....core.own_code import frame_at
from ....introspect.module_tree import ModuleNode
from ....schema.training import EmptyLayers
from ..check import Check
from ..inspection import Backward

# A layer with no inputs may stand for a group of features that this dataset lacks.
OUTPUT_SIZES = ("out_features", "out_channels", "embedding_dim", "nf")
MAX_LAYERS = 16


class EmptyLayersCheck(Check[EmptyLayers]):
    def after_backward(self, backward: Backward) -> None:
        empty = [p for p in backward.reached.values() if p.dim() > 1 and not p.numel()]
        if not empty:
            return
        # A sharded weight's stand-in is empty too, but its layer's sizes are not 0.
        owners = {self.tree.owner(p): backward.holders.get(id(p)) for p in empty}
        by_model: dict[ModuleNode, list[ModuleNode]] = {}
        for node in filter(owners.__contains__, self.tree.nodes.values()):
            if any(_is_zero(vars(node.module).get(size)) for size in OUTPUT_SIZES):
                by_model.setdefault(node.root, []).append(node)
        for found in by_model.values():
            if found[0].definition not in self.facts:
                fact = EmptyLayers(
                    origin=self.origin(owners[found[0]]),
                    layers=tuple(node.layer() for node in found[:MAX_LAYERS]),
                    backward=frame_at(backward.site),
                )
                self.report(found[0].definition, fact)


def _is_zero(size: object) -> bool:
    return type(size) is int and size == 0
