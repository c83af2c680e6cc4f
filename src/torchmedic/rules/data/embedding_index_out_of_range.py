"""An id is negative, or not below the number of rows of an embedding table.

The usual causes:

- Tokens were added to the tokenizer and the table was not resized. `tokenizer.vocab_size` does not
  count added tokens; `len(tokenizer)` does.
- The tokenizer belongs to another checkpoint than the model.
- The table is sized by the number of ids, but the ids start at 1 or have holes.
- A marker such as -100 or -1 got into the inputs.

Do not clamp the ids or take them modulo the size: different tokens would share one row.

If the table holds positions, the code is `sequence-too-long`. On a GPU the kernel prints
``Assertion `srcIndex < srcSelectDimSize` failed``, and the exception comes later.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.bad_samples import (
    BadSamples,
    Description,
    added_after_loading,
    scan_results,
)
from torchmedic.analysis.cuda import kernel_asserts
from torchmedic.analysis.error_matches import anchored
from torchmedic.model import wording
from torchmedic.probe.schema.error_context import ErrorContext, OutOfRange
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, Raised, error_matches, rule
from torchmedic.rules.data import _out_of_range

CHECKS = r"srcIndex < srcSelectDimSize|input_idx < numRows"
ERRORS = anchored(
    ("index", "embedding_bag"),
    r"Tried to access index (?P<id>-?\d{1,20}) out of table with (?P<last>\d{1,20})",
    r"index out of range(?: in self| at )",
    r"embedding_bag: Expected idx|Index \d+ is out of bounds: -?\d+, range 0 to",
)
NO_CLAMP = "Do not clamp the ids: different tokens would share one row."
GENERAL_FIX = (
    "Compare the largest id with the table's `num_embeddings`. After adding tokens, call"
    " `model.resize_token_embeddings(len(tokenizer))`."
)
OR_POSITIONS = "A sequence longer than the model's position table fails in the same way."


@rule(
    "embedding-index-out-of-range",
    anchors=(*kernel_asserts.ANCHORS, "index out of range in self", "Tried to access index"),
    refines=("index-out-of-range", "label-out-of-range"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    # A language model meets a bad token as a label if that token is masked, or comes last.
    also_labels = any(bad.group.as_labels for bad in scan_results(evidence, ("embedding",)))
    errors = list(filter(_is_label_error, evidence.failures())) if also_labels else []
    logged, label = _from_messages(evidence), "gets {} rows"
    return _out_of_range.range_claims(
        evidence, "embedding", _from_scan, _from_crash, logged, label, errors
    )


def _is_label_error(raised: Raised) -> bool:
    violation = raised.context.out_of_range if raised.context else None
    return violation is not None and violation.kind == "label"


def _from_scan(bad: BadSamples, violation: OutOfRange) -> Description:
    table, rows = _table(violation), violation.limit
    explanation, fix = _cause(violation, table)
    return Description(
        f"{bad.subject('holds', 'hold')} {_ids(violation)}, but {table} has {rows} rows"
        f" (0..{rows - 1})",
        [explanation, added_after_loading(bad), "" if _is_miscounted(violation) else bad.extent()],
        fix,
        blames_samples=not _is_miscounted(violation),
    )


def _from_messages(evidence: Evidence) -> Iterator[Claim]:
    for seen in error_matches(evidence, *ERRORS):
        frames = error_context.frames_of(seen)
        is_index_select = bool(frames) and "index_select" in frames[-1].code
        if error_context.context_of(seen).out_of_range is None and not is_index_select:
            yield _from_message(seen)
    for assertion in kernel_asserts.assertions(evidence, f"{CHECKS}|vectorized gather kernel"):
        at_table = assertion.late_error is not None and assertion.late_error.calls("embedding")
        if at_table or "gather" not in assertion.check:
            yield assertion.claim(
                "an id is outside the rows of an embedding table",
                [
                    "This check is in the kernel behind `nn.Embedding` and `index_select`.",
                    OR_POSITIONS,
                ],
                [GENERAL_FIX, NO_CLAMP, kernel_asserts.TO_SEE_VALUES],
                confidence="confirmed" if at_table else "likely",
            )


def _from_crash(raised: Raised, context: ErrorContext, violation: OutOfRange) -> Description:
    table, rows = _table(violation), violation.limit
    explanation, fix = _cause(violation, table)
    named = violation.layer and violation.layer.path
    return Description(
        f"{_ids(violation)} reached an embedding table of {rows} rows (0..{rows - 1})",
        [f"The table is {table}. {explanation}" if named else explanation],
        fix,
        blames_samples=not _is_miscounted(violation),
    )


def _table(violation: OutOfRange) -> str:
    layer = violation.layer
    return error_context.name_of(layer) if layer and layer.path else "the table"


def _ids(violation: OutOfRange) -> str:
    many = "s" * (len(violation.values) > 1)
    ids = f"{'token ' * bool(violation.vocabulary)}id{many} {_out_of_range.bad_values(violation)}"
    return f"{ids} ({wording.listed(map(repr, violation.tokens), 3)})" if violation.tokens else ids


def _is_miscounted(violation: OutOfRange) -> bool:
    """Whether the samples are fine, and the code shifts the ids or counts them wrongly."""
    one_based = _out_of_range.is_one_based(violation) and _out_of_range.is_widespread(violation)
    return bool(_out_of_range.wrong_shift(violation) or one_based)


def _cause(violation: OutOfRange, table: str) -> tuple[str, list[str]]:
    rows, stats = violation.limit, violation.seen
    high = int(max(stats.high if stats else 0, violation.high or 0))
    if shifted := _out_of_range.wrong_shift(violation):
        return shifted[0], [shifted[1]]
    if (violation.low or 0) < 0:
        return "A negative id usually marks padding, or a value that is missing or unknown.", [
            "Give such entries an id of their own in the inputs, such as the padding token's."
            " A marker like -100 belongs in the labels only."
        ]
    if violation.layer and violation.layer.path.endswith("token_type_embeddings"):
        return "It holds segment ids, not tokens.", [
            f"Leave out `token_type_ids`, or build the model with `type_vocab_size={high + 1}`."
        ]
    if violation.vocabulary and violation.vocabulary > rows:
        extra = violation.vocabulary - rows
        return f"The tokenizer has {violation.vocabulary} tokens, {extra} more than it has rows.", [
            "Call `model.resize_token_embeddings(len(tokenizer))` after adding tokens, before the"
            " optimizer is made. `tokenizer.vocab_size` leaves added tokens out.",
            "If you added none, the tokenizer is another checkpoint's." if extra > 100 else "",
        ]
    if stats and (stats.low, high) == (1, rows):
        return f"The ids read lie in 1..{rows} and none is 0: they look 1-based.", [
            f"Give {table} {rows + 1} rows or, unless 0 pads them, subtract 1 from the ids.",
            NO_CLAMP,
        ]
    rare = stats is not None and not _out_of_range.is_widespread(violation)
    return f"The largest id read is {high}.", [
        f"Give {table} at least {high + 1} rows, or map the ids to 0..{rows - 1}.",
        "If the id itself is a mistake in the data, correct or drop its sample." if rare else "",
        NO_CLAMP,
    ]


def _from_message(seen: ErrorMatch) -> Claim:
    figures = seen.match.groupdict()
    name = error_context.called_name(seen)
    if figures.get("id"):
        rows = int(figures["last"]) + 1
        title = f"id {figures['id']} reached an embedding table of {rows} rows (0..{rows - 1})"
    else:
        title = f"an id is outside the rows of {name or 'an embedding table'}"
    return seen.claim(
        title=title,
        explanation=["A table of N rows takes the ids 0..N-1.", "" if name else OR_POSITIONS],
        fix=[
            "Leave out `token_type_ids`: the model has fewer segment types than they use."
            if "token_type" in name
            else GENERAL_FIX,
            NO_CLAMP,
        ],
        confidence="confirmed" if seen.calls("embedding", "embedding_bag") else "likely",
    )
