"""An operation got a tensor of a dtype that it does not take.

- float64 against float32: NumPy, pandas and scikit-learn make float64, and `torch.from_numpy` keeps
  it. Convert the data with `.float()`. `model.double()` is many times slower on most GPUs.
- uint8 against float32: an image was not converted and scaled.
- float16 or bfloat16 against float32: part of the computation is outside `torch.autocast`, or only
  the model was converted.
- Class labels and ids must be int64 (`.long()`); the targets of BCE and MSE losses must be floats.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.error_matches import anchored
from torchmedic.probe.schema.base import Layer
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, rule

_TYPE = r"[\w:.]{3,40}(?: (?:char|int))?"
_GOT, _WANTED = rf"(?P<got>{_TYPE})", rf"(?P<wanted>{_TYPE})"
# In these the message says which side is which.
ORDERED = (
    rf"Input type \({_GOT}\) and (?:weight|bias) type \({_WANTED}\) should be the same",
    rf"(?:mat1|self) and mat2 must have the same dtype, but got {_GOT} and {_WANTED}",
    rf"expected m(?:at)?1 and m(?:at)?2 to have the same dtype, but got: {_GOT} != {_WANTED}",
    rf"input dtype \({_GOT}\) does not match weight dtype \({_WANTED}\)",
    rf"input must have the type {_WANTED}, got type {_GOT}",
    rf"found input tensor with {_GOT} and parameter tensor with {_WANTED}",
    rf"mean of (?P<wanted>float)ing types\. Got {_GOT}",
    rf"Input tensor should be a (?P<wanted>float) tensor\. Got {_GOT}",
    rf"to be a (?P<wanted>bool)ean tensor, but got a tensor with dtype {_GOT}",
    rf"Found dtype {_GOT} but expected {_WANTED}",
    rf"expected target dtype to be (?P<wanted>Long)[\w ]*, but got {_GOT}",
    rf"following scalar types: (?P<wanted>Long)[\w, ]*; but got {_GOT}",
    rf"to have scalar type {_WANTED}; but got {_GOT}",
    rf"to have scalar types: (?P<wanted>Long)[\w, ]*;\s+but got {_GOT}",
    rf"Expected (?P<wanted>float)ing point type for target with class probabilities, got {_GOT}",
    rf"result type {_WANTED} can't be cast to the desired output type {_GOT}",
    rf"Input dtype must be either a (?P<wanted>float)ing point or complex dtype\. Got: {_GOT}",
    rf"Expected a (?P<wanted>float)ing point or complex tensor as input\. Got {_GOT}",
)
# In these "expected" is often the input's type and "found" the weight's.
UNORDERED = (
    rf"[Ee]xpected (?:object of )?scalar type {_WANTED} but (?:found|got scalar type) {_GOT}",
    rf"[Ee]xpected (?:object of )?type {_WANTED} but (?:found type|got) {_GOT}",
    rf"expected (?:\w+ \S+ and )?dtype {_WANTED}(?: for `\w+`)? but got (?:\w+ \S+ and )?"
    rf"dtype {_GOT}",
    rf"to have the same type as tensor .{{0,60}}but type {_GOT} does not equal {_WANTED}",
    rf"(?:same|uniform) dtypes?,? but (?:got|found) {_GOT} and {_WANTED}",
    rf"found input tensor with {_WANTED} and hidden tensor with {_GOT}",
    rf"self \({_WANTED}\) and source \({_GOT}\) must have the same scalar type",
    rf"assign a gradient with dtype '{_GOT}' to a tensor with (?:grad_)?dtype '{_WANTED}'",
    rf"to have the same dtype, but got query\.dtype: {_WANTED} key\.dtype: \S+ and"
    rf" value\.dtype: {_GOT}",
    rf"dtypes match, got {_WANTED} for the destination and {_GOT} for the source",
    r"input types 'tensor<(?:[\d?]+x)*(?P<got>\w{2,4})>' and"
    r" 'tensor<(?:[\d?]+x)*(?P<wanted>\w{2,4})>' are not broadcast compatible",  # Metal
)
UNSUPPORTED = rf""""(?P<operation>\w{{1,80}})" not implemented for '{_GOT}\'"""
UNNAMED = (
    r"and (?:mat2|key|value) must have the same dtype|mixed dtype \(CPU\)"
    r"|tensors used as indices must be"
    r"|one_hot is only applicable to index tensor|Expected dtype int[\w/]* for index"
    r"|Cannot convert a MPS Tensor to float64|only supports boolean masks"
    r"|[Oo]nly Tensors of floating point (?:and complex )?dtype can require gradients"
    r"|Expected self\.dtype to be equal to src\.dtype|Expected attn_mask dtype to be"
    r"|invalid dtype for bias|FSDP expects uniform \w+ \w+ dtype|only support floating point"
    r"|output tensor must have the same type as input tensor"
)
ANCHORS = (
    *("type", "float", "found input tensor", "not implemented for", "used as indices"),
    *("one_hot", "boolean masks"),
)
DTYPE_NAMES = {
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "long": "int64",
    "long int": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "unsigned char": "uint8",
}
HALF_DTYPES = {"float16", "bfloat16"}


