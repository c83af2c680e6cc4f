"""A sequence has more tokens than the model has positions.

A model with a learnt or precomputed position table takes sequences up to that table's size. The
RoBERTa family (XLM-R, CamemBERT, Longformer) counts positions from its padding id plus one, so a
table of 514 rows holds 512 tokens.

Truncate in the tokenizer (`truncation=True, max_length=...`), split long texts into windows, or
train with a larger table. Remember that special tokens count.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.bad_samples import BadSamples, Description
from torchmedic.analysis.cuda import kernel_asserts
from torchmedic.analysis.error_matches import anchored, raised_matches
from torchmedic.analysis.known_errors import KnownErrors, known_matches
from torchmedic.probe.schema.error_context import ErrorContext, OutOfRange
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, Raised, rule
from torchmedic.rules.data._out_of_range import range_claims

SIZES = (
    r"The size of tensor a \((\d{1,9})\) must match the size of tensor b \((\d{1,9})\)",
    r"The expanded size of the tensor \((\d{1,9})\) must match the existing size \((\d{1,9})\)",
)
LOOKUP = (
    r"index out of range in self|Tried to access index"
    r"|index \d+ is out of bounds for dimension 1 with size (?P<rows>\d{1,9})"
)
STATED = r"Cannot forward sequence of length (\d{1,9}), block size is only (\d{1,9})"
POSITIONS = (
    r"position_emb|pos_emb|pos_enc|positional|embed_positions|\bwpe\b|self\.pe\b|position_ids"
    r"|buffered_token_type_ids"
)
WARNED = r"longer than the specified maximum sequence length for this model \((\d{1,9}) > (\d{1,9})"
ADDS_POSITIONS = ("+= position_embeddings", "+ position_embeddings", "+ self.pe[")
TABLE_CHECKS = r"srcIndex < srcSelectDimSize|idx_dim < index_size|vectorized gather kernel"
PADDED = "The samples themselves fit: the batch is padded or joined beyond the limit."


@rule(
    "sequence-too-long",
    anchors=("Token indices sequence length is longer", *ADDS_POSITIONS),
    refines=("embedding-index-out-of-range", "index-out-of-range", "shape-mismatch"),
    leads_to=(Effect.BREAKS_CUDA,),
    takes_known_errors=True,
)
def diagnose(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    logged = _from_messages(evidence, known)
    return range_claims(evidence, "position", _from_scan, _from_crash, logged, "gets {} positions")


def _from_scan(bad: BadSamples, violation: OutOfRange) -> Description:
    usable, longest = violation.limit - violation.first_position, violation.length or 0
    up_to = "up to " * (len(violation.values) > 1)
    padded = not bad.group.samples
    return Description(
        f"{bad.subject('has', 'have')} {up_to}{longest} tokens, but the model has positions for"
        f" {usable}",
        [_limit_sentence(violation), PADDED if padded else bad.extent()],
        _measured_fix(violation, longest, padded),
    )


def _from_messages(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    yield from (match.claim() for match in known_matches(evidence, known))
    _, warned = next(evidence.lines(WARNED), (None, None))
    for seen in raised_matches(evidence, *anchored(("size", "index"), STATED, *SIZES, LOOKUP)):
        quoted_line = not error_context.frames_of(seen) and any(evidence.lines(POSITIONS))
        if error_context.context_of(seen).out_of_range is None and (
            quoted_line or _at_positions(seen, warned)
        ):
            yield _from_message(seen, warned)
    if warned is None:
        return
    for assertion in kernel_asserts.assertions(evidence, TABLE_CHECKS):
        yield assertion.claim(
            _title(int(warned[1]), int(warned[2])),
            ["The tokenizer warned of this length, and then a table lookup failed on the GPU."],
            _fix(int(warned[2])),
            confidence="likely",
        )


def _title(length: int | None, usable: int) -> str:
    sequence = f"a sequence of {length} tokens" if length else "a longer sequence"
    return f"{sequence} reached a model that has positions for {usable}"


def _fix(usable: int | str) -> list[str]:
    return [
        f"Truncate to {usable} tokens, special ones included (`truncation=True, max_length="
        f"{usable}` in a tokenizer), or split long sequences into windows."
    ]


def _limit_sentence(violation: OutOfRange) -> str:
    first = violation.first_position
    table = error_context.name_of(violation.layer) if violation.layer else "the position table"
    if not first:
        return f"The limit is that of {table}."
    return (
        f"{table} has {violation.limit} rows, but this model counts positions from {first}, so"
        f" only {violation.limit - first} tokens fit."
    )


def _measured_fix(violation: OutOfRange, longest: int, padded: bool) -> list[str]:
    first, usable = violation.first_position, violation.limit - violation.first_position
    return [
        *([f"Pad to at most {usable} tokens."] if padded else _fix(usable)),
        f"If you train from scratch, {longest + first} positions hold the longest one read.",
    ]


def _from_crash(raised: Raised, context: ErrorContext, violation: OutOfRange) -> Description:
    usable, stats = violation.limit - violation.first_position, violation.seen
    longest = int(max(violation.length or 0, stats.high if stats else 0))
    padded = bool(violation.field and stats and stats.high <= usable) or violation.loads_clean
    return Description(
        _title(violation.length, usable),
        [_limit_sentence(violation), PADDED if padded else ""],
        _measured_fix(violation, longest, padded),
        blames_samples=not padded,
    )


def _at_positions(seen: ErrorMatch, warned: re.Match[str] | None) -> bool:
    if seen.match.re.pattern == STATED:
        return True
    frames = [frame for frame in error_context.frames_of(seen) if not frame.within("torch/nn/")]
    if frames and re.search(POSITIONS, frames[-1].code):
        # A vision transformer's patches, or a wrong width, are not a long text.
        wrong_axis = re.search(r"non-singleton dimension [2-9]", seen.fact.text)
        return not wrong_axis and not frames[-1].within("vit", "vision", "clip")
    return warned is not None and warned.groups() == seen.match.groups()


def _from_message(seen: ErrorMatch, warned: re.Match[str] | None) -> Claim:
    figures = seen.match.groups() if seen.match.re.pattern != LOOKUP else warned and warned.groups()
    if figures:
        usable, length = sorted(map(int, figures))
        title, fix = _title(length, usable), _fix(usable)
    else:
        rows = seen.match["rows"]
        title = "a sequence is longer than the model's position table" + f" of {rows}" * bool(rows)
        fix = ["Truncate to the model's `max_position_embeddings` or `n_positions`."]
    offset = seen.passes("roberta", "camembert", "longformer")
    return seen.claim(
        title=title,
        explanation=[
            "The error arose where positions are added to the tokens.",
            "This model counts positions from 2, so two tokens fewer fit than the table has rows."
            if offset
            else "",
        ],
        fix=fix,
        confidence="confirmed" if figures else "likely",
    )
