"""Values outside the range that an operation takes: whether the data or the code is at fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torchmedic.analysis.claims import Claim, place
from torchmedic.analysis.error_context import sample_names
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.error_context import ErrorContext, FieldStats, OutOfRange, SampleId
from torchmedic.probe.schema.errors import Raised

# Of the samples read, more than this share at fault is a mistake in the code, not in the data.
FEW = 0.05
RARE_CLASS = 0.3  # of an average class's size
BY_CHANCE = 0.01  # values that do start at 0 would lack a 0 less often than this


def breach_claims(
    evidence: Evidence, kind: str, describe: Callable[[Raised, ErrorContext, OutOfRange], Claim]
) -> Iterator[Claim]:
    found = [
        (r, r.scene, r.scene.breach) for r in evidence.failures() if r.scene and r.scene.breach
    ]
    # A replay's bounds check outranks what was inferred once the device had failed.
    seen = [each for each in found if not each[2].inferred]
    for raised, scene, breach in seen or found:
        if breach.kind == kind:
            made = describe(raised, scene, breach)
            yield _as_inferred(made, breach) if breach.inferred else made


def _as_inferred(made: Claim, breach: OutOfRange) -> Claim:
    finding = made.finding
    how = (
        "The device had failed, so this was found in the recent batches, and the line in your"
        " source. `torchmedic replay` checks both."
    )
    return made.amended(
        confidence="likely",
        location=place(breach.site) or finding.location,
        explanation="\n".join(filter(None, (finding.explanation, how))),
    )


def is_widespread(breach: OutOfRange) -> bool:
    seen = breach.seen
    return seen is not None and seen.bad_samples > max(2, FEW * seen.samples)


def is_one_based(breach: OutOfRange) -> bool:
    """The values read run from 1 to the limit itself, and too many were read to miss a 0."""
    seen = breach.seen
    if seen is None or breach.loads_clean or (seen.low, seen.high) != (1, breach.limit):
        return False
    return seen.whole_dataset or (1 - 1 / (breach.limit + 1)) ** seen.samples < BY_CHANCE


def needless_shift(breach: OutOfRange) -> tuple[str, str] | None:
    """The explanation and the fix, if the values fit until the code adds a constant."""
    seen, shift = breach.seen, breach.shift
    if not (seen and shift and seen.low >= shift and seen.high - shift < breach.limit):
        return None
    if seen.high - seen.low >= breach.limit or _is_stray(breach):
        return None
    change = f"adds {shift}" if shift > 0 else f"subtracts {-shift}"
    span = f"{int(seen.low) - shift}..{int(seen.high) - shift}"
    return (
        f"The loader delivers {span}, which fits. Then the code {change}.",
        f"Use the values as they come: take out the step that {change}.",
    )


def _is_stray(breach: OutOfRange) -> bool:
    """Offenders are far rarer than the average value: mistakes, not a class of their own."""
    seen = breach.seen
    if seen is None or is_widespread(breach):
        return False
    return seen.bad_samples <= max(2, RARE_CLASS * seen.samples / seen.distinct)


def has_strays(breach: OutOfRange) -> bool:
    """A few samples are at fault, not the code that makes or takes them all."""
    seen = breach.seen
    gapless = seen is not None and seen.distinct == seen.high - seen.low + 1 and seen.low >= 0
    return _is_stray(breach) if gapless else seen is not None and not is_widespread(breach)


def culprits(scene: ErrorContext, breach: OutOfRange) -> tuple[SampleId, ...]:
    """The failing batch's guilty samples, then the others that were found, if these are few."""
    if _is_universal(breach):
        return ()
    return (*scene.guilty, *(() if is_widespread(breach) else breach.others))


def _is_universal(breach: OutOfRange) -> bool:
    return bool(breach.seen and breach.seen.bad_samples == breach.seen.samples > 2)


def whereabouts(scene: ErrorContext, breach: OutOfRange) -> list[str]:
    """Which samples hold the refused values, and how many more there are."""
    if breach.field is None and breach.table is None:
        return ["The values match no field of a recent batch, so no sample is named."]
    field = f" in field `{breach.field}`" if breach.field else ""
    if breach.column is not None:
        field = f" in column {breach.column}{field.replace(' in ', ' of ')}"
    if breach.loads_clean:
        return [
            f"Loaded again, this batch's samples hold no such value{field}. So it is added later,"
            " by the collate function or the loop, or by a random transform."
        ]
    seen, points = breach.seen, []
    if seen and _is_universal(breach):
        return [f"Every one of {_population(seen)} is like that{field}."]
    if scene.guilty:
        points.append(f"It comes from {sample_names(scene, scene.guilty)}{field and ','}{field}.")
    elif scene.batch and scene.batch.samples:
        among = sample_names(scene, scene.batch.samples)
        points.append(f"No single sample could be confirmed. The batch held {among}.")
    if seen and seen.bad_samples == 1 and scene.guilty and not breach.others:
        points.append(f"No other of {_population(seen)} is like that.")
    elif seen and seen.bad_samples:
        also = breach.others and not is_widespread(breach)
        more = f", among them {wording.listed(breach.others)}" if also else ""
        verb = "is" if seen.bad_samples == 1 else "are"
        points.append(f"Of {_population(seen)}, {seen.bad_samples:,} {verb} like that{more}.")
    return [" ".join(points)]


def _population(seen: FieldStats) -> str:
    return f"the {seen.samples:,} samples{'' if seen.whole_dataset else ' read'}"


def correct_samples(scene: ErrorContext, breach: OutOfRange, what: str) -> str:
    if not (guilty := culprits(scene, breach)):
        return f"Correct the {what} in the few samples at fault, or drop them."
    them = "them" if len(guilty) > 1 else "it"
    return f"Correct the {what} in {sample_names(scene, guilty)}, or drop {them}."


def number(value: float | str | None) -> str:
    return f"{value:g}" if isinstance(value, float) and abs(value) < 1e6 else str(value)


def offenders(breach: OutOfRange) -> str:
    return wording.listed(map(number, breach.values), 3)
