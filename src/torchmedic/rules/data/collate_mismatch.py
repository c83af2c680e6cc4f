"""The samples of one batch cannot be stacked.

The default collate function needs every sample to have the same fields, each of the same shape,
and made of tensors, arrays, numbers or strings.

- If a few samples differ, they are the fault: a greyscale or RGBA image among RGB ones, or a `None`
  returned for an unreadable file.
- If sizes vary by nature, resize or crop in the dataset, or pad in a `collate_fn`.

`batch_size=1` only hides it. In a worker the message may be "Trying to resize storage that is not
resizable", which means the same. `torchmedic run` names the odd sample.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.bad_samples import BadSamples, Description, scan_claims
from torchmedic.analysis.error_matches import raised_matches
from torchmedic.analysis.message_text import first_group, numbers_in
from torchmedic.model import wording
from torchmedic.probe.schema.error_context import CollateDifference, ErrorContext
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, rule
from torchmedic.rules.data._loader_stage import stage_of

STACK = (
    r"stack expects each tensor to be equal size, but got (\[[\d, ]*\]) at entry \d+ and"
    r" (\[[\d, ]*\])"
)
ONLY_COLLATE = (
    r"batch must contain tensors[^;\n]*; found (?:<class ')?([\w.<]{1,80})",
    r"each element in list of batch should be of equal size",
    r"Unable to create tensor, you should probably activate (?:truncation|padding)",
)
IN_COLLATE = (
    r"resize storage that is not resizable|Sizes of tensors must match|inconsistent tensor size"
    r"|expected sequence of length|inhomogeneous shape|must have the same shape"
    r"|expected Tensor as element|'NoneType'|^KeyError"
)
PAD = (
    "Resize or crop every sample to one size, or pad the batch in a `collate_fn` (`pad_sequence`,"
    " or a tokenizer's `DataCollatorWithPadding`)."
)
PAD_OR_LIST = (
    "Write a `collate_fn` that pads this field (`pad_sequence`) or keeps it as a list, or give"
    " every sample one length."
)
NO_NONE = "Have the dataset return a sample for every index, and filter out bad ones beforehand."
NOT_BATCH_SIZE_1 = "`batch_size=1` would only hide it."
IMAGE_CHANNELS = {1, 2, 3, 4}


@rule(
    "collate-mismatch",
    anchors=("batch must contain tensors", "each element in list of batch"),
    refines=("shape-mismatch", "dtype-mismatch", "sample-load-error"),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    return scan_claims(evidence, ("collate",), _from_scan, _from_errors(evidence))


def _from_scan(bad: BadSamples) -> Description:
    group, related = bad.group, [error_context.data_place(bad.context)]
    difference = bad.context.loading.difference if bad.context.loading else None
    at = group.error.own_frame if group.error else None
    if difference is None:
        error = wording.shortened(group.error.text, 90) if group.error else "an error"
        title = f"{bad.subject('fails', 'fail')} in the collate function: {error}"
        why = "Their samples have the same fields and shapes, and none of them fails alone."
        fix = "Fix the collate function: it must take any mix and any number of samples."
        return Description(title, [why], [fix], related, at=at)
    described = _describe(bad.context, difference)
    title, (count, hint) = described.title, described.explanation
    if group.samples > 1 and difference.odd:
        who = error_context.sample_names(bad.context, bad.context.bad_samples)
        title = title.replace(who, f"{group.samples:,} samples{bad.of_dataset}")
    return Description(title, [bad.extent() or count, hint], described.fix, related, at=at)


def _from_errors(evidence: Evidence) -> Iterator[Claim]:
    for seen in raised_matches(evidence, STACK, *ONLY_COLLATE, IN_COLLATE, ""):
        if not _is_collating(seen):
            continue
        loading = error_context.context_of(seen).loading
        if loading and loading.difference:
            yield _from_probe(seen, loading.difference)
        elif seen.match[0]:
            yield _from_message(seen)
    if not raised_matches(evidence, *ONLY_COLLATE):
        yield from map(_from_message, error_matches(evidence, *ONLY_COLLATE))


def _is_collating(seen: ErrorMatch) -> bool:
    pattern = seen.match.re.pattern
    # Without a traceback, an error from `torch.stack` is most often about a batch.
    typical = pattern == STACK or "resize storage" in seen.match[0]
    if pattern in ONLY_COLLATE or (typical and not error_context.frames_of(seen)):
        return True
    if not any(stage_of(link) == "collate" for link in seen.links):
        return False
    if seen.passes("torch/utils/data/_utils/collate.py"):
        return True
    # The job's own collate function may look up words or classes as well as fields.
    loading = error_context.context_of(seen).loading
    difference = loading.difference if loading else None
    forms = (difference.usual, *difference.odd) if difference else ()
    return "missing" in forms if seen.match[0] == "KeyError" else bool(seen.match[0])


def _describe(context: ErrorContext, difference: CollateDifference) -> Description:
    """Describe how the samples differ. The explanation is a count, and then a hint at the cause."""
    usual, odd, compared = difference.usual, difference.odd, difference.compared
    field = f"field `{difference.field}`" if difference.field else "the sample"
    related = [error_context.data_place(context)]
    if not odd:
        title = f"{field} is {usual}, which cannot be put in a batch"
        return Description(title, ["", ""], [_unsupported_type_fix(usual)], related)
    if context.bad_samples:
        who = error_context.sample_names(context, context.bad_samples)
        fits = "do not fit their" if len(context.bad_samples) > 1 else "does not fit its"
        title = f"{who} {fits} batch: {field} is {wording.listed(odd, 3)}, not {usual}"
        if usual == "a sample":
            title = f"the dataset returned None for {who}"
        count = f"Of {compared} samples compared, {difference.usual_count} are alike."
    else:
        where = f" in {field}" if difference.field else ""
        title = f"samples differ{where} and cannot be stacked: {wording.listed([usual, *odd], 3)}"
        count = f"{compared} samples have {len(odd) + 1} shapes or types, and none stands out."
    fix = _fix(usual, odd[0])
    fixes = [fix, NOT_BATCH_SIZE_1 if fix in (PAD, PAD_OR_LIST) else ""]
    return Description(title, [count, _hint(usual, odd[0])], fixes, related)


def _from_probe(seen: ErrorMatch, difference: CollateDifference) -> Claim:
    context = error_context.context_of(seen)
    described = _describe(context, difference)
    return seen.claim(
        title=described.title,
        explanation=described.explanation,
        fix=described.fix,
        related=described.related,
        samples=context.bad_samples,
    )


def _sizes(form: str) -> tuple[int, ...]:
    return numbers_in(form) if form.startswith("[") else ()


def _differ_in_channels(first: str, second: str) -> bool:
    one, other = sorted((_sizes(first), _sizes(second)), key=len)
    if len(other) != 3:
        return False
    if len(one) == 2:
        channels_last = one == other[:2] and other[2] in (3, 4)
        return channels_last or (one == other[1:] and other[0] in (3, 4))
    return len(one) == 3 and (
        (one[1:] == other[1:] and {one[0], other[0]} <= IMAGE_CHANNELS)
        or (one[:2] == other[:2] and {one[2], other[2]} <= IMAGE_CHANNELS)
    )


def _hint(first: str, second: str) -> str:
    if _differ_in_channels(first, second):
        return "Only the channels differ, as with a greyscale or RGBA image among RGB ones."
    if _sizes(first) and sorted(_sizes(first)) == sorted(_sizes(second)):
        return "The sizes are the same in another order, as with portrait and landscape images."
    return ""


def _fix(first: str, second: str) -> str:
    if _differ_in_channels(first, second):
        return 'Give every image the same channels as it is opened: `.convert("RGB")` with PIL.'
    if "None" in (first, second):
        return NO_NONE
    if "missing" in (first, second):
        return "Return the same fields for every sample."
    one, other = _sizes(first), _sizes(second)
    if len(one) == 2 and one[1:] == other[1:] and {one[0], other[0]} == {1, 2}:
        return "If these are mono and stereo sounds, mix them down: `wave.mean(0, keepdim=True)`."
    if first.startswith("a list") or (0 < len(one) == len(other) < 3 and one[1:] == other[1:]):
        return PAD_OR_LIST
    return PAD


def _unsupported_type_fix(kind: str) -> str:
    if "None" in kind:
        return NO_NONE
    if "Image" in kind:
        return "Turn the image into a tensor in the dataset's transform (`ToTensor`)."
    return "Return tensors, numbers or strings from the dataset, or write a `collate_fn` for it."


def _from_message(seen: ErrorMatch) -> Claim:
    pattern, hint, fix = seen.match.re.pattern, "", [PAD, NOT_BATCH_SIZE_1]
    if pattern == STACK:
        first, second = seen.match.groups()
        title = f"samples of shapes {first} and {second} cannot be stacked into one batch"
        hint, fix = _hint(first, second), [_fix(first, second), NOT_BATCH_SIZE_1]
    elif pattern == ONLY_COLLATE[0]:
        title = f"a sample holds a `{seen.match[1]}`, which cannot be put in a batch"
        fix = [_unsupported_type_fix(seen.match[1])]
    elif "NoneType" in seen.fact.text:
        title, fix = "a sample or one of its fields is None", [NO_NONE]
    elif key := first_group(r"^KeyError: (.{1,60})", seen.fact.text):
        title, fix = f"a sample lacks the field {key}", ["Return the same fields for every sample."]
    else:
        title = "the samples of one batch differ in size and cannot be stacked"
        if "resize storage" in seen.fact.text:
            hint = "In a worker torch reports this as storage that cannot be resized."
    return seen.claim(
        title=title,
        explanation=[hint, "" if seen.fact.origin.live else "The log does not say which sample."],
        fix=fix,
        confidence="confirmed" if error_context.frames_of(seen) else "likely",
    )
