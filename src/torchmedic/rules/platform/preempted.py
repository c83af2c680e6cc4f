"""The job was stopped from outside.

A scheduler ended it, at its time limit, for a job of higher priority or because a node failed; or
it got a signal: SIGHUP when its terminal closed, SIGTERM from `kill`, `docker stop` or a
shutdown. The tracebacks that follow only show the job being taken down.

A stop can itself be a consequence: a job that hangs runs into its time limit, and a launcher stops
every node when one has failed. If an error comes first, torchmedic reports that as the cause.
A crash that only follows the signal, as in a handler that saves a checkpoint, is listed as its
consequence. Ctrl-C is not reported.

Save checkpoints regularly, and resume from them. `sbatch --signal=USR1@120 --requeue` gives two
minutes' notice to what `srun` started, which must handle SIGUSR1 or is ended by it. torchrun passes
it on only if `--signals-to-handle` names it, and kills its ranks after `--shutdown-timeout` seconds
(default 30). Run interactive jobs in `tmux`: torchrun handles SIGHUP itself, so `nohup` does not
protect it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchmedic.analysis import signals
from torchmedic.analysis.error_matches import all_lines, ended_well, quoted
from torchmedic.analysis.message_text import first_group
from torchmedic.model import wording
from torchmedic.model.facts import SlurmStop, Stack, Terminated
from torchmedic.model.findings import Action, Confidence
from torchmedic.probe.schema.base import Fact
from torchmedic.rules import Claim, Effect, Evidence, Exit, Line, Raised, claim, rule

RECEIVED = (
    r"Received (?:Signals\.)?(\w{1,10}) death signal|Process \d{1,10} got signal: (\d{1,2})\b"
    r"|is killed by signal: (Hangup)|Received (SIGTERM): 15"
)
TAKEN_DOWN = rf"{RECEIVED}|SIGTERMException|is killed by signal: Terminated|exited unexpectedly"
# Crashes and SIGKILL have their own diagnoses, and Ctrl-C needs none.
CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")
NOT_A_STOP = ("", "SIGINT", "SIGKILL", *CRASHES)
WARNINGS = ("SIGUSR1", "SIGUSR2")
HANDLER_NAME = r"(?i)sigterm|(?:on|handle)_?(?:sig|term)|(?:sig|signal|term)_?handler|preempt"
RESUME = "Resume from the last checkpoint."
ASK_FOR_NOTICE = (
    "`sbatch --signal=USR1@120 --requeue` gives the job two minutes to save one, if `srun` starts "
    "it and it handles SIGUSR1. torchrun dies of that signal without "
    "`--signals-to-handle=SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout=120`."
)
MAY_FOLLOW = (Effect.ENDS_RANK, Effect.STALLS_RANK)


class StopReason(NamedTuple):
    title: str
    explanation: str
    fix: tuple[str, ...]
    follows: tuple[Effect, ...] = ()
    confidence: Confidence = "confirmed"
    action: Action | None = None
    if_repeated: Action = "requeue"  # where it strikes has nothing to do with the job


@rule(
    "preempted",
    action="requeue",
    anchors=(
        *(" CANCELLED AT ", "PBS: job killed", "TERM_RUNLIMIT", "TERM_PREEMPT", "SpotInterruption"),
        *("MaxRuntimeExceeded", "DeadlineExceeded", " Evicted", " Preempting", " death signal"),
        *("got signal: ", "signal: Hangup", "Received SIGTERM: 15"),
    ),
    refines=("worker-killed", "rank-killed"),
    leads_to=(Effect.ENDS_WORKER,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    if ended_well(evidence):
        return
    notices = signals.scheduler_stops(evidence)
    received = _signals_received(evidence)
    if any(name in WARNINGS for _, name in received):
        # `srun -K` cancels the step once the warning has ended its first task.
        notices = [each for each in notices if not _is_step_without_reason(each)]
    if notices:
        # Of a step's and a job's notice, only one may give the reason.
        first: Fact = (notice := max(notices, key=_tells))
        stop = _by_scheduler(notice)
    elif received and not signals.interrupted(evidence):
        first, stop = received[0][0], _by_signal(received[0][1])
    else:
        return
    consequences = _consequences(evidence, first)
    made = claim(
        first,
        *notices,
        *(fact for fact, _ in received),
        *consequences,
        title=stop.title,
        explanation=[
            stop.explanation,
            "The errors after it only show the job being taken down."
            if any(isinstance(fact, Raised) and fact is not first for fact in consequences)
            else "",
        ],
        fix=stop.fix,
        confidence=stop.confidence,
        located=False,
        ranks=(),
        quotes=quoted(_notice_alone(first)),
        follows=() if _came_first(evidence, first, consequences) and notices else stop.follows,
        action=stop.action,
        if_repeated=stop.if_repeated,
    )
    # srun also ends a step because a task has failed, whose traceback may be printed later.
    is_outside = evidence.of(Terminated) or not notices or any(_tells(notice))
    yield replace(made, led_to=tuple(_crashes_after(evidence, first) if is_outside else ()))


def _tells(notice: Line | SlurmStop) -> tuple[bool, bool]:
    """Rank a notice: it gives a reason, and it is about the whole job."""
    if isinstance(notice, SlurmStop):
        return bool(notice.reason), True
    return "DUE TO" in notice.text, _cancelled(notice) == "JOB"


def _is_step_without_reason(notice: Line | SlurmStop) -> bool:
    return isinstance(notice, Line) and not any(_tells(notice)) and _cancelled(notice) == "STEP"


def _cancelled(notice: Line) -> str:
    """Return "JOB" or "STEP" for Slurm's notice, whatever the job printed before it in the line."""
    return first_group(signals.SLURM_STOP, notice.text)


