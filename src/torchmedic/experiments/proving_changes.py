"""The fixes that can be applied to a job from outside, and how long a run must be to show them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import PROVABLE
from torchmedic.probe.schema.waste import DataWait, Respawns, Waste

WARM_UP_STEPS = 3
MIN_SECONDS = 1.0  # a shorter measurement is mostly noise
MAX_SECONDS = 120.0  # spent waiting for an epoch to end
MAX_STEPS = 5000
PREFETCHED = 2  # batches that each worker has ready after any pause
STEPS_PER_WORKER = 8  # so that those batches cannot pass for a gain


@dataclass(frozen=True)
class Change:
    description: str  # for the user
    patch: dict[str, int]  # for probe/modes/prove/patches.py
    whole_epochs: bool = False


_SWITCHES = {
    "anomaly-mode-on": Change("anomaly detection off", {"no_anomaly": 1}),
    "tensor-printing": Change("tensors not formatted", {"no_printing": 1}),
}


def change_for(code: str, evidence: Evidence) -> Change | None:
    if code not in PROVABLE:
        return None
    if code == "worker-respawn":
        return _keep_workers(evidence)
    return _more_workers(evidence) if code == "input-bound" else _SWITCHES[code]


def plan_steps(changes: Sequence[Change], evidence: Evidence, steps: int) -> dict[str, int]:
    """The plan counts steps and not seconds, since all ranks and runs must stop at the same one."""
    spans = [fact.span for fact in evidence.facts if isinstance(fact, Waste) and fact.span.steps]
    step = max((span.seconds / span.steps for span in spans), default=0.0) or MIN_SECONDS
    workers = max(change.patch.get("workers", 0) for change in changes)
    steps = max(steps, min(math.ceil(MIN_SECONDS / step), MAX_STEPS), STEPS_PER_WORKER * workers)
    warm_up = WARM_UP_STEPS + PREFETCHED * workers
    if not any(change.whole_epochs for change in changes):
        return {"warm_up": warm_up, "least": warm_up + steps, "most": warm_up + steps}
    most = max(steps, math.ceil(MAX_SECONDS / step))
    return {"warm_up": 1, "least": 1 + steps, "most": 1 + most}


def _keep_workers(evidence: Evidence) -> Change:
    if any(fact.rebuilt for fact in evidence.of(Respawns)):  # a new loader gets new workers
        return Change("num_workers=0", {"no_workers": 1}, whole_epochs=True)
    description = "persistent_workers=True (shuffled order kept)"
    return Change(description, {"persistent": 1}, whole_epochs=True)


def _more_workers(evidence: Evidence) -> Change | None:
    wait = max(evidence.of(DataWait), key=lambda fact: fact.seconds, default=None)
    if wait is None or not wait.loaders:
        workers = min(max(2, os.cpu_count() or 1), 4)
    elif wait.loaders[0].iterable:  # each worker would yield the whole stream again
        return None
    else:
        workers = wait.workers_needed()
        if workers <= wait.loaders[0].workers:
            return None
    description = f"num_workers={workers}, persistent_workers=True"
    return Change(description, {"workers": workers, "persistent": 1})
