"""One operation got tensors that live on different devices.

- `tensor.to(device)` returns a copy: assign it. `module.to(device)` works in place.
- A tensor made in `forward` starts on the CPU: pass `device=x.device`.
- `model.to(device)` moves only parameters, buffers and registered submodules. Use `register_buffer`
  for a tensor attribute, and `nn.ModuleList` for a list of layers.
- With several GPUs, a hard-coded `cuda:0` or `.cuda()` is wrong on every other rank or replica.
- An optimizer's state is loaded onto the device that its parameters have at that moment.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.error_matches import anchored
from torchmedic.analysis.message_text import first_group
from torchmedic.probe.schema.base import Value
from torchmedic.probe.schema.error_context import ErrorContext
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, rule

_DEVICE = r"(?:cpu|cuda|mps|xpu|meta|hip|xla|npu)(?::\d{1,3})?"
_ONE, _OTHER = rf"(?P<one>{_DEVICE})", rf"(?P<other>{_DEVICE})"
INPUT_AND_WEIGHT = (
    r"Input type \((?P<input>[\w.]{1,40})\) and weight type \((?P<weight>[\w.]{1,40})\)"
)
INDICES = rf"indices should be either on cpu or on the same device as the indexed tensor \({_ONE}\)"
TO_NUMPY = r"can't convert (?P<one>[\w:]{3,12})(?: device type)? tensor to numpy"
PAIRS = (
    rf"found at least two devices, {_ONE} and {_OTHER}",
    rf"but got (?P<argument>\w{{1,30}}) is on {_ONE}, different from other tensors on {_OTHER}",
    rf"Tensor on device {_ONE} is not on the expected device {_OTHER}",
    rf"found (?:input|parameter|hidden) tensor at {_ONE} and \w+ tensor at {_OTHER}",
    rf"parameters and buffers on device {_ONE} \(device_ids\[0\]\) but found one of"
    rf" them on device: {_OTHER}",
    r"Expected object of (?:backend|device type) (?P<one>\w{3,4}) but got"
    r" (?:backend|device type) (?P<other>\w{3,4})",
    rf"Expected a '{_ONE}' device type for generator but found '{_OTHER}'",
    rf"found two different devices {_ONE}, {_OTHER}",
    r"Tensor for (?:argument #\d+ )?'(?P<argument>\w{1,30})' is on (?P<one>CPU),"
    r" .{0,80}on (?P<other>GPU)",
    rf"(?i)expected (?:device|backend) {_ONE}(?: and dtype \w+)? but got (?:device|backend)"
    rf" (?!(?P=one) ){_OTHER}",
    rf"must be on the same device\. Received {_ONE} and {_OTHER}",
    rf"to be on the same device, but got \w+ on {_ONE} and \w+ on {_OTHER}",
    rf"is on {_ONE} but expected on {_OTHER}",
    rf"Cannot generate a {_ONE} tensor from a generator of type {_OTHER}",
    r"to have (?P<one>CPU|CUDA) Backend, but got tensor with (?P<other>CPU|CUDA) Backend",
    r"but device (?P<one>\d{1,3}) does not equal (?P<other>\d{1,3})",
)
UNNAMED = (
    r"Expected all tensors to be on the same device|arguments are located on different GPUs"
    r"|Input, output and indices must be on the current device"
    r"|Placeholder storage has not been allocated on MPS|Cannot copy out of meta tensor"
    r"|(?:Error: .{1,100}|\) +)must be on the same device|must be on the same type of devices"
    r"|cannot be called on meta tensors"
    r"|is on the meta device, we need a|Encountered different devices in metric calculation"
    r"|[Ee]xpected (?:object of )?type torch\.(?:\w+ but \w+ (?:type )?torch\.cuda\."
    r"|cuda\.\w+ but \w+ (?:type )?torch\.\w+Tensor)"
)
ANCHORS = (
    *("device", "Input type (", "to numpy", "tensor at ", "backend", "generator of type"),
    *("is on ", "different GPUs", "on MPS", "meta tensor", "type torch."),
)
MOVE_INPUT = "Move the batch, and keep the result: `x = x.to(device)`."
MOVE_MODEL = (
    "Call `model.to(device)` after the last layer is added. Layers in a plain list or dict do not"
    " move: use `nn.ModuleList`."
)
MADE_ON_CPU = (
    "Create tensors inside the model with `device=x.device`, and keep constant ones with"
    " `register_buffer`."
)


@rule(
    "device-mismatch",
    anchors=("to be on the same device", "Input type (", "indices should be either on cpu"),
    refines=("compile-failed",),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    patterns = anchored(ANCHORS, INPUT_AND_WEIGHT, INDICES, TO_NUMPY, *PAIRS, UNNAMED)
    for error in error_matches(evidence, *patterns):
        if advice := _from_message(error):
            context = error_context.context_of(error)
            layer = error_context.innermost_layer(context)
            torch_layer = error_context.torch_layer(context)
            values = error_context.operands(error)
            if torch_layer:
                values = (*torch_layer.inputs, *torch_layer.parameters[:1])
            cause, fix = _from_measured_devices(context, values) or advice[1:]
            yield error.claim(
                title=advice[0],
                explanation=[error_context.describe_values(values, "device"), cause],
                fix=fix,
                related=[error_context.construction_place(torch_layer, "is built here")],
                module=layer.path if layer else None,
            )


def _from_measured_devices(
    context: ErrorContext, values: tuple[Value, ...]
) -> tuple[str, list[str]] | None:
    """Say which operand stayed on the CPU, and why."""
    on_cpu = [value for value in values if value.device == "cpu" and value.shape]
    if not on_cpu or all(value.device in ("cpu", "") for value in values):
        return None
    operand, layer = on_cpu[0], error_context.innermost_layer(context)
    if layer and operand in layer.parameters:
        if layer.path or len(context.layers) == 1:
            return "The layer's weights were not moved.", [MOVE_MODEL]
        return f"This {layer.kind} is no registered submodule, so `.to(device)` misses it.", [
            "Keep layers in an `nn.ModuleList` or `nn.ModuleDict`, not a plain list or dict, and"
            " build them in `__init__`. Otherwise they are not trained or saved either."
        ]
    if operand.name.startswith("self.") and not operand.requires_grad:
        name = operand.name.removeprefix("self.")
        return f"`.to(device)` moves parameters and buffers, and `{operand.name}` stayed behind.", [
            f'Make it a buffer: `self.register_buffer("{name}", ...)`.'
        ]
    return f"`{operand.name}` was not moved.", [MOVE_INPUT, MADE_ON_CPU]


def _device_of(tensor_type: str) -> str:
    return first_group(r"(?i)(cuda|mps|xpu|meta)", tensor_type).lower() or "cpu"


def _from_message(error: ErrorMatch) -> tuple[str, str, list[str]] | None:
    groups, pattern = error.match.groupdict(""), error.match.re.pattern
    one, other = groups.get("one", "").lower(), groups.get("other", "").lower()
    if pattern == INPUT_AND_WEIGHT:
        one, other = _device_of(groups["input"]), _device_of(groups["weight"])
        layer = error_context.called_name(error) or "a layer"
        title = f"{layer} has its weights on {other}, but its input is on {one}"
        return (title, "", [MOVE_INPUT if one == "cpu" else MOVE_MODEL]) if one != other else None
    if pattern == INDICES:
        return (
            f"a tensor on {one} is indexed with indices that are on another device",
            "Versions before 1.13 allowed this, so older code often does it.",
            ["Create the indexed tensor with `device=indices.device`, or move it there."],
        )
    if pattern == TO_NUMPY:
        title = f"a tensor on {one} is handed to NumPy, which reads only CPU memory"
        return title, "", ["Copy it first: `tensor.detach().cpu().numpy()`."]
    title = f"tensors on {one} and {other}" if other else "tensors on different devices"
    cause, fix = _cause(error, {one, other}, groups.get("argument", ""))
    return f"{title} meet in one operation", cause, fix


def _cause(error: ErrorMatch, devices: set[str], argument: str) -> tuple[str, list[str]]:
    text = error.fact.text
    if "meta" in devices or "meta tensor" in text or "meta device" in text:
        return "A meta tensor has a shape but no data, as when a weight is not yet loaded.", [
            "Load every weight before use (`load_state_dict(..., assign=True)`), and do not train a"
            " model that `device_map` has offloaded.",
            "" if "meta tensor" in text else MADE_ON_CPU,
        ]
    if "for generator" in text:
        return "The default device was changed, and a generator is still on the other.", [
            "Leave the default device alone and move the batches, or pass a matching `generator`."
        ]
    if "device_ids[0]" in text:
        return "", ["Move the model to DataParallel's first device before wrapping it."]
    if error.passes("torch/optim/"):
        return "The optimizer's state is not where its parameters are.", [
            "Move the model first, then build the optimizer, then load the optimizer's state."
        ]
    all_gpus = all(re.fullmatch(r"(?:cuda:)?\d+", device) for device in devices)
    if all_gpus or "different GPUs" in text:
        return (
            "Two GPUs are mixed, as by a fixed device number or a model split by `device_map`.",
            [
                "Use `device=x.device`, not a fixed device. Under DDP call"
                " `torch.cuda.set_device(local_rank)` first."
            ],
        )
    argument = argument or first_group(r"for argument (\w+) in method", text)
    if argument == "target":
        return "The loss's targets are on the other device.", ["Move them too: `y = y.to(device)`."]
    if argument == "weight" and "nll_loss" in text:
        return "The loss's class weights are on the other device.", ["Call `criterion.to(device)`."]
    if argument in ("index", "mat1", "indices") or "Placeholder" in text:
        return "A layer's input is not where its weights are.", [MOVE_INPUT, MOVE_MODEL]
    return "", [MOVE_INPUT, MADE_ON_CPU]