def _crashes_after(evidence: Evidence, stop: Fact) -> Iterator[Fact]:
    """List what went wrong only while the job was being taken down.

    In a log, a later exception may be the next run's, unless a signal's handler raised it or the
    stopped processes' end is reported only after it.
    """
    was_seen_first = bool(evidence.of(Terminated))
    ends: list[Stack | Exit] = [*evidence.of(Stack), *evidence.of(Exit)]
    for fact in ends:
        # Nothing records when a rank was killed, or left by itself.
        is_timed = isinstance(fact, Stack) or fact.of == "job" or signals.signal_of(fact) in CRASHES
        if is_timed and (was_seen_first or signals.comes_after(fact, stop)):
            yield fact
    later = [ended for ended in evidence.of(Exit) if signals.comes_after(ended, stop)]
    first_end = min(later, key=lambda ended: ended.origin.line or 0, default=None)
    for last in evidence.of(Raised):
        names = (frame.function for link in last.chain() for frame in link.frames)
        in_handler = any(re.search(HANDLER_NAME, name) for name in names)
        is_dying = in_handler or (first_end and signals.comes_after(first_end, last))
        if was_seen_first or (is_dying and signals.comes_after(last, stop)):
            yield from last.chain()


def _signals_received(evidence: Evidence) -> list[tuple[Fact, str]]:
    matches: list[tuple[Fact, re.Match[str]]] = [
        *evidence.lines(RECEIVED),
        *evidence.errors(RECEIVED),
    ]
    named = [(fact, _signal_named(next(filter(None, match.groups())))) for fact, match in matches]
    for ended in evidence.of(Exit):
        if ended.of == "job" or (signals.ended_whole_job(evidence, ended) and not ended.requested):
            named.append((ended, signals.signal_of(ended)))
    named += ((fact, "SIGTERM") for fact in evidence.of(Terminated))
    warned = [(ended, signals.signal_of(ended)) for ended in signals.exits_by(evidence, *WARNINGS)]
    return [
        (fact, name)
        for fact, name in (*warned, *named)
        if name not in NOT_A_STOP or (name == "SIGKILL" and getattr(fact, "requested", False))
    ]


def _signal_named(word: str) -> str:
    if word.isdecimal():
        return wording.signal_name(int(word))
    return "SIGHUP" if word == "Hangup" else word


def _notice_alone(fact: Fact) -> Fact:
    """Cut off what stands before Slurm's notice, which it writes into an unfinished line."""
    if isinstance(fact, Line) and (start := fact.text.find("slurmstepd")) > 0:
        return Line(text=fact.text[start:], origin=fact.origin)
    return fact


def _consequences(evidence: Evidence, stop: Fact) -> list[Fact]:
    """List what the signal itself raised or ended. Any other error is left to its own rule."""
    errors = [
        last
        for last in evidence.of(Raised)
        if last.fatal and not signals.comes_after(stop, last)
        if any(
            re.search(TAKEN_DOWN, link.text) or link.calls("_terminate_process_handler")
            for link in last.chain()
        )
        or (last.passes("distributed/elastic/") and last.own_frame is None)
    ]
    ends = signals.exits_by(evidence, "SIGTERM", "SIGHUP", "SIGKILL")
    return [*errors, *(ended for ended in ends if not signals.came_before(ended, [stop]))]


