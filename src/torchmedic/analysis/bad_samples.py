"""Turns the bad samples that `check` found into one claim, with any crash that they caused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchmedic.analysis import error_context
from torchmedic.analysis.claims import Claim, claim, place
from torchmedic.analysis.out_of_range import FEW
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import SEVERITIES, Confidence, Place, Severity
from torchmedic.model.preflight import by_loader, dataset_of, in_order
from torchmedic.probe.schema.base import Fact, Frame, Origin
from torchmedic.probe.schema.error_context import ErrorContext, FieldStats, OutOfRange
from torchmedic.probe.schema.preflight import BadSampleGroup, BadSamplesFound, ScannedLoader

MAX_OTHERS = 3


class Spot(NamedTuple):
    """A flaw, added up over the ranks."""

    flaw: BadSampleGroup
    facts: list[ScannedLoader]  # the loader's readings
    ranks: tuple[int, ...]  # those at fault, where each has data of its own

    @property
    def scene(self) -> ErrorContext:
        return self.flaw.scene

    @property
    def read(self) -> int:
        return sum(fact.read for fact in self.facts)

    @property
    def is_whole(self) -> bool:
        return all(fact.ending == "whole" for fact in self.facts)

    @property
    def is_universal(self) -> bool:
        return self.flaw.samples >= self.read > 2

    def subject(self, verb: str, plural: str) -> str:
        """ "sample 7 of Pets has", "12 samples of Pets have"."""
        guilty, number = self.scene.guilty, self.flaw.samples
        if self.is_universal:
            return f"every sample{' read' * (not self.is_whole)}{self.of_dataset} {verb}"
        if not number:
            batches = wording.count(self.flaw.batches, "batch", "batches")
            return f"{batches}{self.of_dataset} {verb if self.flaw.batches == 1 else plural}"
        if number == 1:
            return f"{error_context.sample_names(self.scene, guilty)} {verb}"
        return f"{number:,} samples{self.of_dataset} {plural}"

    @property
    def of_dataset(self) -> str:
        name = dataset_of(self.flaw)
        return "" if name in error_context.CONTAINERS else f" of {name}"

    @property
    def in_field(self) -> str:
        return f" in field `{self.flaw.field}`" if self.flaw.field else ""

    def extent(self) -> str:
        """Which samples they are, among how many."""
        guilty, number = self.scene.guilty, self.flaw.samples
        among = f"the {self.read:,} samples{'' if self.is_whole else ' read'}"
        if self.is_universal or not number:
            return ""
        if number == 1:
            return f"No other of {among} is like that."
        return f"Among {among}, they are {wording.listed(guilty, 12)}."


class Told(NamedTuple):
    title: str
    explanation: Sequence[str]
    fix: Sequence[str]
    related: Sequence[Place | None] = ()
    module: str | None = None
    at: Frame | None = None  # if not the flaw's own line
    blames_samples: bool = True
    severity: Severity = "error"


def with_scan(
    evidence: Evidence,
    kinds: tuple[str, ...],
    describe: Callable[[Spot], Told],
    crashes: Iterable[Claim] = (),
    symptoms: Sequence[Fact] = (),
) -> Iterator[Claim]:
    """`crashes` are the rule's other claims, and `symptoms` what another rule makes of the same."""
    told = [(spot, describe(spot)) for spot in spots(evidence, kinds)]
    crashes = list(crashes)
    if not told:
        yield from crashes
        return
    told.sort(key=lambda pair: (SEVERITIES.index(_certainty(*pair)[0]), -pair[0].flaw.samples))
    fatal = [each for each in crashes if each.finding.severity == "error"]
    met = [*(fact for each in fatal for fact in each.cites), *symptoms]
    found = [fact for fact in evidence.of(BadSamplesFound) if fact.kind in kinds]
    made = _claim(told, met, found or told[0][0].facts)
    if fatal and _is_beside(told[0][0], fatal[0]):
        more = f"Besides, {told[0][1].title}. {told[0][0].extent()}".strip()
        crash = replace(fatal[0], cites=made.cites)
        made = crash.amended(explanation=f"{crash.finding.explanation}\n{more}")
    yield made


def _is_beside(spot: Spot, crash: Claim) -> bool:
    """The job failed in the same way, but not on what the scan found."""
    if spot.flaw.struck or spot.flaw.kind == "lone" or spot.flaw.error:
        return False
    return not set(crash.finding.samples) & set(spot.scene.guilty)


def _certainty(spot: Spot, told: Told, met: bool = False) -> tuple[Severity, Confidence]:
    flaw = spot.flaw
    if met:
        return "error", "confirmed"
    if flaw.guard:
        return "note", "possible"
    if not flaw.assumed:
        return told.severity, "confirmed" if told.severity == "error" else "likely"
    # A test set's labels may be stand-ins, or classes that are only ever compared.
    is_target = flaw.kind in ("label", "probability", "index", "non-finite")
    is_the_rule = flaw.samples > max(2, FEW * spot.read)
    return ("note", "possible") if is_target and is_the_rule else ("warning", "likely")


