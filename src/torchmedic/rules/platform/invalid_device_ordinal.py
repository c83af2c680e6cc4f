"""The job asked for a GPU that it cannot see.

A process numbers the GPUs that it can see from 0, whatever `CUDA_VISIBLE_DEVICES` calls them. The
usual mistakes are more processes on a node than it has GPUs, the global rank used in place of
`LOCAL_RANK`, a number fixed in the code, and a checkpoint that remembers the GPU it was saved from.

Print `torch.cuda.device_count()` where the job runs. Choose the device with `LOCAL_RANK`, and load
checkpoints with `map_location="cpu"`.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.cuda.error_names import BAD_ORDINAL
from torchmedic.analysis.ranks import ranks_of, who
from torchmedic.model import wording
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, error_matches, rule

NUMBERED_FROM_0 = "Visible GPUs are numbered from 0, whatever `CUDA_VISIBLE_DEVICES` calls them."
WRONG_NUMBER = (
    rf"{BAD_ORDINAL}|AssertionError: Invalid device id|device >= 0 && device < num_gpus"
    r"|device_id \S{1,20} is out of range|Invalid CUDA '(?:--)?device[= ][\d,]{1,30}' requested"
)


@rule(
    "invalid-device-ordinal",
    anchors=("invalid device ordinal",),
    refines=("masked-cuda-error", "nccl-transport", "device-mismatch"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    every = error_matches(evidence, WRONG_NUMBER)
    ranks = ranks_of(error.fact for error in every)
    subject, first = who(ranks, "the job"), min(ranks, default=None)
    for error in every:
        yield _wrong_number(error, subject, first)


def _wrong_number(error: ErrorMatch, subject: str, first: int | None) -> Claim:
    return error.claim(
        title=f"{subject} asked for a GPU number that does not exist",
        explanation=[
            f"No rank below {first} failed, which fits a node with {wording.count(first, 'GPU')}: "
            "it has too many processes, or the global rank is used as the GPU's number."
            if first
            else "",
            NUMBERED_FROM_0,
        ],
        fix=[
            "Choose the device with `LOCAL_RANK`, and start no more processes on a node than "
            "`torch.cuda.device_count()`."
            if first is not None
            else "Compare the number in the code or its settings with `torch.cuda.device_count()`. "
            "With several ranks, use `LOCAL_RANK`, and one process for each GPU."
        ],
    )
