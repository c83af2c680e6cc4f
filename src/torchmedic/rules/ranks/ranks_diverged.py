"""The ranks' copies of a DDP model no longer have the same weights.

DDP copies the weights once, when it wraps the model. After that it only averages gradients, and
relies on every rank making the same update. Nothing fails when they do not: the ranks compute
gradients for different models, and a checkpoint holds only one of them. The usual causes:

- A different learning rate: a scheduler that only rank 0 steps, or `ReduceLROnPlateau` fed with
  each rank's own loss.
- A parameter that DDP does not know: added, replaced or unfrozen after wrapping, or outside the
  wrapped model, as in a loss function with weights.
- A checkpoint loaded, gradients clipped or a step skipped on some ranks only.
- A step whose last backward pass runs under `no_sync()`, or with
  `set_requires_gradient_sync(False)` on a model that `replicate` has wrapped.

torchmedic compares sums of a sample of each rank's weights, often at first and then every 200
steps. It needs no collective for that. Local SGD and `model.join()` are left alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchmedic.model import wording
from torchmedic.probe.schema.base import Frame
from torchmedic.probe.schema.replicas import Replica
from torchmedic.rules import Claim, Evidence, claim, place, rule
from torchmedic.rules.ranks import _replica_drift
from torchmedic.rules.ranks._replica_drift import Drift

MAX_NAMES = 3


class DriftCause(NamedTuple):
    why: str
    fix: str
    at: Frame | None
    label: str
    module: str | None = None
    certain: bool = True  # False if the job may mean the weights to differ


@rule("ranks-diverged", outcome="degraded")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    for copies in _replica_drift.models(evidence):
        if drift := _replica_drift.drift(copies):
            yield _diverged(copies, drift)


def _diverged(copies: list[Replica], drift: Drift) -> Claim:
    cause = _cause(copies, drift)
    whose = f"those of {wording.ranks(drift.odd_ranks)}" if drift.odd_ranks else "they"
    return claim(
        *copies,
        title=f"the ranks' weights have drifted apart by step {drift.apart_at}",
        explanation=[
            f"They were still equal when step {drift.equal_at} began. At every check from step "
            f"{drift.apart_at} to step {drift.last_at} {whose} differed."
            if drift.equal_at < drift.apart_at
            else "They were changed on some ranks between wrapping the model and its first update.",
            cause.why,
        ],
        fix=[cause.fix],
        severity="error" if cause.certain else "warning",
        confidence="confirmed" if cause.certain else "likely",
        at=cause.at,
        label=cause.label,
        related=[place(copies[0].built, "the model is wrapped here")],
        module=cause.module,
        step=drift.apart_at,
        ranks=drift.odd_ranks,
    )


def _cause(copies: list[Replica], drift: Drift) -> DriftCause:
    copy = copies[0]
    kinds = {parameter.kind for parameter in drift.parameters}
    late = [parameter.name for parameter in drift.parameters if parameter.kind == "late"]
    if drift.rates:
        rates = (f"{rate:g} on {wording.ranks(ranks)}" for rate, ranks in drift.rates.items())
        return DriftCause(
            f"The learning rate was {wording.listed(rates, MAX_NAMES)}.",
            "Step the scheduler on every rank. If it follows a metric, `all_reduce` that first.",
            copy.optimizer,
            "its learning rate differs between the ranks",
        )
    if late and "managed" not in kinds:
        layers = {name.rpartition(".")[0] for name in late}
        return DriftCause(
            f"DDP does not average {wording.listed((f'`{name}`' for name in late), MAX_NAMES)}: "
            "it knows only the parameters that were trainable when it wrapped the model.",
            "Add, replace and unfreeze layers before wrapping the model, or wrap it again after.",
            copy.built,
            "its list of parameters is fixed here",
            layers.pop() if len(layers) == 1 else None,
        )
    if kinds == {"outside"}:
        shapes = wording.listed((parameter.name for parameter in drift.parameters), MAX_NAMES)
        return DriftCause(
            "The optimizer also trains parameters outside the wrapped model, whose gradients DDP "
            f"does not average. Only these differ; by shape: {shapes}.",
            "Make them part of the wrapped model. If each rank is meant to have its own, as with "
            "a sharded head, this is no fault.",
            copy.optimizer,
            "it holds parameters that DDP does not know",
            certain=False,
        )
    if any(each.ended_unsynced or each.unsynced for each in copies):
        return DriftCause(
            "An update followed a forward pass after which DDP averages nothing, as under "
            "`no_sync`. That is the likely cause.",
            "Run the last forward and backward pass before each `optimizer.step()` outside "
            "`no_sync()`, also in an epoch's last, shorter group of batches. With `replicate`, "
            "call `set_requires_gradient_sync(True)` before it.",
            copy.forward or copy.optimizer,
            "" if copy.forward else "it makes different updates on different ranks",
        )
    return DriftCause(
        "The job called the wrapper, so either DDP's hooks were lost, or something changed the "
        "weights or the update on some ranks only. Which it was is not known.",
        "Look for code that depends on the rank or on its own batch: loading a checkpoint, "
        "clipping, a skipped `optimizer.step()`, random changes to weights or gradients. Do not "
        "move the model to another device or dtype after wrapping it.",
        copy.built,
        "the weights are copied only here",
    )
