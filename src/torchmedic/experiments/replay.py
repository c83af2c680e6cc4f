"""Reproduces a recorded failure: by starting with its batch, or else by training up to it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torchmedic.experiments.relaunch import Relaunched, Relauncher
from torchmedic.model import units, wording
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.evidence import Evidence
from torchmedic.model.run_folder import CAPSULE_FOLDER, REPLAY_PREFIX, REPRODUCED_FILE
from torchmedic.model.user import User
from torchmedic.probe.schema.errors import Raised, Swallowed
from torchmedic.probe.schema.numerics import Capsule, NonFinite, ReplayPlan, ReplayTrace
from torchmedic.sources.run_folder.files import content
from torchmedic.sources.run_folder.replays import failure_of, same_errors
from torchmedic.supervisor import folder

Verdict = Literal["reproduced", "gone", "unknown"]
ASK_ABOVE_SECONDS = 180
SPARE_SECONDS = 300  # a time limit is twice the recorded time, plus this
MAX_START_SECONDS = 1800  # for a job to reach its first step
MAX_SECONDS = 7 * 24 * 3600
DEVICE_LAG_STEPS = 3  # a device's error may surface this many steps late
DIRECT, TRAINED = b"direct", b"trained"  # how an earlier replay reproduced the failure
NOTHING_TO_REPLAY = (
    "the probe recorded no exception and no non-finite value to replay; test any other fix with"
    " a new `torchmedic run`"
)


@dataclass(frozen=True)
class Failure:
    """What the first run recorded."""

    step: int
    alert: NonFinite | None
    error: Raised | None
    capsule: Capsule | None
    edited: bool  # the job's source, since then
    caught: bool  # by the job, which went on
    as_rank: int | None = None  # the one rank that is launched, of a job that srun started

    @classmethod
    def of(cls, evidence: Evidence) -> Failure:
        fact = failure_of(evidence.facts)
        if fact is None:
            raise TorchmedicError(NOTHING_TO_REPLAY)
        alert, error = (fact, None) if isinstance(fact, NonFinite) else (None, fact)
        capsules = sorted(evidence.of(Capsule), key=lambda each: each.origin.step or 0)
        capsule = max(capsules, key=lambda each: each.can_start_with_batch, default=None)
        if capsule and capsule.reason == "non-finite":
            alike = [a for a in evidence.of(NonFinite) if alert and a.what == alert.what]
            steps = {a.origin.step for a in alike if a.origin.model == fact.origin.model}
            if capsule.origin.step not in steps:  # it is of an earlier fault
                capsule = replace(capsule, can_start_with_batch=False, weights=None)
        sources = capsule.sources if capsule else {}
        edited = any(_digest(file) != digest for file, digest in sources.items())
        caught = any(error and each.error == error.text for each in evidence.of(Swallowed))
        return cls(fact.origin.step or 0, alert, error, capsule, edited, caught)

    @property
    def on_device(self) -> bool:
        return self.capsule is not None and self.capsule.reason == "device"


def _digest(file: str) -> str:
    return hashlib.sha256(content(Path(file).resolve())).hexdigest()


@dataclass(frozen=True)
class Replayed:
    verdict: Verdict
    summary: str
    last: Relaunched | None = None
    own_error: bool = False  # the edited job failed in a new way, and the replay had no part in it


@dataclass(frozen=True)
class Replay:
    failure: Failure
    relauncher: Relauncher
    user: User
    time_limit: float | None = None

    def run(self) -> Replayed:
        failure, capsule = self.failure, self.failure.capsule
        if capsule and failure.as_rank is not None:
            unsettled = "only the whole job could train up to the failing step; run it again"
            is_stale = failure.edited and failure.alert is not None and failure.alert.climb
            replayed = None if is_stale else self._replay_batch(capsule)
            return replayed or Replayed("unknown", unsettled)
        # Weights that have blown up fail whatever the edit, so only training again can test it.
        diverged = failure.alert is not None and bool(failure.alert.climb)
        if capsule and capsule.can_start_with_batch and not (diverged and failure.edited):
            return self._replay_batch(capsule) or self._train_to_failure()
        return self._train_to_failure()

    def _replay_batch(self, capsule: Capsule) -> Replayed | None:
        """Begin the job with the saved batch. Return None if that settles nothing."""
        was_direct = DIRECT in self._earlier_reproductions()
        plan = self._plan(direct=True, step=self.failure.step, weights=bool(capsule.weights))
        attempt = self._launch(plan, min(2 * capsule.seconds, MAX_START_SECONDS))
        traces = attempt.evidence.of(ReplayTrace)
        loaded = any(trace.weights_loaded for trace in traces)
        given = f"the saved batch on {'the saved' if loaded else 'fresh'} weights"
        fed = {trace.fed for trace in traces}
        if self._is_reproduced(attempt):
            stale = self.failure.edited and fed & {"random", "saved"}
            if stale and self._batch_is_at_fault():
                self.user.tell("the saved batch still fails, but the edit may be in the loader")
                return None
            return self._reproduced(attempt, f"in one step, with {given}", DIRECT)
        if _failed_while_traced(attempt):
            self.user.tell(f"the job cannot begin with {given}")
            return None
        if not _passed(attempt):
            return None if "unfed" in {t.result for t in traces} else self._inconclusive(attempt)
        same_weights = loaded or not capsule.weights
        if (was_direct and same_weights) or (self.failure.edited and "changed" in fed):
            now = "the batch as it now loads" if fed & {"changed", "reloaded"} else given
            return Replayed("gone", f"the step that failed now passes, with {now}", attempt)
        self.user.tell(f"the step passes with {given}")
        return None

    def _train_to_failure(self) -> Replayed:
        failure, capsule = self.failure, self.failure.capsule
        seconds = capsule.seconds if capsule else None
        takes = "an unknown time" if seconds is None else f"about {units.rough_duration(seconds)}"
        self.user.tell(f"training up to step {failure.step:,}, which takes {takes}")
        is_long = failure.step > 0 if seconds is None else seconds > ASK_ABOVE_SECONDS
        if is_long and not (self.user.agrees or self.user.ask("Go on?")):
            return Replayed("unknown", f"it needs training up to step {failure.step:,}; pass --yes")
        weights = bool(capsule and capsule.weights) and not failure.edited
        limit = 2 * seconds if seconds else float("inf")
        attempt = self._launch(self._plan(False, failure.step, weights), limit)
        if earlier := [alert for alert in attempt.evidence.of(NonFinite) if alert.stopped]:
            step = min(alert.origin.step or 0 for alert in earlier)
            self.user.tell(f"it already goes wrong at step {step:,}: training up to that")
            attempt = self._launch(self._plan(False, step, weights=False), limit)
        if self._is_reproduced(attempt):
            return self._reproduced(attempt, "by training up to the failing step", TRAINED)
        if not _passed(attempt):
            return self._inconclusive(attempt)
        if failure.caught:
            hidden = "the job caught this error, and a replay sees only one that ends the job"
            return Replayed("unknown", f"{hidden}. Use `torchmedic run` again", attempt)
        past = f"training now gets past step {failure.step:,}"
        if failure.edited or self._earlier_reproductions():
            return Replayed("gone", past, attempt)
        why = "The data has changed, or the failure depends on chance, timing or the device"
        return Replayed("unknown", f"{past}, with the same code. {why}", attempt)

    def _plan(self, direct: bool, step: int, weights: bool) -> ReplayPlan:
        failure, alert, capsule = self.failure, self.failure.alert, self.failure.capsule
        # The cause may lie in the step before: in its update, or in the graph that it left.
        needs_previous = alert is None or alert.reached_weights
        return ReplayPlan(
            capsule=str(self.relauncher.record / CAPSULE_FOLDER),
            direct=direct,
            step=step,
            steps_before=DEVICE_LAG_STEPS if failure.on_device else int(needs_previous),
            weights=weights,
            numeric=alert is not None,
            bad_input=bool(alert and alert.bad_input),
            skipped=bool(alert and alert.before_backward),
            since=alert.since if alert else 0,
            passes=capsule.passes if capsule else 1,
            opening=capsule.opening if capsule else 0,
            as_rank=failure.as_rank,
        )

    def _launch(self, plan: ReplayPlan, seconds: float) -> Relaunched:
        limit = self.time_limit or min(seconds, MAX_SECONDS) + SPARE_SECONDS
        return self.relauncher.run(vars(plan), limit)

    def _is_reproduced(self, attempt: Relaunched) -> bool:
        traces, first = attempt.evidence.of(ReplayTrace), self.failure.error
        if first is None:
            bad = any(trace.result in ("loss", "gradients") or trace.nan_origin for trace in traces)
            # A loss with finite gradients, on the way there, is not the fault that is sought.
            return bad or any(alert.what != "loss" for alert in attempt.evidence.of(NonFinite))
        return bool(same_errors(first, attempt.evidence.of(Raised), self.failure.on_device))

    def _batch_is_at_fault(self) -> bool:
        alert = self.failure.alert
        return alert is None or bool(alert.bad_input or alert.all_ignored)

    def _reproduced(self, attempt: Relaunched, how: str, marker: bytes) -> Replayed:
        folder.save(attempt.record / REPRODUCED_FILE, marker)
        return Replayed("reproduced", how, attempt)

    def _earlier_reproductions(self) -> list[bytes]:
        found = self.relauncher.record.glob(f"{REPLAY_PREFIX}*/{REPRODUCED_FILE}")
        return [content(path) for path in found]

    def _inconclusive(self, attempt: Relaunched) -> Replayed:
        if attempt.end.stopped:
            why = "the relaunch reached its time limit; --time-limit sets another"
        elif any("replay watcher" in gap for gap in attempt.evidence.gaps):
            why = "the capsule is damaged, or torchmedic failed to trace this job"
        elif errors := _errors(attempt):
            why = f"the relaunch failed in another way: {wording.shortened(errors[0].text, 160)}"
            if _failed_while_traced(attempt):
                why += (
                    ". The replay may have caused that: it traces each operation, and without"
                    " torch.compile a step can take far more memory"
                )
            own = self.failure.edited and not _failed_while_traced(attempt)
            return Replayed("unknown", why, attempt, own)
        elif attempt.end.status:
            why = "the relaunch failed in another way"
        else:
            why = "the relaunch never reached the failing step; it may have resumed after it"
        return Replayed("unknown", why, attempt)


def _passed(attempt: Relaunched) -> bool:
    results = {trace.result for trace in attempt.evidence.of(ReplayTrace)}
    return bool(results) and results <= {"passed", "ended"} and not attempt.end.stopped


def _errors(attempt: Relaunched) -> list[Raised]:
    """The job's own come before a launcher's."""
    errors = (raised for raised in attempt.evidence.of(Raised) if raised.fatal)
    return sorted(errors, key=lambda raised: not raised.origin.live)


def _failed_while_traced(attempt: Relaunched) -> bool:
    traces = attempt.evidence.of(ReplayTrace)
    return any(trace.result == "raised" and trace.traced for trace in traces)
