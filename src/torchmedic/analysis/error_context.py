"""Puts what the probe measured into words, and finds the same in a traceback where it can."""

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


def scene_of(seen: ErrorMatch) -> ErrorContext:
    scene = seen.fact.scene if isinstance(seen.fact, Raised) else None
    return scene or ErrorContext()


def frames_of(seen: ErrorMatch) -> tuple[Frame, ...]:
    return seen.fact.frames if isinstance(seen.fact, Raised) else ()


def all_in_range(seen: ErrorMatch) -> tuple[str, str]:
    """After a device failed: that the recent batches were sound, and the run that decides."""
    checked = next((link.scene.checked for link in seen.links if link.scene), None)
    if checked is None:
        return "", ""
    fields = wording.listed((f"`{name}`" for name in checked.fields), 3)
    batches = wording.count(checked.batches, "batch", "batches")
    return (
        f"The ids and labels of the last {batches} ({fields}) were all within the model's limits.",
        "Run `CUDA_LAUNCH_BLOCKING=1 torchmedic replay`: it also checks the indices that the model"
        " computes, and stops at the guilty line.",
    )


def innermost(scene: ErrorContext) -> Layer | None:
    """The module that was being called."""
    return scene.layers[-1] if scene.layers else None


def torch_layer(scene: ErrorContext) -> Layer | None:
    """Return the module that was being called, if it is a layer with recorded arguments."""
    layer = innermost(scene)
    return layer if layer and layer.arguments else None


def name_of(layer: Layer) -> str:
    if layer.path.isdecimal():  # a place in a Sequential reads like a quantity
        return f"{layer.kind} `{layer.path}`"
    return f"`{layer.path}`" if layer.path else f"the {layer.kind}"


def built(layer: Layer | None, label: str) -> Place | None:
    """`label` goes on after the layer's name."""
    return place(layer.built, f"{name_of(layer)} {label}") if layer else None


def called_name(seen: ErrorMatch) -> str:
    """The layer's name in the line that called it: "`self.fc1`". Empty if that is not plain."""
    frames = list(frames_of(seen))
    if not (frames and frames[-1].within("torch/nn/")):
        return ""
    caller = next((frame for frame in reversed(frames) if not frame.within("torch/nn/")), None)
    code = "" if caller is None else caller.code[slice(*caller.span or (None,))]
    names = re.findall(r"\bself\.([\w.]{1,60})\(", code)
    marked = bool(caller and caller.span and code.startswith("self."))
    return f"`{names[0]}`" if (marked and names) or len(set(names)) == 1 else ""


def function_name(seen: ErrorMatch) -> str:
    """The `torch.nn.functional` function that raised: "`cross_entropy`"."""
    frames = frames_of(seen)
    return f"`{frames[-1].function}`" if frames and frames[-1].within("nn/functional.py") else ""


def operands(seen: ErrorMatch) -> tuple[Value, ...]:
    """The tensors on the failing line: the innermost frame's, or else the user's."""
    frames = frames_of(seen)
    own = [frame for frame in frames if frame.own]
    return next((frame.values for frame in (*frames[-1:], *own[-1:]) if frame.values), ())


def described(values: tuple[Value, ...], aspect: str) -> str:
    """ "`x` is [8, 3] and `y` is [8]", by "shape", "dtype" or "device"."""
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


def sample_names(scene: ErrorContext, samples: tuple[SampleId, ...]) -> str:
    """ "sample 518 of Pets", "the samples at positions 3 and 9 of Stream"."""
    loader = scene.batch.loader if scene.batch else None
    many = "s" * (len(samples) > 1)
    if scene.breach and scene.breach.table:
        return f"row{many} {wording.listed(samples)} of `{scene.breach.table}`"
    of = f" of {loader.dataset}" if loader and loader.dataset not in CONTAINERS else ""
    if loader and loader.iterable and all(isinstance(sample, int) for sample in samples):
        return f"the sample{many} at position{many} {wording.listed(samples)}{of}"
    return f"sample{many} {wording.listed(samples)}{of}"


def data_place(scene: ErrorContext, label: str = "the samples are made here") -> Place | None:
    if scene.batch is None:
        return None
    loader = scene.batch.loader
    return place(loader.getter, label) or place(loader.built, "the batch comes from this loader")
