"""The loader's workers are started anew for each epoch, and that takes much of the run.

A DataLoader ends its workers when an epoch ends. On Windows and macOS each new one starts Python,
imports torch and unpickles the dataset, which takes seconds. With short epochs, more workers then
make the run slower.

Set `persistent_workers=True`, and build the loader once, outside the loop. Persistent workers
keep their copy of the dataset, so they do not see changes made to it between epochs, and the
shuffled order differs from the second epoch on. Data that is already in memory needs no workers.

`torchmedic run` times each start until the first worker is ready, and leaves out the first start
of each loader. It warns if they take 15% of a long run, or 50% of one that loses only a second.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.model import wording
from torchmedic.model.profiles import Hotspot
from torchmedic.model.units import duration
from torchmedic.probe.schema.waste import Respawns
from torchmedic.rules import Claim, Evidence, claim, place, rule
from torchmedic.rules.speed import _profile_rows, _waste
from torchmedic.rules.speed._profile_rows import Cost, ProfileRows

MIN_SHARE = 0.15
MIN_EPOCHS = 3  # one loader for training and one for validation start twice anyway
MIN_STARTS = 20  # if epochs are not known; few desktops start this many workers at once
MAX_START_SECONDS = 10.0  # for one worker; a longer wait is the data's own cost
SAME_WORK = 0.1  # two profiles whose calls differ by less are of the same job
THRESHOLD = _waste.Threshold(seconds=1.0, short_share=0.5, long_share=MIN_SHARE)
SLOW_START = 0.2  # seconds; forking takes less, and only many such starts add up
FORK_THRESHOLD = _waste.Threshold(seconds=1.5, short_share=0.6, long_share=MIN_SHARE)
SPAWNS = r"_winapi\.CreateProcess\}|popen_spawn_\w+\.py:__init__$|:spawnv_passfds$"
FORKS = r"posix\.fork\}"
EPOCHS = r"(?:^|data/)dataloader\.py:_get_iterator$"
SHUTDOWN = r"(?:^|data/)dataloader\.py:_shutdown_workers$"
JOINS = r"_winapi\.WaitForSingleObject\}"


@rule("worker-respawn", refines=("input-bound",), outcome="degraded")
def diagnose(evidence: Evidence) -> list[Claim]:
    sources = _from_live_run, _predicted, _from_profiles
    return _waste.best_source(evidence, "worker-respawn", *sources)


def _from_live_run(evidence: Evidence) -> Iterator[Claim]:
    facts = [fact for fact in evidence.of(Respawns) if _matters(fact)]
    if not facts:
        return
    fact = max(facts, key=_waste.share_of)
    yield claim(
        *facts,
        title=f"{_waste.share_of(fact):.0%} of {_waste.run_name(fact.span)} goes to restarting "
        f"{_workers(fact)} for each epoch",
        explanation=[
            f"This loader's workers were started {fact.starts:,} times. Ending workers and "
            f"waiting for new ones takes {_waste.seconds_of_run(fact)}.",
            _why_slow(fact),
        ],
        fix=_live_fix(fact),
        severity="warning",
        at=fact.built,
        label="built anew each time" if fact.rebuilt else "its workers end with each epoch",
        related=[
            place(fact.loop, "the job waits for them here"),
            *(place(other, "this one restarts too") for other in fact.other_loaders[:2]),
        ],
        share=_waste.share_of(fact),
        ranks=_waste.ranks_at_fault(facts),
    )


def _matters(fact: Respawns) -> bool:
    span, quiet = fact.span, fact.quiet_seconds
    if quiet <= 0 or fact.starts < 2:
        return False
    slow = quiet >= SLOW_START * (fact.starts - 1)
    if span.cut_short and not slow and quiet < SLOW_START:
        return False
    rest = max(_waste.other_seconds(fact), 0.0)
    return (THRESHOLD if slow else FORK_THRESHOLD).is_met(span, quiet, quiet / (quiet + rest))


def _predicted(evidence: Evidence) -> Iterator[Claim]:
    """Predict the cost for a profile that ended within the first epoch, from its one start."""
    for fact in evidence.of(Respawns):
        span, start = fact.span, fact.first_seconds
        once = span.cut_short and fact.starts == 1 and not fact.persistent
        if not (once and fact.epoch_batches and span.batches > 0 and start >= SLOW_START):
            continue
        epoch = fact.epoch_batches * span.seconds / span.batches
        if (share := start / (start + epoch)) >= THRESHOLD.short_share:
            yield claim(
                fact,
                title=f"each further epoch will spend about {share:.0%} of its time restarting "
                f"{_workers(fact)}",
                explanation=[
                    f"The first start took {duration(start)}. At the speed of the profiled steps, "
                    f"an epoch's {fact.epoch_batches:,} batches take {duration(epoch)}.",
                    _why_slow(fact),
                ],
                fix=_live_fix(fact),
                severity="warning",
                confidence="likely",
                at=fact.built,
                label="its workers end with each epoch",
                share=share,
                ranks=(),
            )
            return


def _workers(fact: Respawns) -> str:
    return wording.count(fact.workers, "loader worker")


def _why_slow(fact: Respawns) -> str:
    if fact.method not in ("spawn", "forkserver"):
        return ""
    return f"Under `{fact.method}` each one imports your script, and unpickles the dataset."


def _live_fix(fact: Respawns) -> list[str]:
    setting = _waste.option("persistent_workers=True", fact.built)
    if not fact.rebuilt:
        keep = f"Set {setting}."
    elif fact.persistent:
        keep = "Build the loader once, outside the loop: `persistent_workers` ends with its loader."
    else:
        keep = f"Build the loader once, outside the loop, and set {setting}."
    return [
        f"{keep} If samples are cheap, `num_workers=0` does as well.",
        "Persistent workers miss later changes to the dataset, and the shuffled order differs "
        "from the second epoch on.",
    ]


def _from_profiles(evidence: Evidence) -> Iterator[Claim]:
    profiles = _profile_rows.profiles_of(evidence, "functions")
    for table in profiles:
        starts = table.outermost(SPAWNS) or table.outermost(FORKS)
        fetches = _fetches(evidence, table, profiles)
        epochs = table.outermost(EPOCHS).calls or len(_profile_rows.stalls(fetches))
        cost = _restarting(table, starts)
        each_epoch = MIN_EPOCHS <= epochs <= (starts.calls or epochs)
        repeated = each_epoch if epochs else starts.calls >= MIN_STARTS
        if repeated and cost.share >= MIN_SHARE and table.matching(_profile_rows.TORCH):
            yield _profile_claim(table, profiles, cost, starts, epochs, fetches)
            return


def _restarting(table: ProfileRows, starts: Cost) -> Cost:
    """Add up starting and ending workers. Spawned ones also keep the first batch waiting."""
    parts = [table.outermost(EPOCHS) or starts, table.outermost(SHUTDOWN) or table.summed(JOINS)]
    waiting = table.outermost(_profile_rows.LOADER_NEXT) or table.summed(_profile_rows.BLOCKED)
    if table.matching(SPAWNS) and waiting.seconds <= MAX_START_SECONDS * starts.calls:
        # The workers are shut down from within the last fetch.
        parts = (
            [parts[0], waiting] if table.matching(_profile_rows.LOADER_NEXT) else [*parts, waiting]
        )
    seconds = sum(part.seconds for part in parts)
    # Where restarting is most of the wait for data, that wait is no fault of its own.
    explained = [waiting] if seconds >= waiting.seconds / 2 else []
    rows = (row for part in parts + explained for row in part.rows)
    return table.cost(rows, seconds, starts.calls)


def _fetches(
    evidence: Evidence, table: ProfileRows, profiles: list[ProfileRows]
) -> tuple[Hotspot, ...]:
    """Return the loader's rows in the operator tables that bottleneck prints after this one."""
    later = [
        other
        for other in (*profiles, *_profile_rows.profiles_of(evidence, "operators"))
        if other.source == table.source and other.start > table.start
    ]
    rows: list[Hotspot] = []
    for other in sorted(later, key=lambda other: other.start):
        if other.profile.of == "functions":
            break
        rows += other.matching(_profile_rows.LOADER_OPERATOR)
    return tuple(rows)


