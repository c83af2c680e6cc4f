"""Compares the ranks' copies of one DDP model, to find when their weights began to differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.replicas import Replica, SampledParameter, WeightSums

# Copies are normally equal bit for bit, but unlike processors may round differently.
ROUNDING = 1e-6  # of the weights' size
SHARE_OF_MOVEMENT = 0.01  # of how far training has moved them
CONFIRMING_READINGS = 2


class Drift(Struct, frozen=True):
    """Copies that were equal, and have differed at every reading since."""

    equal_at: int  # the last step that began with equal weights
    apart_at: int  # the first that was seen not to
    last_at: int
    parameters: list[SampledParameter]  # those that differ at the end
    odd_ranks: list[int]  # those that differ from a majority, if there is one
    rates: dict[float, list[int]]  # the ranks that used each learning rate, if they differed


def models(evidence: Evidence) -> Iterator[list[Replica]]:
    """Yield the recorded copies of each wrapped model, in the order of their ranks."""
    groups: dict[tuple[str, int, int, int], list[Replica]] = defaultdict(list)
    for copy in evidence.of(Replica):
        groups[copy.launch, copy.ordinal, copy.first_rank, copy.copies].append(copy)
    for copies in groups.values():
        ranks = {copy.origin.rank for copy in copies}
        if len(ranks) == len(copies) and not any(copy.deliberate for copy in copies):
            yield sorted(copies, key=lambda copy: copy.origin.ranks)


def drift(copies: list[Replica]) -> Drift | None:
    by_update = [{reading.updates: reading for reading in copy.readings} for copy in copies]
    common = sorted(set.intersection(*map(set, by_update)))
    rows = [[readings[update] for readings in by_update] for update in common]
    comparable = [
        (number, same[0])
        for number, same in enumerate(zip(*(copy.parameters for copy in copies), strict=False))
        if len(set(same)) == 1
    ]
    # A parameter outside the model that differed from the start is a shard, and may differ.
    shared = [n for n, each in comparable if each.kind != "outside" or _began_equal(rows, n)]
    differing = [[n for n in shared if _differs(row, rows[0][0], n)] for row in rows]
    first = next((at for at, numbers in enumerate(differing) if numbers), None)
    # Copies that come together again are averaged by the job itself.
    if first is None or len(rows) - first < CONFIRMING_READINGS or not all(differing[first:]):
        return None
    ranks = [copy.origin.rank or 0 for copy in copies]
    return Drift(
        equal_at=rows[max(first - 1, 0)][0].step,
        apart_at=rows[first][0].step,
        last_at=rows[-1][0].step,
        parameters=[copies[0].parameters[number] for number in differing[-1]],
        odd_ranks=_minority_ranks(ranks, rows[first]),
        rates=_rates(ranks, rows[: first + 1]),
    )


def _sums(row: list[WeightSums], number: int) -> list[tuple[float, float]]:
    return [pair for each in row for pair in each.sums[number : number + 1] if pair]


def _began_equal(rows: list[list[WeightSums]], number: int) -> bool:
    return len(set(next((sums for row in rows if (sums := _sums(row, number))), []))) == 1


def _differs(row: list[WeightSums], start: WeightSums, number: int) -> bool:
    sums = _sums(row, number)
    if len(sums) < 2:
        return False
    origin = (_sums([start], number) or sums)[0]
    size = max(size for _, size in sums)
    # Either sum alone can miss a change: the rows of a classifier's gradient add up to 0.
    spread = sum(max(column) - min(column) for column in zip(*sums, strict=True))
    moved = abs(sums[0][0] - origin[0]) + abs(sums[0][1] - origin[1])
    return spread > max(ROUNDING * size, SHARE_OF_MOVEMENT * moved)


def _minority_ranks(ranks: list[int], row: list[WeightSums]) -> list[int]:
    by_sums: dict[object, list[int]] = defaultdict(list)
    for rank, reading in zip(ranks, row, strict=True):
        by_sums[reading.sums].append(rank)
    majority = max(by_sums.values(), key=len)
    return sorted(set(ranks) - set(majority)) if 2 * len(majority) > len(ranks) else []


def _rates(ranks: list[int], rows: list[list[WeightSums]]) -> dict[float, list[int]]:
    for row in rows:
        users: dict[float, list[int]] = defaultdict(list)
        for rank, reading in zip(ranks, row, strict=True):
            if reading.rate is not None:
                users[reading.rate].append(rank)
        if len(users) > 1:
            return users
    return {}
