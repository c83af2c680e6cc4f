"""A forked process used the GPU.

A CUDA context does not survive `fork`. On Linux, loader workers are forked, so a dataset or a
collate function fails as soon as it makes or reads a GPU tensor: `.cuda()`, `.to(device)`, a
dataset formatted with a device, or `torch.set_default_device("cuda")`.

Return CPU tensors from the dataset, and move each batch in the training loop. The message suggests
the `spawn` method. For a loader that is the wrong cure: every worker gets its own CUDA context,
of several hundred megabytes. It is the right one for processes that you start yourself.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.error_matches import cited_once
from torchmedic.analysis.message_text import first_group
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, error_matches, rule
from torchmedic.rules.loader._worker_failures import loader_consequences

STATED = r"Cannot re-initialize (?:CUDA|XPU|MPS|NPU|MTIA) in forked subprocess"
# What a GPU tensor that the fork inherited says when it is read or freed.
INHERITED = r"(?:CUDA|HIP) error: initialization error|cuda runtime error \(3\) : initialization"


@rule(
    "cuda-in-fork",
    anchors=("in forked subprocess", "error: initialization error"),
    refines=("worker-killed", "sample-load-error", "collate-mismatch", "masked-cuda-error"),
    leads_to=(Effect.ENDS_WORKER,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    consequences = loader_consequences(evidence)
    cites = cited_once(consequences)
    for error in error_matches(evidence, STATED, INHERITED):
        stated = error.match.re.pattern == STATED
        in_loader = bool(consequences) or _in_worker(error)
        if not (stated or in_loader):
            continue
        api = first_group(r"re-initialize (\w+)", error.match[0]) or "CUDA"
        own_process = not in_loader and error.calls("_bootstrap", "_wrap", "starmap", "map")
        yield error.claim(
            *next(cites),
            title=f"a forked {'loader worker' if in_loader else 'process'} used {api}, which does "
            "not survive a fork",
            explanation=[
                "The parent had already used the GPU when it forked."
                if own_process
                else "Look in the dataset and the collate function for `.cuda()`, `device=`, or "
                "a tensor that is already on the GPU."
            ],
            fix=['Start the process with `multiprocessing.get_context("spawn")`.']
            if own_process
            else [
                "Return CPU tensors from the dataset, and move each batch to the GPU in the "
                "training loop.",
                "`spawn` also stops the error, but costs a GPU context for every worker.",
            ],
            confidence="confirmed" if stated else "likely",
        )


def _in_worker(error: ErrorMatch) -> bool:
    return any(link.via == "worker" for link in error.links) or error.calls("_worker_loop")