def _came_first(evidence: Evidence, stop: Fact, consequences: list[Fact]) -> bool:
    """Say whether the job's errors all came later, so that none of them can be the cause."""
    explained = set(map(id, consequences))
    others = [raised for raised in signals.job_errors(evidence) if id(raised) not in explained]
    stated = isinstance(stop, Line) and "DUE TO" in stop.text and "TASK FAILURE" not in stop.text
    earlier = any(signals.comes_after(stop, line) for line in all_lines(evidence, "[Ww]atchdog"))
    later = all(signals.comes_after(raised, stop) for raised in others)
    return stated and bool(others) and later and not earlier


def _by_scheduler(notice: Line | SlurmStop) -> StopReason:
    if isinstance(notice, SlurmStop):
        return _by_reason(f"job {notice.job}", notice.reason, slurm=True)
    reason = first_group(r"DUE TO ([A-Z ]{1,40}[A-Z])", notice.text) or ""
    if slurm := re.search(signals.SLURM_STOP, notice.text):
        where = f" on {slurm['host']}" if slurm["host"] else ""
        return _by_reason(f"{slurm['what'].lower()} {slurm['job']}{where}", reason, slurm=True)
    is_late = re.search(signals.WALLTIME, notice.text)
    return _by_reason("the job", "time limit" if is_late else reason, slurm=False)


def _by_reason(job: str, reason: str, slurm: bool) -> StopReason:
    who = "Slurm" if slurm else "the scheduler"
    if reason.upper() == "TIME LIMIT":
        return StopReason(
            f"{who} stopped {job} at its {reason}",
            "This is not your code, unless the job had stopped making progress before.",
            (f"{RESUME} Ask for more time, or split the run.", ASK_FOR_NOTICE if slurm else ""),
            MAY_FOLLOW,
            if_repeated="more-resources",
        )
    if reason == "NODE FAILURE":
        return StopReason(
            f"{who} stopped {job} for a NODE FAILURE",
            "This is not your code. A node that is named only printed the notice; any of the job's "
            "nodes may be the one that failed.",
            (RESUME, "Ask the administrators which node it was, and `--exclude` it."),
        )
    if reason == "JOB REQUEUE":
        return StopReason(
            f"Slurm put {job} back in the queue (JOB REQUEUE)",
            "Someone ran `scontrol requeue`, or the job's own script did.",
            (f"{RESUME} Make the job do so by itself when it restarts.",),
            MAY_FOLLOW,
        )
    if reason == "PREEMPTION" or not slurm:
        return StopReason(
            f"{who} took the machine back from {job}{f' ({reason})' if reason else ''}",
            "This is not your code: the job was preempted or evicted.",
            (
                f"{RESUME} Make the job do so by itself when it restarts.",
                ASK_FOR_NOTICE if slurm else "",
            ),
        )
    if job.startswith("job") and not reason:
        return StopReason(
            f"{job} was cancelled",
            "Someone ran `scancel`. Slurm gives a reason when it ends a job by itself.",
            ("`sacct -j JOB -o JobID,State%30` says who did.", RESUME),
            MAY_FOLLOW,
            action="none",
        )
    return StopReason(
        f"{who} cancelled {job}",
        "Someone ran `scancel`, or `srun` ended the step because one of its tasks had failed.",
        ("`sacct -j JOB -o JobID,State%30,ExitCode` says who did, or which step failed.", RESUME),
        MAY_FOLLOW,
        action="unknown",
    )


def _by_signal(name: str) -> StopReason:
    if name == "SIGHUP":
        return StopReason(
            "the job was stopped by SIGHUP, most likely because its terminal closed",
            "This is not your code. A dropped SSH connection sends this signal.",
            (
                "Run it in `tmux`, with `setsid`, or as a batch job. `nohup` does not protect "
                "torchrun, which handles SIGHUP itself.",
                RESUME,
            ),
            confidence="likely",
        )
    if name in WARNINGS:
        return StopReason(
            f"the job was ended by {name}, which it does not handle",
            "A scheduler sends this as a warning before it stops a job, as `sbatch --signal` asks. "
            "Without a handler it ends the process at once.",
            (
                f"Handle it with `signal.signal(signal.{name}, ...)`, and save a checkpoint. "
                f"torchrun needs `--signals-to-handle=SIGTERM,SIGINT,{name}` too.",
                RESUME,
            ),
            if_repeated="fix-code",
        )
    if name == "SIGXCPU":
        return StopReason(
            "the job was stopped by SIGXCPU: it used up its limit of CPU time",
            "Login nodes often set such a limit; `ulimit -t` shows it.",
            ("Run it on a compute node, or raise the limit.",),
            action="more-resources",
        )
    return StopReason(
        f"the job was stopped by {name}",
        "A scheduler, a container runtime, a shutdown or a person sends this; nothing here says "
        "which. On several nodes, it also follows another node's failure.",
        ("Look for the reason in the scheduler's or the system's log.", RESUME),
        MAY_FOLLOW,
    )
