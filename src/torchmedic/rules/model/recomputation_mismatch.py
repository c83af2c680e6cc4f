"""A block under activation checkpointing did something else the second time that it ran.

`torch.utils.checkpoint` and `gradient_checkpointing_enable()` drop a block's activations, and run
the block again during `backward()`. Both runs must make the same tensors. They differ when the
block changes state that it also reads, such as a key-value cache or a counter; when it draws from
`random` or NumPy, whose states are not restored; or when the model is switched, cast or resharded
between the two passes.

Take the state or the random choice out of the block, and pass it in as an argument.
`use_reentrant=True` and `determinism_check="none"` only silence the check: the gradients are then
those of another computation.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis.message_text import first_group
from torchmedic.rules import Claim, Evidence, error_matches, rule

STATED = (
    r"Recomputed values for the following tensors have different metadata"
    r"|A different number of tensors was saved during|trying to save more tensors during recomp"
)
METADATA = r"metadata: \{'shape': torch\.Size\((\[[\d, ]{0,80}\])\), 'dtype': torch\.(\w{1,20})"
CHANGES_STATE = (
    "If the block adds to a cache or other state, stop that while training: `use_cache=False` in "
    "transformers. If it draws from `random` or NumPy, draw outside and pass the result in."
)
NO_SILENCING = "Do not switch to `use_reentrant=True` for this: it may give wrong gradients."


@rule(
    "recomputation-mismatch",
    anchors=("torch.utils.checkpoint: ",),
    refines=("shape-mismatch", "dtype-mismatch"),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    for error in error_matches(evidence, STATED):
        difference, fix = _difference(error.text)
        yield error.claim(
            title=f"a checkpointed block {difference} when the backward pass ran it again",
            explanation=["The fault is inside the block; `backward()` only noticed it."],
            fix=[fix, NO_SILENCING],
            quotes=(),
        )


def _difference(text: str) -> tuple[str, str]:
    saved, again = (re.search(f"{run} {METADATA}", text) for run in ("saved", "recomputed"))
    if saved and again and saved[1] != again[1]:
        sharded = "An empty tensor is a weight that ZeRO or FSDP has not gathered again: use "
        fix = f"{sharded}that library's own checkpointing." if again[1] == "[0]" else CHANGES_STATE
        return f"made a tensor of {saved[1]}, and one of {again[1]}", fix
    if saved and again and saved[2] != again[2]:
        fix = "Cast the model before the forward pass, and leave it so until `backward()` is done."
        return f"made a {saved[2]} tensor, and a {again[2]} one", fix
    first, second = (
        first_group(rf"during {run}: (\d{{1,9}})", text) for run in ("forward", "recomp\\w+")
    )
    counted = f"saved {first} tensors, and {second}" if first and second else "acted differently"
    return counted, f"Call `eval()` or `train()` only after `backward()`. {CHANGES_STATE}"
