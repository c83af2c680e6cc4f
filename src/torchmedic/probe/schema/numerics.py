"""A non-finite value that the probe saw, the capsule that it saved, and what a replay found."""

from __future__ import annotations

import itertools
from dataclasses import field
from typing import Literal

from .base import Fact, Frame, Value
from .error_context import Batch, SampleId
from .record import Record

Number = int | float | str  # "nan", "inf" and "-inf" are text
CLIMB, MIN_CLIMBING_STEPS = 100, 2  # times the lowest loss, over this many steps or more


class BadInput(Record):
    field: str
    value: str
    samples: tuple[SampleId, ...] = ()
    rows: tuple[int, ...] = ()
    of_rows: int = 1
    changed: bool = False  # the loop has changed this tensor in place since it was delivered


class NonFinite(Fact):
    # loss: with finite gradients. gradients: at an optimizer step. weights: found so at a NaN
    # loss. skipped: no step was taken with it. scale: a GradScaler's has collapsed.
    what: Literal["loss", "gradients", "weights", "skipped", "scale"]
    loss: str | None = None  # its value, if it was not finite
    spoiled: bool = False  # the weights already were when this was noticed
    stopped: bool = False
    frame: Frame | None = None
    optimizer: Frame | None = None  # where it was built
    parameters: tuple[str, ...] = ()  # those that are not finite, or whose gradient is not
    history: tuple[tuple[int, float, float | None], ...] = ()  # step, loss, learning rate
    batch: Batch | None = None
    bad_input: BadInput | None = None
    all_ignored: str | None = None  # the field in which every label is -100
    since: int = 0  # the step at which its optimizer began, or its weights were last restored
    recovered: bool = False  # the weights were finite again later
    dropped: bool = False  # the job went on with another model
    last_trial: bool = (
        False  # of several that one loop built, of which an earlier one stayed finite
    )
    times: int = 1  # how often the weights turned non-finite; this fact is about the last time
    relapsed: bool = False  # restored, they were spoiled again by a step with finite gradients
    lost_steps: int = 0  # taken on such weights before they were restored
    # Batches that were skipped and trained on. The fact is about the first of the last streak.
    skipped: int = 0
    trained: int = 0
    streak: int = 0  # the last batches, if they were all skipped
    before_backward: bool = False
    estimated: bool = False  # from the size of the graphs; only the last loss was seen
    scale: float | None = None  # that of the GradScaler that skipped them

    @property
    def precedence(self) -> tuple[bool, int, int]:
        """Sorts first the fault that matters most: one that stands, harms, and came early."""
        harm = {"skipped": 1, "loss": 2}.get(self.what, 0)
        return self.recovered or self.dropped, harm, self.origin.step or 0

    @property
    def climb(self) -> tuple[tuple[int, float, float | None], ...]:
        """The last steps, from the lowest loss on, if the loss exploded over them."""
        by_step = list(
            {step: (step, abs(loss), rate) for step, loss, rate in self.history}.values()
        )
        start = min(range(len(by_step)), key=lambda at: by_step[at][1] or float("inf"), default=0)
        since = by_step[start:]
        if len(since) <= MIN_CLIMBING_STEPS:
            return ()
        high = list(itertools.takewhile(lambda row: row[1] > CLIMB * since[0][1], reversed(since)))
        exploded = len(high) >= MIN_CLIMBING_STEPS and high[0][1] > CLIMB * by_step[0][1]
        return tuple(since) if exploded else ()


class Capsule(Fact):
    reason: Literal["non-finite", "exception", "device"]
    batches: int
    passes: int = 1
    opening: int = 0  # which of the process's epochs was the first to be trained on
    feedable: bool = False  # its batches are of loaders that were trained on
    weights: str | None = None  # their file
    no_weights: str = ""  # why there are none
    seconds: float = 0.0  # from `import torch` to the failure
    sources: dict[str, str] = field(default_factory=dict)  # the digest of each of the user's files
    folder: str = ""
    size: int = 0  # of the whole folder


class Operation(Record):
    name: str  # ATen's: "sqrt", "_softmax"
    frame: Frame | None = None
    library: Frame | None = None  # the line in a library that called it
    module: str | None = None


class Operand(Record):
    value: Value
    at: Number | None = None  # where the result first is not finite
    low: Number | None = None
    high: Number | None = None
    row_is_minus_infinity: bool = False


class NanOrigin(Record):
    """Where a non-finite value was first made.

    In the phases batch, weights and outside the step was handed it, and `operation` only read it.
    """

    phase: Literal["forward", "backward", "optimizer", "dataset", "batch", "weights", "outside"]
    value: Literal["nan", "inf"]
    operation: Operation
    step: int | None = None  # of the relaunch
    node: str | None = None  # "SqrtBackward0"
    operands: tuple[Operand, ...] = ()
    holder: str | None = None  # the batch's field, or the weight
    rows: tuple[int, ...] = ()
    guilty: tuple[SampleId, ...] = ()
    needs_these_weights: bool = False  # those rows pass on the initial weights
    batch: Batch | None = None


class InPlaceWrite(Record):
    """The forward operation whose backward raised, and the one that changed its tensor."""

    saver: Operation
    writer: Operation | None = None
    by_optimizer: bool = False


class Repro(Record):
    folder: str
    shapes: tuple[tuple[int, ...], ...] = ()


class ReplayTrace(Fact):
    """What one process of a replay saw."""

    # loss, gradients: that was not finite. ended: the job finished after the step. unfed: the
    # failing batch could not be handed to it.
    result: Literal["loss", "gradients", "raised", "passed", "ended", "unfed"]
    traced: bool = True
    of_error: bool = False  # the failure that was replayed is an exception, not an alert
    fed: Literal["saved", "same", "changed", "random", "reloaded"] | None = None
    weights_loaded: int = 0
    weights_unplaced: int = 0
    birth: NanOrigin | None = None
    rewrite: InPlaceWrite | None = None
    repro: Repro | None = None
