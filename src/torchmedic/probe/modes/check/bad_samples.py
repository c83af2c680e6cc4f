"""Turns the results of one dataset's scan into the groups of bad samples that are written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...core.batch_fields import field_name
from ...core.own_code import frame_at
from ...introspect import datasets
from ...introspect.limits import MAX_OFFENDERS
from ...introspect.tensors import rounded
from ...postmortem.loader_errors import compare_forms
from ...postmortem.out_of_range import with_tokens
from ...schema.error_context import (
    Batch,
    ErrorContext,
    FieldStats,
    LoadFailure,
    OutOfRange,
    SampleId,
)
from ...schema.preflight import BadSampleGroup
from . import guards
from .loaders import CheckedLoader
from .results import CollateFailures, SampleSet, ScanResults, ValueRange

MAX_FORMS = 8


class BadSampleGroups:
    def __init__(self, loader: CheckedLoader, results: ScanResults, tokenizer: Any) -> None:
        self._loader, self._results, self._tokenizer = loader, results, tokenizer
        self._state = loader.state()

    def __iter__(self) -> Iterator[BadSampleGroup]:
        results, loader = self._results, self._loader
        for number, samples, as_labels in self._violations():
            group = replace(self._out_of_range(number, samples), as_labels=as_labels)
            yield from self._by_dataset(group, samples)
        # A loader that nothing has read may be one that is never read, or is set up later.
        is_unready = not loader.delivered and not loader.fetched_at and results.all_fail
        guard = frame_at(guards.on_errors(loader.fetched_at))
        for samples in results.load_errors.values():
            failure = samples.failure
            first = None if samples.first is None else self._underlying(samples.first)[1]
            context = ErrorContext(loading=failure and replace(failure, sample=first))
            group = BadSampleGroup(kind="load", context=context, error=samples.error)
            yield from self._by_dataset(replace(group, guard=guard, assumed=is_unready), samples)
        for samples in (results.fatal, results.stuck):
            if samples.failure:
                context, died = ErrorContext(loading=samples.failure), samples.failure.worker_died
                group = BadSampleGroup(kind="fatal" if died else "stuck", context=context)
                yield from self._by_dataset(group, samples)
        for path, failures in results.collate_errors.items():
            group, samples = self._would_not_collate(field_name(path or ()), failures)
            yield from self._by_dataset(replace(group, guard=guard, assumed=is_unready), samples)
        if (epoch := results.ends_in_one) and (norm := loader.batch_norm):
            context = ErrorContext(layers=(norm.layer,) if norm.layer else ())
            group = BadSampleGroup(kind="lone", context=context, site=norm.site, guard=norm.guard)
            yield from self._by_dataset(replace(group, epoch=epoch), SampleSet())

    def _violations(self) -> Iterator[tuple[int, SampleSet, bool]]:
        """A language model's bad token is a bad label too, and only that once it is masked."""
        limits, found = [each.limit for each in self._loader.limits], dict(self._results.violations)
        for number in sorted(found, key=lambda each: limits[each].kind != "embedding"):
            if (samples := found.pop(number, None)) is None:
                continue
            as_labels = [
                each
                for each, other in found.items()
                if (limits[number].kind, limits[each].kind) == ("embedding", "label")
                and limits[number].size == limits[each].size
                and other.values & samples.values
            ]
            for other in map(found.pop, as_labels):
                samples.names.update(other.names)
            yield number, samples, bool(as_labels)

    def _out_of_range(self, number: int, samples: SampleSet) -> BadSampleGroup:
        learnt, values = self._loader.limits[number], sorted(samples.values, key=_by_size)
        limit, usage = learnt.limit, learnt.usage
        group = BadSampleGroup(
            kind=(kind := learnt.kind),
            context=ErrorContext(),
            field=field_name(learnt.recipe.paths[0]),
            values=tuple(values[:MAX_OFFENDERS]),
            computed=learnt.recipe.may_make_non_finite,
            assumed=learnt.assumed,
            met_in_training=learnt.was_broken,
            site=usage.site,
            guard=usage.guard,
            taken_by=usage.operation,
        )
        if kind == "non-finite":
            return group
        seen = self._results.ranges.get(number, ValueRange(values[0], values[-1]))
        # Random masking may have hidden an offender from the batch, and not from the sample alone.
        low, high = rounded(min(seen.low, values[0])), rounded(max(seen.high, values[-1]))
        read, distinct = self._results.read, max(len(seen.distinct), 1)
        stats = FieldStats(
            samples=read, low=low, high=high, distinct=distinct, bad_samples=len(samples)
        )
        described = OutOfRange(
            kind=kind,
            operand=usage.operand,
            layer=usage.layer,
            limit=limit.size,
            first_position=limit.first_position,
            length=values[-1] if kind == "position" else None,
            field=group.field,
            values=group.values,
            low=low,
            high=high,
            shift=learnt.recipe.shift,
            seen=stats,
        )
        described = with_tokens(described, self._tokenizer if kind == "embedding" else None)
        return replace(group, context=ErrorContext(out_of_range=described))

    def _would_not_collate(
        self, field: str, failures: CollateFailures
    ) -> tuple[BadSampleGroup, SampleSet]:
        samples, difference = SampleSet(batches=failures.batches), None
        if counts := Counter(form for _, form in failures.forms):
            usual = (failures.usual or counts).most_common(1)[0][0]
            counts[usual] += max(self._results.read - failures.samples, 0)
            difference, is_rare = compare_forms(field, counts, MAX_FORMS)
            for name, form in failures.forms:
                if is_rare and form != difference.usual:
                    samples.add(name)
        context = ErrorContext(loading=LoadFailure(stage="collate", difference=difference))
        group = BadSampleGroup(kind="collate", context=context, field=field, error=failures.error)
        return group, samples

    def _underlying(self, name: Any) -> tuple[Any, SampleId]:
        """The dataset that holds a sample, and its index there."""
        holder, index = None, name
        if not self._state.iterable:
            holder, index, _ = datasets.underlying(self._loader.data_loader.dataset, name)
        return holder, datasets.sample_id(index)

    def _by_dataset(self, group: BadSampleGroup, samples: SampleSet) -> Iterator[BadSampleGroup]:
        """Each part of a ConcatDataset counts from 0, so each gets a group of its own."""
        parts: dict[int, tuple[Any, set[SampleId]]] = {}
        for name in samples.names.values():
            holder, index = self._underlying(name)
            parts.setdefault(id(holder), (name, set()))[1].add(index)
        for number, (example, indices) in enumerate(parts.values() or [(0, set())]):
            about = example if indices and not self._state.iterable else None
            batch = Batch(loader=datasets.loader_record(self._state, about), number=0)
            ids = tuple(sorted(indices, key=_by_size))
            context = replace(group.context, batch=batch, bad_samples=ids)
            count = len(indices) + samples.unnamed * (not number)
            yield replace(group, context=context, samples=count, batches=samples.batches)


def _by_size(thing: Any) -> tuple[Any, ...]:
    return (1, len(thing), thing) if type(thing) is str else (0, thing)
