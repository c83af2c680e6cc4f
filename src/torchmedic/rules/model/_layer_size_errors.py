"""torch's messages about a layer that was built for one input size and got another."""

from __future__ import annotations

from typing import NamedTuple

from torchmedic.analysis.known_errors import expand_shorthands


class LayerSize(NamedTuple):
    kind: str
    unit: str
    argument: str  # of the layer's constructor


class LayerSizeError(NamedTuple):
    size: LayerSize
    anchor: str
    pattern: str  # with the groups `wanted` and `got`, and perhaps `shape`

    @property
    def anchors(self) -> tuple[str, ...]:
        return (self.anchor,)

    @property
    def regex(self) -> str:
        return expand_shorthands(self.pattern)


LINEAR = LayerSize("Linear", "features", "in_features")
RECURRENT = LayerSize("recurrent", "features", "input_size")
LAYER_SIZE_ERRORS = (
    LayerSizeError(
        LINEAR, "multiplied", r"shapes cannot be multiplied \(\d+x{got:int} and {wanted:int}x\d+\)"
    ),
    LayerSizeError(
        LINEAR, "m1: [", r"size mismatch, m1: \[\d+ x {got:int}\], m2: \[{wanted:int} x \d+\]"
    ),
    LayerSizeError(
        LINEAR,
        "reduction dim",
        r"a and b must have same reduction dim, but got \[\w+, {got:int}\] X \[{wanted:int}, \w+\]",
    ),
    LayerSizeError(
        LayerSize("convolution", "channels", "in_channels"),
        "channels, but got",
        r"expected input{shape:shape} to have {wanted:int} channels, but got {got:int} channels",
    ),
    LayerSizeError(
        LayerSize("BatchNorm", "channels", "num_features"),
        "running_mean",
        r"running_mean should contain {got:int} elements not {wanted:int}",
    ),
    LayerSizeError(
        LayerSize("GroupNorm", "channels", "num_channels"),
        "got weight of shape",
        r"got weight of shape \[{wanted:int}\] and input of shape"
        r" (?P<shape>\[\d+, {got:int}[\d, ]*\])",
    ),
    LayerSizeError(
        LayerSize("LayerNorm", "features", "normalized_shape"),
        "normalized_shape",
        r"Given normalized_shape=\[{wanted:int}\].{0,80}?of size ?"
        r"(?P<shape>\[(?:\d+, )*{got:int}\])",
    ),
    LayerSizeError(
        RECURRENT,
        "input_size",
        r"must be equal to input_size\. Expected {wanted:int}, got {got:int}",
    ),
    LayerSizeError(
        RECURRENT,
        "input_size",
        r"input has inconsistent input_size: got {got:int},? expected {wanted:int}",
    ),
    LayerSizeError(
        LayerSize("convolution", "channels", "num_channels"),
        "pixel values",
        r"pixel values match with the one set in the configuration\. Expected {wanted:int} but"
        r" got {got:int}",
    ),
    LayerSizeError(
        LayerSize("attention", "features", "embed_dim"),
        "embedding dimension",
        r"was expecting embedding dimension of {wanted:int}, but got {got:int}",
    ),
)
