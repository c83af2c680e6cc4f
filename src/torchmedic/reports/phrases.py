"""Holds the wording that all report formats share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from torchmedic.model import units, wording
from torchmedic.model.findings import (
    NO_RESULT,
    PROVABLE,
    RETRIES,
    Diagnosis,
    Finding,
    Loss,
    Outcome,
    Place,
    Proof,
    Quote,
    SavedCapsule,
    Since,
    SlurmJob,
    Verdict,
)
from torchmedic.model.grouping import grouped
from torchmedic.probe.schema.profile import SourceLine
from torchmedic.reports import comparison

MAX_RUNS, MAX_MODELS = 8, 3  # whose losses are given
REPLAY_VERDICTS = {"reproduced": "reproduced", "gone": "gone:", "unknown": "could not tell:"}
NEXT_ACTIONS = {
    "requeue": "the same job may succeed if it is run again",
    "exclude-node": "run it again without {host}",
    "more-resources": "it will fail again unless it gets more, or needs less",
}
_CELL = re.compile(r"(?:Cell|Input) In ?\[\d*\]")
_FILES = re.compile(r"(\S*[/\\]\S+?)(?:(?:,| and) (\S+?))?(?: and [\d,]+ more)?: ")


def relative(file: str) -> str:
    try:
        return file.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:  # the job removed the working directory
        return file


def file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def function_of(place: Place | SourceLine) -> str:
    return "" if place.function == "<module>" else place.function


def file_line(file: str, line: int) -> str:
    """Formats "train.py:7", or "Cell In[3], line 7" as a notebook's traceback does."""
    return f"{file}, line {line}" if _CELL.fullmatch(file) else f"{file}:{line}"


def where(place: Place | SourceLine) -> str:
    function = function_of(place)
    return file_line(relative(place.file), place.line) + (f" in {function}" if function else "")


def brief_where(site: Place | SourceLine) -> str:
    """Formats a place without its folder, for a table's narrow column."""
    return file_line(file_name(site.file), site.line)


def nothing_found(diagnosis: Diagnosis) -> str:
    if diagnosis.comparison:
        return comparison.verdict(diagnosis.comparison)
    steps = "" if diagnosis.steps is None else wording.count(diagnosis.steps, "step")
    if diagnosis.outcome in ("failed", "hung"):
        took = steps and f" (it took {steps})"
        return f"the job did not finish{took}, and there is no finding to show"
    if any(gap.startswith(NO_RESULT) for gap in diagnosis.gaps):
        return "the job could not be judged"
    if diagnosis.outcome == "unknown" and diagnosis.steps == 0 and not diagnosis.scan:
        return "no training seen (no backward pass or optimizer step), and no error"
    if diagnosis.outcome == "unknown" and diagnosis.steps:
        return f"no fault found in {steps}, but not all of the run could be seen"
    return f"no fault found in {steps}" if diagnosis.steps else "no fault found"


def losses(diagnosis: Diagnosis) -> list[str]:
    """Says how the loss moved, in one clause for each run."""
    runs = grouped(diagnosis.losses, lambda loss: loss.run)
    clauses = [f"{relative(run)}: " * bool(run) + _moved(own) for run, own in runs.items()]
    if more := len(clauses[MAX_RUNS:]):
        clauses[MAX_RUNS:] = [f"{more:,} more in the JSON report"]
    return clauses


def _moved(own: Sequence[Loss]) -> str:
    first = own[0]
    moves = [f"from {units.figure(each.first)} to {units.figure(each.last)}" for each in own]
    if not first.name:
        if own[1:]:
            moves = [f"{m} (model {each.model or 0})" for m, each in zip(moves, own, strict=True)]
        # Accumulation mostly divides the loss, so the job prints larger figures than these.
        part = f" per backward pass, {first.passes} to a step"
        is_split = first.passes > 1 and not own[1:]
        return f"the loss went {wording.listed(moves, MAX_MODELS)}{part * is_split}"
    span = f"{first.unit}s {first.first_step:,} to {first.last_step:,}"
    span = "" if first.unit == "value" else f" over {span}"
    names = (
        f"{'evaluation ' * (e.evaluation and e.name.lower() == 'loss')}`{e.name}`" for e in own
    )
    others = [f"{name} {move}" for name, move in zip(names, moves, strict=True)]
    others[0] = others[0].removesuffix(moves[0]) + f"went {moves[0]}{span}"
    return ", and ".join(filter(None, [", ".join(others[:-1]), others[-1]]))


def verdicts(sources: Sequence[Verdict]) -> list[tuple[Outcome, str]]:
    """Groups the runs with equal results: ("failed", "a.log and b.log: non-finite")."""
    lines = []
    results = grouped(sources, lambda v: (v.outcome, v.codes, v.step, v.host))
    for (outcome, codes, step, host), alike in results.items():
        names = [relative(each.source) for each in alike]
        # "job.log, run 2 of 3" and "job.log, run 1 of 3" name their file once.
        shared = names[0].rpartition(", ")[0] + ", "
        names[1:] = (name.removeprefix(shared) for name in names[1:])
        nothing = "no finding" if outcome in ("failed", "hung") else "no fault found"
        met = f" at step {step:,}" if step is not None else ""
        result = (wording.listed(codes) or nothing) + met + (f" on {host}" if host else "")
        lines.append((outcome, f"{wording.listed(names, 3)}: {result}"))
    return lines


def module(path: str) -> str:
    """Names a module. A Sequential numbers its children, and a bare number would confuse."""
    return f"layer {path}" if path.isdigit() else path


