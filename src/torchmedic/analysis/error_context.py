"""Describes the layers, tensors and samples around an error, from the probe or the traceback."""

from __future__ import annotations

import re

from torchmedic.analysis.claims import place
from torchmedic.analysis.error_matches import ErrorMatch
from torchmedic.model import wording
from torchmedic.model.findings import Place
from torchmedic.probe.schema.base import Frame, Layer, Value
from torchmedic.probe.schema.error_context import ErrorContext, SampleId
from torchmedic.probe.schema.errors import Raised

CONTAINERS = ("list", "tuple", "dataset", "Tensor", "ndarray")  # their names say nothing


def context_of(error: ErrorMatch) -> ErrorContext:
    context = error.fact.context if isinstance(error.fact, Raised) else None
    return context or ErrorContext()


def frames_of(error: ErrorMatch) -> tuple[Frame, ...]:
    return error.fact.frames if isinstance(error.fact, Raised) else ()


def in_range_note(error: ErrorMatch) -> tuple[str, str]:
    """After a device error, say that the recent batches were in range, and what to run next."""
    checked = next((link.context.checked for link in error.links if link.context), None)
    if checked is None:
        return "", ""
    fields = wording.listed((f"`{name}`" for name in checked.fields), 3)
    batches = wording.count(checked.batches, "batch", "batches")
    return (
        f"The ids and labels of the last {batches} ({fields}) were all within the model's limits.",
        "Run `CUDA_LAUNCH_BLOCKING=1 torchmedic replay`: it also checks the indices that the model"
        " computes, and stops at the faulty line.",
    )


def innermost_layer(context: ErrorContext) -> Layer | None:
    """Return the module that was being called."""
    return context.layers[-1] if context.layers else None


def torch_layer(context: ErrorContext) -> Layer | None:
    """Return the module that was being called, if it is a layer with recorded arguments."""
    layer = innermost_layer(context)
    return layer if layer and layer.arguments else None


def name_of(layer: Layer) -> str:
    if layer.path.isdecimal():  # alone, an index in a Sequential would read as a quantity
        return f"{layer.kind} `{layer.path}`"
    return f"`{layer.path}`" if layer.path else f"the {layer.kind}"


def construction_place(layer: Layer | None, label: str) -> Place | None:
    """Return the line that built a layer, labelled with the layer's name and then `label`."""
    return place(layer.built, f"{name_of(layer)} {label}") if layer else None


def called_name(error: ErrorMatch) -> str:
    """Return the layer's name in the line that called it, such as "`fc1`", if that is clear."""
    frames = list(frames_of(error))
    if not (frames and frames[-1].within("torch/nn/")):
        return ""
    caller = next((frame for frame in reversed(frames) if not frame.within("torch/nn/")), None)
    code = "" if caller is None else caller.code[slice(*caller.span or (None,))]
    names = re.findall(r"\bself\.([\w.]{1,60})\(", code)
    marked = bool(caller and caller.span and code.startswith("self."))
    return f"`{names[0]}`" if (marked and names) or len(set(names)) == 1 else ""


def function_name(error: ErrorMatch) -> str:
    """Return the `torch.nn.functional` function that raised, such as "`cross_entropy`"."""
    frames = frames_of(error)
    return f"`{frames[-1].function}`" if frames and frames[-1].within("nn/functional.py") else ""


def operands(error: ErrorMatch) -> tuple[Value, ...]:
    """Return the tensors on the failing line: the innermost frame's, or else the user's."""
    frames = frames_of(error)
    own = [frame for frame in frames if frame.own]
    return next((frame.values for frame in (*frames[-1:], *own[-1:]) if frame.values), ())


def describe_values(values: tuple[Value, ...], aspect: str) -> str:
    """Describe the "shape", "dtype" or "device" of each: "Here `x` is [8, 3] and `y` is [8]"."""
    words = [
        f"`{value.name}` is "
        + {
            "shape": wording.shape(value.shape),
            "dtype": value.dtype,
            "device": f"on {value.device or 'the CPU, as a NumPy array'}",
        }[aspect]
        for value in values
    ]
    return f"Here {wording.listed(words, 4)}." if words else ""


def sample_names(context: ErrorContext, samples: tuple[SampleId, ...]) -> str:
    """Name samples, as in "sample 518 of Pets" or "the sample at position 3 of Stream"."""
    loader = context.batch.loader if context.batch else None
    many = "s" * (len(samples) > 1)
    if context.out_of_range and context.out_of_range.table:
        return f"row{many} {wording.listed(samples)} of `{context.out_of_range.table}`"
    of = f" of {loader.dataset}" if loader and loader.dataset not in CONTAINERS else ""
    if loader and loader.iterable and all(isinstance(sample, int) for sample in samples):
        return f"the sample{many} at position{many} {wording.listed(samples)}{of}"
    return f"sample{many} {wording.listed(samples)}{of}"


def data_place(context: ErrorContext, label: str = "the samples are made here") -> Place | None:
    """Return the line that makes the samples, or else the one that built their loader."""
    if context.batch is None:
        return None
    loader = context.batch.loader
    return place(loader.getter, label) or place(loader.built, "the batch comes from this loader")
