"""Follows each model whose weights turn non-finite, until it is rolled back, dropped or stopped."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ...core import optimizers
from ...core.backward_passes import BackwardPass
from ...core.loss_history import LossHistory
from ...core.optimizers import OptimizerState
from ...core.session import current_session
from ...postmortem.capsule import weights
from .alert import Alert
from .handling import GracePeriod

if TYPE_CHECKING:
    from . import Sentry

MIN_RECOVERY_STEPS = 3  # a relapse within these is the same incident, as from Adam's spoiled state
FIRST_CHECKS, CHECK_EVERY = 8, 32  # a check of the weights is costly, so most are left out


@dataclass(eq=False)
class Incident:
    alert: Alert
    known: OptimizerState | None  # its latest optimizer
    grace: GracePeriod
    last_step: int
    times: int = 1
    lost_steps: int = 0
    recovered_at: int = 0
    resumed: bool = False  # it takes turns with other models, so none of them replaces it
    told: bool = False


class Incidents:
    def __init__(self, sentry: Sentry) -> None:
        self.open: list[Incident] = []  # not finite, and not dropped
        self._sentry = sentry
        self._latest: dict[int | None, Incident] = {}
        self._spoiled: dict[int | None, Incident] = {}
        self._warned: set[int | None] = set()
        self._checks = self._rechecks = 0
        self._hooks_loading = False

    def warn(
        self, guilty: list[BackwardPass], loss: float | None, known: OptimizerState, late: bool
    ) -> None:
        """The loss was not finite, but the gradients were."""
        if known.model not in self._warned:
            self._warned.add(known.model)
            alert = Alert("loss", guilty, loss, known)
            alert.save()
            alert.save_capsule(guilty, "training had moved on" if late else "")
            current_session().writer.notify_supervisor()

    def report(
        self,
        what: str,
        guilty: list[BackwardPass],
        loss: float | None,
        known: OptimizerState | None,
        late: bool,
    ) -> None:
        """`late`: the job has taken the step since."""
        model, sentry = known.model if known else None, self._sentry
        if model in self._spoiled or sentry.yields_to():
            return
        grace, earlier = GracePeriod(known, sentry.passes), self._latest.get(model)
        stops = sentry.stops and not (grace.granted and sentry.gives_grace)
        spoiled, since = late or what == "weights", earlier.recovered_at if earlier else 0
        if earlier and since and not stops and guilty[0].step < since + MIN_RECOVERY_STEPS:
            alert, grace = earlier.alert, earlier.grace
            alert.record["relapsed"] = what == "weights"
        else:
            alert = Alert(what, guilty, loss, known, since)
            alert.name_parameters(late)
            alert.record.update(spoiled=spoiled, stopped=stops)
        incident = self._latest[model] = Incident(
            alert, known, grace, current_session().progress.steps
        )
        if earlier and earlier.known is known:
            incident.times, incident.lost_steps = earlier.times + 1, earlier.lost_steps
            incident.told = earlier.told
        alert.save(recovered=False, times=incident.times)
        if not (earlier and alert is earlier.alert):
            alert.save_capsule(guilty, "they were already spoiled when it was noticed" * spoiled)
        if stops:  # should the job catch this, its next bad step is stopped too
            sentry.stop(alert)
        self._spoiled[model] = incident
        self.open.append(incident)
        if not self._hooks_loading and sentry.watcher:
            self._hooks_loading = True
            sentry.watcher.wrap(torch.nn.Module, "load_state_dict", after=self.recheck)
        self._end_grace(incident) if grace.granted else self._tell(incident)

    def stepping(self, known: OptimizerState) -> bool:
        """Returns whether this optimizer's model is known to be spoiled."""
        own = self._spoiled.get(known.model)
        for other in list(self.open):
            if other is not own and not other.resumed and known.first_step > other.last_step:
                self.open.remove(other)
                other.alert.save(dropped=True)
        if own is None:
            return False
        if own not in self.open:
            own.resumed = True
            self.open.append(own)
            own.alert.save(dropped=False)
        if own.known is not known:
            own.known, own.lost_steps = known, 0
            own.grace.in_sweep = False  # the loop builds new optimizers for the same weights
            self._check_recovery(own)
        own.last_step = current_session().progress.steps
        own.lost_steps += 1
        return known.model in self._spoiled

    def loss_is_not_finite(self, first: BackwardPass, loss: float) -> None:
        """The weights may have been spoiled by the optimizer, or by a step that no hook saw."""
        if self.open:
            for incident in list(self.open):
                self._end_grace(incident)
            return
        self._checks += 1
        if not _is_due(self._checks):
            return
        current = self._sentry.current
        every = [optimizers.state_of(optimizer) for optimizer in optimizers.living()]
        since = current.first_step if current else 0
        active = [k for k in every if k is current or not 0 <= k.last_step < since]
        for known in sorted(active, key=lambda each: each is not current) if every else [None]:

            def judge(peak: float, known: OptimizerState | None = known) -> None:
                if not self.open:
                    self.report("weights", [first], loss, known and optimizers.started(known), True)

            self._sentry.if_not_finite(_weights(known), judge)

    def loss_is_finite(self) -> None:
        self._rechecks += 1
        if _is_due(self._rechecks):
            self.recheck()

    def recheck(self, *_: object) -> None:
        for incident in list(self.open):
            self._check_recovery(incident)

    def finish(self) -> None:
        """A sweep's last trial has no next one to show that it was dropped."""
        self.recheck()
        last_turns = {model: step for step, model in LossHistory.current().turns}
        finite = [step for model, step in last_turns.items() if model not in self._latest]
        for each in [] if hasattr(sys, "last_value") else self.open:  # that job has crashed
            follows = each.known and min(finite, default=math.inf) < each.known.first_step
            if follows and each.grace.in_sweep and not each.alert.record.get("stopped"):
                each.alert.save(last_trial=True, dropped=each.grace.is_handled)

    def _check_recovery(self, incident: Incident) -> None:
        self._sentry.if_finite(_weights(incident.known), self._recovery_of(incident))

    def _recovery_of(self, incident: Incident) -> Callable[[float], None]:
        def recover(_peak: float) -> None:
            if incident not in self.open:
                return
            self.open.remove(incident)
            del self._spoiled[incident.alert.model]
            self._checks = self._rechecks = 0
            incident.recovered_at = current_session().progress.steps or 1
            # With a new optimizer it is the next trial that begins, and no step of that is lost.
            lost = 0 if optimizers.awaiting_first_step() else incident.lost_steps
            incident.alert.save(recovered=True, lost_steps=lost)

        return recover

    def _end_grace(self, incident: Incident) -> None:
        sentry, grace = self._sentry, incident.grace
        if not (grace.granted and grace.is_over(sentry.passes)):
            return
        if sentry.stops and not grace.in_sweep:

            def stop(_peak: float) -> None:
                incident.alert.record["spoiled"] = True
                sentry.stop(incident.alert)

            sentry.if_not_finite(_weights(incident.known), stop)
        self._tell(incident)

    def _tell(self, incident: Incident) -> None:
        if not incident.told:
            incident.told = True
            current_session().writer.notify_supervisor()


def _is_due(count: int) -> bool:
    return count <= FIRST_CHECKS or count % CHECK_EVERY == 0


def _weights(known: OptimizerState | None) -> list[torch.Tensor]:
    """None at all if the optimizer is gone."""
    if known is None:
        held = list(weights.named_tensors().values())
    else:
        held = optimizers.parameters(optimizer) if (optimizer := known.reference()) else []
    lazy = torch.nn.parameter.is_lazy
    return [t.detach() for t in held if t.requires_grad and not (t.is_meta or lazy(t))]