def gaps(texts: Sequence[str]) -> Iterator[str]:
    """Yields the gaps without the folder that their files share, or a file that was just named."""
    prefixes = [_FILES.match(gap) for gap in texts]
    files = [file for prefix in prefixes if prefix for file in prefix.groups() if file]
    shared = os.path.commonprefix(files)  # noqa: RUF071 (cut back to a whole folder below)
    folder = shared.removesuffix(file_name(shared))
    previous = ""
    for gap, prefix in zip(texts, prefixes, strict=True):
        names = prefix[0] if prefix else ""
        brief = re.sub(rf"(?<!\S){re.escape(folder)}", "", names)
        yield brief * (names != previous) + gap.removeprefix(names)
        previous = names


def quotes(finding: Finding) -> list[Quote]:
    """Returns the quotes that have a line number, or that the finding's text does not hold."""
    prose = finding.title + finding.explanation
    return [quote for quote in finding.evidence if quote.line or f"`{quote.text}`" not in prose]


def hosts(finding: Finding) -> str:
    """Names the hosts, unless only some of the ranks are known to be on the one host."""
    return finding.host or wording.listed(finding.hosts if finding.hosts[1:] else (), 3)


def next_action(diagnosis: Diagnosis) -> str:
    """Says what to do with a job that failed, where that is not to follow a finding's help."""
    if diagnosis.outcome not in ("failed", "hung") or not diagnosis.findings:
        return ""
    first, action = diagnosis.findings[0], diagnosis.action
    advice = NEXT_ACTIONS.get(action, "").format(host=hosts(first) or "that node")
    if first.severity == "error" and first.action in RETRIES and action not in RETRIES:
        advice = "do not requeue it: the attempt before met the same fault at the same step"
    return advice and f"{action}: {advice}"


def slurm_job(job: SlurmJob) -> str:
    array = f" ({job.array} of its array)" if job.array not in (None, job.id) else ""
    step = f", step {job.step}" if job.step else ""
    nodes = f", on {wording.listed(job.nodes, 4)}" if job.nodes else ""
    return f"job {job.id}{array}{step}{nodes}"


def samples(finding: Finding, limit: int = 5) -> str:
    found = finding.samples
    return f"sample{'s' * (len(found) > 1)} {wording.listed(found, limit)}" if found else ""


def verdict(proof: Proof) -> str:
    """Summarises a proof: "2.9x faster, same weights"."""
    weights = {True: ", same weights", False: ", other weights", None: ""}[proof.same_weights]
    return proof.summary or ("proven" if proof.proven else "not proven") + weights


def measured(proof: Proof, value: float, with_rate: bool = True) -> str:
    """Formats one of a proof's figures: "12.3 ms per step"."""
    unit, _, rate = proof.unit.replace("/", " per ").partition(" ")
    amount = units.time(value) if unit in ("s", "seconds") else f"{units.figure(value)} {unit}"
    return f"{amount} {rate * with_rate}".rstrip()


def proof_points(proof: Proof) -> list[str]:
    points = [f"with {proof.change}: {verdict(proof)}" if proof.change else verdict(proof)]
    if proof.unit == "loss":  # each relaunch ran once, and the finding has the figures
        return points
    if proof.proven or "before" not in proof.summary:  # else it has given the figures
        before, spread = measured(proof, proof.before, False), measured(proof, proof.spread, False)
        after = measured(proof, proof.after)
        points.append(f"from {before} to {after}; identical runs differ by {spread}")
    return points


def saved(capsule: SavedCapsule) -> str:
    held = [wording.count(capsule.batches, "batch", "batches")] if capsule.batches else []
    held += ["the random state", "the weights"] if capsule.weights else ["the random state"]
    size = f"{capsule.bytes / 2**20:,.0f} MiB" if capsule.bytes > 2**20 else "under 1 MiB"
    text = f"{wording.listed(held)} ({size})"
    if capsule.weights or capsule.no_weights == "not needed":
        return text
    return f"{text}; the weights were not saved: {capsule.no_weights}"


def changed(since: Since) -> str:
    when = f"the last healthy run of this command ({relative(since.healthy)})"
    text = f"since {when}: {'; '.join(since.changes)}"
    if not since.changes:
        text = f"nothing that was recorded has changed since {when}"
    return f"{since.worse}; {text}" if since.worse else text


def compare_command(since: Since) -> str:
    import shlex

    return shlex.join(["torchmedic", "compare", relative(since.healthy), relative(since.run)])


def next_step(diagnosis: Diagnosis, path: str) -> str:
    """What goes further than the findings on a run folder or a log, other than a replay."""
    import shlex

    faults = [each for each in diagnosis.findings if each.severity != "note"]
    if diagnosis.steps is None:
        is_unknown = any(each.code == "other-exception" and each.location for each in faults[:1])
        advice = "`torchmedic run COMMAND` records the values that a log lacks"
        return advice if is_unknown and not os.path.isdir(path) else ""
    if any("`torchmedic experiment`" in each.fix for each in faults):
        return shlex.join(["torchmedic", "experiment", relative(path)])
    return profile_advice(diagnosis)


def profile_advice(diagnosis: Diagnosis) -> str:
    slow = {each.code for each in diagnosis.findings if each.share and each.severity != "note"}
    if not slow or diagnosis.time:
        return ""
    if slow.isdisjoint(PROVABLE):
        return "`torchmedic profile COMMAND` times a few steps, to compare before and after an edit"
    return "`torchmedic profile --prove COMMAND` times the job, and tries the fix"


def replay_command(capsule: SavedCapsule) -> str:
    import shlex

    record = os.path.dirname(relative(capsule.path))
    return f"torchmedic replay {shlex.quote(os.path.dirname(record) or '.')}"