def _baseline(table: ProfileRows, profiles: list[ProfileRows]) -> ProfileRows | None:
    """Find a faster profile of the same job that starts no workers."""
    calls = {(row.file, row.name): row.calls for row in table.rows}
    for other in profiles:
        shared = [row for row in other.rows if (row.file, row.name) in calls]
        same = sum(abs(r.calls - calls[r.file, r.name]) <= SAME_WORK * r.calls for r in shared)
        faster = other.profile.seconds and other.seconds < table.seconds
        if faster and 2 * same > len(other.rows) and not other.matching(f"{SPAWNS}|{FORKS}"):
            return other
    return None


def _profile_claim(
    table: ProfileRows,
    profiles: list[ProfileRows],
    cost: Cost,
    starts: Cost,
    epochs: int,
    fetches: tuple[Hotspot, ...],
) -> Claim:
    baseline = _baseline(table, profiles)
    workers = starts.calls // epochs if epochs else 0
    who = f"{workers} loader workers" if workers > 1 else "the loader's workers"
    times = f"{epochs:,} times" if epochs else "for each epoch"
    return claim(
        *cost.rows,
        *fetches,
        title=f"restarting {who} makes the run {duration(table.seconds - baseline.seconds)} slower"
        if baseline
        else f"up to {cost.share:.0%} of {table.whole} goes to restarting {who}",
        explanation=[
            f"They are started anew {times}"
            + (f": {starts.calls:,} process starts." if starts else ".")
            + f" Starting, awaiting and ending them takes {table.of_total(cost)}.",
            f"Another profile of the same work starts none and takes {duration(baseline.seconds)}."
            if baseline
            else "",
        ],
        fix=[
            "Set `persistent_workers=True` and build the loader once"
            + (", or keep `num_workers=0`." if baseline else ".")
        ],
        severity="warning",
        confidence="likely" if epochs or baseline else "possible",
        share=cost.share,
        quotes=(starts or cost).quotes,
    )
