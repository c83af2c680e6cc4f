"""A parameter got its gradient twice in one backward pass, which DDP cannot handle.

The usual cause is reentrant gradient checkpointing, which runs a backward pass of its own for each
segment. It fails under DDP when a parameter is used in two segments, or together with
`find_unused_parameters=True`, as often happens in LoRA fine-tuning. Pass `use_reentrant=False`.

The other cause is a parameter that is also used outside the wrapped model's `forward`, such as in
a loss term computed from `model.module`.

`_set_static_graph()`, which the message suggests, is right only if every step uses exactly the
same parameters.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.error_context import context_of
from torchmedic.analysis.hangs import peer_errors
from torchmedic.rules import Claim, Evidence, error_matches, place, rule

TWICE = r"Expected to mark a variable ready only once|has been marked as ready twice"
WHICH = r"Parameter at index (?P<index>\d+)(?: with name +(?P<name>\S+))? +has been marked"
MAX_NAME_IN_TITLE = 40


@rule("marked-ready-twice", anchors=("mark a variable ready only once", "marked as ready twice"))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    for error in error_matches(evidence, TWICE):
        which = peer_errors.search_message(evidence, error.fact, WHICH)
        name = which["name"] or "" if which else ""
        reduction = context_of(error).reduction
        name = reduction.names[0] if reduction and reduction.names else name
        layers = reduction.layers if reduction else ()
        what = f"`{name}`" if name else f"parameter {which['index']}" if which else "a parameter"
        long = len(name) > MAX_NAME_IN_TITLE
        checkpointed = error.passes("utils/checkpoint.py")
        yield error.claim(
            title=f"DDP got two gradients for {'a parameter' if long else what} in one step",
            explanation=[
                f"It is {what}." if long else "",
                "The traceback runs through reentrant gradient checkpointing, which makes a "
                "backward pass of its own for each segment."
                if checkpointed
                else "The usual cause is reentrant gradient checkpointing, which makes a backward "
                "pass of its own for each segment.",
                "With LoRA, HF Trainer turns on `find_unused_parameters`, which clashes with it."
                if "lora" in name.lower()
                else "",
            ],
            fix=[
                "Pass `use_reentrant=False` to `checkpoint`; in transformers, "
                '`activation_checkpointing_kwargs={"use_reentrant": False}` '
                "(`gradient_checkpointing_kwargs` in older versions).",
                "Turn `find_unused_parameters` off if every trainable parameter is used."
                if reduction is None or reduction.finds_unused
                else "",
                ""
                if checkpointed
                else "If you do not checkpoint, look for a use of this parameter outside the "
                "wrapped model's `forward`.",
            ],
            confidence="confirmed" if checkpointed else "likely",
            related=[place(layer.built, f"`{layer.path}` is built here") for layer in layers],
            module=name.rpartition(".")[0],
            quotes=(),
        )
