"""A layer that the loss depends on has no outputs."""

from __future__ import annotations

from ...core.own_code import frame_at
from .census import Layer
from .check import Backward, Check

# A layer with no inputs may stand for a group of features that this dataset lacks.
OUTPUT_SIZES = ("out_features", "out_channels", "embedding_dim", "nf")


class Sizes(Check):
    SHEET = "empty_layers"

    def after(self, backward: Backward) -> None:
        empty = [p for p in backward.reached.values() if p.dim() > 1 and not p.numel()]
        if not empty:
            return
        # A sharded weight's stand-in is empty too, but its layer's sizes are not 0.
        owners = {self.census.owner(p): backward.holders.get(id(p)) for p in empty}
        by_model: dict[Layer, list[Layer]] = {}
        for layer in filter(owners.__contains__, self.census.layers.values()):
            if any(_is_zero(vars(layer.module).get(size)) for size in OUTPUT_SIZES):
                by_model.setdefault(layer.root, []).append(layer)
        for found in by_model.values():
            if found[0].definition not in self.facts:
                fact = {
                    "origin": self.origin(owners[found[0]]),
                    "layers": [layer.record() for layer in found[:16]],
                    "backward": frame_at(backward.site),
                }
                self.state(found[0].definition, fact)


def _is_zero(size: object) -> bool:
    return type(size) is int and size == 0
