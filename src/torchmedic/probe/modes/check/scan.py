"""Reads every loader's dataset within the budget, and keeps the sheet up to date as it goes."""

from __future__ import annotations

import time
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ...core.scheduler import TimeBudget
from ...core.sheet import Sheet
from ...core.watcher import record_bug
from ...introspect import datasets
from ...postmortem import Record
from .flaws import Flaws
from .inspection import Inspector
from .ledger import Ledger
from .limits import FINITE, Limit
from .loaders import Source
from .orders import Order, order_of
from .readers import read_all
from .reading import Walk

WRITING_SHARE = 0.01  # of the scan's time; a sheet with many bad samples is slow to write


class Scan:
    def __init__(self, tokenizer: Any, late: bool, alone: bool) -> None:
        """`late`: the job is ending, and may have closed or deleted its data.
        `alone`: this rank has failed, so the others will not read their shares.
        """
        self._tokenizer, self._late, self._alone = tokenizer, late, alone
        self._sheet, self._kinds = Sheet("scans"), Sheet("flaws")
        self._facts: dict[int, Record] = {}
        self._writing = TimeBudget(free_seconds=0.05, share=WRITING_SHARE)

    def run(self, sources: list[Source], budget: float, stream_budget: float) -> None:
        """The small datasets go first, and leave what they do not need to the large ones."""
        for source in sources:
            self._facts[source.number] = _outline(source)
        self._sheet.write(list(self._facts.values()) or [{"ending": "whole"}])
        end = time.monotonic() + budget
        waiting = sorted(sources, key=lambda each: _length(each.loader) or float("inf"))
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            for done, source in enumerate(waiting):
                seconds = max(end - time.monotonic(), 0) / (len(waiting) - done)
                endless = _length(source.loader) is None
                try:
                    self._read(source, min(seconds, stream_budget) if endless else seconds)
                except Exception as error:  # the other loaders can still be read
                    record_bug("a dataset could not be read to its end", error)
                    self._facts[source.number]["ending"] = "error"
                    self._sheet.write(list(self._facts.values()))

    def _read(self, source: Source, seconds: float) -> None:
        loader, fact = source.loader, self._facts[source.number]
        deadline = time.monotonic() + seconds

        def changed() -> None:
            if (now := time.perf_counter()) >= self._writing.due_at:
                self._write(source, ledger, "reading")
                self._writing.spend(now)

        ledger, order = Ledger(changed), None
        if not isinstance(loader.dataset, IterableDataset):
            try:
                order = order_of(loader, self._alone, deadline)
            except Exception:  # the job's own sampler raised
                return self._write(source, ledger, "error")
            fact.update(total=order.total, parts=order.parts, stands_in=order.stands_in)
            ledger.ends_in_one = order.ends_in_one
        read_all(_walk(source, order), loader, ledger, deadline)
        if self._late and (ledger.all_fail or (order is None and not ledger.read)):
            return self._write(source, Ledger(changed), "gone")
        ending = "budget" if ledger.cut_short else "whole"
        if ledger.broken or (ledger.cut_short and time.monotonic() < deadline):
            ending = "error"
        if order is None:  # a stream's stated length need not be this rank's
            fact["total"] = ledger.read if ending == "whole" else fact["total"]
        return self._write(source, ledger, ending)

    def _write(self, source: Source, ledger: Ledger, ending: str) -> None:
        tested = [_test_name(source.limits[number]) for number in ledger.tested]
        self._facts[source.number].update(
            read=ledger.read,
            seconds=round(ledger.seconds, 3),
            ending=ending,
            tested=list(dict.fromkeys([*tested, *["lone"] * bool(source.norm)])),
            flaws=list(Flaws(source, ledger, self._tokenizer).all()),
        )
        kinds = {flaw["kind"] for fact in self._facts.values() for flaw in fact.get("flaws", ())}
        self._kinds.write([{"kind": kind} for kind in sorted(kinds)])
        self._sheet.write(list(self._facts.values()))


def _test_name(limit: Limit) -> str:
    return "non-finite" if limit.kind in FINITE else limit.kind


def _outline(source: Source) -> Record:
    feed = source.feed()
    loader = datasets.loader_record(feed, datasets.first_index(feed))
    if "ConcatDataset" in loader.dataset:
        loader = replace(loader, dataset="ConcatDataset")
    return {"loader": loader, "trained": source.trained, "total": _length(source.loader)}


def _length(loader: Any) -> int | None:
    try:
        return len(loader.dataset)
    except Exception:
        return None


def _walk(source: Source, order: Order | None) -> Walk:
    loader, feed = source.loader, source.feed()
    inspector = Inspector(source.limits, source.layout, loader.collate_fn)
    return Walk(
        loader.dataset,
        inspector,
        order,
        feed.batch_size,
        feed.drop_last,
        loader.collate_fn,
        feed.batched,
    )
