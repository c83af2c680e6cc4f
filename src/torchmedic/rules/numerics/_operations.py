"""Explains why an operation gave a value that is not finite, with the fix for each operation."""

from __future__ import annotations

import re
from typing import NamedTuple

from torchmedic.analysis import operator_names
from torchmedic.probe.schema.numerics import NanOrigin, Number, Operand

HUGE = {"float16": 200.0, "float64": 1e150}  # values whose square or product overflows
HUGE_OTHERWISE = 1e17
_SYMBOLS = {"div": "/", "mul": "*", "sub": "-", "add": "+", "pow": "**"}
_UNKNOWN = "Keep its operands inside its domain, at the line that makes them."
# The fixes, by a pattern for the operation's name.
_BACKWARD = {
    "sqrt|pow": "Its derivative is infinite at 0. Add a small epsilon inside: `(x + 1e-8).sqrt()`.",
    "std|var|norm|cdist.*": "Its derivative is undefined at 0. Use `(x.var() + 1e-8).sqrt()` or "
    "the like.",
    "acos|asin|atanh|acosh": "Its derivative is infinite at the edge: "
    "`x.clamp(-1 + 1e-6, 1 - 1e-6)`.",
    "atan2|angle": "Its derivative is undefined at (0, 0). Add a small epsilon to one operand.",
    "linalg_(?:svd|eigh?)": "Its gradient is undefined where two singular values or eigenvalues "
    "are equal. Add a little noise, or avoid the vectors.",
}
_FORWARD = {
    "log(?:2|10|1p)?|xlogy|logit": "Use a log-space form (`log_softmax`, `logsigmoid`), or keep "
    "its input positive: `x.clamp_min(1e-8)`.",
    "r?sqrt": "Keep its input positive: `x.clamp_min(1e-8)`. Rounding can make a variance "
    "negative.",
    "div|reciprocal|remainder|fmod": "Guard the divisor, not the result: "
    "`a / b.clamp_min(1e-8)`, or add an epsilon to it.",
    "pow": "A fractional power needs a positive base, and a negative power a base other than 0.",
    "acos|asin|atanh|acosh|erfinv": "Rounding can leave its domain: "
    "`x.clamp(-1 + 1e-6, 1 - 1e-6)`.",
    "mul": "0 times infinity is NaN. Select with `torch.where` or `masked_fill`, do not multiply.",
    "sub|add": "Infinity minus infinity is NaN. Mask with `torch.finfo(dtype).min`, not -inf.",
    "std|var|var_mean|std_mean": "Of one element it is NaN. Pass `correction=0`, or skip that "
    "case.",
    ".*_norm": "It divides by a standard deviation of 0. Keep `eps` above 0, and large enough "
    "for the dtype.",
}


class OperationFault(NamedTuple):
    cause: str  # follows the operation's name in a sentence
    fix: str


def number_text(number: Number | None) -> str:
    return f"{number or 0.0:.4g}" if isinstance(number, float) else str(number)


def explain_operation(source: NanOrigin) -> OperationFault:
    name, operands = operator_names.operator_name(source.operation.name), source.operands
    values = [operand.at for operand in operands if operand.at is not None]
    cause = f"got {number_text(values[0])}" if values else ""
    if name in _SYMBOLS and len(values) == 2:
        cause = f"computed {number_text(values[0])} {_SYMBOLS[name]} {number_text(values[1])}"
    if source.phase == "optimizer":
        return _in_optimizer(operands)
    if _is_overflow(name, source):
        return OperationFault(cause or _range(operands), _overflow_fix(name, source))
    if any(operand.row_is_minus_infinity for operand in operands):
        return OperationFault(
            "got a row that is -inf throughout",
            "Every position of that row is masked. Leave one unmasked, drop empty samples, or mask"
            " with `torch.finfo(dtype).min` in place of -inf.",
        )
    if name == "cross_entropy":
        return OperationFault(
            "averaged over no labels, which is 0 / 0",
            "Skip a batch in which every label is ignored, or keep at least one label in each.",
        )
    if "ctc_loss" in name and source.value == "inf":
        return OperationFault(
            "got a target that is too long for its input",
            "Drop such samples or downsample less. `zero_infinity=True` leaves them out silently.",
        )
    if name in ("mean", "var", "std") and not operands:
        return OperationFault("got an empty tensor", "Skip this term when its selection is empty.")
    fixes = [*(_BACKWARD.items() if source.phase == "backward" else ()), *_FORWARD.items()]
    fix = next((fix for names, fix in fixes if re.fullmatch(names, name)), _UNKNOWN)
    return OperationFault(cause or _range(operands), fix)


def _range(operands: tuple[Operand, ...]) -> str:
    if not operands:
        return ""
    widest = max(operands, key=lambda each: ("float" in each.value.dtype, _magnitude(each)))
    return f"got values from {number_text(widest.low)} to {number_text(widest.high)}"


def _magnitude(operand: Operand) -> float:
    sizes = (operand.low, operand.high, operand.at)
    return max((abs(size) for size in sizes if isinstance(size, int | float)), default=0.0)


def _dtype(source: NanOrigin) -> str:
    return next((each.value.dtype for each in source.operands if "float" in each.value.dtype), "")


def _is_overflow(name: str, source: NanOrigin) -> bool:
    if name in ("exp", "expm1", "exp2", "cosh", "sinh", "to", "copy"):
        return source.value == "inf"
    if name.startswith(("log", "sqrt", "rsqrt", "a", "div")) and name not in ("add", "addmm"):
        return False
    largest = max(map(_magnitude, source.operands), default=0.0)
    summing = _dtype(source) == "float16" and source.value == "inf" and source.phase == "forward"
    return largest > HUGE.get(_dtype(source), HUGE_OTHERWISE) or (summing and name != "pow")


def _overflow_fix(name: str, source: NanOrigin) -> str:
    if name.startswith("exp"):
        return "Use `logsumexp`, `softmax` or `softplus`, or bound the exponent where it is made."
    if _dtype(source) == "float16" or name in ("to", "copy"):
        return "float16 ends at 65504. Use bfloat16, compute this in float32, or scale the inputs."
    return (
        "Find why these values are so large: unscaled inputs or targets, or a high learning rate."
    )


def _in_optimizer(operands: tuple[Operand, ...]) -> OperationFault:
    if any(operand.value.dtype == "float16" for operand in operands):
        return OperationFault(
            "updated float16 weights",
            "In float16, Adam's `eps` and small squared gradients are 0, so it divides by 0. Keep"
            " the weights in float32 and use `torch.autocast`.",
        )
    return OperationFault(
        _range(operands), "Clip the gradients or lower the learning rate; keep `eps` > 0."
    )
