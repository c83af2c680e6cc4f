"""Compares the traces of one job's ranks, and words what all findings on a trace share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean, median_low

from msgspec import Struct

from torchmedic.analysis.ranks import ranks_of
from torchmedic.analysis.timing.profile_rows import duration
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Quote
from torchmedic.model.traces import Caller, ProfilerTrace, Step
from torchmedic.probe.schema.base import Frame

MIN_SECONDS = 0.002  # of a step; the profiler's own cost blurs anything shorter
MIN_LAG = 0.15  # of a step; lower than for a sampled run, because a trace misses nothing
SAME_PACE = 1.25  # ranks that wait for each other take equally long over a step


class Waste(Struct, frozen=True):
    """The trace in which a fault costs most."""

    trace: ProfilerTrace
    seconds: float  # of a mean step
    alike: list[ProfilerTrace]  # of its job, those with the same fault; it is the first
    job: list[ProfilerTrace]
    among_other_jobs: bool

    @property
    def share(self) -> float:
        return min(self.seconds / self.trace.step_seconds, 1.0)

    @property
    def ranks(self) -> set[int]:
        """None is at fault if all are, or if there is no other to compare it with."""
        return ranks_of(self.alike) if len(self.alike) < len(self.job) else set()

    @property
    def whole(self) -> str:
        return "each step" if self.trace.marked else "the trace"

    @property
    def each(self) -> str:
        return " a step" if self.trace.marked else ""

    @property
    def saving(self) -> str:
        total = duration(self.trace.step_seconds)
        whole = f"a {total} step" if self.trace.marked else f"the trace's {total}"
        return f"A fix saves at most {duration(self.seconds)} of {whole}."

    @property
    def whose(self) -> str:
        if len(self.job) < 2:
            return f"This is from {self.trace.origin.source}." * self.among_other_jobs
        own, others = wording.ranks(self.trace.origin.ranks), ranks_of(self.alike[1:])
        rest = f"It also happens on {wording.ranks(others)}" if others else "No other rank has this"
        file = f", in {self.trace.origin.source}" * self.among_other_jobs
        return f"These figures are from {own}{file}. {rest}."

    def quotes(self, event: str) -> list[Quote]:
        return [Quote(text=event, source=self.trace.origin.source)] if event else []


class TraceLag(Struct, frozen=True):
    slow: list[ProfilerTrace]  # the slowest first
    others: list[ProfilerTrace]
    seconds: float  # what the others wait for the slowest in a step
    part: str  # where the slowest spends most of that


def jobs(evidence: Evidence) -> list[list[ProfilerTrace]]:
    """Traces belong together if they show the same steps on different ranks of one world."""
    found: list[list[ProfilerTrace]] = []
    open_jobs: dict[
        tuple[int | None, bool], list[tuple[set[int], set[int], list[ProfilerTrace]]]
    ] = {}
    for trace in evidence.of(ProfilerTrace):
        rank, numbers = trace.origin.rank, {step.number for step in trace.steps}
        candidates = open_jobs.setdefault((trace.world, trace.on_gpu), [])
        for ranks, common, job in candidates if rank is not None else ():
            if rank is not None and rank not in ranks and common & numbers:
                ranks.add(rank)
                common &= numbers
                job.append(trace)
                break
        else:
            found.append([trace])
            if rank is not None:
                candidates.append(({rank}, numbers, found[-1]))
    return found


def wastes(evidence: Evidence, seconds: Callable[[ProfilerTrace], float]) -> Iterator[Waste]:
    """Each job's, the worst first. `seconds` gives 0 for a trace without the fault."""
    found, every = [], jobs(evidence)
    for job in every:
        costs = [(cost, trace) for trace in job if (cost := seconds(trace)) > 0]
        costs.sort(key=lambda pair: -pair[0] / pair[1].step_seconds)
        if costs:
            alike = [trace for _, trace in costs]
            found.append(Waste(alike[0], costs[0][0], alike, job, len(every) > 1))
    return iter(sorted(found, key=lambda waste: -waste.share))


def usual_share(steps: Iterable[Step], seconds: Callable[[Step], float]) -> float:
    """A median, so that a slow first step accuses nobody."""
    return median_low([seconds(step) / step.seconds for step in steps if step.seconds] or [0.0])


def aligned(job: list[ProfilerTrace]) -> list[list[Step]]:
    """For each rank, the steps that all of them show."""
    common = set.intersection(*({step.number for step in trace.steps} for trace in job))
    by_number = ({step.number: step for step in trace.steps} for trace in job)
    return [[steps[number] for number in sorted(common)] for steps in by_number]


def exposed(step: Step) -> float:
    return step.parts.get("communication", 0.0)


def lag_in(job: list[ProfilerTrace]) -> TraceLag | None:
    """The rank that arrives last waits least, so its collectives are the shortest."""
    job = [trace for trace in job if trace.complete and trace.marked]
    if len(job) < 2:
        return None
    rows = aligned(job)
    lengths = [median_low(step.seconds for step in row) for row in rows]
    if max(lengths) > SAME_PACE * min(lengths):
        return None
    # The upper quartile, because most ranks may be slow.
    usual = [sorted(map(exposed, steps))[-1 - len(job) // 4] for steps in zip(*rows, strict=True)]
    leads = [
        median_low(wait - exposed(step) for wait, step in zip(usual, row, strict=True))
        for row in rows
    ]
    least = max(MIN_LAG * min(lengths), MIN_SECONDS)
    order = sorted(range(len(job)), key=lambda index: -leads[index])
    slow = [job[index] for index in order if leads[index] >= least]
    others = [trace for trace, lead in zip(job, leads, strict=True) if lead < least]
    if not slow or not others:
        return None
    parts = [name for name in slow[0].steps[0].parts if name != "communication"]
    part = max(parts, key=lambda name: slow[0].part(name) - mean_part(others, name))
    return TraceLag(slow, others, leads[order[0]], part)


def mean_part(traces: list[ProfilerTrace], name: str) -> float:
    return fmean(trace.part(name) for trace in traces)


def located(caller: Caller | None) -> Frame | None:
    return caller.frame if caller and caller.line_is != "unrelated" else None


def in_function(caller: Caller | None) -> str:
    """For a caller whose line the trace does not know."""
    if caller is None or caller.line_is == "call":
        return ""
    function = caller.frame.function
    return f" in {caller.frame.file}" if function == "<module>" else f" in `{function}`"


def number(value: float) -> str:
    """A count in a mean step."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")
