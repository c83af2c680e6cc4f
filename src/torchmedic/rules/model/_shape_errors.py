"""torch's messages about shapes, from version 1 on, and what each one means."""

from __future__ import annotations

from typing import NamedTuple

from torchmedic.analysis.error_matches import Known
from torchmedic.rules.model import _shape_phrases


class Expectation(NamedTuple):
    """A layer that was built for one size and got another."""

    pattern: str  # with the groups `wanted` and `got`, and perhaps `shape`
    kind: str
    unit: str
    argument: str


def _number(name: str) -> str:
    return rf"(?P<{name}>\d{{1,18}})"


def _shape(name: str) -> str:
    return rf"(?:torch\.Size\()?(?P<{name}>[\[(][\d, -]{{0,120}}[\])])\)?"


_WANTED, _GOT, _A, _B = map(_number, ("wanted", "got", "a", "b"))
_FIRST, _SECOND, _SHAPE = map(_shape, ("first", "second", "shape"))
_LINEAR = (
    rf"shapes cannot be multiplied \(\d+x{_GOT} and {_WANTED}x\d+\)",
    rf"size mismatch, m1: \[\d+ x {_GOT}\], m2: \[{_WANTED} x \d+\]",
    rf"a and b must have same reduction dim, but got \[\w+, {_GOT}\] X \[{_WANTED}, \w+\]",
)
EXPECTATIONS = (
    *(Expectation(pattern, "Linear", "features", "in_features") for pattern in _LINEAR),
    Expectation(
        rf"expected input{_SHAPE} to have {_WANTED} channels, but got {_GOT} channels",
        *("convolution", "channels", "in_channels"),
    ),
    Expectation(
        rf"running_mean should contain {_GOT} elements not {_WANTED}",
        *("BatchNorm", "channels", "num_features"),
    ),
    Expectation(
        rf"got weight of shape \[{_WANTED}\] and input of shape (?P<shape>\[\d+, {_GOT}[\d, ]*\])",
        *("GroupNorm", "channels", "num_channels"),
    ),
    Expectation(
        rf"Given normalized_shape=\[{_WANTED}\].{{0,80}}?of size ?(?P<shape>\[(?:\d+, )*{_GOT}\])",
        *("LayerNorm", "features", "normalized_shape"),
    ),
    Expectation(
        rf"must be equal to input_size\. Expected {_WANTED}, got {_GOT}",
        *("recurrent", "features", "input_size"),
    ),
    Expectation(
        rf"input has inconsistent input_size: got {_GOT},? expected {_WANTED}",
        *("recurrent", "features", "input_size"),
    ),
    Expectation(
        rf"pixel values match with the one set in the configuration\. Expected {_WANTED} but"
        rf" got {_GOT}",
        *("convolution", "channels", "num_channels"),
    ),
    Expectation(
        rf"was expecting embedding dimension of {_WANTED}, but got {_GOT}",
        *("attention", "features", "embed_dim"),
    ),
)