def _claim(every: list[tuple[Spot, Told]], met: list[Fact], found: Sequence[Fact]) -> Claim:
    (spot, told), others = every[0], every[1:]
    flaw = spot.flaw
    severity, confidence = _certainty(spot, told, bool(met))
    loader = spot.scene.batch.loader if spot.scene.batch else None
    untrained = bool(loader and not any(fact.trained for fact in spot.facts) and not met)
    alike = (each for each, said in every if said.blames_samples and _same_dataset(each, spot))
    samples = {sample for each in alike if not each.is_universal for sample in each.scene.guilty}
    return claim(
        *met,
        *found,
        title=told.title,
        explanation=[
            *told.explanation,
            _caveat(flaw) if not met else "",
            *(
                f"Also{_in_loader(each, spot)}: {_brief(each, said)}"
                for each, said in others[:MAX_OTHERS]
            ),
            f"The JSON report has {len(others) - MAX_OTHERS} more, under `scan`."
            if len(others) > MAX_OTHERS
            else "",
        ],
        fix=told.fix,
        severity=severity,
        confidence=confidence,
        at=told.at or flaw.site or ((loader.getter or loader.built) if loader else None),
        related=_distinct(
            place(flaw.guard, "this may deal with them"),
            place(loader.built, "this loader reads them") if loader and untrained else None,
            *told.related,
        ),
        module=told.module,
        samples=in_order(samples),
        ranks=spot.ranks,
        quotes=(),
        follows=(),
        outcome=None if met else "degraded",  # the job has not failed yet
    )


def _distinct(*places: Place | None) -> list[Place]:
    by_line = {(each.file, each.line): each for each in reversed(places) if each}
    return [each for each in places if each and by_line[each.file, each.line] is each]


def _caveat(flaw: BadSampleGroup) -> str:
    if flaw.guard:
        return f"The job may deal with this itself, at line {flaw.guard.line}."
    if flaw.assumed and flaw.error:
        return "The first steps did not use this loader, so the job may yet set it up."
    if flaw.assumed:
        return "The first steps did not use this loader, so it was tested like the training one."
    return ""


def _brief(spot: Spot, told: Told) -> str:
    guilty = spot.scene.guilty
    lists = told.blames_samples and len(guilty) > 1 and not spot.is_universal
    return f"{told.title}{f' (samples {wording.listed(guilty)})' * lists}."


def _in_loader(spot: Spot, lead: Spot) -> str:
    built = spot.scene.batch.loader.built if spot.scene.batch else None
    if spot.facts is not lead.facts and built:
        return f", in the loader of line {built.line}"
    return f", on {wording.ranks(spot.ranks)}" if spot.ranks != lead.ranks and spot.ranks else ""


def _same_dataset(spot: Spot, lead: Spot) -> bool:
    """Else the same index would mean two samples."""
    return (
        spot.facts is lead.facts
        and dataset_of(spot.flaw) == dataset_of(lead.flaw)
        and spot.ranks == lead.ranks
        and not (spot.flaw.guard and spot is not lead)
    )


def spots(evidence: Evidence, kinds: tuple[str, ...]) -> Iterator[Spot]:
    for group in by_loader(evidence.of(ScannedLoader)):
        alike: dict[tuple[object, ...], list[tuple[BadSampleGroup, Origin]]] = {}
        for fact in group:
            for flaw in (flaw for flaw in fact.flaws if flaw.kind in kinds):
                error = flaw.error and (flaw.error.type, flaw.error.own_frame)
                limit = flaw.scene.breach and flaw.scene.breach.limit
                key = flaw.kind, flaw.site, flaw.field, dataset_of(flaw), error, limit
                alike.setdefault(key, []).append((flaw, fact.origin))
        for found in alike.values():
            if group[0].parts > 1 or len(group) == 1:
                yield _joined([flaw for flaw, _ in found], group, ())
            elif len(found) == len(group) and len({flaw.scene.guilty for flaw, _ in found}) == 1:
                yield _joined([found[0][0]], group[:1], ())  # every rank has the same data
            else:
                for flaw, origin in found:
                    own = [fact for fact in group if fact.origin is origin]
                    yield _joined([flaw], own, origin.ranks)


def _joined(
    flaws: list[BadSampleGroup], facts: list[ScannedLoader], ranks: tuple[int, ...]
) -> Spot:
    first = flaws[0]
    guilty = in_order({sample for flaw in flaws for sample in flaw.scene.guilty})
    unlisted = sum(flaw.samples - len(flaw.scene.guilty) for flaw in flaws)
    joined = replace(
        first,
        samples=len(guilty) + unlisted,
        batches=sum(flaw.batches for flaw in flaws),
        struck=any(flaw.struck for flaw in flaws),
        scene=replace(first.scene, guilty=guilty),
    )
    spot = Spot(joined, facts, ranks)
    if breaches := [flaw.scene.breach for flaw in flaws if flaw.scene.breach]:
        scene = replace(joined.scene, breach=_widest(breaches, spot))
        spot = spot._replace(flaw=replace(joined, scene=scene))
    return spot


def _widest(breaches: list[OutOfRange], spot: Spot) -> OutOfRange:
    tallies = [breach.seen for breach in breaches if breach.seen]
    seen = FieldStats(
        samples=spot.read,
        low=min((each.low for each in tallies), default=0),
        high=max((each.high for each in tallies), default=0),
        distinct=max((each.distinct for each in tallies), default=1),
        bad_samples=spot.flaw.samples,
        whole_dataset=spot.is_whole,
    )
    lead = max(breaches, key=lambda breach: breach.length or 0)
    values = tuple(dict.fromkeys(value for breach in (lead, *breaches) for value in breach.values))
    tokens = lead.tokens if values == lead.values else ()
    return replace(lead, seen=seen, values=values, tokens=tokens, loads_clean=not spot.flaw.samples)


def of_breach(describe: Callable[[Spot, OutOfRange], Told]) -> Callable[[Spot], Told]:
    def described(spot: Spot) -> Told:
        if spot.scene.breach is None:
            raise ValueError(f"a flaw of kind {spot.flaw.kind} has no limit")
        return describe(spot, spot.scene.breach)

    return described


def made_later(spot: Spot) -> str:
    if spot.flaw.samples:
        return ""
    return "No sample holds it alone, so the collate function or a random transform adds it."
