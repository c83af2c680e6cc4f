"""Mistakes in training that raise nothing."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from torchmedic.model.facts import Fact, Frame, Layer
from torchmedic.model.scene import Loader


class Optimizer(Struct, frozen=True, kw_only=True):
    kind: str = "optimizer"
    built: Frame | None = None


class EmptyLayers(Fact, frozen=True, kw_only=True):
    """Layers without outputs that a loss was computed through."""

    layers: tuple[Layer, ...]
    backward: Frame | None = None


class Squash(Fact, frozen=True, kw_only=True):
    """A loss got values of another kind than it takes."""

    given: Literal["softmax", "sigmoid", "logits"]
    loss: Literal["cross-entropy", "binary", "nll", "ctc"]
    classes: int | None = None
    layer: Layer | None = None  # that was running when the values were made
    made: Frame | None = None
    taken: Frame | None = None
    backward: Frame | None = None  # until the other lines are known


class Broadcast(Fact, frozen=True, kw_only=True):
    """A loss spread a batch's predictions over all of its targets."""

    prediction: tuple[int, ...]
    result: tuple[int, ...]
    built_in: bool = False
    taken: Frame | None = None


class StaleGradients(Fact, frozen=True, kw_only=True):
    """Steps in a row used gradients that still held the step before's."""

    optimizer: Optimizer
    backward: Frame | None = None
    stepped: Frame | None = None
    stale: int  # tensors
    trained: int
    layers: tuple[Layer, ...] = ()  # where only some are stale


class Orphans(Fact, frozen=True, kw_only=True):
    """Parameters that get gradients, are in no optimizer, and did not change."""

    how: Literal[
        "late", "replaced", "unregistered", "thawed", "untouched", "other-model", "forward"
    ]
    layers: tuple[Layer, ...] = ()
    elements: int
    optimizer: Optimizer
    backward: Frame | None = None
    holder: Layer | None = None  # the module that keeps them without registering them
    attribute: str = ""
    container: str = ""  # "list"


class MissedUpdates(Fact, frozen=True, kw_only=True):
    """The optimizer steps, and these weights stay as they are."""

    why: Literal["emptied", "rounded", "frozen-head"]
    optimizer: Optimizer = Optimizer()
    layers: tuple[Layer, ...] = ()
    backward: Frame | None = None
    stepped: Frame | None = None
    dtype: str = ""
    rate: float = 0.0
    share: float = 0.0  # of the sampled weights that had a gradient and did not move


class FrozenOptimizer(Fact, frozen=True, kw_only=True):
    """It steps, all that it holds is frozen, and no optimizer holds what gets gradients."""

    optimizer: Optimizer
    layers: tuple[Layer, ...] = ()
    others: tuple[Layer, ...] = ()  # that get the gradients
    backward: Frame | None = None
    stepped: Frame | None = None


class ZeroRate(Fact, frozen=True, kw_only=True):
    """Every learning rate has been 0 since `origin.step`, or earlier."""

    optimizer: Optimizer
    stepped: Frame | None = None
    rate: float = 0.0
    earlier: float | None = None  # the last rate seen that was not 0
    scheduled: bool = False
    steps: int
    cut_short: bool = False  # a preflight ended the job


class IdleOptimizer(Fact, frozen=True, kw_only=True):
    """It never stepped, though its parameters got gradients."""

    optimizer: Optimizer
    backward: Frame | None = None
    passes: int  # that were looked at
    discards: int = 0  # how often the gradients were cleared
    alone: bool = True  # no other optimizer stepped either
    sure: bool = False  # that went on for whole epochs


class CutBranch(Fact, frozen=True, kw_only=True):
    """A layer's output reached the loss without its graph."""

    layer: Layer
    elements: int
    cut: Frame | None = None
    checkpointed: bool = False
    others: tuple[Layer, ...] = ()  # that the same line cuts off


class EvalMode(Fact, frozen=True, kw_only=True):
    """A whole model was updated in evaluation mode."""

    model: Layer
    # trained: it had trained in training mode. evaluated, loaded: why it began in the other.
    history: Literal["trained", "evaluated", "loaded"]
    dropouts: tuple[str, ...] = ()
    norms: tuple[str, ...] = ()
    switched: Frame | None = None
    backward: Frame | None = None


class LiveDropout(Fact, frozen=True, kw_only=True):
    """Dropout ran in an evaluation."""

    how: Literal["mode", "functional", "unregistered", "attention"]
    model: Layer
    at: Frame | None = None
    loop: Frame | None = None
    rate: float = 0.0  # of fused attention
    dropouts: tuple[str, ...] = ()


class Scaling(Fact, frozen=True, kw_only=True):
    """Scaled gradients were clipped, or float16 ones were never scaled."""

    mistake: Literal["clipped", "unscaled"]
    at: Frame | None = None
    function: str = ""
    limit: float = 0.0
    scale: float = 1.0
    operations: int = 0  # matrix products and convolutions in float16
    half_weights: bool = False


class EmptyLoader(Fact, frozen=True, kw_only=True):
    """A loader gave no batch while a new optimizer waited for its first step."""

    optimizer: Optimizer
    loader: Loader
    loop: Frame | None = None
    sampled: int | None = None  # the indices that its sampler gives in an epoch
    resumed: bool = False  # the optimizer's state was loaded, or batches are skipped on purpose
    others_train: bool = False  # optimizers that the same line built, as in a sweep
    final: bool = False  # the process has ended, or reads this loader without end


SHEETS: dict[str, type[Fact]] = {
    "empty_layers": EmptyLayers,
    "squashes": Squash,
    "broadcasts": Broadcast,
    "stale_gradients": StaleGradients,
    "orphans": Orphans,
    "missed_updates": MissedUpdates,
    "frozen_optimizers": FrozenOptimizer,
    "zero_rates": ZeroRate,
    "idle_optimizers": IdleOptimizer,
    "cut_branches": CutBranch,
    "eval_modes": EvalMode,
    "live_dropouts": LiveDropout,
    "scalings": Scaling,
    "empty_loaders": EmptyLoader,
}
