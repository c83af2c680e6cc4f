"""Follows losses and gradient norms around the places where they are not finite.

A healthy log has a loss on every line, so only a non-finite value is a cue. The reader then looks
back for the last finite readings, and reads on for a while to see whether the series recovers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchmedic.model.series import MetricValue, Series
from torchmedic.probe.schema.base import Fact
from torchmedic.sources.text import metrics
from torchmedic.sources.text.reader import Cue, LogLine, LookBack

LONGEST_LINE = 2000
MAX_SERIES = 40
EARLIER_READINGS = 4
LINES_BACK = 2000
LINES_AHEAD = 300
MAX_LOOKS = 60  # looking back is dear, and a log may ask for it on every line
MAX_HEADING_LOOKS = 10  # so that tables of other metrics do not use up all looks
# After this many readings in a row the verdict stands, and only one line in so many is read.
SETTLED = 200


@dataclass
class Track:
    series: Series
    last: MetricValue
    count: int = 1
    spell: int = 1
    relapse: MetricValue | None = None
    loss_beside: str = ""
    recovered: bool = False


class NonFiniteValues:
    # Two characters tell a value from "number of nan iterations". Requiring the loss's name here
    # too makes the scan of a healthy log eight times slower.
    cues: tuple[Cue, ...] = (
        Cue(("nan", "NaN", "NAN"), r"(?:[:=(\['\"\t|-]|[:=\t|sSgm\dGM) ] )(?:nan|NaN|NAN)\b"),
        Cue(("inf", "Inf"), r"(?:[:=(\['\"-]|[:=sSm] )[iI]nf(?:inity)?\b"),
    )

    def __init__(self) -> None:
        self._tracks: dict[str, Track] = {}
        self._columns: list[str] = []
        self._looks = 0
        self._lines_ahead = 0
        self._unread = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text[:LONGEST_LINE]
        suspect = "nan" in text or "NaN" in text
        if suspect and self._unread:
            self._unread -= 1
            return True
        self._lines_ahead -= 1
        values = self._values(text)
        unnamed = suspect and not values and not self._columns
        if unnamed and self._looks < MAX_HEADING_LOOKS and metrics.row(text, ["step"]):
            self._columns = next(filter(None, map(metrics.heading, self._look(before))), [])
            values = self._values(text)
        for name, value in values.items():
            if not metrics.is_finite(value):
                self._note(name, values, line, before)
            elif name in self._tracks and float(value):  # 0.0 is how some trainers print NaN
                self._recover(name)
        return self._lines_ahead > 0 and any(not t.recovered for t in self._tracks.values())

    def facts(self) -> Iterator[Fact]:
        for track in self._tracks.values():
            yield replace(
                track.series,
                count=track.count,
                spell=track.spell,
                relapse=track.relapse,
                recovered=track.recovered,
                loss_beside=track.loss_beside,
            )

    def _recover(self, name: str) -> None:
        track = self._tracks[name]
        track.recovered = True
        # A running mean is NaN until it has a value, and a GradScaler starts too high.
        if track.relapse is None and (track.series.onset.step == 0 or not track.series.earlier):
            del self._tracks[name]

    def _values(self, text: str) -> dict[str, str]:
        cells = metrics.row(text, self._columns) if self._columns else {}
        losses = {name: cell for name, cell in cells.items() if metrics.quantity_of(name)}
        lowered = text.lower()
        named = "loss" in lowered or "grad" in lowered or "gnorm" in lowered
        return losses or (metrics.readings(text) if named else {})

    def _reading(self, value: str, text: str) -> MetricValue:
        if self._columns and (cells := metrics.row(text, self._columns[:1])):
            text = " ".join(*cells.items())
        return MetricValue(value=value, step=metrics.step_in(text), epoch=metrics.epoch_in(text))

    def _look(self, before: LookBack) -> list[str]:
        self._looks += 1
        lines = itertools.islice(before(), LINES_BACK if self._looks <= MAX_LOOKS else 0)
        return [line.text[:LONGEST_LINE] for line in lines]

    def _note(self, name: str, values: dict[str, str], line: LogLine, before: LookBack) -> None:
        text = line.text[:LONGEST_LINE]
        reading = self._reading(values[name], text)
        track = self._tracks.get(name)
        if track is None and len(self._tracks) >= MAX_SERIES:
            return
        if track is None:
            series = self._begin(name, reading, line, self._look(before))
            track = self._tracks[name] = Track(series, reading)
        elif track.recovered:
            track.recovered, track.relapse, track.last, track.spell = False, reading, reading, 1
            track.count += 1
        elif reading != track.last or reading.step is None:  # ranks and redraws repeat a step
            track.last = reading
            track.spell += 1
            track.count += 1
        totals = (value for other, value in values.items() if metrics.is_total(other))
        track.loss_beside = next(filter(metrics.is_finite, totals), "")
        self._lines_ahead = LINES_AHEAD
        if track.spell >= SETTLED and track.series.quantity == "loss" and not track.loss_beside:
            self._unread = SETTLED

    def _begin(self, name: str, onset: MetricValue, line: LogLine, past: list[str]) -> Series:
        quantity = metrics.quantity_of(name) or "loss"
        if not onset.epoch and onset.step is None:  # the nearest heading may say
            onset = replace(onset, epoch=next(filter(None, map(metrics.epoch_in, past)), ""))
        earlier: list[MetricValue] = []
        for text in past:
            values = self._values(text).items()
            value = next((value for other, value in values if other.lower() == name.lower()), "")
            if value and not metrics.is_finite(value):
                break
            if value and (reading := self._reading(value, text)) not in earlier:
                earlier.append(reading)
            if len(earlier) == EARLIER_READINGS:
                break
        return Series(
            name=name,
            quantity=quantity,
            onset=onset,
            earlier=tuple(reversed(earlier)),
            text=" ".join(line.text[:LONGEST_LINE].split()),
            origin=line.origin,
        )
