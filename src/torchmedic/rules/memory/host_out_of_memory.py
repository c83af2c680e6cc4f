"""The machine or the job's limit ran out of RAM.

This is main memory, not the GPU's. It shows in three ways:

- An allocation is refused: `DefaultCPUAllocator`, `MemoryError`, `std::bad_alloc`, a failed
  `fork`, or Windows's "paging file is too small".
- The kernel, Slurm, Kubernetes or Ray says that it killed a process for its memory.
- The process just ends with `Killed` (SIGKILL, status 137). Memory is the usual reason, but not
  the only one: `dmesg -T | grep -i oom` or `sacct -j JOB -o State,MaxRSS` settles it.

Every rank and every loader worker can hold its own copy of the dataset, and every rank that
loads a checkpoint holds all of it. Read data lazily or memory-mapped, use fewer workers, or ask
for more memory.

Under `torchmedic run` the finding says what held the memory: at the error itself, or at the last
measurement before a kill.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import signals
from torchmedic.analysis.known_errors import KnownErrors, known_matches, tagged
from torchmedic.analysis.memory.holders import usage_of, with_holders
from torchmedic.analysis.memory.sizes import GIB
from torchmedic.analysis.message_text import first_group
from torchmedic.analysis.ranks import ranks_of
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, Exit, claim, error_matches, rule
from torchmedic.rules.memory._host_message import ALLOCATION_FAILED, bytes_asked, request_in

ABSURD_BYTES = 256 * GIB  # more in one array than most machines have in all
USE_LESS = (
    "Use less: read the data lazily or memory-mapped, and lower `num_workers` and "
    "`prefetch_factor`. Each rank and worker can hold its own copy."
)
IF_IT_GROWS = "If usage climbs from step to step, look for a list that keeps tensors or batches."
PINNING = ("pin_memory", "pin_memory_batch")
MAY_FOLLOW = (Effect.GROWS_MEMORY, Effect.ENDS_RANK, Effect.STALLS_RANK)
# For each thing that kills for memory: its message, its name, and how to get more from it.
KILLERS = (
    (
        r"oom[-_]kill event|tasks? [\d,-]{1,40}: Out Of Memory|[Ee]xceeded \w{3,4} memory limit",
        "Slurm",
        "Ask for more with `--mem`; `sacct -j JOB -o MaxRSS,ReqMem` shows the peak.",
    ),
    (r'OOMKilled(?!"?[:=] ?false)', "the container runtime", "Raise the container's memory limit."),
    (
        r"node running low on memory|killed due to memory pressure",
        "Ray",
        "Run fewer tasks on each node, or use nodes with more memory.",
    ),
    (r"crashed after using all available RAM", "Colab", "Choose a runtime with more RAM."),
    (r"TERM_MEMLIMIT|PBS: job killed: v?mem", "the scheduler", "Ask for more memory for the job."),
    (
        r"[Oo]ut of memory: Kill(?:ed)? process \d|invoked oom-killer",
        "the kernel",
        "Use a machine, or a limit, with more memory.",
    ),
)


@rule(
    "host-out-of-memory",
    anchors=(
        *("oom-kill", "oom_kill", "Out Of Memory", "memory limit", "OOMKilled", "of memory: Kill"),
        *("running low on memory", "due to memory pressure", "TERM_MEMLIMIT", "PBS: job killed"),
        *("DefaultCPUAllocator", "bad_alloc", "paging file is too small", "[Errno 12]"),
        *("WinError 1455", "-4:Insufficient memory", "using all available RAM"),
    ),
    refines=(
        *("rank-killed", "sample-load-error", "collate-mismatch", "library-mismatch"),
        "gpu-out-of-memory",
    ),
    leads_to=(Effect.ENDS_WORKER,),
    follows=(Effect.GROWS_MEMORY,),
    takes_known_errors=True,
)
def diagnose(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    kills = signals.deaths_by(evidence, "SIGKILL")
    pinning = known_matches(evidence, tagged(known, "pinning"))
    stated = [
        *(match.claim(located=False) for match in known_matches(evidence, tagged(known, ""))),
        *(_not_allocated(evidence, seen) for seen in error_matches(evidence, ALLOCATION_FAILED)),
        *(match.claim() for match in pinning if match.error.calls(*PINNING)),
        *_killed_for_memory(evidence, kills),
    ]
    yield from stated
    lone = [ended for ended in kills if signals.ended_whole_job(evidence, ended)]
    # After a stop or an error, SIGKILL is only the clean-up of the remaining processes.
    if not lone or stated or signals.scheduler_stops(evidence):
        return
    errors = signals.job_errors(evidence)
    if not errors:
        yield with_holders(_unexplained_kill(evidence, lone, MAY_FOLLOW), evidence, on_host=True)
    # A shell prints "Killed" for the command that it waited for, so later errors are another run's.
    elif lone[0].text.endswith("Killed") and all(signals.comes_after(e, lone[0]) for e in errors):
        yield _unexplained_kill(evidence, lone[:1], ())


def _not_allocated(evidence: Evidence, seen: ErrorMatch) -> Claim:
    text = seen.fact.text
    count, size = bytes_asked(text), request_in(text)
    shape = first_group(r"with shape (\([\d, ]{1,80}\))", text)
    absurd = size is not None and size.bytes >= ABSURD_BYTES
    if absurd:
        title = f"one array of {size} was asked of main memory"
        explanation = "So large a request is more often a wrong shape than a real need."
        fix = [
            "Print the shapes on this line. Look for an unintended broadcast, or a layer sized "
            "from a wrong number.",
            "If the shape is meant, compute it in chunks.",
        ]
    elif seen.calls("_launch") and seen.passes("popen_fork"):
        title = "there was too little main memory left to start another process"
        explanation = "Forking needs room for a copy of the parent, and the parent is large."
        fix = [USE_LESS, IF_IT_GROWS]
    else:
        title = f"main memory ran out{f' on a request for {size}' if size else ''}"
        explanation = (
            "This is the machine's RAM, not the GPU's. The line that failed made the last request, "
            "which need not be the largest."
        )
        fix = ["Lower the batch size if this runs on the CPU.", USE_LESS, IF_IT_GROWS]
    made = seen.claim(
        title=title,
        explanation=[
            explanation,
            f"The array's shape is {shape}." if shape else "",
            f"The request was for {count} bytes." if count else "",
        ],
        fix=fix,
    )
    return made if absurd else with_holders(made, evidence, on_host=True)


def _killed_for_memory(evidence: Evidence, kills: list[Exit]) -> Iterator[Claim]:
    for pattern, killer, ask_for_more in KILLERS:
        every = error_matches(evidence, pattern)
        if not every:
            continue
        text = "\n".join(seen.fact.text for seen in every)
        victim = re.search(r"error: (\S{1,80}): (tasks? [\d,-]{1,40}): Out Of Memory", text)
        who = f"{victim[2]} on {victim[1]}" if victim else "a process of the job"
        made = claim(
            *(seen.fact for seen in every),
            *kills,
            *signals.launcher_errors(evidence),
            title=f"{killer} killed {who} for using too much main memory",
            explanation="This is RAM, not GPU memory. A killed process prints no traceback, so the "
            "line that it had reached is not known.",
            fix=[ask_for_more, USE_LESS, IF_IT_GROWS],
            located=False,
            # The label on a scheduler's line is that of whichever task relayed it.
            ranks=ranks_of(kills),
            quotes=every[0].quotes,
        )
        yield with_holders(made, evidence, on_host=True)
        return


def _unexplained_kill(evidence: Evidence, kills: list[Exit], follows: tuple[Effect, ...]) -> Claim:
    usage = usage_of(evidence, on_host=True)
    memory = usage.room if usage else None
    had_room = memory is not None and memory.free > memory.limit / 2
    why = "most likely for using too much main memory"
    if had_room:
        why = "though it had memory to spare when last measured"
    return claim(
        *kills,
        *signals.launcher_errors(evidence),
        title=f"the process was killed by SIGKILL, {why}",
        explanation=[
            "The kernel's out-of-memory killer sends this signal, and leaves no traceback.",
            "`kill -9` and some time limits look the same, so this is not proven.",
        ],
        fix=[
            "Check with `dmesg -T | grep -i oom`, `sacct -j JOB -o State,MaxRSS` or "
            "`kubectl describe pod`.",
            USE_LESS,
            IF_IT_GROWS,
        ],
        confidence="possible" if had_room else "likely",
        follows=follows,
    )