PRODUCT = Known(
    "",
    "a matrix product's inner sizes differ: {got} columns against {wanted} rows",
    (),
    ("Transpose one side, or make the two sizes equal where they are set.",),
)
_TRACE_BACK = (
    "Follow both tensors back to where their sizes are set, and mend the one that is wrong."
)
_CLASS_AXIS = "For logits of shape [N, C, ...] the targets are class numbers of shape [N, ...]."
_TOO_SMALL = ("Use larger inputs, or less pooling or stride, or more padding, before this layer.",)
CLASHES = (
    Known(
        rf"The size of tensor a \({_A}\) must match the size of tensor b \({_B}\) at"
        r" non-singleton dimension (?P<axis>\d+)",
        "two tensors differ in dimension {axis}: {a} against {b}",
        ("An elementwise operation needs equal sizes, or 1, counting from the last dimension.",),
        (_TRACE_BACK,),
    ),
    Known(
        rf"The expanded size of the tensor \({_A}\) must match the existing size \({_B}\) at"
        r" non-singleton dimension (?P<axis>\d+)",
        "a tensor of size {b} in dimension {axis} is put where {a} is needed",
        (),
        (_TRACE_BACK,),
    ),
    Known(
        rf"shape '(?P<first>\[[\d, -]{{0,120}}\])' is invalid for input of size {_A}",
        "a tensor of {a} elements cannot be viewed as {first}",
        ("A size written into the `view` does not hold for this input, or for a short batch.",),
        ("Take the sizes from the tensor itself: `x.flatten(1)` or `x.view(x.size(0), -1)`.",),
    ),
    Known(
        rf"Expected input batch_size \({_A}\) to match target batch_size \({_B}\)",
        "the loss got {a} rows of predictions for {b} targets",
        ("Often a `view(-1, n)` with a wrong n has changed the number of rows, without an error.",),
        (
            "Flatten with `x.flatten(1)`, and size the next layer for what that gives. For"
            " sequences, cut and flatten predictions and targets in the same way.",
        ),
    ),
    Known(
        rf"(?:Using a target size|Target size) \({_FIRST}\) (?:that is different to the|must be the"
        rf" same as) input size \({_SECOND}\)(?!\. This will likely)",
        "the loss got targets of shape {first} for predictions of shape {second}",
        ("This loss compares them element by element.",),
        ("If they differ by an axis of size 1, `squeeze` it. For classes, use CrossEntropyLoss.",),
    ),
    Known(
        r"multi-target not supported|only batches of spatial targets supported",
        "the class targets have one dimension too many",
        (_CLASS_AXIS,),
        ("Use `target.squeeze(1)` for an axis of size 1, or `target.argmax(1)` for one-hot rows.",),
    ),
    Known(
        rf"Expected target size {_FIRST}, got {_SECOND}",
        "the loss expects targets of shape {first}, but gets {second}",
        (f"{_CLASS_AXIS} It takes axis 1 as the classes.",),
        ("If the classes come last, pass `logits.transpose(1, 2)`.",),
    ),
    Known(
        rf"(?:size mismatch \(got input:|sizes don't match: input) {_FIRST} ?, target:? {_SECOND}",
        "predictions of shape {first} do not fit targets of shape {second}",
        (_CLASS_AXIS,),
        ("Resize the predictions to the targets' size with `F.interpolate`, or mend the targets.",),
    ),
    Known(
        rf"weight tensor should be defined either for all {_A} classes or no classes",
        "the loss has {a} classes, and class weights for another number",
        ("Weights computed from the labels lack the classes that never occur.",),
        ("Give `weight` exactly {a} entries, or mend the last layer's size.",),
    ),
    Known(
        rf"Sizes of tensors must match except in dimension (?P<axis>\d+)\. (?:Expected size|Got)"
        rf" {_A} (?:but got size|and) {_B}",
        "tensors joined along dimension {axis} differ in another: {a} against {b}",
        ("In a U-Net this happens when the input's size is not divisible by the total stride.",),
        ("Pad, crop or interpolate them to one size, or join them along another dimension.",),
    ),
    Known(
        rf"stack expects each tensor to be equal size, but got {_FIRST} at entry \d+ and {_SECOND}",
        "tensors of shapes {first} and {second} cannot be stacked",
        (),
        ("Use `torch.cat` if only their first size differs; else pad them to one size.",),
    ),
    Known(
        r"Expected (?P<wanted>\d[Dd-][^,\n]{0,90}?) input[^\n]{0,80}?, but got (?:\d-dimensional )?"
        rf"input of size:? {_SHAPE}",
        "a layer that expects {wanted} input gets shape {shape}",
        (),
        ("Add a missing batch or channel axis with `unsqueeze`, or remove an extra one.",),
    ),
    Known(
        r"Expected (?P<wanted>\d-dimensional) input for \d-dimensional weight \[[\d, ]*\], but got"
        rf" \d-dimensional input of size {_SHAPE}",
        "a convolution that expects {wanted} input gets shape {shape}",
        (),
        ("Add a missing batch or channel axis with `unsqueeze`, or remove an extra one.",),
    ),
    Known(
        r"expected (?P<wanted>\dD(?: or \dD)?) input \(got (?P<got>\dD) input\)",
        "a normalisation layer that expects {wanted} input gets {got}",
        (),
        ("Use BatchNorm1d for [N, C] or [N, C, L], and BatchNorm2d for [N, C, H, W].",),
    ),
    Known(
        r"padded input size per channel: (?P<first>\([\dx ]+\))\. Kernel size:"
        r" (?P<second>\([\dx ]+\))",
        "a convolution's input has shrunk to {first}, smaller than its kernel {second}",
        (),
        _TOO_SMALL,
    ),
    Known(
        r"Given input size: (?P<first>\([\dx]+\))\. Calculated output size:"
        r" (?P<second>\([\dx-]+\))",
        "pooling an input of {first} would leave {second}",
        (),
        _TOO_SMALL,
    ),
    Known(
        rf"Expected more than 1 spatial element when training, got input size {_SHAPE}",
        "InstanceNorm gets a single pixel: shape {shape}",
        (),
        _TOO_SMALL,
    ),
    Known(
        rf"Expected hidden(?:\[\d\])? size {_FIRST}, got {_SECOND}",
        "a recurrent layer expects a hidden state of {first}, but gets {second}",
        ("The state is [layers x directions, batch, hidden], even with `batch_first=True`.",),
        ("Size it from each batch, since the last may be short, and check `batch_first`.",),
    ),
    Known(
        rf"first two dimensions of batch2 tensor to be: {_FIRST} but got: {_SECOND}",
        "a batched product's second operand starts with {second}, not {first}",
        ("[B, n, m] can only be multiplied by [B, m, p].",),
        ("Transpose its last two axes, or check that both have the same batch size.",),
    ),
    Known(
        rf"The shape of the mask {_FIRST} at index \d+ does not match the shape of the indexed"
        rf" tensor {_SECOND}",
        "a mask of shape {first} does not fit a tensor of shape {second}",
        (),
        (_TRACE_BACK,),
    ),
    Known(
        rf"output with shape {_FIRST} doesn't match the broadcast shape {_SECOND}",
        "an in-place operation on shape {first} would need to give shape {second}",
        ("`Normalize` with three means does this to a greyscale image.",),
        ("Give both operands the same channels, or do not work in place.",),
    ),
    Known(
        rf"value tensor of shape {_FIRST} cannot be broadcast to indexing result of"
        rf" shape {_SECOND}",
        "values of shape {first} are assigned to a selection of shape {second}",
        (),
        (_TRACE_BACK,),
    ),
    Known(
        rf"[Dd]imension out of range \(expected to be in range of \[-{_A}, \d+\], but got"
        rf" (?P<axis>-?\d+)",
        "dimension {axis} is asked of a tensor that has only {a}",
        ("A bare `squeeze()` also removes the batch axis when the batch has one sample.",),
        ("Name the axis to squeeze, or add the missing one with `unsqueeze`.",),
    ),
    Known(
        r"Expected key_padd\w+_mask\.shape\[\d\] to be|[Ee]xpecting key_padding_mask shape of"
        r"|The shape of the \dD attn_mask is",
        "an attention mask does not fit the batch size or the sequence length",
        ("Without `batch_first=True` these layers read their input as [length, batch, features].",),
        ("Check `batch_first`. A padding mask is always [batch, length].",),
    ),
    Known(
        rf"(?:invalid gradient at index \d+ - expected shape|and output\[\d+\] has a shape of)"
        rf" {_FIRST}",
        "the gradient given to `backward` does not have its tensor's shape, {first}",
        ("They must match exactly: even a single number, of shape [], refuses one of shape [1].",),
        ("Pass `torch.ones_like(output)`, or call `(-loss).backward()` for a negated loss.",),
    ),
    Known(
        rf"(?P<node>\w+) returned an invalid gradient at index \d+ - got {_FIRST} but expected"
        rf" shape compatible with {_SECOND}",
        "`{node}` gave a gradient of shape {first} for an input of shape {second}",
        (),
        ("Check a custom `backward`, or a parameter that was resized through `.data` or sharded.",),
    ),
    Known(
        r"grad can be implicitly created only for scalar outputs",
        "`backward` was called on a loss that has more than one element",
        ('`reduction="none"` gives one for each sample, and `DataParallel` one for each GPU.',),
        ("Reduce it first: `loss.mean().backward()`.",),
    ),
    Known(
        r"only one element tensors can be converted to Python|Boolean value of Tensor with more",
        "a tensor of several elements is used as one number or one truth value",
        ("`nn.CrossEntropyLoss(output, target)`, without building the loss first, does this too.",),
        ("Reduce it first (`mean`, `any`, `all`). Join a list of tensors with `torch.stack`.",),
    ),
    Known(
        r"invalid index of a 0-dim tensor|tensor has no dimensions"
        r"|zero-dimensional tensor \(at position \d+\) cannot be concatenated",
        "a tensor that is a single number is treated as if it had an axis",
        ("A reduced loss has no axes, and a bare `squeeze()` leaves none of a batch of one.",),
        ("Read it with `.item()`, join several with `torch.stack`, or name the axis to squeeze.",),
    ),
    Known(
        r"Input (?:image size|height|width) \((?P<got>[\d*]{1,20})\) doesn't match model"
        r" \((?P<wanted>[\d*]{1,20})\)",
        "the model is built for images of size {wanted}, but gets {got}",
        (),
        ("Resize the images, or build the model for their size.",),
    ),
    Known(
        rf"features and \w+ tokens do not match[:,] tokens: {_A}, features:? {_B}",
        "the text has {a} placeholder tokens for {b} image or video features",
        ("Truncation can cut the placeholders off, and a prompt may lack them.",),
        ("Build the inputs with the model's own processor, and leave room for every image.",),
    ),
    Known(
        rf"expected to have the same shape, but got {_FIRST} and {_SECOND}",
        "a metric got predictions of shape {first} for targets of shape {second}",
        (),
        ("If they differ by an axis of size 1, `squeeze` it. Else check the metric's `task`.",),
    ),
    Known(
        r"Expected image height and width divisible by (?P<stride>\d{1,4})",
        "the images' height or width is not a multiple of {stride}",
        ("The decoder must undo each halving of the encoder exactly.",),
        ("Pad or resize them to a multiple of {stride}.",),
    ),
    Known(
        r"Error: Size mismatch between tensors|variables with inconsistent numbers of samples",
        "arrays that should have one row for each sample differ in length",
        (),
        ("Print their first sizes, and find the split, filter or reshape that only one had.",),
    ),
    Known(
        r"Padding size should be less than the corresponding input|Invalid computed output size"
        r"|Output size is too small|Kernel size can't be greater than actual input size",
        "an input is too small for a layer's kernel or padding",
        (),
        ("Use larger inputs, or less pooling or stride before this layer.",),
    ),
    Known(
        r"(?:For (?:un)?batched \d-D input, hx|Input batch size \d+ doesn't match hidden)",
        "a recurrent layer's hidden state does not fit its input's batch axis",
        (),
        ("Size the state from each batch, and check that the input still has its batch axis.",),
    ),
    Known(
        rf"a Tensor with {_A} elements cannot be converted to Scalar",
        "a tensor of {a} elements is used as one number",
        (),
        ("Reduce it first (`mean`, `sum`), or use `tolist()` to get them all.",),
    ),
    Known(
        rf"too many indices for tensor of dimension {_A}",
        "a tensor with {a} dimensions is indexed with more",
        (),
        ("Print its shape: an axis was squeezed away or never added, or the tensor is empty.",),
    ),
    Known(
        r"cannot reshape tensor of 0 elements into shape",
        "an empty tensor is reshaped with -1",
        ("A selection came out empty, such as the boxes of an image that has none.",),
        ("Find why it is empty. If that is allowed, name the size in place of -1.",),
    ),
    Known(
        rf"could not be broadcast together with shapes {_FIRST} {_SECOND}",
        "NumPy arrays of shapes {first} and {second} do not broadcast",
        (),
        (_TRACE_BACK,),
    ),
    Known(
        rf"could not broadcast input array from shape {_FIRST} into shape {_SECOND}",
        "an array of shape {first} is assigned to one of shape {second}",
        (),
        (_TRACE_BACK,),
    ),
    Known(
        rf'(?s)-reduction pattern "(?P<axes>[^"]{{1,100}})".{{0,20}}Input tensor shape: {_FIRST}',
        'a tensor of shape {first} does not fit the pattern "{axes}"',
        (),
        ("Check its number of axes, and that each grouped axis divides by the sizes given.",),
    ),
    Known(
        rf"Attention mask should be of size {_FIRST}, but is {_SECOND}",
        "attention expects a mask of shape {first}, but gets {second}",
        (),
        ("Extend the mask by every token that is added or cached: prompts, images, past keys.",),
    ),
    Known(
        rf"expects split_sizes to sum exactly to {_A} .{{0,80}}split_sizes={_FIRST}",
        "an axis of size {a} is split into {first}",
        (),
        ("Make the parts add up; one of these sizes probably comes from another configuration.",),
    ),
    Known(
        _shape_phrases.WRONG_AXES,
        "an operation got a tensor with the wrong number of axes",
        (),
        ("Print its shape. Add a missing axis with `unsqueeze`, or remove an extra one.",),
    ),
    Known(
        _shape_phrases.UNFIT,
        "an operation got tensors whose shapes do not fit",
        (),
        (_TRACE_BACK,),
    ),
)
