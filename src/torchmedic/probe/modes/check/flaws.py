"""Writes a ledger out as plain data, in the shape of `model.preflight.Flaw`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...core.batch_fields import field_name
from ...core.own_code import frame_at
from ...introspect import datasets
from ...introspect.tensors import plain
from ...postmortem import Record, out_of_range
from ...postmortem.loading import ODD_SHARE
from . import guards
from .ledger import Culprits, Ledger, Misfits
from .limits import FINITE, Limit
from .loaders import Source

MAX_FORMS = 8


class Flaws:
    def __init__(self, source: Source, ledger: Ledger, tokenizer: Any) -> None:
        self._source, self._ledger, self._tokenizer = source, ledger, tokenizer
        self._feed = source.feed()

    def all(self) -> Iterator[Record]:
        ledger, source = self._ledger, self._source
        for number, culprits, as_labels in self._offences():
            flaw, scene = self._offence(number, culprits)
            yield from self._by_dataset({**flaw, "as_labels": as_labels}, scene, culprits)
        # A loader that nothing has read may be one that is never read, or is set up later.
        unready = not source.delivered and not source.fetched_at and ledger.all_fail
        caught = {"guard": frame_at(guards.on_errors(source.fetched_at)), "assumed": unready}
        for culprits in ledger.failures.values():
            flaw, scene = self._failure(culprits.record)
            yield from self._by_dataset(flaw | caught, scene, culprits)
        for kind, culprits in (("fatal", ledger.fatal), ("stuck", ledger.slow)):
            if culprits.record:
                scene = {"loading": {"stage": "sample", **culprits.record}}
                yield from self._by_dataset({"kind": kind}, scene, culprits)
        for path, misfits in ledger.misfits.items():
            flaw, scene, culprits = self._misfit(field_name(path or ()), misfits)
            yield from self._by_dataset(flaw | caught, scene, culprits)
        if ledger.ends_in_one and (norm := source.norm):
            flaw = {"kind": "lone", "site": norm["site"], "guard": norm["guard"]}
            scene = {"layers": list(filter(None, [norm["layer"]]))}
            yield from self._by_dataset({**flaw, "epoch": ledger.ends_in_one}, scene, Culprits())

    def _offences(self) -> Iterator[tuple[int, Culprits, bool]]:
        """A language model's bad token is a bad label too, and only that once it is masked."""
        limits, found = self._source.limits, dict(self._ledger.offences)
        for number in sorted(found, key=lambda each: limits[each].kind != "embedding"):
            if (culprits := found.pop(number, None)) is None:
                continue
            twins = [
                each
                for each, other in found.items()
                if (limits[number].kind, limits[each].kind) == ("embedding", "label")
                and limits[number].size == limits[each].size
                and other.values & culprits.values
            ]
            for twin in map(found.pop, twins):
                culprits.names.update(twin.names)
            yield number, culprits, bool(twins)

    def _offence(self, number: int, culprits: Culprits) -> tuple[Record, Record]:
        limit = self._source.limits[number]
        told, values = limit.described, sorted(culprits.values, key=_by_size)
        flaw: Record = {
            "kind": "non-finite" if limit.kind in FINITE else limit.kind,
            "field": field_name(limit.recipe.paths[0]),
            "values": values[: out_of_range.MAX_OFFENDERS],
            "computed": _computes(limit),
            "assumed": limit.assumed,
            "struck": limit.struck,
            **{key: told.get(key) for key in ("site", "guard", "taker") if told.get(key)},
        }
        if limit.kind in FINITE:
            return flaw, {}
        least, most, distinct = self._ledger.spans.get(number, (values[0], values[-1], set()))
        # Random masking may have hidden an offender from the batch, and not from the sample alone.
        low, high = map(plain, (min(least, values[0]), max(most, values[-1])))
        seen = {"low": low, "high": high, "distinct": max(len(distinct), 1)}
        measured = {
            "kind": limit.kind,
            "limit": limit.size,
            "first_position": limit.first_position,
            "length": values[-1] if limit.kind == "position" else None,
            "low": low,
            "high": high,
            "shift": limit.recipe.shift,
            "seen": {**seen, "samples": self._ledger.read, "bad_samples": len(culprits)},
            **{key: flaw[key] for key in ("field", "values")},
            **{key: told[key] for key in ("operand", "layer")},
        }
        if limit.kind == "embedding":
            measured.update(out_of_range.token_facts(flaw["values"], self._tokenizer))
        return flaw, {"breach": measured}

    def _failure(self, record: Record) -> tuple[Record, Record]:
        loading: Record = {key: record[key] for key in ("file", "file_bytes") if key in record}
        if record["again"] is not None:
            loading["retrial"] = {"result": "raises" if record["again"] else "loads"}
        loading["sample"] = None if record["sample"] is None else self._named(record["sample"])[1]
        flaw = {"kind": "load", "error": record["error"]}
        return flaw, {"loading": {"stage": "sample", **loading}}

    def _misfit(self, field: str, misfits: Misfits) -> tuple[Record, Record, Culprits]:
        culprits = Culprits(batches=misfits.batches)
        flaw = {"kind": "collate", "field": field, "error": misfits.record.get("error")}
        counts = Counter(form for _, form in misfits.forms)
        if not counts:
            return flaw, {"loading": {"stage": "collate"}}, culprits
        sound = (misfits.usual or counts).most_common(1)[0][0]
        counts[sound] += max(self._ledger.read - misfits.samples, 0)
        (usual, usual_count), *odd = counts.most_common(MAX_FORMS)
        compared = sum(counts.values())
        if compared - usual_count <= ODD_SHARE * compared:
            for name in (name for name, form in misfits.forms if form != usual):
                culprits.add(name)
        oddity = {"field": field, "usual": usual, "usual_count": usual_count, "compared": compared}
        oddity["odd"] = [form for form, _ in odd]
        return flaw, {"loading": {"stage": "collate", "oddity": oddity}}, culprits

    def _named(self, name: Any) -> tuple[Any, int | str]:
        """The dataset that holds a sample, and its index there."""
        if self._feed.iterable:
            return None, name if type(name) is int else str(name)
        holder, index, _ = datasets.underlying(self._source.loader.dataset, name)
        return holder, index if type(index) is int else str(index)

    def _by_dataset(self, flaw: Record, scene: Record, culprits: Culprits) -> Iterator[Record]:
        """Each part of a ConcatDataset counts from 0, so each gets a flaw of its own."""
        groups: dict[int, tuple[Any, set[Any]]] = {}
        for name in culprits.names.values():
            holder, index = self._named(name)
            groups.setdefault(id(holder), (name, set()))[1].add(index)
        for number, (example, indices) in enumerate(groups.values() or [(0, set())]):
            about = example if indices and not self._feed.iterable else None
            batch = {"loader": datasets.loader_record(self._feed, about), "number": 0}
            yield {
                **flaw,
                "scene": {**scene, "batch": batch, "guilty": sorted(indices, key=_by_size)},
                "samples": len(indices) + culprits.unnamed * (not number),
                "batches": culprits.batches,
            }


def _by_size(thing: Any) -> tuple[Any, ...]:
    return (1, len(thing), thing) if type(thing) is str else (0, thing)


def _computes(limit: Limit) -> bool:
    """Whether the loop makes other values of the field than those that were loaded."""
    makers = ("log", "sqrt", "div", "pow", "exp", "divide", "__rdiv__", "log1p", "log2", "log10")
    return any(part.operation.endswith(makers) for part in limit.recipe.parts())
