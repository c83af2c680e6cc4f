"""An index is outside the tensor that it selects from.

This covers `tensor[indices]`, `gather`, `scatter`, `index_select`, `index_add` and `take`. An index
equal to the size is usually an off-by-one, or an id that starts at 1. A huge one is often a NaN
that was turned into an integer.

On a GPU the kernel prints an assertion with "index out of bounds", and the exception comes later.
`nn.Embedding` and `one_hot` use these kernels too, so a token id or a label can be the cause.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.bad_samples import BadSamples, Description, added_after_loading
from torchmedic.analysis.cuda import kernel_asserts
from torchmedic.analysis.error_matches import anchored
from torchmedic.analysis.message_text import first_group
from torchmedic.probe.schema.error_context import OutOfRange
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, error_matches, rule
from torchmedic.rules.data._out_of_range import (
    bad_values,
    blamed_samples,
    correct_samples,
    has_few_bad_samples,
    is_one_based,
    is_widespread,
    range_claims,
    sample_sentences,
    wrong_shift,
)

CHECKS = (
    r"index out of bounds|indexValue >= 0 && indexValue <|dstIndex < dst\w+DimSize"
    r"|index >= -sizes\[i\]|idx < numel && idx >= -numel"
)
_INDEX, _SIZE = r"(?P<index>-?\d{1,20})", r"(?P<size>\d{1,20})"
ERRORS = anchored(
    ("index", "DATA bounds", "exceeds dimension"),
    rf"index {_INDEX} is out of bounds for dim(?:ension)? (?:\d+ )?with size {_SIZE}",
    rf"tried to access index {_INDEX} on a tensor of {_SIZE} elements",
    rf"out of DATA bounds, id={_INDEX} axis_dim={_SIZE}",
    rf"index out of bounds: 0 <= \w+ < {_SIZE}",
    r"index out of range in self|Invalid index in (?:gather|scatter)"
    r"|index -?\d+ out of range for tensor of size|length \(\d+\) exceeds dimension size"
    r"|Found (?:negative )?indices in 'edge_index'|Encountered an index error\. Please ensure",
)
KERNELS = {
    "idx_dim": "`gather` or `scatter`, which `one_hot` and label smoothing use too",
    "indexValue": "`gather` or `scatter`",
    "vectorized": "`gather`, `index_select` or `nn.Embedding`",
    "sizes[i]": "`tensor[indices]`",
    "dstIndex": "`index_add` or `index_copy`",
    "numel": "`take` or `put`",
    "0 <= ": "an indexing or embedding step in compiled code",
}
NAN_AS_INTEGER = 2**31
NO_CLAMP = "Do not clamp the index: that silently picks a wrong element."


@rule(
    "index-out-of-range",
    anchors=kernel_asserts.ANCHORS,
    leads_to=(Effect.BREAKS_CUDA,),
    follows=(Effect.YIELDS_NAN,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    return range_claims(evidence, "index", _from_scan, None, _from_messages(evidence))


def _from_scan(bad: BadSamples, violation: OutOfRange) -> Description:
    hint, fix = _cause(int(violation.values[-1]), violation.limit)
    few_bad = bool(bad.group.samples) and not is_widespread(violation)
    if shifted := wrong_shift(violation):
        (hint, fix), few_bad = shifted, False
    elif few_bad:
        fix = f"{correct_samples(bad.context, violation, 'index')} Or enlarge the tensor."
    return Description(
        f"{bad.subject('holds', 'hold')} {bad_values(violation)}{bad.in_field}, which"
        f" indexes a dimension of size {violation.limit}",
        [hint, bad.extent() if few_bad else added_after_loading(bad)],
        [fix, NO_CLAMP],
        blames_samples=few_bad,
    )


def _from_messages(evidence: Evidence) -> Iterator[Claim]:
    for seen in error_matches(evidence, *ERRORS):
        if seen.last or "ssertion" not in seen.fact.text:
            yield _from_message(seen)
    for assertion in kernel_asserts.assertions(evidence, CHECKS):
        user = next((name for mark, name in KERNELS.items() if mark in assertion.check), "indexing")
        size = first_group(r"0 <= \w+ < (\d+)", assertion.check)
        yield assertion.claim(
            f"an index is outside the tensor that it selects from{f' (size {size})' * bool(size)}",
            [f"The check that failed is in the kernel behind {user}."],
            [
                "Compare the smallest and largest index with that dimension's size: token ids with"
                " the vocabulary, labels with the number of classes.",
                kernel_asserts.TO_SEE_VALUES,
            ],
        )


def _from_message(seen: ErrorMatch) -> Claim:
    context, figures = error_context.context_of(seen), seen.match.groupdict()
    violation = context.out_of_range
    if not figures.get("index"):
        title, hint = "an index is outside the tensor that it selects from", ""
        fix = "Compare the smallest and largest index with that dimension's size."
    else:
        index, size = int(figures["index"]), int(figures["size"])
        title = f"index {index} is outside a dimension of size {size}"
        hint, fix = _cause(index, size)
    traced = violation if violation and violation.seen else None
    if traced and (shifted := wrong_shift(traced)):
        (hint, fix), traced = shifted, None
    elif traced and is_one_based(traced):
        hint = f"The indices read lie in 1..{traced.limit} and none is 0: they look 1-based."
        fix, traced = "Subtract 1 where they are decoded.", None
    elif traced and has_few_bad_samples(traced):
        fix = f"{correct_samples(context, traced, 'index')} Or enlarge the tensor."
    return seen.claim(
        title=title,
        explanation=[
            hint,
            f"`{violation.operand.name}` runs from {violation.low} to {violation.high} here."
            if violation
            else error_context.describe_values(error_context.operands(seen), "shape"),
            *(sample_sentences(context, traced) if traced else ()),
        ],
        fix=[fix, NO_CLAMP],
        related=[error_context.data_place(context) if context.bad_samples else None],
        module=context.layers[-1].path if context.layers else None,
        samples=blamed_samples(context, traced) if traced else (),
        quotes=() if seen.fact.origin.live else seen.quotes,
    )


def _cause(index: int, size: int) -> tuple[str, str]:
    if size == 0:
        return "The tensor is empty.", "Find why nothing was selected before this line."
    if abs(index) >= NAN_AS_INTEGER - 1:
        return (
            "So large an index is usually a NaN or an infinity turned into an integer.",
            "Check the values that the index is computed from with `torch.isfinite`.",
        )
    if index < 0:
        return (
            "A negative index is often a padding or ignore marker.",
            "Mask out the marked entries before indexing.",
        )
    if index == size:
        return (
            f"The valid indices are 0..{size - 1}, so this one is one too high.",
            f"If the ids start at 1, subtract 1. If {index} is meant, the tensor needs {size + 1}"
            " entries.",
        )
    return (
        f"The valid indices are 0..{size - 1}.",
        "Check that the index and the tensor are about the same things and the same dimension.",
    )
