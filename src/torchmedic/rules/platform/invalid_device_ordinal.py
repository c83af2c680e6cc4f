"""The job asked for a GPU that it cannot see.

A process numbers the GPUs that it can see from 0, whatever `CUDA_VISIBLE_DEVICES` calls them. The
usual mistakes are more processes on a node than it has GPUs, the global rank used in place of
`LOCAL_RANK`, a number fixed in the code, and a checkpoint that remembers the GPU it was saved from.

Print `torch.cuda.device_count()` where the job runs. Choose the device with `LOCAL_RANK`, and load
checkpoints with `map_location="cpu"`.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.claims import Claim, Effect, claim
from torchmedic.analysis.cuda.error_names import BAD_ORDINAL, NO_GPU
from torchmedic.analysis.error_matches import ErrorMatch, Known, error_matches, recognised, told
from torchmedic.analysis.ranks import ranks_of, who
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.rules.rule import rule

TO_THE_CPU = 'Load it with `map_location="cpu"`, and move the model afterwards.'
NUMBERED_FROM_0 = "Visible GPUs are numbered from 0, whatever `CUDA_VISIBLE_DEVICES` calls them."
WRONG_NUMBER = (
    rf"{BAD_ORDINAL}|AssertionError: Invalid device id|device >= 0 && device < num_gpus"
    r"|device_id \S{1,20} is out of range|Invalid CUDA '(?:--)?device[= ][\d,]{1,30}' requested"
)
OTHERS = (
    Known(
        r"deserialize object on CUDA device (?P<gpu>\d{1,4}) but torch\.cuda\.device_count\(\) is "
        r"(?P<count>\d{1,4})",
        "the checkpoint was saved from GPU {gpu}, and this process sees only {count}",
        ("`torch.load` puts each tensor back on the device that it was saved from.",),
        (TO_THE_CPU,),
    ),
    Known(
        r"deserialize object on a CUDA device but",
        "the checkpoint was saved from a GPU, and this process sees none",
        ("`torch.load` puts each tensor back on the device that it was saved from.",),
        (TO_THE_CPU, "If there should be a GPU, check `nvidia-smi` and `torch.version.cuda`."),
    ),
    Known(
        r"You requested (?:gpu|GPUs): (?P<asked>\[[\d, ]{0,80}\])\s+But your machine only has: "
        r"(?P<has>\[[\d, ]{0,80}\])",
        "the job asked for GPUs {asked}, and sees only {has}",
        (NUMBERED_FROM_0,),
        ("Lower `devices`, or ask the scheduler for more GPUs.",),
    ),
    Known(
        NO_GPU,
        "the job asked for a GPU, and sees none on {host}",
        ("None was allotted, `CUDA_VISIBLE_DEVICES` hides them all, or the driver is down.",),
        (
            "Check `nvidia-smi` and `CUDA_VISIBLE_DEVICES` where the job runs. Slurm needs "
            "`--gpus`, and Docker `--gpus all`.",
        ),
    ),
)


@rule(
    "invalid-device-ordinal",
    anchors=("invalid device ordinal",),
    refines=("masked-cuda-error", "nccl-transport", "device-mismatch"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    every = error_matches(evidence, WRONG_NUMBER)
    ranks = ranks_of(seen.fact for seen in every)
    subject, first = who(ranks, "the job"), min(ranks, default=None)
    for seen in every:
        yield _wrong_number(seen, subject, first)
    for known, seen in recognised(evidence, OTHERS):
        if seen.last:  # as a bare line, it is a probe for GPUs that went on without one
            yield told(known, seen)


def _wrong_number(seen: ErrorMatch, subject: str, first: int | None) -> Claim:
    return claim(
        *seen.cites,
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
        quotes=seen.quotes,
    )
