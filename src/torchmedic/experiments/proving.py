"""`--prove`: runs a job with and without each fix in turn, and measures the difference."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from torchmedic import probe
from torchmedic.experiments.launching import obstruction_in
from torchmedic.experiments.proving_changes import Change, change_for, course
from torchmedic.experiments.proving_verdict import Lap, verdict
from torchmedic.experiments.trial import Trial
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis, Proof, Proved
from torchmedic.model.record import PROBE_FOLDER
from torchmedic.model.user import User
from torchmedic.probe.schema.waste import Waste
from torchmedic.sources.run_folder.fact_files import read_fact_files
from torchmedic.sources.run_folder.files import decoded
from torchmedic.supervisor import folder
from torchmedic.supervisor.monitors import time_limit

PREFIX = "proof-"
PROOFS_FILE, GAPS_FILE = "supervisor.proofs.json", "proofs.gaps"
ROUNDS, MAX_ROUNDS = 3, 5
PROMISING = 0.85  # a fix that seems to leave less of a step than this earns the further rounds
PATIENCE, SPARE_SECONDS = 5, 120.0  # a later run gets this many times the first one's time
LARGEST_FILE = 64 << 10  # that is kept of a run that went well
COUNT_STEPS = ("steps", "numerics")  # the only watchers left on


class _NoLap(Exception):
    """Why a run gave no measurement."""


@dataclass
class _Contender:
    """The job with one fix, or with none."""

    code: str
    change: Change
    laps: list[Lap] = field(default_factory=list)


def prove(
    trial: Trial, place: folder.RunFolder, diagnosis: Diagnosis, steps: int, user: User
) -> Evidence:
    """The proofs, and why others are missing. Both are saved in the record too, for `explain`."""
    evidence = Evidence(read_fact_files(place.record))
    codes = dict.fromkeys(each.code for each in diagnosis.findings if each.severity != "note")
    fixes = [_Contender(code, change) for code in codes if (change := change_for(code, evidence))]
    if left := [code for code in codes if code not in {fix.code for fix in fixes}]:
        user.tell(f"no fix for {wording.listed(left)} can be tried without editing the job")
    if not fixes:
        if not left:
            user.tell("there is no fix to prove")
        return Evidence()
    world = max((fact.span.world for fact in evidence.facts if isinstance(fact, Waste)), default=1)
    here = max(len(diagnosis.time.ranks), 1) if diagnosis.time else 1
    if here < world:  # another node's torchmedic would choose other fixes and other steps
        gap = f"no fix was measured: `--prove` needs all {world} ranks, and {here} reported here"
        return _saved(place.record, {}, [gap])
    race = _Race(trial, place.record, course([fix.change for fix in fixes], evidence, steps), user)
    return _saved(place.record, race.run(fixes), race.gaps)


def _saved(record: Path, proofs: dict[str, Proof], gaps: list[str]) -> Evidence:
    facts = [Proved(code=code, proof=proof) for code, proof in proofs.items()]
    sheet = {"rank": None, "launch": "", "parent": "", "proofs": facts}
    folder.save(record / PROBE_FOLDER / PROOFS_FILE, msgspec.json.encode(sheet))
    if gaps:
        folder.save(record / PROBE_FOLDER / GAPS_FILE, os.fsencode("\n".join([*gaps, ""])))
    return Evidence(facts, gaps)


class _Race:
    def __init__(self, trial: Trial, record: Path, steps: dict[str, int], user: User) -> None:
        self._trial, self._record, self._steps, self._user = trial, record, steps, user
        self._unchanged = _Contender("", Change("unchanged", {}))
        self._limit: float | None = None
        self.gaps: list[str] = []

    def run(self, fixes: list[_Contender]) -> dict[str, Proof]:
        proofs: dict[str, Proof] = {}
        for turn in range(MAX_ROUNDS):
            # Every other round is run backwards, so that a drifting machine favours nobody.
            for each in [self._unchanged, *fixes][:: -1 if turn % 2 else 1]:
                rounds = ROUNDS if turn < ROUNDS else MAX_ROUNDS
                self._user.tell(f"proving, round {turn + 1} of {rounds}: {each.change.words}")
                try:
                    each.laps.append(self._lap(each.change))
                except _NoLap as reason:
                    out = fixes if each is self._unchanged else [each]
                    self.gaps += [
                        f"the fix for {fix.code} was not measured: {reason}" for fix in out
                    ]
                    fixes = [fix for fix in fixes if fix not in out]
                if not fixes:
                    return proofs
            if turn + 1 in (ROUNDS, MAX_ROUNDS):
                for fix in fixes:
                    proofs[fix.code] = verdict(fix.change.words, self._unchanged.laps, fix.laps)
                fixes = [fix for fix in fixes if _is_undecided(proofs[fix.code])]
                if not fixes:
                    break
        return proofs

    def _lap(self, change: Change) -> Lap:
        try:
            record = folder.new_record(self._record, PREFIX)
        except OSError as error:
            raise _NoLap(f"{self._record} cannot be written: {error.strerror}") from None
        off = probe.disabled(os.environ) | (set(probe.WATCHERS) - set(COUNT_STEPS))
        began = time.monotonic()
        end = self._trial.run(
            folder.RunFolder(record, record),
            {"kind": "prove", **self._steps, "patch": change.patch},
            [time_limit(self._limit)] if self._limit else [],
            {probe.DISABLE: ",".join(sorted(off))},
        )
        if cause := obstruction_in(record):
            raise _NoLap(cause)
        lap = _read_lap(record)
        job = f"the job with {change.words}" if change.patch else "the unchanged job"
        if end.status or end.stopped:
            how = "took far too long" if end.stopped else f"failed with status {end.status}"
            raise _NoLap(f"{job} {how}; see `torchmedic explain {record}`")
        if lap is None:
            raise _NoLap(f"{job} ended before a step could be timed")
        if self._limit is None:  # the first run settles where all the others stop
            self._limit = PATIENCE * (time.monotonic() - began) + SPARE_SECONDS
            self._steps = {**self._steps, "least": lap.last_step, "most": lap.last_step}
        elif change.whole_epochs and not self._unchanged.laps[0].restarts:
            raise _NoLap(f"no second epoch began in the {lap.last_step:,} steps that were run")
        _slim(record)
        return lap


def _is_undecided(proof: Proof) -> bool:
    return not proof.proven and proof.after < PROMISING * proof.before


def _read_lap(record: Path) -> Lap | None:
    """The slowest rank's, with the weights of all."""
    found = (decoded(path, Lap) for path in (record / PROBE_FOLDER).glob("*.lap"))
    laps = [lap for lap in found if lap and lap.steps > 0 and lap.seconds > 0]
    if not laps:
        return None
    digests = sorted(lap.weights or "" for lap in laps)
    slowest = max(laps, key=lambda lap: lap.seconds / lap.steps)
    return replace(slowest, weights=" ".join(digests) if all(digests) else None)


def _slim(record: Path) -> None:
    with contextlib.suppress(OSError):
        for path in record.rglob("*"):
            if path.is_file() and path.stat().st_size > LARGEST_FILE:
                path.unlink()
