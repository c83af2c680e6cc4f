"""Counts the failures of many jobs by host and by cause."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchmedic.model.findings import Action, Diagnosis
from torchmedic.model.grouping import grouped
from torchmedic.model.host_tally import CauseCount, HostCount, HostTally

NOT_THE_HOST: tuple[Action, ...] = ("fix-code", "fix-data", "none")
Z = 1.96  # for a confidence of 95%


class JobRun(NamedTuple):
    """A run of a job. Those with the same key are its steps and its attempts."""

    key: str
    diagnosis: Diagnosis
    hosts: tuple[str, ...]  # all that it ran on, or none if that is not known


class Failure(NamedTuple):
    code: str
    action: Action
    hosts: tuple[str, ...]


def tally(runs: Iterable[JobRun], gaps: Sequence[str] = ()) -> HostTally:
    """Each job counts once for a host, however often it was started again."""
    jobs = grouped(runs, lambda run: run.key).values()
    ran, failed, at_fault = Counter[str](), Counter[str](), Counter[str]()
    codes: dict[str, Counter[str]] = defaultdict(Counter)
    met_on: dict[str, Counter[str]] = defaultdict(Counter)
    actions: dict[str, Counter[Action]] = defaultdict(Counter)
    failed_jobs = 0
    for job in jobs:
        failures = [failure for run in job for failure in _failures(run)]
        met = {(each.code, host) for each in failures for host in each.hosts}
        blamed = {
            (f.code, host) for f in failures if f.action not in NOT_THE_HOST for host in f.hosts
        }
        hosts = {host for _, host in met}.union(*(map(_short, run.hosts) for run in job))
        ran.update(hosts)
        failed.update(hosts if failures else ())
        at_fault.update({host for _, host in blamed})
        failed_jobs += bool(failures)
        for code, host in blamed:
            codes[host][code] += 1
        for code, host in met:
            met_on[code][host] += 1
        for code, action in {each.code: each.action for each in failures}.items():
            actions[code][action] += 1
    by_host = (
        HostCount(host=h, jobs=n, failed=failed[h], at_fault=at_fault[h], codes=_ranked(codes[h]))
        for h, n in ran.items()
    )
    by_cause = (
        CauseCount(code=c, action=n.most_common()[0][0], jobs=n.total(), hosts=_ranked(met_on[c]))
        for c, n in actions.items()
    )
    return HostTally(
        jobs=len(jobs),
        failed=failed_jobs,
        without_hosts=sum(not any(run.hosts for run in job) for job in jobs),
        hosts=tuple(sorted(by_host, key=_suspicion)),
        causes=tuple(sorted(by_cause, key=lambda cause: (-cause.jobs, cause.code))),
        gaps=tuple(gaps),
    )


def _failures(run: JobRun) -> list[Failure]:
    """The first error of each attempt. A fault of all ranks has a host only on a single node."""
    errors = [each for each in run.diagnosis.findings if each.severity == "error"]
    if not errors and run.diagnosis.outcome == "hung":  # an unproven deadlock is only a warning
        errors = [each for each in run.diagnosis.findings if each.code == "stalled"]
    outcomes = {run.diagnosis.outcome, *(each.outcome for each in run.diagnosis.sources)}
    if not errors or outcomes.isdisjoint(("failed", "hung")):
        return []
    failures = []
    for first, *_ in grouped(errors, lambda finding: finding.source).values():
        is_local = len(run.hosts) == 1 and first.code != "preempted"
        host = first.host or (run.hosts[0] if is_local else None)
        failures.append(Failure(first.code, first.action, (_short(host),) if host else ()))
    # Equal findings of several attempts were merged, and only their verdicts keep the hosts.
    known = {each.code: each.action for each in failures}
    for verdict in run.diagnosis.sources:
        if verdict.host and verdict.codes[0] in known:
            code = verdict.codes[0]
            failures.append(Failure(code, known[code], (_short(verdict.host),)))
    return failures


def _short(host: str) -> str:
    """Slurm's name for it. torchrun adds the domain."""
    return host if host.replace(".", "").isdecimal() else host.partition(".")[0]


def _ranked(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])))


def _suspicion(count: HostCount) -> tuple[float, float, str]:
    return (
        -_least_rate(count.at_fault, count.jobs),
        -_least_rate(count.failed, count.jobs),
        count.host,
    )


def _least_rate(failures: int, jobs: int) -> float:
    """The lower end of Wilson's interval, so that 1 of 1 comes after 9 of 12."""
    spread = Z * math.sqrt(failures * (jobs - failures) / jobs + Z * Z / 4)
    return (failures + Z * Z / 2 - spread) / (jobs + Z * Z) if failures else 0.0
