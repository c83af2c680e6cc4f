"""What has been seen of one language model's batches, and the facts that follow from it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ...core import integration
from ...core.loader_state import LoaderState
from ...core.own_code import frame_at, own_lines
from ...core.recent_batches import BatchRecord
from ...introspect import datasets, token_lines
from ...schema.base import Origin
from ...schema.error_context import SampleId
from ...schema.tokens import (
    MIN_COPIED,
    DecodedSample,
    RepeatedTarget,
    Token,
    TokenBatches,
    TokenLine,
)
from . import batch_layout, rows, special_tokens
from .capture import CapturedPass
from .pairing import Pairing
from .tally import FAULTY, Tally

ENOUGH_ROWS = 64  # to tell a fault of all rows from one of a few
MIN_REPEATS = 0.05  # of the targets; the rule asks for more
MAX_LAYOUT_SEARCHES = 3  # that find nothing


class ModelRecord:
    def __init__(self, model: nn.Module, captured: CapturedPass, first: Pairing, step: int) -> None:
        # This frame, in its own variable, would keep the job's frames alive.
        frame, described = sys._getframe(1), captured.described
        tokenizer = special_tokens.tokenizer_near(frame, described)
        self.tokenizer: Callable[[], Any] = lambda: None
        if tokenizer is None:
            special = special_tokens.without_tokenizer(frame, described, first.inputs.pad)
        else:
            self.tokenizer = weakref.ref(tokenizer)
            special = special_tokens.of_tokenizer(tokenizer, described)
        self.special, self.tally = special, Tally()
        self.loader: LoaderState | None = None
        self.layout: batch_layout.BatchLayout | None = None
        self.sample: DecodedSample | None = None
        self._files = [file for file, _ in own_lines(frame)]
        self._lines: tuple[TokenLine, ...] | None = None
        self._failed_searches = 0
        self._fact = TokenBatches(
            origin=Origin(step=step),
            model=described.name if described else type(model).__name__,
            kind=described.kind if described else "unknown",
            read_from=first.targets.read_from,
            generated=bool(integration.ask(lambda each: each.trains_on_generated(frame))),
            special=special,
            recurrent=_is_recurrent(model, first.targets.classes),
            ignore_index=first.targets.ignore_index,
            called=frame_at(captured.site),
            loss=frame_at(first.targets.site),
        )

    @property
    def is_suspect(self) -> bool:
        """Whether anything was seen that a rule may want the source's lines for."""
        tally = self.tally
        repeats = max(tally.repeats.values(), default=0)
        is_padded = repeats > MIN_REPEATS * tally.kinds["all"].trained if repeats else False
        return bool(tally.count(*FAULTY, "cut") or is_padded or self._lacks_ends)

    @property
    def _lacks_ends(self) -> bool:
        return bool(self.special.ends) and not self.tally.count("ended")

    @property
    def wants_more(self) -> bool:
        return self.tally.count("all") < ENOUGH_ROWS and self.is_suspect

    @property
    def may_copy(self) -> bool:
        return self.tally.count("same") > self.tally.count("next")

    @property
    def awaits_copies(self) -> bool:
        """Whether only its predictions, once it has learnt, can show that it copies."""
        fact = self._fact
        return self.may_copy and fact.kind == "unknown" and (fact.copied or 0) < MIN_COPIED

    def add(self, pairing: Pairing, with_sample: bool) -> None:
        batch = pairing.batch
        names = self._samples_of(pairing)
        if pairing.targets.by_weight:  # a row's weight may be an advantage of zero
            kept = batch.trained.any(1)
            names = [name for name, is_kept in zip(names, kept, strict=False) if is_kept]
            batch = batch.take(kept)
        if not len(batch.inputs):
            return
        self.tally.add(batch, self.special, lambda _, found: [names[n] for n in found if names])
        if pairing.predicted is not None:
            inputs = pairing.batch.inputs
            telling = pairing.batch.trained & (inputs != rows.ahead(inputs, 1))
            if telling.any():
                copied = (pairing.predicted == inputs)[telling].float().mean().item()
                self._fact = replace(self._fact, copied=round(copied, 3))
        if with_sample and self.sample is None:
            from . import decoding

            offset = 0 if self.may_copy else 1 + (self.tally.count("after-next") > 0)
            self.sample = DecodedSample(
                spans=decoding.spans(batch, 0, offset, self.tokenizer()),
                sample=names[0] if names else None,
                decoded=self.tokenizer() is not None,
            )

    def _samples_of(self, pairing: Pairing) -> Sequence[SampleId]:
        """The sample in each row, or nothing if that is not certain."""
        if self._failed_searches >= MAX_LAYOUT_SEARCHES:
            return ()
        found = batch_layout.find(pairing.batch, pairing.targets.ignore_index)
        if found is None:
            self._failed_searches += 1
            self.layout = None
            return ()
        record, layout = found
        self.loader, self.layout = record.loader, None if self._failed_searches else layout
        return _samples_in(record, len(pairing.batch.inputs))

    def scanned(self, tally: Tally) -> None:
        """Put the counts over a whole dataset in the place of those over a few batches."""
        self.tally, self._fact = tally, replace(self._fact, scanned=True)

    def lines(self) -> tuple[TokenLine, ...]:
        if self._lines is None:
            self._lines = token_lines.find(self._files)
        return self._lines

    def fact(self) -> TokenBatches:
        tally, tokenizer = self.tally, self.tokenizer()
        repeated = last = None
        for number, repeats in tally.repeats.most_common(1):
            repeated = RepeatedTarget(
                token=self._token(number),
                repeats=repeats,
                elsewhere=tally.elsewhere[number],
                unattended=tally.unattended[number],
            )
        for number, _ in tally.last.most_common(1):
            last = self._token(number)
        added = () if tokenizer is None else tokenizer.added_tokens_decoder
        closing = (n for n, count in tally.closing.items() if 2 * count > tally.count("all"))
        marks = (self._token(number) for number in closing if number in added)
        turn_end = next((each for each in marks if each != self.special.pad), None)
        return replace(
            self._fact,
            batches=tally.batches,
            empty_batches=tally.empty_batches,
            rows=tuple(tally.kinds.values()),
            repeated=repeated,
            last=last,
            last_rows=tally.last[last.id] if last else 0,
            turn_end=turn_end,
            example=tally.example,
            lines=self.lines() if self.is_suspect else (),
        )

    def _token(self, number: int) -> Token:
        known = (self.special.pad, *self.special.ends)
        found = (each for each in known if each and each.id == number)
        return next(found, None) or special_tokens.token(number, self.tokenizer())


def _samples_in(record: BatchRecord, count: int) -> Sequence[SampleId]:
    """A collate function of the job's own may sort or drop samples."""
    loader = record.loader
    held, indices = loader.source(), datasets.indices_of(loader, record.indices)
    if held is None or len(indices) < count:
        return ()
    is_in_order = loader.keeps_order or integration.ask(lambda each: each.keeps_rows(held[1]))
    if not (is_in_order or len(indices) == 1):
        return ()
    return [datasets.sample_id(datasets.underlying(held[0], each)[1]) for each in indices[:count]]


def _is_recurrent(model: nn.Module, classes: int) -> bool:
    rnns = [each for each in model.modules() if isinstance(each, nn.RNNBase)]
    if len(rnns) != 1 or rnns[0].bidirectional:
        return False
    linears = (each for each in model.modules() if isinstance(each, nn.Linear))
    return [(each.in_features, each.out_features) for each in linears] == [
        (rnns[0].hidden_size, classes)
    ]