@rule(
    "dtype-mismatch",
    anchors=(
        *("must have the same dtype", "expected scalar type", "Found dtype ", "Input type ("),
        "are not broadcast compatible",
    ),
    refines=("compile-failed",),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    patterns = anchored(ANCHORS, *ORDERED, *UNORDERED, UNSUPPORTED, UNNAMED)
    for error in error_matches(evidence, *patterns):
        groups = error.match.groupdict("")
        got, wanted = _dtype(groups.get("got", "")), _dtype(groups.get("wanted", ""))
        if not got or got != wanted:  # equal ones differ in their device
            yield _claim(error, got, wanted)


def _dtype(name: str) -> str:
    """Return "float32" for each of Float, float, torch.cuda.FloatTensor and CUDAFloatType."""
    word = re.split(r"[.:]", name.rstrip("."))[-1]
    word = re.sub(r"^(?:CUDA|CPU|MPS)|(?:Tensor|Type)$", "", word).lower()
    return DTYPE_NAMES.get(word, word)


def _claim(error: ErrorMatch, got: str, wanted: str) -> Claim:
    context, pattern = error_context.context_of(error), error.match.re.pattern
    layer = error_context.innermost_layer(context)
    name = error_context.name_of(layer) if layer and layer.arguments else ""
    name = name or error_context.called_name(error) or error_context.function_name(error)
    operation = error.match.groupdict().get("operation", "")
    if measured := _input_against_weight(layer):
        got, wanted = measured
    elif operation.startswith("nll_loss") and got not in HALF_DTYPES:
        wanted, name = "int64", "the loss"
    elif pattern in UNORDERED and wanted != "int64" and got == "float32":
        got, wanted = wanted, got  # weights are float32 far more often than inputs are
    if measured or (wanted and pattern not in UNORDERED):
        title = f"{name or 'an operation'} takes {wanted}, but gets {got}"
    elif wanted:
        title = f"{got} and {wanted} meet in {name or 'one operation'}"
    elif operation:
        title = f"`{operation}` does not take {got} on this device"
    elif "MPS" in error.fact.text:
        title = "a float64 tensor is moved to MPS, which has no float64"
    else:
        title = "an operation got a tensor of the wrong dtype"
    fields = [each for each in context.batch.fields if each.dtype == got] if context.batch else []
    field = f"field `{fields[0].name}` as " if len(fields) == 1 and fields[0].name else ""
    # float32 inputs say nothing about where float32 labels come from.
    from_loader = bool(fields) and (len(fields) == 1 or got != "float32")
    operands = () if measured else error_context.operands(error)
    meaning, fix = _advice(got, wanted, error.fact.text)
    return error.claim(
        title=title,
        explanation=[
            error_context.describe_values(operands, "dtype"),
            f"The loader already delivers {field}{got}." if from_loader else "",
            meaning,
        ],
        fix=fix,
        related=[
            error_context.data_place(context) if fields else None,
            error_context.construction_place(layer, f"has {wanted} weights")
            if measured and "float" in wanted
            else None,
        ],
        module=layer.path if layer else None,
        quotes=() if measured else error.quotes,
    )


def _input_against_weight(layer: Layer | None) -> tuple[str, str] | None:
    if not (layer and layer.arguments and layer.inputs and layer.parameters):
        return None
    got = layer.inputs[0].dtype
    wanted = "int64" if layer.kind.startswith("Embedding") else layer.parameters[0].dtype
    return (got, wanted) if got != wanted else None


def _advice(got: str, wanted: str, text: str) -> tuple[str, list[str]]:
    if "Must flatten tensors" in text or "FSDP expects uniform" in text:
        return "FSDP joins the parameters of each wrapped module, so they need one dtype.", [
            "Cast the whole model to one dtype after adding adapters or a head, and before "
            "wrapping it. Or wrap the odd layers on their own."
        ]
    if "class probabilities" in text:
        return "The targets have the logits' shape, so they are taken for one-hot rows.", [
            "Pass class numbers (`target.argmax(1)`), or convert the rows with `.float()`."
        ]
    if wanted == "int64" or re.search("ind(?:ex|ices)", text if not got else ""):
        return "Class labels, ids and indices must be int64.", [
            "Convert them with `.long()` where the dataset builds them.",
            "If they are real numbers to predict, use a regression loss." if "float" in got else "",
        ]
    if (got, wanted) == ("float32", "float64"):
        return "The other side is float64: a `.double()`, or weights made from a NumPy array.", [
            "Convert that side with `.float()`, or this one with `.double()` if you need float64."
        ]
    if got == "float64" or "float64" in text:
        return "NumPy, pandas and scikit-learn make float64, and `torch.from_numpy` keeps it.", [
            "Convert the data with `.float()` where the dataset builds it.",
            "" if "MPS" in text else "`model.double()` would run slowly, in twice the memory.",
        ]
    if {got, wanted} & HALF_DTYPES:
        return "Part of the computation is in half precision and part is not.", [
            "Run the forward pass and the loss under `torch.autocast`, with float32 weights. For a"
            " model converted whole, convert its inputs too: `x.to(model_dtype)`."
            if wanted
            else "Use float32 for this operation, or bfloat16 where float16 is not supported."
        ]
    if got == "uint8":
        return "Images are read as uint8.", ["Convert and scale them: `image.float() / 255`."]
    if got.startswith(("int", "bool")):
        return "", [
            f"Convert the {got} tensor with `.float()`, also if it is a target of BCE or MSE."
        ]
    return "", ["Print each operand's `dtype`, and convert the odd one where it is made."]
