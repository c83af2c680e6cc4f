"""Groups profiler traces into jobs, and finds the trace in which a fault costs most."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from msgspec import Struct

from torchmedic.analysis.ranks import ranks_of
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Quote
from torchmedic.model.traces import Caller, ProfilerTrace, TraceStep
from torchmedic.model.units import duration
from torchmedic.probe.schema.base import Frame

MIN_TRACE_SECONDS = 0.002  # of a step; the profiler's own cost blurs anything shorter


class TraceWaste(Struct, frozen=True):
    """What a fault costs in the trace where it costs most, with the phrases that report it."""

    trace: ProfilerTrace
    seconds: float  # in a mean step
    affected: list[ProfilerTrace]  # the job's traces that show the fault, `trace` first
    job: list[ProfilerTrace]
    among_other_jobs: bool

    @property
    def share(self) -> float:
        return min(self.seconds / self.trace.step_seconds, 1.0)

    @property
    def ranks(self) -> set[int]:
        """The ranks at fault. Empty if all are, or if there is no other rank to compare with."""
        return ranks_of(self.affected) if len(self.affected) < len(self.job) else set()

    @property
    def whole(self) -> str:
        return "each step" if self.trace.marked else "the trace"

    @property
    def per_step(self) -> str:
        return " a step" if self.trace.marked else ""

    @property
    def saving(self) -> str:
        total = duration(self.trace.step_seconds)
        whole = f"a {total} step" if self.trace.marked else f"the trace's {total}"
        return f"A fix saves at most {duration(self.seconds)} of {whole}."

    @property
    def source_sentence(self) -> str:
        if len(self.job) < 2:
            return f"This is from {self.trace.origin.source}." * self.among_other_jobs
        own, others = wording.ranks(self.trace.origin.ranks), ranks_of(self.affected[1:])
        rest = f"It also happens on {wording.ranks(others)}" if others else "No other rank has this"
        file = f", in {self.trace.origin.source}" * self.among_other_jobs
        return f"These figures are from {own}{file}. {rest}."

    def quotes(self, event: str) -> list[Quote]:
        return [Quote(text=event, source=self.trace.origin.source)] if event else []


def jobs(evidence: Evidence) -> list[list[ProfilerTrace]]:
    """Group the traces that show the same steps on different ranks of one world."""
    found: list[list[ProfilerTrace]] = []
    open_jobs: dict[object, list[tuple[set[int], set[int], list[ProfilerTrace]]]] = {}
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


def trace_wastes(
    evidence: Evidence, seconds: Callable[[ProfilerTrace], float]
) -> Iterator[TraceWaste]:
    """Yield each job's waste, the worst first. `seconds` gives 0 for a trace without it."""
    found, every = [], jobs(evidence)
    for job in every:
        costs = [(cost, trace) for trace in job if (cost := seconds(trace)) > 0]
        costs.sort(key=lambda pair: -pair[0] / pair[1].step_seconds)
        if costs:
            affected = [trace for _, trace in costs]
            found.append(TraceWaste(affected[0], costs[0][0], affected, job, len(every) > 1))
    return iter(sorted(found, key=lambda waste: -waste.share))


def common_steps(job: list[ProfilerTrace]) -> list[list[TraceStep]]:
    """Return, for each rank, the steps that all the traces show."""
    common = set.intersection(*({step.number for step in trace.steps} for trace in job))
    by_number = ({step.number: step for step in trace.steps} for trace in job)
    return [[steps[number] for number in sorted(common)] for steps in by_number]


def exposed_time(step: TraceStep) -> float:
    """Return the seconds of communication that no computation hides."""
    return step.parts.get("communication", 0.0)


def caller_frame(caller: Caller | None) -> Frame | None:
    return caller.frame if caller and caller.line_is != "unrelated" else None
